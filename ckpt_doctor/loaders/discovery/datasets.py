"""Tells a dataset's files from a checkpoint's by name, so that very many cost little more than a listing."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.registry import Layout, layout_of, set_of

_MOST_OF_ONE_SUFFIX = 64
_MOST_SAVES_OF_A_RUN = 4096
_SAVE_WORD = regex(r"(?i)ch?kpt|checkpoint|epoch|step|iter|model|weights|snapshot")
_DIGITS_AS_ZEROS = str.maketrans("123456789", "0" * 9)
_HASH = regex("[0a-f]{12,}")
_DATA_SUFFIXES = frozenset(
    {
        *("jpg", "jpeg", "JPEG", "JPG", "png", "webp", "gif", "bmp", "tif", "tiff", "dcm", "wav", "flac", "mp3", "ogg"),
        *("opus", "mp4", "avi", "webm", "txt", "csv", "tsv", "xml", "html", "jsonl", "parquet", "arrow"),
    }
)


class _Sorted(NamedTuple):
    notable: list[str]
    bulk_suffixes: frozenset[str]


_sorted: WeakKeyDictionary[Folder, _Sorted] = WeakKeyDictionary()


def notable_names(folder: Folder) -> list[str]:
    """The names of the files that may be a checkpoint's.

    That leaves out images, recordings, texts, tables and arrays, and any of very many files with one suffix, unless
    it is named like a checkpoint.
    """
    return _sort(folder).notable


def layouts_in(folder: Folder) -> set[Layout]:
    """The layouts that the names of a folder's files belong to."""
    return set(map(layout_of, notable_names(folder)))


def is_bulk(folder: Folder, name: str) -> bool:
    """Whether the folder has very many files with this one's suffix."""
    return _suffix(name) in _sort(folder).bulk_suffixes


def is_data(name: str) -> bool:
    """Whether it is named like an image, a recording, a text or a table."""
    return _suffix(name) in _DATA_SUFFIXES


def _suffix(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return suffix if stem else ""


def _sort(folder: Folder) -> _Sorted:
    if folder not in _sorted:
        by_suffix: dict[str, list[str]] = defaultdict(list)
        for name in folder.files:
            by_suffix[_suffix(name)].append(name)
        bulk = frozenset(suffix for suffix, alike in by_suffix.items() if len(alike) > _MOST_OF_ONE_SUFFIX)
        kept: set[str] = set()
        for suffix in by_suffix.keys() - _DATA_SUFFIXES - {"npy"}:
            alike = by_suffix[suffix]
            kept.update(_named_like_checkpoints(alike) if suffix in bulk else alike)
        _sorted[folder] = _Sorted(list(filter(kept.__contains__, folder.files)), bulk)
    return _sorted[folder]


def _named_like_checkpoints(alike: list[str]) -> Iterator[str]:
    """Of very many files with one suffix. While they could be one run's saves, a name such as epoch12.tar is enough."""
    may_be_a_run = len(alike) <= _MOST_SAVES_OF_A_RUN
    for name in alike:
        form = _HASH.sub("0", name.translate(_DIGITS_AS_ZEROS))
        if _is_checkpoint_name(form) or (may_be_a_run and _SAVE_WORD.search(name)):
            yield name


@lru_cache(maxsize=256)
def _is_checkpoint_name(name: str) -> bool:
    """Asked with the numbers and hashes in a name as zeros, so once for all of a dataset's files."""
    is_named = names.CHECKPOINT_FILE.fullmatch(name) or names.UNFINISHED.fullmatch(name) or name == names.TRAINER_STATE
    return bool(is_named or set_of(name))
