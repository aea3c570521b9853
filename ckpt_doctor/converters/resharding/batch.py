"""How to keep the global batch on another number of GPUs.

No checkpoint stores a position in the data: a loop derives it from the step and the new settings, and says nothing.
"""

from dataclasses import dataclass
from fractions import Fraction
from math import isqrt

from ckpt_doctor.converters.resharding.config import Config
from ckpt_doctor.core.values.numbers import as_count

GLOBAL, MICRO, ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_LARGEST = 1 << 32


@dataclass(frozen=True)
class Batch:
    """What the resumed run has to set to see the same samples in each step."""

    global_size: int
    saved_micro_size: int
    micro_size: int | None
    """Per GPU. It is the saved one unless no whole accumulation fits that, and None if no size fits at all."""
    accumulation: int | None
    """`gradient_accumulation_steps`, to go with `micro_size`."""
    fitting_world_sizes: list[int]
    """The numbers of GPUs at which the saved micro-batch fits."""

    @property
    def settings(self) -> dict[str, int | None]:
        """For the config in the new files, from which a further reshard learns the global batch."""
        return {
            GLOBAL: self.global_size,
            MICRO: self.micro_size or self.saved_micro_size,
            ACCUMULATION: self.accumulation,
        }


def keep_batch(
    config: Config, saved_replicas: int, replicas: int, *, gpus_per_replica: int, multiple_of: int
) -> Batch | None:
    """None if the config does not give the batch. The replicas of a run must be a `multiple_of` some number."""
    total, micro, accumulation = (_size(config, key) for key in (GLOBAL, MICRO, ACCUMULATION))
    if micro is None:
        micro = total and total // (saved_replicas * (accumulation or 1))
    if not micro:
        return None
    if total is not None and accumulation is None:
        micro_batches = total // micro
    else:
        micro_batches = (accumulation or 1) * saved_replicas
    fitting = [count * gpus_per_replica for count in _divisors(micro_batches) if count % multiple_of == 0]
    per_replica = Fraction(micro * micro_batches, replicas)
    total = total or micro * micro_batches
    if per_replica.denominator != 1 or not per_replica:
        return Batch(total, micro, None, None, fitting)
    # A larger micro-batch might not fit in memory.
    new_micro = max(size for size in _divisors(int(per_replica)) if size <= micro)
    return Batch(total, micro, new_micro, int(per_replica) // new_micro, fitting)


def _size(config: Config, key: str) -> int | None:
    size = as_count(config.get(key))
    return size if size and size < _LARGEST else None


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(min(number, _LARGEST)) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
