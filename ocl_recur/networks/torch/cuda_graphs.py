"""Replay of a function of tensors as a CUDA graph, which saves launching each of its kernels from Python."""

import gc
import pickle
import random
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ocl_recur.networks.torch.tensors import stage_array, upload_arrays

WARM_UP_CALLS = 3  # eager calls that create the optimizer's state and the libraries' workspaces before a capture
MAX_CACHED_SIGNATURES = 8  # each graph holds the memory of its activations

TensorFunction = Callable[[dict[str, Tensor]], Any]


@dataclass
class _CacheEntry:
    call_count: int = 0
    graph: Any = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: Any = None


class GraphCache:
    """Captures a graph for each recurring signature. A function that does not allow a capture stays eager."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.entries: OrderedDict[Hashable, _CacheEntry] = OrderedDict()
        self.is_capturable = True

    def run(self, key: Hashable, function: TensorFunction, arrays: dict[str, np.ndarray]) -> Any:
        """Return `function` of the device copies of `arrays`. The next call may overwrite the result.

        `key` must hold every Python value on which the function's kernels depend, other than the arrays' shapes.
        """
        signature = key, *((name, array.shape) for name, array in arrays.items())
        entry = self.entries[signature] = self.entries.pop(signature, _CacheEntry())
        if len(self.entries) > MAX_CACHED_SIGNATURES:
            self.entries.popitem(last=False)
        entry.call_count += 1
        with torch.cuda.device(self.device):
            if entry.graph is not None:
                for name, array in arrays.items():
                    entry.inputs[name].copy_(stage_array(array, self.device), non_blocking=True)
            else:
                tensors = upload_arrays(arrays, self.device)
                if not self.is_capturable or entry.call_count < WARM_UP_CALLS:
                    return function(tensors)
                if entry.call_count == WARM_UP_CALLS:
                    return self._run_and_inspect(function, tensors)
                self._capture(entry, function, tensors)
                if entry.graph is None:
                    return function(tensors)
            entry.graph.replay()
        return entry.outputs

    def _run_and_inspect(self, function: TensorFunction, tensors: dict[str, Tensor]) -> Any:
        """Run `function` eagerly, and rule out a capture if it synchronizes or draws a random number on the host."""
        rng_states, debug_mode = _serialize_host_rng_states(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = function(tensors)
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        has_synchronized = any("synchronizing CUDA operation" in str(warning.message) for warning in caught)
        self.is_capturable = not has_synchronized and rng_states == _serialize_host_rng_states()
        return outputs

    def _capture(self, entry: _CacheEntry, function: TensorFunction, tensors: dict[str, Tensor]) -> None:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # destroying another model's graph is illegal during a capture
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                entry.outputs = function(tensors)
            entry.graph, entry.inputs = graph, tensors
        except RuntimeError:  # the module uses an operation that cannot be captured
            self.is_capturable = False
        finally:
            if was_collecting:
                gc.enable()


def _serialize_host_rng_states() -> bytes:
    return pickle.dumps([torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()])  # noqa: NPY002
