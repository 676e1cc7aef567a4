"""Single-threaded BLAS. Multithreading changes the rounding of matrix products, and is slower on a loaded machine."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

MIN_THREADED_MULTIPLICATIONS = 2**18  # OpenBLAS computes smaller products on one thread
_NULL_CONTEXT = nullcontext()


@cache
def _get_blas_controllers() -> list:
    import scipy.linalg  # noqa: F401  (numba uses SciPy's BLAS, and threadpoolctl finds only loaded libraries)

    return ThreadpoolController().select(user_api="blas").lib_controllers


class _SingleThreadContext:
    def __enter__(self) -> None:
        self.saved_thread_counts = [
            (library, count) for library in _get_blas_controllers() if (count := library.get_num_threads()) != 1
        ]
        for library, _ in self.saved_thread_counts:
            library.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        for library, count in self.saved_thread_counts:
            library.set_num_threads(count)


def limit_blas_threads(multiplication_count: int = MIN_THREADED_MULTIPLICATIONS) -> AbstractContextManager:
    """Return a context manager that limits BLAS to one thread, and restores the thread count on exit.

    It does nothing if `multiplication_count`, the size of the largest product, is too small for BLAS to parallelize.
    """
    return _NULL_CONTEXT if multiplication_count < MIN_THREADED_MULTIPLICATIONS else _SingleThreadContext()
