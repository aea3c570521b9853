"""Running functions on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.help import Help

T = TypeVar("T")
R = TypeVar("R")
_WORKER_WAIT_SECONDS = 600


def run_on_cluster(address: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Results as they come. The scheduler runs an item again elsewhere when its worker dies."""
    try:
        import distributed
    except ImportError:
        help = Help("in a clone of ckpt-doctor, add the cluster extra", "pip install '.[cluster]'")
        raise refusal(Code.MISSING_PACKAGE, address, "--dask needs Dask, which is not installed", help) from None
    help = Help("check that the scheduler is running, and that its workers have this release of ckpt-doctor")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as failure:
        raise refusal(Code.CLUSTER_FAILURE, address, f"the scheduler cannot be reached: {failure}", help) from failure
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
            # A closure hides the item from Dask, which would search its millions of tuples for keys.
            futures = [client.submit(lambda item=item: work(item), pure=False) for item in items]
            for future in distributed.as_completed(futures, loop=client.loop):
                yield future.result()
        except (distributed.KilledWorker, distributed.CancelledError, TimeoutError, ImportError) as failure:
            raise refusal(Code.CLUSTER_FAILURE, address, f"the workers failed: {failure}", help) from failure
