"""Cures for one torch file or pickle: truncated, secret, needs-allowlist and needs-rewrite."""

from ckpt_doctor.converters.writers.base import OutputFile, SmallFile
from ckpt_doctor.converters.writers.torch.file import TorchFile
from ckpt_doctor.converters.writers.torch.zip import TorchZip
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.tensors.views import whole_storage
from ckpt_doctor.core.values.tree import Instance, Value, key_text, walk
from ckpt_doctor.frameworks.trainer.folder import RNG_FILE
from ckpt_doctor.loaders.discovery.registry import layout_of
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.torch.legacy import main_pickle
from ckpt_doctor.loaders.formats.torch.persistent_ids import parse_storage_id
from ckpt_doctor.loaders.formats.torch.unzipped import Unzipped
from ckpt_doctor.pickles.writer import write_pickle
from ckpt_doctor.repairs.cure import Cure, RepairJob
from ckpt_doctor.repairs.cures.secrets import blank_secrets
from ckpt_doctor.repairs.cures.weight_files import is_at_worst_cut, salvage_action
from ckpt_doctor.repairs.reading import ignoring_damage, require_read

_SAVED_BY_TORCH = (FileFormat.TORCH_ZIP, FileFormat.TORCH_LEGACY)
_REVOKE = "revoke the token if the file was ever shared"


def cure_torch_file(job: RepairJob, folder: Folder, file: File) -> Cure | None:
    """Salvage, rewrite or repack a file. Each of the three also takes out its secrets."""
    if isinstance(file.source, Unzipped) or not is_at_worst_cut(file) or file.root is None:
        return None
    has_secret = file.path in job.paths_with_secrets
    if _has_lost_data(file):
        cure = _salvage(job, folder, file)
    else:
        cure = _rewrite(job, folder, file)
        if cure is None and (file.errors or has_secret):
            cure = _repack(job, folder, file)
    if cure is not None and has_secret:
        cure.notes.append(_REVOKE if job.output else f"the backup still holds the token: delete it, and {_REVOKE}")
    return cure


def _has_lost_data(file: File) -> bool:
    if not file.errors:
        return False
    # A cut that falls between two storages leaves none of them in part.
    return any(storage.lost for storage in file.get_storages()) or any(_is_lost(value) for _, value in walk(file.root))


def _own_copy(file: File) -> File:
    """Read a file afresh, to be edited: other cures look at the same one."""
    copy = FileCache().load(file.source)
    require_read(copy.errors)
    return copy


def _rewrite(job: RepairJob, folder: Folder, file: File) -> Cure | None:
    """Write a file that torch refuses as one that it loads, if the program that loads it will see no difference."""
    if file.format not in _SAVED_BY_TORCH or main_pickle(file) in job.pickles_to_keep:
        return None
    if RNG_FILE.fullmatch(file.source.name) and not file.errors and _resumes_within_run(job, folder):
        return None
    findings = job.judge.verdict_findings(file, job.judge.verdict(file))
    codes = [finding.code for finding in findings if finding.code in (Code.NEEDS_ALLOWLIST, Code.NEEDS_REWRITE)]
    if not codes:
        return None
    root = _own_copy(file).root
    blank_secrets(root)
    with ignoring_damage():
        output = TorchFile(file.source.name, root, job.judge.release, file.path)
        if not output.losses:
            action = f"rewrite it so that torch {job.judge.release.name} loads it with no allowlist"
            return Cure(codes[0], folder, file.path, action, [output], notes=list(output.changes))
    job.pickles_to_keep.add(main_pickle(file))
    return None


def _resumes_within_run(job: RepairJob, folder: Folder) -> bool:
    """Whether it is one of a run's checkpoints and resumes as it is. Trainer allows its random state itself."""
    return folder.path != job.path and folder.path in job.resuming


def _salvage(job: RepairJob, folder: Folder, file: File) -> Cure | None:
    """Write what is complete in a file that was cut."""
    if layout_of(file.source.name).has_ranks:
        job.remarks.append(f"{file.path} is one rank's share of every tensor, so what survives in it is of no use.")
        return None
    root = _own_copy(file).root
    blank_secrets(root)
    lost = _drop_lost(root)
    kept = sum(isinstance(value, Tensor) for _, value in walk(root))
    if not kept:
        job.remarks.append(f"No tensor survives in {file.path}.")
        return None
    output = TorchFile(file.source.name, root, job.judge.release, file.path)
    cure = Cure(Code.TRUNCATED, folder, file.path, salvage_action(kept), [output], notes=list(output.changes))
    # Even if no tensor is lost, what the writer has to change needs the user's consent.
    cure.loses = lost or list(output.losses)
    return cure


def _is_lost(value: Value) -> bool:
    return isinstance(value, Tensor) and not value.is_whole


def _drop_lost(root: Value) -> list[str]:
    """Take lost tensors out of their dicts, and return their names. In a list they become None, to keep its order."""
    dropped = []
    for path, value in list(walk(root)):
        prefix = f"{path}." if path else ""
        for mapping in _mappings_in(value):
            for key in [key for key, each in mapping.items() if _is_lost(each)]:
                del mapping[key]
                dropped.append(prefix + key_text(key))
        if isinstance(value, list):
            for index, each in enumerate(value):
                if _is_lost(each):
                    value[index] = None
                    dropped.append(f"{prefix}{index}")
    return dropped


def _mappings_in(value: Value) -> list[dict[Value, Value]]:
    if isinstance(value, Instance):
        return [value.items, value.fields]
    return [value] if isinstance(value, dict) else []


def _repack(job: RepairJob, folder: Folder, file: File) -> Cure | None:
    """Write the same objects and storages again: in a whole zip, and without secrets."""
    # Each checkpoint of a run has the same training_args.bin, which is nothing but its pickle.
    pickle = main_pickle(file)
    is_all_pickle = file.format == FileFormat.TORCH_ZIP and not (pickle.persistent_ids or file.errors)
    key = pickle if is_all_pickle else file, file.source.name
    if key not in job.repacked:
        job.repacked[key] = _repacked(_own_copy(file))
    output = job.repacked[key]
    if output is None:
        return None
    if file.errors:
        return Cure(Code.TRUNCATED, folder, file.path, "write the zip's directory again, losing nothing", [output])
    return Cure(Code.SECRET, folder, file.path, "set the stored token to None", [output])


def _repacked(file: File) -> OutputFile | None:
    """The new file. None if it would be no different, or cannot be made. The pickle of `file` is edited."""
    is_bare_pickle = file.format == FileFormat.PICKLE and len(file.pickles) == 1
    if not is_bare_pickle and file.format not in _SAVED_BY_TORCH:
        return None
    pickle = main_pickle(file)
    if not blank_secrets(pickle.root) and not file.errors:
        return None
    if is_bare_pickle:
        return SmallFile(file.source.name, write_pickle(pickle.root, file.path))
    by_key = {storage.key: storage for storage in file.get_storages()}
    storages = {}
    for node in [*pickle.persistent_ids, *(tensor.storage_id for tensor in pickle.like_tensors)]:
        found = parse_storage_id(node.value, file.path)
        if found is None or found.view != (0, found.length) or found.key not in by_key:
            return None  # The zip format has no way to say these.
        node.value = node.value[:5]  # Only the legacy format has a sixth member, for a view.
        storages[found.key] = whole_storage(by_key[found.key], found.dtype)
    return TorchZip(file.source.name, write_pickle(pickle.root, file.path), storages)
