"""Validation of an estimator's constructor arguments, and construction of its method and input encoder."""

import copy
import inspect
from types import SimpleNamespace
from typing import Any

from river import base

from ocl_recur import methods
from ocl_recur.concepts.budget import WINDOW_BUDGET_DIVISOR, find_buffers
from ocl_recur.concepts.buffers import BUFFER_TYPES
from ocl_recur.core.tasks import Task
from ocl_recur.core.validation import check_boolean, check_choice, check_integer, check_parameter
from ocl_recur.learners import make_learner
from ocl_recur.methods.base import Method, Setup
from ocl_recur.methods.baselines import MAX_STEPS_PER_BLOCK, Finetune
from ocl_recur.pool.method import ConceptPoolMethod
from ocl_recur.preprocessing.feature_encoder import FeatureEncoder
from ocl_recur.state import Stateful

FORGETTING_MODES = ("restore", "rehearse")
IMAGE_STEPS_PER_BLOCK = 2  # three smaller steps were less accurate


def create_method(arguments: SimpleNamespace, task: Task) -> Method:
    """Validate `arguments`, the constructor arguments of an estimator, and return the method that they specify."""
    seed = None if arguments.seed is None else check_integer("seed", arguments.seed, min_value=0, max_value=None)
    memory = check_integer("memory", arguments.memory, max_value=None)
    max_concepts = check_integer("max_concepts", arguments.max_concepts, max_value=None)
    check_choice("buffer", arguments.buffer, ["auto", *BUFFER_TYPES])
    check_choice("forgetting", arguments.forgetting, FORGETTING_MODES)
    if arguments.buffer == "balanced" and not task.is_classification:
        raise ValueError("buffer must be reservoir or recent for regression; got 'balanced', which needs classes")
    for name in ("distance", "on_event"):
        callback = getattr(arguments, name)
        check_parameter(name, callback, callback is None or callable(callback), "a function")
    method_class = methods.find(arguments.method) if isinstance(arguments.method, str) else arguments.method
    is_method = isinstance(method_class, type) and issubclass(method_class, Method)
    check_parameter("method", method_class, is_method, "a name or a subclass of Method")
    method_name = arguments.method if isinstance(arguments.method, str) else method_class.__name__
    if not (task.is_classification or method_class.regresses):
        raise ValueError(f"the method {method_name} is for classification only")
    options = _build_method_options(arguments, method_class, method_name)
    network_options = options.pop("network", {}) | ({"scale": arguments.scale} if arguments.module is not None else {})
    learner = arguments.learner
    learner = make_learner(
        task,
        methods.import_class(learner) if isinstance(learner, str) and ":" in learner else learner,
        *(arguments.module, arguments.optimizer, arguments.device, network_options),
        *(arguments.augmentation, arguments.replay_batch_size),
    )
    buffer_type = "reservoir" if arguments.buffer == "auto" else arguments.buffer
    setup = Setup(learner, task, seed, buffer_type, memory, max_concepts, arguments.module is not None)
    if arguments.budget is not None:
        setup.budget = check_integer("budget", arguments.budget, min_value=WINDOW_BUDGET_DIVISOR, max_value=None)
        setup.buffer_capacity = setup.budget // WINDOW_BUDGET_DIVISOR
    if arguments.batch_size is not None:
        setup.batch_size = check_integer("batch_size", arguments.batch_size)
    return _instantiate_method(method_class, setup, options)


