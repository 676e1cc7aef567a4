"""Loading a scenario by name or from a TOML file."""

import difflib
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ocl_recur.streams.scenarios.scenario import Scenario


def get_bundled_directory(name: str) -> Path:
    """Return the data directory `name`, which is inside the package in a wheel and next to it in a clone."""
    package = Path(__file__).parents[2]
    return package / name if (package / name).is_dir() else package.parent / name


def find_bundled_scenarios() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in get_bundled_directory("scenarios").glob("*.toml")))


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, ignoring a byte-order mark. Raise `ValueError` with the path if it is invalid."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None


def shipped() -> dict[str, str]:
    """Return the description of each bundled scenario, by name.

    A description contains the word "download" if and only if the scenario needs external data.

    Examples
    --------
    >>> "download" in shipped()["wine"], "download" in shipped()["sea"]
    (True, False)
    """
    return {name: read_toml(path)["description"] for name, path in find_bundled_scenarios().items()}


def resolve_scenario_path(source: str | Path) -> Path:
    """Return the path of the bundled scenario named `source`, or else `source` as the path of a TOML file."""
    bundled_paths = find_bundled_scenarios()
    path = bundled_paths.get(str(source), Path(source))
    if path.suffix.lower() != ".toml":
        close_matches = difflib.get_close_matches(str(source), bundled_paths, n=1)
        hint = f"did you mean {close_matches[0]!r}?" if close_matches else "`ocl-recur list scenarios` lists them"
        raise ValueError(f"there is no scenario {str(source)!r}: {hint}")
    return path


def load_scenario(source: str | Path, seed: int = 0) -> "Scenario":
    """Load a bundled scenario, or one from a TOML file.

    Parameters
    ----------
    source
        A name from `shipped()`, or a path.
    seed
        The random seed of the schedule and the rows.

    Examples
    --------
    >>> len(load_scenario("sea").concepts)
    4
    """
    from ocl_recur.streams.scenarios.scenario import Scenario

    path = resolve_scenario_path(source)
    mapping = {"name": path.stem, **read_toml(path)}
    try:
        return Scenario.from_dict(mapping, path.parent, seed)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
