"""Running functions on a Dask cluster."""

import asyncio
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.help import Help

T = TypeVar("T")
R = TypeVar("R")
WORKER_WAIT_SECONDS = 600
_POLL_SECONDS = 1
_TIMEOUTS = (TimeoutError, asyncio.TimeoutError)  # One class from Python 3.11 on.
_CHECK_CLUSTER = Help("check that the scheduler is running, and that its workers have this release of ckpt-doctor")


def run_on_cluster(address: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Give the results as they come. The scheduler runs an item again elsewhere when its worker dies."""
    try:
        import distributed
    except ImportError:
        help = Help("in a clone of ckpt-doctor, add the cluster extra", "pip install '.[cluster]'")
        raise refusal(Code.MISSING_PACKAGE, address, "--dask needs Dask, which is not installed", help) from None
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as failure:
        message = f"the scheduler cannot be reached: {failure}"
        raise refusal(Code.CLUSTER_FAILURE, address, message, _CHECK_CLUSTER) from failure
    with client:
        futures = [client.submit(_sealed(partial(work, item)), pure=False) for item in items]
        finished: SimpleQueue[Any] = SimpleQueue()
        for future in futures:
            future.add_done_callback(finished.put)
        try:
            for _ in futures:
                yield _result_of(_next_finished(finished, client, address), client, address)
        except (distributed.KilledWorker, distributed.CancelledError, ImportError) as failure:
            raise refusal(Code.CLUSTER_FAILURE, address, f"the workers failed: {failure}", _CHECK_CLUSTER) from failure


def _sealed(call: Callable[[], R]) -> Callable[[], R]:
    """Wrap a call of ours in a function that Dask can unpickle without ckpt-doctor.

    A worker that cannot unpickle a task dies without a word, whereas an error inside a task comes back to us. Dask
    also does not search these bytes for keys, as it would search the call's millions of tuples.
    """
    pickled = pickle.dumps(call)

    def unseal_and_call() -> Any:
        try:
            unsealed = pickle.loads(pickled)
        except Exception as failure:  # Another release may lack any name, or give it other fields.
            raise ImportError(f"a worker lacks ckpt-doctor, or has another release of it ({failure})") from None
        return unsealed()

    return unseal_and_call


def _next_finished(finished: SimpleQueue[Any], client: Any, address: str) -> Any:
    """Wait for a future to finish, for as long as the cluster has a worker or gets one in time."""
    while True:
        try:
            return finished.get(timeout=_POLL_SECONDS)
        except Empty:
            _await_worker(client, address)


def _result_of(future: Any, client: Any, address: str) -> Any:
    """Fetch a result. It lies on its worker and is lost with it, and Dask would wait for another one for ever."""
    patience = _POLL_SECONDS
    while True:
        try:
            return future.result(timeout=patience)
        except _TIMEOUTS:
            if future.status == "error":
                raise
            _await_worker(client, address)
            patience += _POLL_SECONDS


def _await_worker(client: Any, address: str) -> None:
    try:
        client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
    except _TIMEOUTS as failure:
        message = f"the cluster has had no worker for {WORKER_WAIT_SECONDS} seconds"
        help = "start workers, with a time limit that outlasts the conversion, and run the command again"
        raise refusal(Code.CLUSTER_FAILURE, address, message, help) from failure
    except Exception as failure:  # Dask has no one type for a scheduler that went away.
        raise refusal(Code.CLUSTER_FAILURE, address, f"the scheduler was lost: {failure}", _CHECK_CLUSTER) from failure
