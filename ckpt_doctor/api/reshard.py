"""`reshard`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.converters.execution import execute
from ckpt_doctor.converters.options import parse_output, require_jobs
from ckpt_doctor.converters.planners.reshard import ReshardOptions, plan_reshard
from ckpt_doctor.converters.resharding.batch import Batch
from ckpt_doctor.core.findings import Finding, misuse
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.loaders.discovery.survey import PathLike, as_paths


@dataclass(frozen=True)
class ReshardResult:
    schema_version: int
    path: str
    source: str
    dry_run: bool
    loop: str
    """Who resumes it: `deepspeed`, `trainer` or `accelerate`."""
    step: int | None
    world_size: int
    stage: int
    saved_world_size: int
    saved_stage: int
    gradient_accumulation_steps: int | None
    """What keeps the global batch with the saved micro-batch. None if no whole number does, or nothing tells."""
    batch: Batch | None
    """None if the save does not record its batch size."""
    config_edits: list[str]
    files: list[str]
    bytes: int
    left_out: list[str]
    notes: list[str]
    findings: list[Finding]


def reshard(
    paths: PathLike | Sequence[PathLike],
    world_size: int,
    output: PathLike,
    *,
    stage: int | None = None,
    tag: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    jobs: int | None = None,
    dask: str | None = None,
    limits: Mapping[str, int] | None = None,
    progress: Progress | None = None,
) -> ReshardResult:
    """Write a DeepSpeed checkpoint anew, to be resumed on `world_size` GPUs in all or at another ZeRO stage.

    Raises `CheckpointError`, and then leaves nothing behind.

    >>> reshard("out/checkpoint-500", world_size=6, output="six/checkpoint-500").gradient_accumulation_steps
    8
    """
    require_jobs(jobs)
    folder = parse_output(output)
    if folder is None:
        raise misuse("-o", "it is missing", "give the folder to write")
    options = ReshardOptions(as_paths(paths), folder, world_size, stage, tag)
    with applying(limits):
        resharding = plan_reshard(options)
        plan, run, batch = resharding.plan, resharding.run, resharding.batch
        outcome = execute(plan, dry_run=dry_run, force=force, jobs=jobs, dask=dask, progress=progress)
    keeps_micro_batch = batch is not None and batch.micro_size == batch.saved_micro_size
    return ReshardResult(
        schema_version=SCHEMA_VERSION,
        path=str(plan.destination.path),
        source=plan.source,
        dry_run=bool(dry_run),
        loop=resharding.loop,
        step=run.checkpoint.step,
        world_size=world_size,
        stage=resharding.stage,
        saved_world_size=run.world_size,
        saved_stage=run.stage,
        gradient_accumulation_steps=batch.accumulation if batch and keeps_micro_batch else None,
        batch=batch,
        config_edits=resharding.config_edits,
        files=[file.name for file in plan.outputs],
        bytes=plan.size,
        left_out=list(plan.left_out),
        notes=outcome.remarks,
        findings=outcome.findings,
    )
