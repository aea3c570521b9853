"""A model of torch's restricted unpickler: what a release makes of a file's demands."""

import pickle as op
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from ckpt_doctor.analyzer.safety.aliases import is_python2_spelling
from ckpt_doctor.analyzer.safety.calls import ORDERED_DICT, TENSOR
from ckpt_doctor.analyzer.safety.releases import RELEASES, Release
from ckpt_doctor.analyzer.safety.verdict.demands import Demands
from ckpt_doctor.loaders.formats.file import FileFormat
from ckpt_doctor.pickles.nodes import Global

LOADS, NEEDS_ALLOWLIST, NEEDS_REWRITE = "loads", "needs-allowlist", "needs-rewrite"
UNREADABLE, UNDETERMINED = "unreadable", "undetermined"

ACCEPTED_OPCODES = frozenset(
    b"".join(
        (
            *(op.PROTO, op.STOP, op.GLOBAL, op.REDUCE, op.NEWOBJ, op.BUILD, op.BINPERSID, op.MARK),
            *(op.TUPLE, op.TUPLE1, op.TUPLE2, op.TUPLE3, op.EMPTY_TUPLE, op.EMPTY_LIST, op.EMPTY_DICT, op.EMPTY_SET),
            *(op.APPEND, op.APPENDS, op.SETITEM, op.SETITEMS, op.NONE, op.NEWTRUE, op.NEWFALSE),
            *(op.BININT, op.BININT1, op.BININT2, op.LONG1, op.BINFLOAT, op.BINUNICODE, op.SHORT_BINSTRING),
            *(op.BINGET, op.LONG_BINGET, op.BINPUT, op.LONG_BINPUT),
        )
    )
)
_WRITTEN_FOR = {
    op.LONG4[0]: "an integer of more than 2,000 bits",
    op.POP[0]: "a tuple that contains itself",
    op.POP_MARK[0]: "a tuple that contains itself",
    op.BINSTRING[0]: "a long Python 2 string",
    op.SHORT_BINBYTES[0]: "bytes in pickle protocol 3",
    op.BINBYTES[0]: "bytes in pickle protocol 3",
}
_PARAMETER = Global("torch.nn.parameter", "Parameter")
_MAPPINGS = {Global("builtins", "dict"), ORDERED_DICT, Global("collections", "Counter")}
_LIST, _DEQUE = Global("builtins", "list"), Global("collections", "deque")
_UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")
_SHARDED_TENSOR = Global("torch.distributed._shard.sharded_tensor.api", "ShardedTensor")
# Patterns are left to be compiled on use, which most scans never come to.
_CONSTANT = r"torch\.[a-z]+[0-9]\w*|torch\.(?:\w+_format|channels_last\w*)|builtins\.(?:Ellipsis|NotImplemented)"
_OLDER_THAN_THEIR_ENTRY = r"torch\.u?int(?:[1-7]|16|32|64)|.*_from_numpy"


class Verdict(NamedTuple):
    name: str
    reason: str = ""
    needs: frozenset[Global] = frozenset()


def verdict_of(format: FileFormat, demands: Demands, release: Release) -> Verdict:
    """The verdict on an intact file. What surely fails outweighs what cannot be known."""
    if format in (FileFormat.TORCHSCRIPT, FileFormat.TORCH_TAR) and release.opens_tar_and_torchscript:
        return Verdict(UNDETERMINED, f"torch {release.name} loads this format outside its restrictions")
    needs = _needs(demands, release)
    obstacles = chain(
        _in_container(format, demands, release),
        _in_opcodes(demands),
        _in_names(demands, needs, release),
        _in_objects(demands, release),
    )
    if obstacle := next(obstacles, None):
        return Verdict(NEEDS_REWRITE, obstacle)
    if doubt := next(_doubts(demands, release), None):
        return Verdict(UNDETERMINED, doubt)
    return Verdict(NEEDS_ALLOWLIST, needs=needs) if needs else Verdict(LOADS)


def _needs(demands: Demands, release: Release) -> frozenset[Global]:
    """The names that an allowlist must hold."""
    # The old tensor types, such as torch.FloatTensor, make a plain Tensor.
    built = {kind for kind in demands.built if not (kind.name.endswith("Tensor") and str(kind) in release.defaults)}
    made = (demands.created - {_PARAMETER}) | (built - {TENSOR, _PARAMETER, ORDERED_DICT})
    needs = {name for name in demands.names | made if not release.allows(str(name))}
    return frozenset(needs if release.builds_defaults else needs | made)


