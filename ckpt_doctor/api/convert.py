"""`convert`."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.converters.plan import ConvertOptions, Plan, make_plan
from ckpt_doctor.converters.precision import DTYPE_FLAGS
from ckpt_doctor.converters.selection import Selection
from ckpt_doctor.converters.stream.run import Streamed, write_outputs
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, misuse, os_failure, warning
from ckpt_doctor.core.io.staging import staged
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.tensors.names import Renaming
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.loaders.discovery.survey import PathLike, as_paths
from ckpt_doctor.loaders.layouts.checkpoint import WeightChoice, count_parameters

Strings = str | Sequence[str]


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
    torch: str | None = None,
    allow_lossy: bool = False,
    dry_run: bool = False,
    force: bool = False,
    jobs: int | None = None,
    dask: str | None = None,
    limits: Mapping[str, int] | None = None,
    progress: Progress | None = None,
) -> ConvertResult:
    """Write a checkpoint's weights as safetensors, or as a torch file that needs no allowlist.

    Raises `CheckpointError`, and then leaves nothing behind.

    >>> convert("out/checkpoint-500", to="safetensors", output="model", dtype="bf16").files
    ['model.safetensors', 'config.json', 'trainer_state.json', 'training_args.json']
    """
    _require_one_of("--to", to, ("safetensors", "torch"))
    _require_one_of("--dtype", dtype, ("keep", *DTYPE_FLAGS))
    _require_one_of("--tied", tied, ("copy", "drop"))
    if jobs is not None and jobs < 1:
        raise misuse("--jobs", f"it is {jobs}", "give 1 or more")
    if with_state and to == "torch":
        raise misuse("--with-state", "it writes safetensors and JSON", "use it with --to safetensors")
    selection = Selection(
        DTYPE_FLAGS.get(dtype),
        Renaming(_strings(strip_prefix), _renamings(rename)),
        _strings(include),
        _strings(exclude),
        trainable_only,
        drop_tied=tied == "drop",
    )
    place = None if output is None else _local_path(output)
    choice = WeightChoice(key, tag, weights)
    options = ConvertOptions(as_paths(paths), to, place, choice, selection, _size(max_shard_size), with_state, torch)
    try:
        with applying(limits):
            with collector_paused():
                plan = make_plan(options)
            plan.commit.require_free(plan.checkpoint, force)
            if dry_run:
                return _result(plan, None)
            with staged(plan.destination.path, size=sum(file.size for file in plan.outputs)) as stage:
                plan.commit.require_free(plan.checkpoint, force)  # Another run may have finished since.
                streamed = write_outputs(
                    plan.outputs, stage.folder, jobs=jobs, progress=progress, allow_lossy=allow_lossy, dask=dask
                )
                plan.commit.perform(stage)
    except OSError as failure:  # Even asking whether the output exists can fail.
        raise os_failure(str(failure.filename or place or "."), failure) from failure
    return _result(plan, streamed)


def _result(plan: Plan, streamed: Streamed | None) -> ConvertResult:
    findings = list(dict.fromkeys(plan.findings))
    if streamed and streamed.overflowed:
        message = f"values too large for the new dtype became infinite in {listed(streamed.overflowed)}"
        findings.append(
            warning(Code.NON_FINITE, str(plan.destination.path), message, "convert with --dtype bf16 or fp32")
        )
    return ConvertResult(
        schema_version=SCHEMA_VERSION,
        path=str(plan.destination.path),
        source=plan.checkpoint.path,
        dry_run=streamed is None,
        files=[file.name for file in plan.outputs],
        tensors=len(plan.tensors),
        parameters=count_parameters(plan.tensors),
        bytes=sum(file.size for file in plan.outputs),
        unchecked_bytes=streamed.unchecked_bytes if streamed else None,
        left_out=plan.left_out,
        changes=plan.changes,
        notes=list(dict.fromkeys(plan.remarks)),
        findings=findings,
    )


def _require_one_of(flag: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise misuse(flag, f"it is {value!r}", f"give one of {', '.join(choices)}")


def _strings(value: Strings) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _renamings(rename: Strings | Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    if isinstance(rename, Mapping):
        rules = [(old, "=", new) for old, new in rename.items()]
    else:
        rules = [rule.partition("=") for rule in _strings(rename)]
    if not all(old and sign for old, sign, _ in rules):
        raise misuse("--rename", "a rule lacks the old text or the = sign", "give OLD=NEW; NEW may be empty")
    return tuple((old, new) for old, _, new in rules)


def _local_path(output: PathLike) -> Path:
    if "://" in str(output):
        raise misuse("-o", "the output cannot be a URL", "write to a local folder, then upload it")
    if not os.fspath(output):
        raise misuse("-o", "it is empty", "give a folder or a file, or leave it out")
    return Path(os.path.expanduser(output))


def _size(size: int | str | None) -> int | None:
    if size is None:
        return None
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([KMGT])(I)?)?B?", str(size).strip().upper())
    number = match and int(Fraction(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
    if not number:
        raise misuse("--max-shard-size", f"it is {size!r}", "give a size such as 5GB, 500MB or 2GiB")
    return number
