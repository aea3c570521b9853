"""Plans a DeepSpeed save for another number of GPUs or another ZeRO stage."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import lcm
from pathlib import Path

from ckpt_doctor.converters.destination import Destination
from ckpt_doctor.converters.plan import CommitOrder, Plan, Stale
from ckpt_doctor.converters.resharding.batch import Batch, keep_batch
from ckpt_doctor.converters.resharding.beside import Beside, read_beside
from ckpt_doctor.converters.resharding.config import KEEP_THE_STAGE, ZERO, cannot_reshard
from ckpt_doctor.converters.resharding.plain_trainer import plain_files
from ckpt_doctor.converters.resharding.saved_run import SavedRun, read_run
from ckpt_doctor.converters.resharding.zero_files import Target, zero_files
from ckpt_doctor.converters.writers.base import OutputFile, SmallFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity, misuse, os_failure, refusal
from ckpt_doctor.core.io.sources import Source, absolute
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.dtypes import FLOAT32
from ckpt_doctor.core.text import counted
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.frameworks.loops.accelerate import RANDOM_STATES
from ckpt_doctor.frameworks.loops.trainer import TRAINER
from ckpt_doctor.frameworks.trainer.folder import RNG_FILE, SCHEDULER
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.formats.detection import FileCache

_MOST_GPUS = 1 << 17
_ENTRY_POINTS = (names.TRAINER_STATE, LATEST)
"""What makes a folder look like a checkpoint. These go first and come back last."""
_STATE_OF_A_SAVE = regex(
    "|".join([RNG_FILE.pattern, RANDOM_STATES.pattern, *map(re.escape, (names.TRAINER_OPTIMIZER, SCHEDULER))])
)


@dataclass(frozen=True)
class ReshardOptions:
    paths: list[str]
    output: Path
    world_size: int
    stage: int | None
    tag: str | None

    def __post_init__(self) -> None:
        if type(self.world_size) is not int or not 1 <= self.world_size <= _MOST_GPUS:
            raise misuse("--world-size", f"it is {self.world_size!r}", f"give a number from 1 to {_MOST_GPUS:,}")
        if self.stage is not None and (type(self.stage) is not int or not 0 <= self.stage <= 3):
            raise misuse("--stage", f"it is {self.stage!r}", "give 1, 2 or 3, or 0 for Trainer without DeepSpeed")
        if self.stage == 0 and self.world_size != 1:
            raise misuse("--stage", "stage 0 is Trainer's checkpoint for one GPU", "give --world-size 1 with it")


@dataclass(frozen=True, repr=False)
class Resharding:
    """The plan, and what the user has to know to resume from its output."""

    plan: Plan
    run: SavedRun
    stage: int
    loop: str
    batch: Batch | None
    config_edits: list[str]


def plan_reshard(options: ReshardOptions) -> Resharding:
    try:
        with collector_paused():
            return _plan(options)
    except OSError as failure:
        raise os_failure(str(failure.filename or options.output), failure) from failure


def _plan(options: ReshardOptions) -> Resharding:
    files, destination = FileCache(), Destination(options.output, is_file=False)
    run = read_run(options.paths, options.tag, files)
    stage = run.stage if options.stage is None else options.stage
    _require_same_model_parallelism(run, options.world_size, stage)
    output = os.path.realpath(absolute(str(options.output)))
    if any(Path(output).is_relative_to(folder.identity) for folder in run.checkpoint.tag_folders):
        raise refusal(Code.OUTPUT_EXISTS, str(options.output), "it lies in the input", "choose another output with -o")
    beside = read_beside(run, files, output)
    replicas, tag = options.world_size // len(run.parts), run.checkpoint.tag_folders[0].name
    batch = keep_batch(
        run.config, run.replicas, replicas, gpus_per_replica=len(run.parts), multiple_of=_expert_parallel_size(run)
    )
    if (options.world_size, stage) != (run.world_size, run.stage):
        beside.warn_of_best_checkpoint()
    if stage == 0:
        outputs = plain_files(run, beside)
    else:
        config = run.config.changed(stage, batch.settings if batch and replicas != run.replicas else {})
        outputs = list(zero_files(run, Target(stage, replicas, config, tag, beside.is_peft)))
        outputs += [*beside.in_the_tag(tag), *beside.outputs(options.world_size), SmallFile(LATEST, os.fsencode(tag))]
    plan = Plan(
        source=run.path,
        inputs=_inputs(run, beside),
        destination=destination,
        outputs=outputs,
        order=_commit_order(outputs, tag),
        left_out=list(dict.fromkeys(beside.left_out)),
        remarks=[*run.checkpoint.remarks, *beside.remarks, *_assumptions(run, beside, stage)],
        findings=[*_findings(run, beside, stage), *beside.findings],
    )
    loop = beside.loop.name if beside.loop else "deepspeed"
    return Resharding(plan, run, stage, loop, batch, _config_edits(run, stage))


def _expert_parallel_size(run: SavedRun) -> int:
    return lcm(*(len(group.copies) for part in run.parts for group in part.groups))


def _require_same_model_parallelism(run: SavedRun, world_size: int, stage: int) -> None:
    """Only the data-parallel size can change: experts, pipeline stages and slices stay as they are."""
    topology = run.topology
    if topology.is_tensor_parallel:
        kind, gpus = "tensor-parallel", len(run.parts)
    elif topology.is_pipeline:
        kind, gpus = "pipeline-parallel", len(run.parts)
    elif topology.tag.experts:
        kind, gpus = "expert-parallel (MoE)", _expert_parallel_size(run)
    else:
        return
    if world_size % gpus:
        reason = f"it is {kind} over {counted(gpus, 'GPU')}, which does not divide {world_size}"
        raise cannot_reshard(run.path, reason, f"give a multiple of {gpus} as --world-size")
    if stage != run.stage:
        raise cannot_reshard(run.path, f"it is {kind}, so its stage cannot change", KEEP_THE_STAGE)


def _inputs(run: SavedRun, beside: Beside) -> list[Source]:
    folders = [*run.checkpoint.tag_folders, *run.checkpoint.model_folders]
    own = [source for folder in folders for source in folder.files.values()]
    return [*own, *beside.sources.values()]


def _findings(run: SavedRun, beside: Beside, stage: int) -> list[Finding]:
    """The input's warnings, where they say something of the output. Only a model's own file can be partial."""
    findings = run.checkpoint.all_findings
    needless = {Code.UNSUPPORTED_LAYOUT}
    if run.topology.model.excludes_frozen and (stage or beside.is_peft):
        needless.add(Code.PARTIAL_WEIGHTS)
    return [each for each in findings if each.code not in needless and each.severity is not Severity.ERROR]


def _assumptions(run: SavedRun, beside: Beside, stage: int) -> list[str]:
    remarks = []
    if stage == 3 and not run.config.is_known:
        remarks.append("the save has only the path of its config, so sub_group_size was taken to be the default, 1e9")
    if stage == 3 and run.stage < 3 and run.training_dtype != FLOAT32 and beside.loop is TRAINER:
        remarks.append(
            'if the model keeps some modules in fp32, as gpt-oss does, set "keep_in_fp32_modules": [] under '
            '"data_types". Else stage 3 sorts them into sub-groups that this save does not have'
        )
    if stage == 3 and run.stage == 1:
        remarks.append("stage 3 loads an untrained parameter only if it is frozen, with requires_grad=False")
    return remarks


def _config_edits(run: SavedRun, stage: int) -> list[str]:
    """What the user has to change besides the batch."""
    if stage == run.stage:
        return []
    if stage == 0:
        return ["take deepspeed out of the training arguments"]
    edits = [f'set "stage": {stage} under "{ZERO}" in the DeepSpeed config']
    if stage < 3 and run.config.offloads("param"):
        edits.append('take out "offload_param", which only stage 3 has')
    kept_in_fp32 = run.config.get("data_types", "keep_in_fp32_modules")
    if stage < 3 and isinstance(kept_in_fp32, list) and kept_in_fp32:
        edits.append('take the parameters out of "keep_in_fp32_modules", since only stage 3 can keep them in fp32')
    return edits


def _commit_order(outputs: Sequence[OutputFile], tag: str) -> CommitOrder:
    written = {output.name for output in outputs}
    return CommitOrder([name for name in _ENTRY_POINTS if name in written], partial(_find_stale, tag))


def _find_stale(tag: str, folder: Path) -> Stale:
    """An earlier save in the output folder. Its further ranks or its weights would mix with the new ones."""
    present = os.listdir(folder)
    stale = [name for name in reversed(_ENTRY_POINTS) if name in present]
    if stale:  # Weights in a folder that is no save are not ours to remove.
        stale += [name for name in present if names.is_of_model_file(name)]
    stale += [name for name in present if _STATE_OF_A_SAVE.fullmatch(name)]
    if (folder / tag).is_dir():
        stale += [f"{tag}/{path.name}" for path in sorted((folder / tag).iterdir()) if not path.is_dir()]
    return Stale(before=stale)
