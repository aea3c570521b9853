"""A ZeRO save of Trainer as the checkpoint that Trainer writes on one GPU, without DeepSpeed."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ckpt_doctor.converters.resharding.beside import Beside
from ckpt_doctor.converters.resharding.config import KEEP_THE_STAGE, cannot_reshard
from ckpt_doctor.converters.resharding.groups import Group, Parameter, wrapped_state_dict
from ckpt_doctor.converters.resharding.module import read_module
from ckpt_doctor.converters.resharding.optimizers import STEP
from ckpt_doctor.converters.resharding.saved_run import SavedRun
from ckpt_doctor.converters.resharding.schedules import for_two_groups
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.torch.objects import PickledTree
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.dtypes import FLOAT16
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.frameworks.libraries.adapters import find_adapter
from ckpt_doctor.frameworks.loops.trainer import TRAINER
from ckpt_doctor.frameworks.trainer.folder import LONE_RNG_FILE, RNG_FILE, SCHEDULER
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.names import TRAINER_OPTIMIZER

_NO_DECAY = regex(r"bias|layernorm|rmsnorm|(?:^|[._])norm(?:$|\.)", re.IGNORECASE)
"""The names that Trainer exempts from weight decay. It also exempts `nn.LayerNorm`, which no name gives away."""
_DEEPSPEEDS_SCRIPTS = (names.ZERO_SCRIPT, "zero_to_torch.py")


def plain_files(run: SavedRun, beside: Beside) -> list[OutputFile]:
    if beside.loop is not TRAINER:
        reason = "--stage 0 writes a checkpoint for the Trainer of transformers, and Trainer did not save this one"
        raise cannot_reshard(run.path, reason)
    [part] = run.parts
    if run.stage == 3:
        read_module(run, part, excludes_frozen=beside.is_peft).require_unsorted(part.groups)
    groups = _trainers_groups(run, part.groups)
    weights = _weights_file(run, beside)
    written = [weights, _optimizer_file(run, groups), _scheduler_file(run, beside, len(groups) > len(part.groups))]
    written += _random_state(beside)
    if run.training_dtype == FLOAT16:
        beside.remarks.append("Trainer's own gradient scaler starts afresh, and finds the fp16 loss scale again")
    if run.config.get("optimizer") is not None:
        beside.remarks.append("the DeepSpeed config chose the optimizer, so set Trainer's optim to one of that kind")
    replaced = [name for name in beside.sources if _is_older_form(name, weights.name)]
    return written + beside.outputs(1, without=[*(file.name for file in written), *replaced, *_DEEPSPEEDS_SCRIPTS])


def _is_older_form(name: str, weights: str) -> bool:
    """Whether a file holds the 16-bit weights that the masters in `weights` replace."""
    folder, _, base = name.rpartition("/")
    return folder == weights.rpartition("/")[0] and names.is_of_model_file(base)


def _weights_file(run: SavedRun, beside: Beside) -> OutputFile:
    checkpoint = run.checkpoint
    if not beside.is_peft:
        return SafetensorsFile("model.safetensors", _dense(run, checkpoint.weights))
    adapter = find_adapter(checkpoint, beside.files)
    if adapter is None:
        raise cannot_reshard(run.path, "its PEFT method saves something else than the weights that it trains")
    adapter.require_whole()
    # PEFT keeps an adapter that is not called `default` in a subfolder.
    folder = checkpoint.model_folders[0]
    prefix = "" if folder is beside.folder else f"{folder.name}/"
    return SafetensorsFile(f"{prefix}adapter_model.safetensors", _dense(run, adapter.tensors(checkpoint.weights)))


def _dense(run: SavedRun, weights: Mapping[str, AnyTensor]) -> dict[str, Tensor]:
    dense = {name: each for name, each in weights.items() if isinstance(each, Tensor) and each.dtype.safetensors}
    if others := [name for name in weights if name not in dense]:
        reason = f"it has weights that were not saved, or that safetensors cannot hold: {listed(fold_numbers(others))}"
        raise cannot_reshard(run.path, reason, KEEP_THE_STAGE)
    return dense


def _trainers_groups(run: SavedRun, groups: list[Group]) -> list[Group]:
    """Trainer makes two groups, with weight decay and without, even if one is empty. DeepSpeed may have had one."""
    if len(groups) != 1:
        return groups
    [group] = groups
    exempt = [each for each in group.parameters if _NO_DECAY.search(each.name)]
    decayed = [each for each in group.parameters if not _NO_DECAY.search(each.name)]
    undecided = [each.name for each in decayed if len(each.master.shape) == 1 and ".lora_" not in each.name]
    if run.config.get("optimizer") is not None:
        if undecided:
            reason = (
                "the DeepSpeed config made one optimizer group, and the names do not tell whether Trainer exempts "
                f"these from weight decay: {listed(fold_numbers(undecided))}"
            )
            raise cannot_reshard(run.path, reason, "keep DeepSpeed: --world-size 1 works at the saved stage")
        return [_holding(group, decayed), _holding(group, exempt)]
    # Trainer made the optimizer, and DeepSpeed dropped the group that was empty.
    if len(undecided) == len(decayed) and not group.settings.get("weight_decay"):
        return [_holding(group, []), group]
    if not exempt:
        return [group, replace(_holding(group, []), settings=group.settings | {"weight_decay": 0.0})]
    return groups  # The script brought an optimizer of its own.


def _holding(group: Group, parameters: list[Parameter]) -> Group:
    return replace(group, copies=[parameters])


def _optimizer_file(run: SavedRun, groups: list[Group]) -> OutputFile:
    saved = run.parts[0].ranks[0]
    if any("exp_avg_sq" in group.state.entries and STEP not in group.state.entries for group in groups):
        raise cannot_reshard(run.path, "its Adam keeps no step in its state, which torch's own needs", KEEP_THE_STAGE)
    states = [group.new_state(each.tensors.__getitem__) for group in groups for each in group.parameters]
    root = wrapped_state_dict(saved.wrapped, states, [(group, len(group.parameters)) for group in groups])
    return PickledTree.exactly(root, saved.file.path).file(TRAINER_OPTIMIZER)


def _scheduler_file(run: SavedRun, beside: Beside, has_new_group: bool) -> OutputFile:
    """Without this file Trainer ignores optimizer.pt in silence. DeepSpeed has the state if it made the optimizer."""
    state = beside.root(SCHEDULER) if SCHEDULER in beside.sources else run.topology.model.entries.get("lr_scheduler")
    if not isinstance(state, dict):
        raise cannot_reshard(run.path, "it has no scheduler, without which Trainer ignores the optimizer's state")
    if "last_batch_iteration" in state:
        raise cannot_reshard(run.path, "its scheduler is DeepSpeed's own, which Trainer alone lacks", KEEP_THE_STAGE)
    if SCHEDULER in beside.sources and not has_new_group:
        return beside.copy(SCHEDULER, beside.sources[SCHEDULER])
    return PickledTree.exactly(for_two_groups(state) if has_new_group else state, run.path).file(SCHEDULER)


def _random_state(beside: Beside) -> list[OutputFile]:
    """Rank 0's file anew, if it has a list with a state for each GPU. A lone process wants just its own."""
    name = next(filter(RNG_FILE.fullmatch, beside.sources), None)
    state: Value = beside.root(name) if name else None
    if name is None or not isinstance(state, dict):
        return []
    firsts = {device: each[0] for device, each in state.items() if _are_device_states(each)}
    return [PickledTree.exactly(state | firsts, beside.sources[name].path).file(LONE_RNG_FILE)] if firsts else []


def _are_device_states(value: Value) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, Tensor) for each in value)
