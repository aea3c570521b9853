"""What the user asks of a conversion, and the checks of each flag."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from ckpt_doctor.converters.precision import DTYPE_FLAGS
from ckpt_doctor.converters.selection import Selection
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.names import Renaming
from ckpt_doctor.core.text import Strings, as_strings
from ckpt_doctor.loaders.discovery.survey import PathLike
from ckpt_doctor.loaders.layouts.checkpoint import WeightChoice

TARGETS = ("safetensors", "torch", "hf", "lightning")
_SHARD_SIZE_OF_HF = 5_000_000_000
_SIZE = regex(r"(?P<number>[0-9]{1,20}(?:\.[0-9]+)?) ?(?:(?P<unit>[KMGT])(?P<binary>I)?)?B?")


@dataclass(frozen=True)
class ConvertOptions:
    """The flags that decide what is written."""

    paths: list[str]
    to: str
    output: Path | None
    choice: WeightChoice
    selection: Selection
    max_shard_size: int | None
    with_state: bool
    torch: str | None
    restore_objects: bool = False
    merge_into: str | None = None
    config: str | None = None
    best: bool = False

    def __post_init__(self) -> None:
        _require_one_of("--to", self.to, TARGETS)
        if self.with_state and self.to != "safetensors":
            raise misuse("--with-state", "it writes safetensors and JSON", "use it with --to safetensors")
        if self.merge_into is not None and self.to != "hf":
            raise misuse("--merge-into", "it writes a folder for from_pretrained", f"leave out --to {self.to}")
        if self.config is not None and self.to == "lightning":
            raise misuse("--config", "a Lightning checkpoint has no config.json", "leave it out")
        if self.config == "":
            raise misuse("--config", "it is empty", "give a config.json or a model's folder, or leave it out")
        if self.restore_objects and self.to != "torch":
            raise misuse("--restore-objects", "only a torch file can hold objects", "use it with --to torch")

    @property
    def format(self) -> str:
        """The format of the weights' files: safetensors or torch."""
        return "torch" if self.to in ("torch", "lightning") else "safetensors"

    @property
    def shard_size(self) -> int | None:
        """The most bytes in one file of weights. None if there is no bound."""
        if self.max_shard_size is None and self.to == "hf":
            return _SHARD_SIZE_OF_HF
        return self.max_shard_size

    @property
    def takes_everything(self) -> bool:
        """Whether no flag selects, renames, casts, shards or describes the weights."""
        is_whole = self.choice.key is None and self.selection == Selection()
        return is_whole and self.max_shard_size is None and self.config is None


def parse_selection(
    dtype: str,
    strip_prefix: Strings,
    rename: Strings | Mapping[str, str],
    include: Strings,
    exclude: Strings,
    trainable_only: bool,
    tied: str,
) -> Selection:
    _require_one_of("--dtype", dtype, ("keep", *DTYPE_FLAGS))
    _require_one_of("--tied", tied, ("copy", "drop"))
    return Selection(
        dtype=DTYPE_FLAGS.get(dtype),
        renaming=Renaming(as_strings(strip_prefix), _replacements(rename)),
        include=as_strings(include),
        exclude=as_strings(exclude),
        trainable_only=trainable_only,
        drop_tied=tied == "drop",
    )


def parse_output(output: PathLike | None) -> Path | None:
    if output is None:
        return None
    if "://" in str(output):
        raise misuse("-o", "the output cannot be a URL", "write to a local folder, then upload it")
    if not os.fspath(output):
        raise misuse("-o", "it is empty", "give a folder or a file, or leave it out")
    return Path(os.path.expanduser(output))


def require_jobs(jobs: int | None) -> None:
    if jobs is not None and jobs < 1:
        raise misuse("--jobs", f"it is {jobs}", "give 1 or more")


def parse_shard_size(size: int | str | None) -> int | None:
    """The bytes in a size such as 5GB, where GB is a power of 1000 and GiB a power of 1024."""
    if size is None:
        return None
    count = 0
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        base = 1024 if match["binary"] else 1000
        power = "KMGT".index(match["unit"]) + 1 if match["unit"] else 0
        count = int(Fraction(match["number"]) * base**power)
    if not count:
        raise misuse("--max-shard-size", f"it is {size!r}", "give a size such as 5GB, 500MB or 2GiB")
    return count


def _require_one_of(flag: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise misuse(flag, f"it is {value!r}", f"give one of {', '.join(choices)}")


def _replacements(rename: Strings | Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    if isinstance(rename, Mapping):
        rules = [(old, "=", new) for old, new in rename.items()]
    else:
        rules = [rule.partition("=") for rule in as_strings(rename)]
    if not all(old and sign for old, sign, _ in rules):
        raise misuse("--rename", "a rule lacks the old text or the = sign", "give OLD=NEW; NEW may be empty")
    return tuple((old, new) for old, _, new in rules)
