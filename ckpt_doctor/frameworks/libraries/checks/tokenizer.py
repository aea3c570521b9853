"""Checks a tokenizer's files, and finds its highest token ids without parsing a vocabulary of many megabytes."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, error, refusal
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.frameworks.libraries.model_folder import RESTORE, ModelFolder
from ckpt_doctor.loaders.formats.json_files import read_small

TOKENIZER_FILES = (
    r"special_tokens_map\.json|added_tokens\.json|normalizer\.json|merges\.txt|bpe\.codes"
    r"|tokenizer[\w.]*\.(?:json|model)|tokenizer\.model\.v[0-9]+|tekken\.json|vocab\.(?:json|txt)"
    r"|chat_template\.(?:jinja|json)|[\w.]+\.tiktoken"
    r"|(?:spiece|spm|sentencepiece(?:\.bpe)?)\.model|(?:source|target)\.spm"
)
_FAST = "tokenizer.json"
_VOCABULARIES = ("vocab.txt", "tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model")
_ANY_VOCABULARY = regex(r"^(?:tokenizer|tekken)\.json$|vocab|\.(?:model|spm|tiktoken)\b")
_PARSED_WHOLE = 1_500_000
"""Of a larger JSON file only the ends are parsed, and of a remote one only they are fetched."""
_END = 4096
_ADDED_TOKENS = regex(r'"added_tokens"\s*:\s*')
_LAST_ENTRY = regex(rb'[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*([0-9]{1,9})\s*\}[\s,}]*\Z')


class Tokens(NamedTuple):
    """Some tokens of one file by their ids, among them the highest that could be found."""

    path: str
    by_id: dict[int, str]


def read_tokenizer(model: ModelFolder) -> list[Tokens]:
    """The tokens that the folder's files define. Files that are cut, empty or no JSON are reported."""
    readers = {"tokenizer_config.json": _configured, "added_tokens.json": _entries, "special_tokens_map.json": None}
    readers |= {_FAST: _fast} if _FAST in model.folder.files else {"vocab.json": _entries}
    found: list[Tokens] = []
    for name, tokens_of in readers.items():
        source = model.folder.files.get(name)
        if source is None:
            continue
        try:
            content = model.read(name) if source.size <= _PARSED_WHOLE else _read_ends(source)
        except CheckpointError as failure:
            model.report(failure.finding)
            continue
        if content and tokens_of:
            found.insert(0, Tokens(source.path, tokens_of(content)))
    if _FAST not in model.folder.files:
        found += _plain_vocabularies(model)
    if "tokenizer_config.json" in model.folder.files and not any(map(_ANY_VOCABULARY.search, model.folder.files)):
        model.doubt()  # Only a tokenizer of bytes or characters does without one.
    return found


def _plain_vocabularies(model: ModelFolder) -> list[Tokens]:
    """The lines of vocab.txt. Of a SentencePiece model we see only whether it is empty."""
    found = []
    for source in filter(None, map(model.folder.files.get, _VOCABULARIES)):
        try:
            source.read(0, 0)  # A link that leads nowhere has no size either.
            if not source.size:
                model.report(error(Code.BAD_CONFIG, source.path, "the file is empty", RESTORE))
            elif source.name == "vocab.txt" and source.size <= _PARSED_WHOLE:
                lines = read_small(source).decode(errors="replace").rstrip("\r\n").split("\n")
                found.append(Tokens(source.path, dict(enumerate(lines))))
        except CheckpointError as failure:
            model.report(failure.finding)
    return found


def _read_ends(source: Source) -> dict[str, Any]:
    """What the ends of a large JSON file tell, in the shape of the whole. Raises if it is cut."""
    if source.is_remote:
        head, rest = source.read(0, _PARSED_WHOLE if source.name == _FAST else _END), b""
        tail = source.read(source.size - _END, _END)
    else:
        rest = read_small(source)
        head, tail = rest[:_PARSED_WHOLE], rest[-_END:]
    if not head.lstrip().startswith(b"{") or b"\0" in head or b"\0" in rest:
        raise refusal(Code.BAD_CONFIG, source.path, "it is not valid JSON", RESTORE)
    # In an indented file, only the last brace stands at the start of a line.
    is_indented = re.match(rb"\{\r?\n[ \t]", head)
    if not tail.rstrip().endswith(b"\n}" if is_indented else b"}"):
        raise refusal(Code.BAD_CONFIG, source.path, f"the JSON breaks off after {source.size:,} bytes", RESTORE)
    if source.name != _FAST:
        return {}
    # The vocabulary is written in the order of its ids, and only the merges may follow it.
    merges = rest.rfind(b'"merges":')
    last = _last_entry(rest[max(merges - _END, 0) : merges]) if merges > 0 else {}
    return {"added_tokens": _added_tokens(head), "model": {"vocab": last or _last_entry(tail)}}


def _added_tokens(head: bytes) -> object:
    text = head.decode(errors="replace")
    match = _ADDED_TOKENS.search(text)
    try:
        return json.JSONDecoder().raw_decode(text, match.end())[0] if match else []
    except (ValueError, RecursionError):
        return []


def _last_entry(data: bytes) -> dict[str, int]:
    match = _LAST_ENTRY.search(data)
    return {match[1][1:-1].decode(errors="replace"): int(match[2])} if match else {}


def _fast(content: dict[str, Any]) -> dict[int, str]:
    tokens = {}
    match content.get("model"):
        case {"vocab": dict(vocabulary)}:
            tokens = _entries(vocabulary)
        case {"vocab": list(pieces)}:
            tokens = {number: str(piece[0]) for number, piece in enumerate(pieces) if isinstance(piece, list) and piece}
    added = content.get("added_tokens")
    entries = [each for each in added if isinstance(each, dict)] if isinstance(added, list) else []
    return tokens | _by_id((each.get("content"), each.get("id")) for each in entries)


def _configured(content: dict[str, Any]) -> dict[int, str]:
    added = content.get("added_tokens_decoder")
    tokens = {}
    for number, token in added.items() if isinstance(added, dict) else ():
        if re.fullmatch("[0-9]{1,9}", number) and isinstance(token, dict):
            tokens[int(number)] = str(token.get("content"))
    return tokens


def _entries(vocabulary: dict[str, Any]) -> dict[int, str]:
    return _by_id(vocabulary.items())


def _by_id(pairs: Iterable[tuple[object, object]]) -> dict[int, str]:
    return {number: str(token) for token, number in pairs if type(number) is int}
