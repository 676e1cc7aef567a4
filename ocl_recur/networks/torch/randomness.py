"""Isolation of code that uses the global random number generators."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

SEED_LIMIT = 2**32  # exclusive upper bound on the seed of NumPy's global generator

# The generators are process-wide, so two threads must not fork them at the same time.
_global_rng_lock = threading.RLock()


@contextmanager
def fork_global_rngs(seed: int, device: torch.device, torch_only: bool = False) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and restore their states on exit.

    Dropout and weight initialization take no generator argument. Pass `torch_only` for code that uses only torch's
    generators: saving and restoring the others takes as long as a small network's forward pass.

    >>> before = torch.get_rng_state()
    >>> with fork_global_rngs(0, torch.device("cpu")):
    ...     _ = torch.rand(3)
    >>> torch.equal(before, torch.get_rng_state())
    True
    """
    with _global_rng_lock:
        saved_states: list[tuple[Callable[[Any], Any], Any]] = [(torch.set_rng_state, torch.get_rng_state())]
        try:
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                accelerator = getattr(torch, device.type)
                saved_states.append(
                    (partial(accelerator.set_rng_state, device=device), accelerator.get_rng_state(device))
                )
                accelerator.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
            if not torch_only:
                saved_states += [(random.setstate, random.getstate()), (np.random.set_state, _get_numpy_rng_state())]
                random.seed(seed)
                np.random.seed(seed)  # noqa: NPY002
            yield
        finally:
            for set_state, state in saved_states:
                set_state(state)


def is_builtin_torch_class(component: object) -> bool:
    """Return whether a layer or optimizer runs only torch's code: it has a torch class, and no hook or override."""
    has_hooks = any(value for name, value in vars(component).items() if name.endswith("_hooks") or name == "forward")
    return type(component).__module__.startswith(("torch.nn.", "torch.optim.")) and not has_hooks


def _get_numpy_rng_state() -> dict[str, Any]:
    state: Any = np.random.get_state(legacy=False)  # noqa: NPY002
    if "key" in state["state"]:  # `set_state` copies it by element, which is three times faster from a list
        state["state"]["key"] = state["state"]["key"].tolist()
    return state