def _in_container(format: FileFormat, demands: Demands, release: Release) -> Iterator[str]:
    if format is FileFormat.PICKLE:
        yield "it is a plain pickle, which torch.save did not write"
    if format is FileFormat.TORCHSCRIPT:
        yield "it is a TorchScript archive"
    if format is FileFormat.TORCH_TAR:
        yield "it has torch's oldest format, a tar archive"
    if format is FileFormat.TORCH_LEGACY:
        if not release.opens_legacy:
            yield "it has the format that torch wrote before 1.6"
        if demands.has_module_ids:
            yield "it holds a whole module in the format that torch wrote before 1.6"
        if Global("torch._C", "Generator") in demands.built:
            yield "it holds a torch.Generator in the format before 1.6, where its state is read too late"
        if Global("torch._utils", "_rebuild_tensor_v3") in demands.names and _UNTYPED_STORAGE in demands.names:
            yield "it holds a dtype that torch cannot read back from its format before 1.6"
    elif demands.has_module_ids:
        yield "it has a persistent id that is no storage"


def _in_opcodes(demands: Demands) -> Iterator[str]:
    if refused := demands.opcodes - ACCEPTED_OPCODES:
        if demands.protocol not in (2, 3):
            yield f"it was saved with pickle protocol {demands.protocol or '0 or 1'}, whose opcodes are refused"
        opcode = min(refused)
        yield f"it holds {_WRITTEN_FOR.get(opcode, 'an opcode that is refused')} (operand {opcode})"
    if demands.has_binary_text:
        yield "it holds Python 2 strings that are not UTF-8"


def _in_names(demands: Demands, needs: frozenset[Global], release: Release) -> Iterator[str]:
    if demands.renamed and demands.protocol != 2 and not release.renames_at_any_protocol:
        yield f"it names {min(map(str, demands.renamed))[:200]}, as Python 2 did"
    for name in sorted(needs, key=str):
        shown = str(name)[:200]
        if name.module in release.blocked_modules:
            yield f"it names {shown}, and torch blocks that module"
        if _came_later(shown, release):
            yield f"it names {shown}, which came with a later torch"
        if not release.has_named_entries and (is_python2_spelling(name) or re.fullmatch(_CONSTANT, shown)):
            yield f"it names {shown}, which an allowlist cannot spell before torch 2.6"


def _came_later(name: str, release: Release) -> bool:
    """Whether a name of torch's does not exist yet in this release.

    With a few exceptions, torch allows its own dtypes and helpers from the release that brings them.
    """
    if not name.startswith("torch.") or re.fullmatch(_OLDER_THAN_THEIR_ENTRY, name):
        return False
    first = next((each for each in RELEASES if each.allows(name)), release)
    return first.version > release.version


def _in_objects(demands: Demands, release: Release) -> Iterator[str]:
    if demands.is_tampered:
        yield "it changes a class or function"
    if _SHARDED_TENSOR in demands.names:
        yield "it holds a ShardedTensor, which loads only on its own rank of a running process group"
    if demands.calls_data:
        yield "it calls an object that it has just made"
    if not release.sets_items_of_anything:
        for name in _sorted(demands.keyed - _MAPPINGS):
            yield f"it holds a {name} with items, and torch fills only dict, OrderedDict and Counter"
    lists = demands.appended.keys() - {_DEQUE} if release.appends_to_list_subclasses else set()
    for name in _sorted(demands.appended.keys() - lists - {_LIST}):
        yield f"it holds a {name} with items, and torch appends only to a list"
    if not release.sets_slots:
        for name in _sorted(demands.with_slots):
            yield f"it holds a {name}, whose __slots__ torch {release.name} cannot set"


def _doubts(demands: Demands, release: Release) -> Iterator[str]:
    """The reasons why only a real load would tell."""
    unchecked = {"entries"} if release.sets_items_of_anything else set()
    for name in _sorted({function for function, parts in demands.fills_results_of.items() if parts - unchecked}):
        yield f"it fills in what {name} returns, and the file does not say what class that is"
    for name in _sorted(demands.calls_results_of):
        yield f"it calls what {name} returns"
    # A subclass of list is made by NEWOBJ. One of deque, for instance, is not.
    for name in _sorted({kind for kind, opcode in demands.appended.items() if opcode != "NEWOBJ" and kind != _LIST}):
        yield f"it appends to a {name}, which may or may not be a list"


def _sorted(names: set[Global]) -> list[str]:
    return sorted(str(name)[:200] for name in names)
