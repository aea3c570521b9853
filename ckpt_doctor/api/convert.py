"""`convert`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.converters.execution import execute
from ckpt_doctor.converters.options import (
    ConvertOptions,
    parse_output,
    parse_selection,
    parse_shard_size,
    require_jobs,
)
from ckpt_doctor.converters.planners.registry import make_plan
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.text import Strings
from ckpt_doctor.loaders.discovery.survey import PathLike, as_paths
from ckpt_doctor.loaders.layouts.checkpoint import WeightChoice
from ckpt_doctor.loaders.layouts.weights import count_parameters


@dataclass(frozen=True)
class ConvertResult:
    schema_version: int
    path: str
    source: str
    dry_run: bool
    files: list[str]
    tensors: int
    parameters: int
    bytes: int
    unchecked_bytes: int | None
    """Bytes that no CRC vouched for. None in a dry run."""
    left_out: list[str]
    changes: list[str]
    notes: list[str]
    findings: list[Finding]


def convert(
    paths: PathLike | Sequence[PathLike] = ".",
    to: str = "safetensors",
    output: PathLike | None = None,
    *,
    dtype: str = "keep",
    max_shard_size: int | str | None = None,
    key: str | None = None,
    strip_prefix: Strings = (),
    rename: Strings | Mapping[str, str] = (),
    include: Strings = (),
    exclude: Strings = (),
    trainable_only: bool = False,
    tag: str | None = None,
    weights: str = "auto",
    tied: str = "copy",
    with_state: bool = False,
    config: PathLike | None = None,
    best: bool = False,
    restore_objects: bool = False,
    merge_into: PathLike | None = None,
    torch: str | None = None,
    allow_lossy: bool = False,
    dry_run: bool = False,
    force: bool = False,
    jobs: int | None = None,
    dask: str | None = None,
    limits: Mapping[str, int] | None = None,
    progress: Progress | None = None,
) -> ConvertResult:
    """Write a checkpoint's weights as safetensors, as a folder for `from_pretrained`, or as a plain torch file.

    Raises `CheckpointError`, and then leaves nothing behind.

    >>> convert("out/checkpoint-500", to="safetensors", output="model", dtype="bf16").files
    ['model.safetensors', 'config.json', 'trainer_state.json', 'training_args.json']
    """
    require_jobs(jobs)
    if merge_into is not None and to == "safetensors":
        to = "hf"
    options = ConvertOptions(
        paths=as_paths(paths),
        to=to,
        output=parse_output(output),
        choice=WeightChoice(key, tag, weights),
        selection=parse_selection(dtype, strip_prefix, rename, include, exclude, trainable_only, tied),
        max_shard_size=parse_shard_size(max_shard_size),
        with_state=with_state,
        torch=torch,
        config=None if config is None else os.fspath(config),
        best=best,
        restore_objects=restore_objects,
        merge_into=None if merge_into is None else os.fspath(merge_into),
    )
    with applying(limits):
        plan = make_plan(options)
        outcome = execute(
            plan, dry_run=dry_run, force=force, allow_lossy=allow_lossy, jobs=jobs, dask=dask, progress=progress
        )
    return ConvertResult(
        schema_version=SCHEMA_VERSION,
        path=str(plan.destination.path),
        source=plan.source,
        dry_run=bool(dry_run),
        files=[file.name for file in plan.outputs],
        tensors=len(plan.tensors),
        parameters=count_parameters(dict(plan.tensors)),
        bytes=plan.size,
        unchecked_bytes=outcome.unchecked_bytes,
        left_out=list(plan.left_out),
        changes=list(plan.changes),
        notes=outcome.remarks,
        findings=outcome.findings,
    )
