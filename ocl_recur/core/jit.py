"""JIT compilation and on-disk caching of numba kernels."""

import functools
import hashlib
import logging
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numba.extending
import numpy as np
from numba.core import event

SAFE_FASTMATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}
"""The `fastmath` flags that preserve the semantics of NaN and infinity."""
IMPORT_PATTERN = re.compile(r"^from (ocl_recur[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
KERNEL_MODULE_PATTERN = re.compile(r"^from ocl_recur\.core\.(jit|simd) import", re.MULTILINE)
"""Matches a module that defines kernels, or constants and types that they compile in."""

intrinsic: Any = numba.extending.intrinsic  # its declared type includes the typing context, which callers do not pass


def kernel(function: Any = None, /, **options: Any) -> Any:
    """Decorate `function` with `numba.njit` and NumPy's error model, cached on disk if a cache directory is writable.

    numba invalidates its cache only when the kernel's own file changes. The cached name therefore includes a digest of
    the source files of all kernels that it may call.
    """
    if function is None:
        return functools.partial(kernel, **options)
    function.__qualname__ += "_" + _compute_source_digest(function.__module__)
    compile_function: Callable = functools.partial(numba.njit, function, error_model="numpy", **options)
    try:
        return compile_function(cache=True)
    except RuntimeError:
        return compile_function()


def entry_kernel[Function: Callable](function: Function) -> Function:
    """Compile a function that allocates no array, without reference counting, which would cost more than most loops."""
    return kernel(function, _nrt=False, no_cfunc_wrapper=True)


def row_kernel[Function: Callable](function: Function) -> Function:
    """Compile an `entry_kernel` that only other kernels call, and so needs no Python wrapper."""
    return kernel(function, _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True)


def inline_kernel(function: Callable) -> Any:
    """Inline `function` into each kernel that calls it, since numba optimizes all callees again at each call level."""
    return numba.njit(function, inline="always")


def as_kernel_array(array: np.ndarray) -> np.ndarray:
    """Return `array`, or a copy if it is not C-contiguous and writable. Another layout compiles a kernel again."""
    return array if array.flags.carray else np.array(array, order="C")


@functools.cache
def _compute_source_digest(module_name: str) -> str:
    """Return a digest of a module's source and, recursively, of the modules with kernels that it imports.

    Return an empty string for a module that does not match `KERNEL_MODULE_PATTERN`.
    """
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if not file or not KERNEL_MODULE_PATTERN.search(source := Path(file).read_text(encoding="utf-8")):
        return ""
    imported_names = [
        [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
        for package, names in IMPORT_PATTERN.findall(source)
    ]
    digests = "".join(_compute_source_digest(name) for candidates in imported_names for name in candidates)
    return hashlib.sha256((source + digests).encode()).hexdigest()[:8]


class _CompilationListener(event.Listener):
    """Logs one warning when kernel compilation starts, to explain the delay."""

    has_logged = False

    def on_start(self, compile_event: event.Event) -> None:
        if not self.has_logged and compile_event.data["dispatcher"].py_func.__module__.startswith("ocl_recur."):
            self.has_logged = True
            logging.getLogger("ocl_recur").warning("Compiling kernels, which takes about a minute the first time.")

    def on_end(self, compile_event: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationListener())
