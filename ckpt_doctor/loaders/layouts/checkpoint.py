"""One set of weights, from however many files."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.file import File


@dataclass(frozen=True)
class WeightChoice:
    """Which weights are wanted, where a path holds several."""

    key: str | None = None
    tag: str | None = None
    weights: str = "auto"


@dataclass(eq=False, repr=False)
class Checkpoint:
    path: str
    kind: str
    title: str
    """The kind in words, such as `DeepSpeed ZeRO-3, 8 ranks`."""
    files: list[File] = field(default_factory=list)
    model_folders: list[Folder] = field(default_factory=list)
    """The enclosing checkpoint folder, one per node, where its config and Trainer's files lie. May be empty."""
    weights: dict[str, AnyTensor] = field(default_factory=dict)
    trainable: set[str] | None = None
    """None where the checkpoint does not record it."""
    step: int | None = None
    training_dtype: DType | None = None
    state: Value = None
    """The whole tree that the weights were found in, for the layouts that have one."""
    key: str = ""
    """Where in `state` the weights sit."""
    left_out: list[str] = field(default_factory=list)
    """What else `state` holds."""
    remarks: list[str] = field(default_factory=list)
    """Choices made for the user, which a summary must tell."""
    faults: list[Finding] = field(default_factory=list)
    """Why the weights cannot be had or trusted. With any of these, `weights` may be partial or wrong."""
    findings: list[Finding] = field(default_factory=list)
    """What else is wrong. The files have findings of their own."""
    undecided: Finding | None = None
    """Why an intact checkpoint has no `weights`: it holds none, several sets, or a layout that we do not merge."""

    def require_weights(self) -> None:
        if reason := self.faults[0] if self.faults else self.undecided:
            raise CheckpointError(reason)

    def record_failure(self, reason: Finding) -> None:
        """A layout that we do not merge stops a conversion, but for a scan it is only a warning."""
        if reason.code == Code.UNSUPPORTED_LAYOUT:
            self.weights, self.undecided = {}, reason
            self.findings.append(replace(reason, severity=Severity.WARNING))
        else:
            self.faults.append(reason)

    def narrow_to(self, key: str) -> None:
        """Keep the weights under a dotted prefix, and take it off their names."""
        if not key:
            return
        every, prefix = self.weights, f"{key}."
        self.weights = {name.removeprefix(prefix): tensor for name, tensor in every.items() if name.startswith(prefix)}
        self.left_out += [name for name in every if not name.startswith(prefix)]
        if self.trainable is not None:
            self.trainable = {name for name in self.weights if prefix + name in self.trainable}
        if not self.weights:
            help = Help("see what it holds", command("show", self.path))
            self.undecided = error(Code.NO_WEIGHTS, self.path, f"it holds no weights under {key}", help)

    def paths_of_weights(self) -> set[str]:
        tensors = (tensor for tensor in self.weights.values() if isinstance(tensor, Tensor))
        return {piece.storage.source.path for tensor in tensors for piece in tensor.pieces}

    @property
    def aliases(self) -> dict[str, str]:
        return find_aliases(self.weights)

    @property
    def parameters(self) -> int:
        return count_parameters(self.weights)


def count_parameters(weights: dict[str, AnyTensor]) -> int:
    """A tied tensor counts once."""
    aliases = find_aliases(weights)
    return sum(tensor.numel for name, tensor in weights.items() if name not in aliases)


def find_aliases(weights: dict[str, AnyTensor] | dict[str, Tensor]) -> dict[str, str]:
    """Each later name of a tied tensor, with its first name."""
    first: dict[Hashable, str] = {}
    return {
        name: original
        for name, tensor in weights.items()
        if isinstance(tensor, Tensor)
        and 0 not in tensor.shape
        and (original := first.setdefault(tensor.identity, name)) != name
    }
