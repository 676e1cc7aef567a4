"""Parallel execution of jobs on Dask workers. No other module imports Dask."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ocl_recur.core.extras import get_install_command

if TYPE_CHECKING:
    from distributed import Client

LOOPBACK_ADDRESS = "127.0.0.1"


def require_dask() -> None:
    if find_spec("distributed") is None or find_spec("cryptography") is None:
        raise ImportError(f"a sweep requires Dask: {get_install_command('sweep')}")


@contextmanager
def connect_client(worker_count: int, scheduler_address: str | None) -> Iterator["Client"]:
    """Yield a client of the cluster at `scheduler_address`, or of `worker_count` local workers bound to loopback."""
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        cluster = scheduler_address or stack.enter_context(
            LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                host=LOOPBACK_ADDRESS,
                security=True,  # mutual TLS with temporary keys, or any local user could run code on the workers
                # The dashboards ignore `host`, and listen on all interfaces by default.
                dashboard_address=f"{LOOPBACK_ADDRESS}:0",
                worker_dashboard_address=f"{LOOPBACK_ADDRESS}:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,  # a worker over its limit would pause, and it has no data to spill to disk
                silence_logs=logging.CRITICAL,
            )
        )
        yield stack.enter_context(Client(cluster, set_as_default=False))


def map_jobs[Outcome, Key](
    function: Callable[[Any], Outcome], jobs: Mapping[Key, Any], worker_count: int | None, scheduler_address: str | None
) -> Iterator[tuple[Key, Outcome | str]]:
    """Apply `function` to each job, and yield `(key, result)` in order of completion.

    For a failed job, the result is a one-line error message.
    """
    if not jobs:
        return
    from dask.system import CPU_COUNT
    from distributed import KilledWorker, as_completed

    with connect_client(min(worker_count or CPU_COUNT, len(jobs)), scheduler_address) as client:
        key_batches = [list(jobs)]
        for keys in key_batches:
            futures = client.map(_run_job, [jobs[key] for key in keys], function=function, pure=False)
            pending_keys = dict(zip(futures, keys, strict=True))
            for future in as_completed(futures, loop=client.loop):
                key = pending_keys.pop(future)
                if future.status == "cancelled":
                    raise ConnectionError("lost the connection to the scheduler; rerun to compute the missing cells")
                if not isinstance(error := future.exception(), KilledWorker):
                    yield key, future.result() if error is None else _format_error(error)
                elif len(keys) > 1:
                    # Dask also fails jobs that were only queued on the dead worker, so retry each one separately.
                    key_batches.append([key])
                else:
                    yield key, "the worker died on every attempt, possibly out of memory"
                future.release()


def _run_job[Outcome](job: Any, function: Callable[[Any], Outcome]) -> Outcome | str:
    try:
        return function(job)
    except (Exception, SystemExit) as error:  # returned as text, since a user-defined exception may not unpickle
        return _format_error(error)


def _format_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
