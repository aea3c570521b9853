"""One set of weights, from however many files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.weights import NoWeights, Reason, Weights, count_parameters, find_aliases

Self = TypeVar("Self", bound="Checkpoint")


@dataclass(frozen=True)
class WeightChoice:
    """Which weights are wanted, where a path holds several."""

    key: str | None = None
    tag: str | None = None
    weights: str = "auto"
    is_metadata_only: bool = field(default=False, compare=False)
    """Whether no values will be read, so that a remote checkpoint's parts need only be sampled."""
    is_config_given: bool = False
    """Whether the caller has a config for them, so that the one beside them does not count."""

    @property
    def prefix(self) -> str:
        """The key, for the layouts whose weights are a flat mapping already."""
        return (self.key or "").strip(".")


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """What a loader found. It never changes: whoever learns more makes a new one with the methods below."""

    path: str
    kind: str
    title: str
    """The kind in words, such as `DeepSpeed ZeRO-3, 8 ranks`."""
    files: Sequence[File] = ()
    model_folders: Sequence[Folder] = ()
    """The enclosing checkpoint folder, one per node, where its config and Trainer's files lie. May be empty."""
    weights: Mapping[str, AnyTensor] = field(default_factory=dict)
    no_weights: NoWeights | None = None
    trainable: Set[str] | None = None
    """None where the checkpoint does not record it."""
    held_dtypes: Mapping[str, DType] = field(default_factory=dict)
    """The dtype in which the run held each weight. Empty unless that can differ from the one in `weights`."""
    training_dtype: DType | None = None
    """The dtype in which the run held most of them, if it is recorded."""
    is_gathered_beside: bool = False
    """Whether the model file beside it, if there is one, is its copy in the run's own dtype."""
    step: int | None = None
    optimizer_steps: int | None = None
    """How many of the steps reached the optimizer, for a layout that records it."""
    world_size: int | None = None
    """How many processes saved it, for a layout that shows it."""
    settings: Mapping[str, Value] | None = None
    """Its trainer's own record of the architecture, such as Megatron's args. None if it has none."""
    state: Value = None
    """The whole tree that the weights were found in, for the layouts that have one."""
    padded: Set[Tensor] = frozenset()
    """Tensors in `state` with padding that was never initialised, so that a NaN in them proves nothing."""
    key: str = ""
    """Where in `state` the weights sit."""
    left_out: Sequence[str] = ()
    """What else `state` holds."""
    remarks: Sequence[str] = ()
    """Choices made for the user, which a summary must tell."""
    unconfirmed: Finding | None = None
    """Why the weights may be only part of the model, where nothing but a config can rule that out."""
    faults: Sequence[Finding] = ()
    """Why the weights cannot be had or trusted. With any of these, `weights` may be partial or wrong."""
    findings: Sequence[Finding] = ()
    """What else is wrong. The files have findings of their own."""

    def holding(self: Self, found: Weights) -> Self:
        """The same checkpoint with these weights."""
        return replace(
            self,
            weights=found.tensors,
            no_weights=found.no_weights,
            trainable=found.trainable,
            key=found.key,
            left_out=found.left_out,
            remarks=[*self.remarks, *found.remarks],
        )

    def adding(
        self: Self, *, faults: Iterable[Finding] = (), findings: Iterable[Finding] = (), remarks: Iterable[str] = ()
    ) -> Self:
        """The same checkpoint with more to say."""
        return replace(
            self,
            faults=[*self.faults, *faults],
            findings=[*self.findings, *findings],
            remarks=[*self.remarks, *remarks],
        )

    def stopped_by(self: Self, reason: Finding) -> Self:
        """The checkpoint whose loading ended here. A layout that we do not merge is no fault, only a warning."""
        if reason.code != Code.UNSUPPORTED_LAYOUT:
            return self.adding(faults=[reason])
        unmerged = replace(self, weights={}, no_weights=NoWeights(Reason.NOT_MERGED, reason))
        return unmerged.adding(findings=[replace(reason, severity=Severity.WARNING)])

    def lacks_weights(self, *reasons: Reason) -> bool:
        """Whether it has no fault, and gives no weights for one of these reasons."""
        return not self.faults and self.no_weights is not None and self.no_weights.reason in reasons

    def require_weights(self) -> None:
        """Raise unless all the weights are there and can be trusted."""
        if self.faults:
            raise CheckpointError(self.faults[0])
        if self.no_weights:
            raise CheckpointError(self.no_weights.finding)

    @property
    def all_findings(self) -> list[Finding]:
        """Its own findings, and those of its files."""
        return [*self.findings, *(finding for file in self.files for finding in file.findings)]

    @property
    def copies_of_masters(self) -> list[Tensor]:
        """The weights a second time in the run's own dtype, for a layout that stores both."""
        return []

    def moments(self) -> dict[str, Tensor]:
        """The optimizer's moments as `name.exp_avg` and so on, for a layout that keeps them outside `state`."""
        return {}

    def storages_of_weights(self) -> Iterator[Storage]:
        """The storage of every piece of every weight, with repeats."""
        for tensor in self.weights.values():
            if isinstance(tensor, Tensor):
                yield from (piece.storage for piece in tensor.pieces)

    @property
    def aliases(self) -> dict[str, str]:
        return find_aliases(self.weights)

    @property
    def parameters(self) -> int:
        return count_parameters(self.weights)
