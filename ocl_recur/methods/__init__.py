"""The method registry. A method's module is imported only when it is used.

A method is specified by a built-in or registered name, an entry point of the group `ocl_recur.methods`, `module:Class`,
or `file.py:Class`.
"""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ocl_recur.methods.base import Method

ENTRY_POINT_GROUP = "ocl_recur.methods"

METHODS: dict[str, tuple[str, str]] = {
    "pool": ("..pool.manual_control:ManualControlPool", "the neural concept pool (the default)"),
    "finetune": (".baselines:Finetune", "one network, no memory"),
    "replay": (".baselines:Replay", "one network, one replay buffer"),
    "restart": (".restart:Restart", "a new model at every detected drift"),
    "gdumb": (".gdumb:GDumb", "stores a class-balanced sample, and trains a new network on it alone"),
    "joint": (".bounds:Joint", "a bound: replay on the shuffled stream"),
    "oracle": (".bounds:Oracle", "a bound: one network for each true concept, which it is given"),
    "learnpp-nse": (".explicit.learnpp_nse:LearnppNSE", "one model per batch, weighted by recent error"),
    "pmrcd": (".explicit.pmrcd:PMRCD", "an ensemble for each concept; concepts merge and split"),
    "dynse": (".explicit.dynse:Dynse", "one model per batch, selected by accuracy on a row's neighbours"),
    "ase": (".explicit.ase:ASE", "an ensemble that grows only on a significant gain, weighted by divergence"),
    "graphpool": (".explicit.graphpool:GraphPool", "class-wise Gaussians that merge, in a Markov chain"),
    "rcd": (".meta_learning.rcd:RCD", "after a drift, a two-sample test against stored rows"),
    "cpf": (".meta_learning.cpf:CPF", "after a drift, reuse by conceptual equivalence"),
    "ecpf": (".meta_learning.ecpf:ECPF", "after a drift, a reused copy competes with a new model"),
    "pearl": (".meta_learning.pearl:PEARL", "a forest that replaces drifting members with stored models"),
    "odin": (".meta_learning.odin:ODIN", "freezes a network for each task, and routes each row to one"),
    "redlla": (".clustering.redlla:REDLLA", "k-means for pseudo-labels, drift detection and recurrence"),
    "sun": (".clustering.sun:SUN", "REDLLA with k-modes, for categorical features"),
    "contextrac": (".clustering.contextrac:ContexTrac", "after a drift, reuse by accuracy and by context columns"),
    "cdmse": (".clustering.cdmse:CDMSE", "one model per batch, weighted by cluster divergence; needs few labels"),
    "cdcms": (".clustering.cdcms:CDCMS", "clusters its models by their errors, for diversity and reuse"),
    "ccp": (".clustering.ccp:CCP", "clusters the batches' conceptual vectors"),
    "escr": (".clustering.escr:ESCR", "monitors the confidence of cluster models; needs few labels"),
    "uclust": (".clustering.uclust:UClust", "identifies the concept by micro-clusters, with no labels"),
    "mm-prec": (".drift_prediction.mm_prec:MMPRec", "hidden Markov models predict the next concept during a warning"),
    "pccf": (".drift_prediction.pccf:PCCF", "a detector whose alarms count only near a predicted change"),
    "blpa": (".drift_prediction.blpa:BLPA", "a Bayesian detector whose hazard peaks at a predicted change"),
    "cprd": (".drift_prediction.cprd:CPRD", "a Bayesian detector with the empirical hazard of drift intervals"),
    "proseed": (".drift_prediction.proseed:ProSeed", "a detector that tests cut points near a predicted change"),
    "prochange": (".drift_prediction.prochange:ProChange", "monitors association rules, with no labels"),
    "mdp": (".drift_prediction.mdp:MDP", "a detector more sensitive when meta-features match past drifts"),
    "nacre": (".drift_prediction.nacre:Nacre", "PEARL, with a forecast of each member's next drift"),
    "ficsum": (".meta_features.ficsum:FiCSUM", "detects and recognises concepts by weighted meta-features"),
    "select": (".meta_features.select:SELeCT", "keeps a posterior over all stored states, with a transition prior"),
    "icarl": (".neural.icarl:ICaRL", "exemplars selected by herding, with a nearest-mean classifier"),
    "dgr": (".neural.dgr:DGR", "replays generated rows, and stores none"),
    "fearnet": (".neural.fearnet:FearNet", "a short-term memory, consolidated into a long-term network"),
    "sdr": (".neural.sdr:SDR", "a new concept reuses a stored encoder if two tests select it"),
    "learn-to-grow": (".neural.learn_to_grow:LearnToGrow", "a new concept reuses, adapts or replaces each layer"),
    "ternary-masks": (".neural.ternary_masks:TernaryMasks", "each concept adds units, and freezes the earlier ones"),
    "slda": (".closed_form.slda:StreamingLDA", "streaming linear discriminant analysis"),
    "ranpac": (".closed_form.ranpac:RanPAC", "ridge regression on random features"),
    "yu-webb": (".closed_form.yu_webb:YuWebb", "RanPAC with a forgetting rate set by a drift map"),
    "staff": (".closed_form.staff:STAFF", "recursive least squares that forgets after a large error; regression only"),
}
_registered_methods: dict[str, "type[Method]"] = {}


