"""Installation commands for optional dependencies."""

import json
import shlex
import sys
from importlib.metadata import distribution
from urllib.parse import urlsplit
from urllib.request import url2pathname

DISTRIBUTION_NAME = "ocl-recur"


def get_install_command(extra: str) -> str:
    """Return the pip command that installs `extra`, from the same source as the installed package."""
    origin = json.loads(distribution(DISTRIBUTION_NAME).read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        url = origin["url"].replace("file:///", "file://localhost/")  # older pip versions require a host after the @
        pip_arguments = [f"{DISTRIBUTION_NAME}[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    elif origin.get("url", "").startswith("file:"):
        editable = origin.get("dir_info", {}).get("editable")
        pip_arguments = [*(["-e"] if editable else []), f"{url2pathname(urlsplit(origin['url']).path)}[{extra}]"]
    else:
        pip_arguments = [
            f"{DISTRIBUTION_NAME}[{extra}] @ {origin['url']}" if origin else f"{DISTRIBUTION_NAME}[{extra}]"
        ]
    return shlex.join([sys.executable, "-m", "pip", "install", *pip_arguments])
