"""The kernel cache is invalidated correctly, and kernels run without a writable cache directory."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
from numba.core.dispatcher import Dispatcher

from ocl_recur import PoolClassifier

CALLEE_SOURCE = """
from ocl_recur.core.jit import kernel

@kernel
def get_value():
    return {}
"""
CALLER_SOURCE = """
from ocl_recur.callee import get_value
from ocl_recur.core.jit import kernel

@kernel
def double_value():
    return 2 * get_value()
"""
PROGRAM = """
import ocl_recur
ocl_recur.__path__.append(".")
from ocl_recur.caller import double_value
print(double_value())
"""
VECTOR_KERNEL_SCRIPT = """
import numpy as np
from ocl_recur.core.jit import kernel
from ocl_recur.pool.experts.diagonal_kalman import apply_softmax, compute_dot

@kernel
def compute_probabilities(parameters, inputs):
    logits = np.empty(len(parameters), np.float32)
    for index in range(len(logits)):
        logits[index] = compute_dot(parameters[index], inputs)
    apply_softmax(logits, len(logits))
    return logits

values = np.random.default_rng(0).normal(size=(17, 2, 40)).astype(np.float32)
print(compute_probabilities(values[1:], values[0, 0]).tolist())
"""


def run_kernel_program(directory, value, **environment):
    """Run a kernel that doubles `value` in a new process. Return its result and the number of compilation warnings."""
    (directory / "callee.py").write_text(CALLEE_SOURCE.format(value), encoding="utf-8")
    (directory / "caller.py").write_text(CALLER_SOURCE, encoding="utf-8")
    inherited = {name: text for name, text in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    process = subprocess.run(
        [sys.executable, "-B", "-c", PROGRAM],
        cwd=directory,
        env=inherited | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return int(process.stdout), process.stderr.count("Compiling")


def test_kernel_is_cached_and_recompiled_when_callee_changes(tmp_path):
    assert [run_kernel_program(tmp_path, value) for value in (1, 1, 2)] == [(2, 1), (2, 0), (4, 1)]


def test_kernels_run_without_writable_cache_directory(tmp_path):
    blocked = tmp_path / "__pycache__"
    blocked.write_text("a file, so the directory cannot be created", encoding="utf-8")
    cache_variables = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"), str(blocked))
    assert run_kernel_program(tmp_path, 3, **cache_variables) == (6, 1)


def test_compiled_and_cached_kernels_give_identical_results(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    (script := tmp_path / "script.py").write_text(VECTOR_KERNEL_SCRIPT, encoding="utf-8")
    compiled, cached = (
        subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert "Compiling" in compiled.stderr and "Compiling" not in cached.stderr
    assert compiled.stdout.split() == cached.stdout.split()


def test_other_input_layouts_compile_no_kernel_again():
    X = np.random.default_rng(0).normal(size=(900, 4)) + 5 * (np.arange(900) // 300 % 2)[:, None]
    y = X[:, 0] > X[:, 1]
    PoolClassifier().prequential(X, y)
    modules = [module for name, module in sys.modules.items() if name.startswith("ocl_recur.")]
    kernels = {value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)}
    signature_counts = {kernel: len(kernel.signatures) for kernel in kernels if kernel.signatures}
    read_only = np.frombuffer(X.tobytes()).reshape(X.shape)
    frame = pd.DataFrame(X).assign(town=np.where(y, "north", "south"))
    for inputs in (read_only, np.asfortranarray(X), X.astype(np.float32), frame, frame.to_dict("records")):
        model = PoolClassifier()
        model.prequential(inputs[:300], y[:300], w=np.broadcast_to(2.0, 300))
        model.prequential(inputs[300:], y[300:], delay=5)
        model = pickle.loads(pickle.dumps(model))
        model.predict_many(inputs[:1]), model.predict_many(inputs), model.learn_many(inputs[:99], y[:99])
    assert {kernel.__name__ for kernel, count in signature_counts.items() if len(kernel.signatures) > count} == set()