def register(name: str, method: "type[Method]") -> None:
    """Register `method` under `name` in this process.

    Parameters
    ----------
    name
        A name without whitespace or a colon.
    method
        A subclass of `Method`. The first line of its docstring is its description.
    """
    if name in METHODS or name in _get_installed_methods():
        raise ValueError(f"the method name {name!r} is already in use")
    if name.split() != [name] or ":" in name:
        raise ValueError(f"name must contain no whitespace or colon; got {name!r}")
    _registered_methods[name] = _validate_method_class(name, method)


def describe() -> dict[str, str]:
    """Return a one-line description of each method, by name.

    Examples
    --------
    >>> describe()["finetune"]
    'one network, no memory'
    """
    registered_summaries = {
        name: (method.__doc__ or method.__name__).strip().splitlines()[0]
        for name, method in _registered_methods.items()
    }
    return {name: summary for name, (_, summary) in (METHODS | _get_installed_methods()).items()} | registered_summaries


def find(name: str) -> "type[Method]":
    """Return the method class for `name`, importing its module if necessary.

    Parameters
    ----------
    name
        A built-in, registered or installed name, `module:Class`, or `file.py:Class`.

    Examples
    --------
    >>> find("replay") is find("ocl_recur.methods.baselines:Replay")
    True
    """
    if name in _registered_methods:
        return _registered_methods[name]
    return _validate_method_class(name, import_class(_resolve_import_path(name)))


def import_class(path: str) -> Any:
    """Return the class that `path` names, as `module:Class` or `file.py:Class`."""
    location, _, class_name = path.rpartition(":")
    module = import_file(Path(location)) if location.endswith(".py") else import_module(location, __name__)
    if not hasattr(module, class_name):
        raise ValueError(f"{location} has no class {class_name!r}")
    return getattr(module, class_name)


def get_importable_name(name: str, base_directory: Path = Path()) -> str:
    """Return a name by which `find` gets the same method in another process.

    A relative file path is resolved against `base_directory`.
    """
    if name in _registered_methods:
        method = _registered_methods[name]
        file = getattr(sys.modules[method.__module__], "__file__", None)
        if method.__module__ == "__main__" or file is None or method.__qualname__ != method.__name__:
            raise ValueError(f"other processes cannot import the method {name!r}: define it at the top of a module")
        return f"{method.__module__ if '.' in method.__module__ else file}:{method.__name__}"
    location, _, class_name = _resolve_import_path(name).rpartition(":")
    return f"{(base_directory / location).resolve()}:{class_name}" if location.endswith(".py") else name


def _resolve_import_path(name: str) -> str:
    """Return the `location:Class` path of a built-in or installed method, or `name` if it has that form already."""
    if all(name.rpartition(":")):
        return name
    if entry := METHODS.get(name) or _get_installed_methods().get(name):
        return entry[0]
    raise ValueError(f"there is no method {name!r}; there are: {', '.join(describe())}, and FILE.py:CLASS")


@cache
def _get_installed_methods() -> dict[str, tuple[str, str]]:
    """Return the import path and the description of each method that an entry point provides, by name."""
    from importlib.metadata import entry_points  # slow to import, and built-in names never need it

    entries = entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name: (entry.value, f"installed as {entry.value}") for entry in entries if entry.name not in METHODS}


def import_file(path: Path) -> ModuleType:
    """Import the Python file `path` under its stem, so that checkpoints do not depend on the file's directory."""
    path, name = path.resolve(), path.stem
    if not path.is_file():
        raise FileNotFoundError(f"there is no method file {path}")
    if not name.isidentifier():
        name = "".join(character if character.isalnum() else "_" for character in name)
    existing_spec = sys.modules[name].__spec__ if name in sys.modules else find_spec(name)
    if existing_spec and existing_spec.origin and Path(existing_spec.origin).resolve() != path:
        raise ValueError(f"{path} has the name of another module, {existing_spec.origin}: rename it")
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _validate_method_class(name: str, method: object) -> "type[Method]":
    from ocl_recur.methods.base import Method

    if not (isinstance(method, type) and issubclass(method, Method)):
        raise TypeError(f"the method {name!r} is not a subclass of ocl_recur.methods.base.Method")
    return method
