"""Stage 3: each parameter is cut by itself, and a rank's shares lie end to end in sub-groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckpt_doctor.converters.resharding.groups import Parameter, padding
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.operations import Span, concatenate, narrow, reshape, splice, zeros
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.loaders.layouts.deepspeed.partitions import ceil_div


@dataclass(frozen=True, repr=False)
class SubGroup:
    parameters: list[Parameter]
    ranks: int

    @cached_property
    def _shares(self) -> list[int]:
        return [ceil_div(parameter.master.numel, self.ranks) for parameter in self.parameters]

    def cut(self, key: str, rank: int) -> Tensor:
        """A rank's partition of the masters, or of one moment."""
        return splice(self.parameters[0].tensors[key], (sum(self._shares),), lambda: self._spans(key, rank))

    def _spans(self, key: str, rank: int) -> Iterator[Span]:
        for parameter, share in zip(self.parameters, self._shares, strict=True):
            tensor = parameter.tensors[key]
            start, stop = _bounds(tensor.numel, share, rank)
            yield Span(tensor, start, stop)
            if stop - start < share:
                yield padding(tensor, share - (stop - start))


def _bounds(numel: int, share: int, rank: int) -> tuple[int, int]:
    return min(rank * share, numel), min((rank + 1) * share, numel)


def form_sub_groups(
    parameters: Sequence[Parameter], held_in: Mapping[str, DType], ranks: int, size: float
) -> list[SubGroup]:
    """Split a group as DeepSpeed does: by the dtype that the run holds each parameter in, and then by size."""
    by_dtype: dict[str, list[Parameter]] = {}
    for parameter in parameters:
        by_dtype.setdefault(held_in[parameter.name].name, []).append(parameter)
    sub_groups = []
    for _, alike in sorted(by_dtype.items()):
        members: list[Parameter] = []
        filled = 0
        for parameter in alike:
            members.append(parameter)
            filled += ceil_div(parameter.master.numel, ranks)
            if filled >= size or parameter is alike[-1]:
                sub_groups.append(SubGroup(members, ranks))
                members, filled = [], 0
    return sub_groups


def share_of(frozen: Tensor, rank: int, ranks: int) -> Tensor:
    """A rank's share of a frozen parameter, which may be strided in the file that it comes from."""
    share = ceil_div(frozen.numel, ranks)
    start, stop = _bounds(frozen.numel, share, rank)
    own = narrow(reshape(frozen, (frozen.numel,)), 0, start, stop - start)
    return own if own.numel == share else concatenate([own, zeros(frozen.dtype, (share - own.numel,))])
