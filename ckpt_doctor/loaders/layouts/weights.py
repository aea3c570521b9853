"""A set of named tensors, or the reason why there is none."""

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor


class Reason(Enum):
    NONE = auto()
    """It holds no weights, or none where they were asked for."""
    SEVERAL = auto()
    """It holds several sets, and the user has to choose."""
    LOST = auto()
    """The files that held them are gone, though another copy may lie beside it."""
    NOT_MERGED = auto()
    """Its layout is one whose parts we do not join."""


class NoWeights(NamedTuple):
    """Why an intact checkpoint gives no weights. `finding` is the refusal for whoever needs them."""

    reason: Reason
    finding: Finding

    @classmethod
    def at(cls, path: str, message: str, help: str) -> "NoWeights":
        """The plain case: there are none."""
        return cls(Reason.NONE, error(Code.NO_WEIGHTS, path, message, help))


@dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """Tensors under their state_dict names, and how they were found."""

    tensors: Mapping[str, AnyTensor] = field(default_factory=dict)
    key: str = ""
    """Where in the tree they sit."""
    trainable: Set[str] | None = None
    """None where the checkpoint does not record it."""
    left_out: Sequence[str] = ()
    """What else the tree holds."""
    remarks: Sequence[str] = ()
    no_weights: NoWeights | None = None

    def under(self, key: str, path: str) -> "Weights":
        """Those below a dotted prefix, with the prefix taken off their names. `path` is for messages."""
        if not key:
            return self
        prefix = f"{key}."
        tensors = {name.removeprefix(prefix): each for name, each in self.tensors.items() if name.startswith(prefix)}
        left_out = [*self.left_out, *(name for name in self.tensors if not name.startswith(prefix))]
        narrowed = replace(self, tensors=tensors, left_out=left_out)
        if self.trainable is not None:
            narrowed = replace(narrowed, trainable={name for name in tensors if prefix + name in self.trainable})
        if tensors:
            return narrowed
        help = Help("see what it holds", command("show", path))
        return replace(narrowed, no_weights=NoWeights.at(path, f"it holds no weights under {key}", help))


def count_parameters(weights: Mapping[str, AnyTensor]) -> int:
    """The number of values in all tensors. A tied tensor counts once."""
    aliases = find_aliases(weights)
    return sum(tensor.numel for name, tensor in weights.items() if name not in aliases)


def find_aliases(weights: Mapping[str, AnyTensor]) -> dict[str, str]:
    """Each later name of a tied tensor, with its first name."""
    first_names: dict[Hashable, str] = {}
    aliases = {}
    for name, tensor in weights.items():
        if isinstance(tensor, Tensor) and 0 not in tensor.shape:
            first = first_names.setdefault(tensor.identity, name)
            if first != name:
                aliases[name] = first
    return aliases
