"""Cures for one torch file or pickle: truncated, secret, needs-allowlist and needs-rewrite."""

from ckpt_doctor.analyzer.checks.secrets import check_secrets, is_secret
from ckpt_doctor.analyzer.safety.judge import Judge
from ckpt_doctor.converters.writers.base import OutputFile, SmallFile
from ckpt_doctor.converters.writers.torch.file import TorchFile
from ckpt_doctor.converters.writers.torch.zip import TorchZip
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.tensors.views import whole_storage
from ckpt_doctor.core.text import counted
from ckpt_doctor.core.values.tree import Array, Instance, Value, key_text, walk
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.torch.persistent_ids import parse_storage_id
from ckpt_doctor.pickles.nodes import Call, Mapping, Node
from ckpt_doctor.pickles.writer import write_pickle
from ckpt_doctor.repairs.cure import Cure, RepairJob

_REVOKE = "revoke the token if the file was ever shared"


def cure_torch_file(case: RepairJob, folder: Folder, file: File) -> Cure | None:
    if file.root is None or any(finding.code != Code.TRUNCATED for finding in file.errors):
        return None
    has_secret = any(check_secrets(file))
    is_cut = file.errors and any(storage.lost for storage in file.get_storages())
    # A cut that falls between two storages leaves none of them in part.
    if is_cut or (file.errors and any(_is_lost(value) for _, value in walk(file.root))):
        return _salvage(case, folder, file)
    if _blocks_resume(case, file):
        output = TorchFile(file.source.name, _editable_root(file), case.release, file.path)
        action = f"rewrite it so that torch {case.release.name} loads it with no allowlist"
        cure = Cure(Code.TRUNCATED if file.errors else Code.NEEDS_REWRITE, folder, file.path, action, [output])
        cure.notes += output.changes
    elif (file.errors or has_secret) and (repacked := _repacked(file)):
        action = "write the zip's directory again, losing nothing" if file.errors else "set the stored token to None"
        cure = Cure(Code.TRUNCATED if file.errors else Code.SECRET, folder, file.path, action, [repacked])
    else:
        return None
    if has_secret:
        cure.notes.append(_REVOKE if case.output else f"the backup still holds the token: delete it, and {_REVOKE}")
    return cure


def _blocks_resume(case: RepairJob, file: File) -> bool:
    """Whether torch refuses a file that means the same once its numpy values are plain ones."""
    if file.format not in ("torch-zip", "torch-legacy") or not _is_plain_but_for_numpy(file.root):
        return False
    return Judge(case.release, ()).judge(file)[0].verdict in ("needs-allowlist", "needs-rewrite")


def _is_plain_but_for_numpy(root: Value) -> bool:
    """Code that reads an array or an object back expects one. numpy's own `set_state` takes a list as well."""
    rng_keys = set()
    for _, value in walk(root):
        match value:
            case ("MT19937", Array() as keys, *_) | {"bit_generator": "MT19937", "state": {"key": Array() as keys}}:
                rng_keys.add(id(keys))
            case Array() if id(value) not in rng_keys and not (value.is_scalar and value.descr[1] in "biuf"):
                return False
            case Instance() if value.name != "torch.device":
                return False
            case Tensor() if value.subclass:
                return False
    return True


def _editable_root(file: File) -> Value:
    """Read afresh, since other cures look at the same file, and with its secrets set to None."""
    root = FileCache().load(file.source).root
    for _, value in list(walk(root)):
        for mapping in _mappings_in(value):
            mapping.update({key: None for key, each in mapping.items() if is_secret(key, each)})
    return root


def _mappings_in(value: Value) -> list[dict[Value, Value]]:
    return [value.items, value.fields] if isinstance(value, Instance) else [value] if isinstance(value, dict) else []


def _salvage(case: RepairJob, folder: Folder, file: File) -> Cure | None:
    if (names.group_of(file.source.name) or ("hub-shards",))[0] != "hub-shards":
        case.remarks.append(f"{file.path} is one rank's share of every tensor, so what survives in it is of no use.")
        return None
    root = _editable_root(file)
    lost = _drop_lost(root)
    kept = sum(isinstance(value, Tensor) for _, value in walk(root))
    if not kept:
        case.remarks.append(f"No tensor survives in {file.path}.")
        return None
    output = TorchFile(file.source.name, root, case.release, file.path)
    action = f"keep the {counted(kept, 'tensor')} that {'is' if kept == 1 else 'are'} complete"
    return Cure(Code.TRUNCATED, folder, file.path, action, [output], notes=output.changes, loses=lost)


def _is_lost(value: Value) -> bool:
    return isinstance(value, Tensor) and not value.is_whole


def _drop_lost(root: Value) -> list[str]:
    """Take lost tensors out of their dicts. In a list they become None, so that the others keep their places."""
    dropped = []
    for path, value in list(walk(root)):
        prefix = f"{path}." if path else ""
        for mapping in _mappings_in(value):
            for key in [key for key, each in mapping.items() if _is_lost(each)]:
                del mapping[key]
                dropped.append(prefix + key_text(key))
        for index in [i for i, each in enumerate(value) if _is_lost(each)] if isinstance(value, list) else ():
            value[index] = None
            dropped.append(f"{prefix}{index}")
    return dropped


def _repacked(original: File) -> OutputFile | None:
    """The same objects and storages, without secrets. None if that would change nothing, or cannot be done."""
    file = FileCache().load(original.source)
    is_bare = file.format == "pickle" and len(file.pickles) == 1
    if not is_bare and file.format not in ("torch-zip", "torch-legacy"):
        return None
    pickle = file.pickles[3 if file.format == "torch-legacy" else 0]
    if not (_clear_secrets(pickle.root) or file.errors):
        return None
    if is_bare:
        return SmallFile(file.source.name, write_pickle(pickle.root, file.path))
    by_key = {storage.name.removeprefix("data/").removeprefix("storage "): storage for storage in file.get_storages()}
    storages = {}
    for node in pickle.persistent_ids:
        found = parse_storage_id(node.value, file.path)
        if found is None or found.view != (0, found.length) or found.key not in by_key:
            return None  # The zip format has no way to say these.
        node.value = node.value[:5]
        storages[found.key] = whole_storage(by_key[found.key], found.dtype)
    return TorchZip(file.source.name, write_pickle(pickle.root, file.path), storages)


def _clear_secrets(root: Node) -> int:
    cleared, seen, pending = 0, set(), [root]
    while pending:
        node = pending.pop()
        if id(node) in seen or not isinstance(node, (list, tuple, Mapping, Call)):
            continue
        seen.add(id(node))
        if isinstance(node, list):
            cleared += _replace(node, [i for i, value in enumerate(node) if is_secret(None, value)], "")
        elif not isinstance(node, tuple) and (entries := node.entries):
            cleared += _replace(
                entries, [i + 1 for i in range(0, len(entries), 2) if is_secret(*entries[i : i + 2])], None
            )
        if isinstance(node, Call):
            pending += [node.args, node.states, node.elements, *(node.entries or ())]
        else:
            pending += node.entries if isinstance(node, Mapping) else node
    return cleared


def _replace(nodes: list[Node], places: list[int], blank: str | None) -> int:
    for place in places:
        nodes[place] = blank
    return len(places)
