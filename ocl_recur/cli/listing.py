"""`ocl-recur list`."""

from typing import Literal


def list_available(category: Literal["scenarios", "methods"]) -> None:
    """List the bundled scenarios or the registered methods."""
    from ocl_recur import methods, streams

    descriptions = streams.shipped() if category == "scenarios" else methods.describe()
    width = max(map(len, descriptions))
    for name, description in descriptions.items():
        print(f"{name:{width}}  {' '.join(description.split())}")
