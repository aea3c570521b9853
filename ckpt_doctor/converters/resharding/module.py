"""The model file's `module` and frozen parameters, as each stage keeps them."""

from dataclasses import dataclass

from ckpt_doctor.converters.resharding.config import KEEP_THE_STAGE, cannot_reshard
from ckpt_doctor.converters.resharding.groups import Group, Parameter
from ckpt_doctor.converters.resharding.saved_run import ModelPart, SavedRun
from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.core.values.tree import Ordered, Value
from ckpt_doctor.loaders.layouts.deepspeed.ranks import merge_frozen
from ckpt_doctor.loaders.layouts.deepspeed.ties import stored_names

_EXTRA_STATE = "_extra_state"


@dataclass(frozen=True, repr=False)
class Module:
    """A module's state_dict, sorted into parameters and the rest."""

    run: SavedRun
    saved: dict[Value, Value]
    trained: dict[str, Parameter]
    frozen: dict[str, Tensor] | None
    """Whole. None if the save does not list them, as after `exclude_frozen_parameters`."""
    owners: dict[str, str]
    """For each name in the state_dict of a trained or frozen parameter, the name that the optimizer knows it by."""
    unlisted: list[str]
    """The other parameters in the state_dict: those of no optimizer group, and second names of excluded ones."""

    def held_in(self) -> dict[str, DType]:
        """The dtype in which stage 3 holds each trained and frozen parameter."""
        dtypes = dict.fromkeys(self.trained, self.run.training_dtype)
        dtypes |= {name: tensor.dtype for name, tensor in (self.frozen or {}).items()}
        return dtypes | {name: self.saved[alias].dtype for alias, name in self.owners.items()}

    def require_unsorted(self, groups: list[Group]) -> None:
        """Refuse to leave stage 3 where it has sorted a group by dtype, which loses the optimizer's order."""
        held_in = self.held_in()
        for group in groups:
            if len({held_in[parameter.name] for parameter in group.parameters}) > 1:
                reason = "stage 3 has sorted an optimizer group by dtype, so the order that other stages need is lost"
                raise cannot_reshard(self.run.path, reason, KEEP_THE_STAGE)

    def with_placeholders(self) -> dict[Value, Value]:
        """The state_dict of stage 3, where a parameter is an empty tensor that all its names share."""
        if self.run.stage == 3:
            return self.saved
        self._require_no_loss("stage 3 would not save or load")
        placeholders = {name: _placeholder(dtype) for name, dtype in self.held_in().items()}
        replaced = {alias: placeholders[name] for alias, name in self.owners.items()}
        return self._replacing(replaced | {name: _placeholder(self.saved[name].dtype) for name in self.unlisted})

    def with_weights(self) -> dict[Value, Value]:
        """The state_dict of stages 1 and 2. They load it as it is, so each master is rounded as a step rounds it."""
        if self.run.stage < 3:
            return self.saved
        self._require_no_loss("stage 3 did not save")
        whole = {name: parameter.master.cast(self.run.training_dtype) for name, parameter in self.trained.items()}
        whole |= self.frozen or {}
        module = self._replacing({alias: whole[name] for alias, name in self.owners.items()})
        for name in self.unlisted:
            del module[name]
        return module

    def _require_no_loss(self, what_stage_3_does: str) -> None:
        lost = [name for name in self.unlisted if self.run.stage == 3 or self.saved[name].numel]
        if lost and self.frozen is not None:
            names = listed(fold_numbers(lost))
            reason = f"it has parameters that are neither frozen nor optimized, which {what_stage_3_does}: {names}"
            raise cannot_reshard(self.run.path, reason, KEEP_THE_STAGE)

    def _replacing(self, tensors: dict[str, Tensor]) -> Ordered:
        module = Ordered(self.saved | tensors)
        module.attributes = self.saved.attributes if isinstance(self.saved, Ordered) else None
        return module


def _placeholder(dtype: DType) -> Tensor:
    return Tensor(dtype, (0,), [], dtype)


def read_module(run: SavedRun, part: ModelPart, *, excludes_frozen: bool) -> Module:
    """`excludes_frozen` says that the training loop leaves frozen parameters out, which stage 1 does not record."""
    model, saved = part.model, part.model.entries["module"]
    if not isinstance(saved, dict):
        raise corrupt(model.file.path, "its module is no state_dict")
    tensors = {name: each for name, each in saved.items() if isinstance(name, str) and isinstance(each, AnyTensor)}
    trained = {parameter.name: parameter for group in part.groups for parameter in group.parameters}
    not_frozen = stored_names(model, tensors, [*model.buffers, *trained], run.stage)
    others = {
        name: each for name, each in tensors.items() if name not in not_frozen and not name.endswith(_EXTRA_STATE)
    }
    frozen = None
    if run.stage == 3:
        frozen = None if model.excludes_frozen else merge_frozen(run.topology.tag, model, part.mp)
    elif model.frozen is not None:
        frozen = _dense(run, {name: model.fragments.get(name, tensors.get(name)) for name in model.frozen})
    elif not (excludes_frozen or (run.stage == 2 and model.excludes_frozen)):
        frozen = _first_names(_dense(run, others)) or None  # With none, they may have been excluded.
    owners = stored_names(model, tensors, [*trained, *(frozen or ())], run.stage)
    return Module(run, saved, trained, frozen, owners, [name for name in others if name not in owners])


def _dense(run: SavedRun, tensors: dict[str, Value]) -> dict[str, Tensor]:
    if special := [name for name, each in tensors.items() if not isinstance(each, Tensor) or each.subclass]:
        reason = f"it has frozen parameters that are no plain tensors: {listed(fold_numbers(special))}"
        raise cannot_reshard(run.path, reason, KEEP_THE_STAGE)
    return tensors


def _first_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor once, under the first of its names."""
    firsts: dict[object, str] = {}
    for name, tensor in tensors.items():
        firsts.setdefault(tensor.identity if tensor.numel else name, name)
    return {name: tensors[name] for name in firsts.values()}
