"""Stages 1 and 2: a group's parameters lie end to end in one buffer, which is cut into equal partitions."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from ckpt_doctor.converters.resharding.groups import Parameter, padding
from ckpt_doctor.core.tensors.operations import Span, splice
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.loaders.layouts.deepspeed.partitions import flat_share


def round_robin_order(count: int, partitions: int) -> list[int]:
    """The optimizer's indices in the order in which `round_robin_gradients` lays them out."""
    return sorted(range(count), key=lambda index: index % partitions)


def without_round_robin(saved: Sequence[Parameter], partitions: int) -> list[Parameter]:
    """Parameters that were laid out round robin, back in the optimizer's order."""
    by_index = dict(zip(round_robin_order(len(saved), partitions), saved, strict=True))
    return [by_index[index] for index in range(len(saved))]


class FlatBuffer:
    """One group's buffer. `parameters` come in the optimizer's order, and `alignment` counts items."""

    def __init__(self, parameters: Sequence[Parameter], partitions: int, round_robin: bool, alignment: int) -> None:
        self.partitions = partitions
        order = round_robin_order(len(parameters), partitions if round_robin else 1)
        self.parameters = [parameters[index] for index in order]
        """In the buffer's order, as are `gaps`."""
        self.gaps = [-parameter.master.numel % alignment for parameter in self.parameters[:-1]] + [0]
        sizes = [parameter.master.numel + gap for parameter, gap in zip(self.parameters, self.gaps, strict=True)]
        *self._starts, self.length = accumulate(sizes, initial=0)
        self.share = flat_share(self.length, partitions)
        # DeepSpeed works out `param_slice_mappings` as if there were no round robin, unless there are gaps.
        if any(self.gaps):
            starts = dict(zip(self.parameters, self._starts, strict=True))
            self._mapped = [(parameter, starts[parameter]) for parameter in parameters]
        else:
            unordered = accumulate((parameter.master.numel for parameter in parameters), initial=0)
            self._mapped = list(zip(parameters, unordered, strict=False))

    def filled(self, partition: int) -> int:
        """How many items of a partition come before the padding at the buffer's end."""
        return min(max(self.length - partition * self.share, 0), self.share)

    def cut(self, key: str, partition: int, length: int) -> Tensor:
        """The first `length` items of a partition of the masters, or of one moment."""
        begin = partition * self.share
        return splice(self.parameters[0].tensors[key], (length,), lambda: self._spans(key, begin, begin + length))

    def _spans(self, key: str, begin: int, end: int) -> Iterator[Span]:
        position = begin
        for index in range(bisect_right(self._starts, begin) - 1, len(self.parameters)):
            tensor, start = self.parameters[index].tensors[key], self._starts[index]
            if start >= end:
                break
            if position < start:
                yield padding(tensor, start - position)
                position = start
            stop = min(start + tensor.numel, end)
            if position < stop:
                yield Span(tensor, position - start, stop - start)
                position = stop
        yield padding(self.parameters[0].tensors[key], end - position)

    def fragments(self, partition: int) -> dict[str, tuple[int, int]]:
        """What `param_slice_mappings` says of a partition: each name, with its first item there and their count."""
        begin = partition * self.share
        fragments = {}
        for parameter, start in self._mapped:
            first, end = max(start - begin, 0), min(start + parameter.master.numel - begin, self.share)
            if first < end:
                fragments[parameter.name] = first, end - first
        return fragments