def adapt_method_to_images(arguments: SimpleNamespace, method: Method) -> Method:
    """Return `method`, which has had no row yet, or its replacement, with the image recipe's defaults.

    The pool shares one network among its concepts, unless the module is shallow, or an argument needs separate ones.
    """
    from ocl_recur.pool.shared.method import SharedNetworkPool  # imports torch

    setup, method_class, network = method.setup, type(method), method.learner.network  # type: ignore[attr-defined]
    options = _build_method_options(arguments, method_class, method_class.__name__)
    options.pop("network", None)
    setup.buffer_type = "balanced" if arguments.buffer == "auto" else arguments.buffer
    if "calm_block" not in options:
        setup.batch_size = setup.batch_size or network.image_recipe.batch_size
    if not options.keys() & {"fewest_steps", "most_steps", "young"}:
        setup.steps_per_block = setup.steps_per_block or IMAGE_STEPS_PER_BLOCK
    has_buffer = bool(find_buffers(method))
    if has_buffer and isinstance(method, Finetune) and "schedule" in inspect.signature(method_class).parameters:
        options.setdefault("schedule", "decay")  # as for the shared network: a restart would shorten the average
    if method_class is methods.find("pool") and SharedNetworkPool.supports_learner(method.learner):
        pool_options = {name for name, value in options.items() if name != "experts" or value}
        if options.get("sharing", not network.executor.layer_trace.is_shallow) and pool_options <= {"steps", "sharing"}:
            return _instantiate_method(SharedNetworkPool, setup, {})
    # A method that has already created a buffer is created again, to get one of the new type.
    return _instantiate_method(method_class, setup, options) if has_buffer else method


def _instantiate_method(method_class: type[Method], setup: Setup, options: dict[str, Any]) -> Method:
    is_pool = issubclass(method_class, ConceptPoolMethod)
    if (is_pool or method_class.has_steps_option) and "steps" in options:
        setup.steps_per_block = check_integer("steps", options.pop("steps"), max_value=MAX_STEPS_PER_BLOCK)
    if is_pool:
        check_boolean("sharing", options.pop("sharing", True))
        if setup.steps_per_block:
            options |= dict.fromkeys(("fewest_steps", "most_steps"), setup.steps_per_block)
        if setup.has_fixed_width:  # a figure that is credited to a module must come from it
            options.setdefault("experts", [])
    method = method_class(setup, **options)
    method.reallocate_budget()
    return method


def create_feature_encoder(method: Method, categorical: Any) -> FeatureEncoder | None:
    """Return the input encoder for the built-in network or a River learner, or None if the method has a module."""
    allowed = f"a list of feature names, such as [{categorical!r}]"
    check_parameter("categorical", categorical, not isinstance(categorical, str), allowed)
    if method.setup.has_fixed_width:
        if categorical:
            raise ValueError(f"categorical must be None with a module, which accepts only numbers; got {categorical!r}")
        return None
    encoder = FeatureEncoder(categorical or (), cache_raw_rows=hasattr(method.learner, "raw_row_cache"))
    if encoder.raw_row_cache is not None:
        method.learner.raw_row_cache = encoder.raw_row_cache  # type: ignore[attr-defined]
    return encoder


def _build_method_options(arguments: SimpleNamespace, method_class: type[Method], method_name: str) -> dict[str, Any]:
    """Return the keyword arguments for `method_class`: a copy of `options`, with `forgetting` and `detector` if set."""
    is_dict = isinstance(arguments.options, dict | None)
    check_parameter("options", arguments.options, is_dict, "a dict of the method's keyword arguments")
    options = copy.deepcopy(arguments.options or {})
    if arguments.forgetting != FORGETTING_MODES[0]:
        options["forgetting"] = arguments.forgetting
    if arguments.detector is not None:
        is_detector = isinstance(arguments.detector, str | Stateful | base.DriftDetector | base.BinaryDriftDetector)
        check_parameter("detector", arguments.detector, is_detector, "a name or a River drift detector such as ADWIN()")
        options["detector"] = arguments.detector
    parameters = list(inspect.signature(method_class).parameters.values())[1:]
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        valid_names = [parameter.name for parameter in parameters] + ["steps"] * method_class.has_steps_option
        if unknown := [name for name in options if name not in (*valid_names, "network")]:
            raise ValueError(
                f"the method {method_name} has no option {unknown[0]!r}; "
                f"valid options: {', '.join(valid_names) or 'none'}"
            )
    return options
