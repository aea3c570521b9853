"""All that a path holds, as one tree of values."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Severity, refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.discovery.survey import Candidate, Survey
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.loading import load_checkpoint
from ckpt_doctor.loaders.saved_state.reader import load_saved_state


def contents(found: Survey, files: FileCache) -> Value:
    """A file's root, or a dict by relative name. Raises `CheckpointError` if any of it is damaged."""
    if found.file is not None:
        [candidate] = found.candidates
        if candidate.layout.is_one_tree:
            return joined_root(candidate, files)
        return whole_root(files.load(found.file))
    assert found.folder is not None
    if (saved := load_saved_state(found.folder, files)) is not None:
        if len(saved) == 1:
            return next(iter(saved.values()))
        beside = [each for each in found.candidates if not each.layout.holds_weights]
        return saved | dict(_entries(found.folder, beside, files))
    entries = dict(_entries(found.folder, found.candidates, files))
    if not entries:
        raise refusal(Code.NOT_A_CHECKPOINT, found.folder.path, "the folder holds no checkpoint file", "check the path")
    return entries["."] if entries.keys() == {"."} else entries


def whole_root(file: File) -> Value:
    """What a file holds. Raises `CheckpointError` if it is damaged."""
    root = file.root
    file.require_intact()
    return root


def joined_root(candidate: Candidate, files: FileCache) -> Value:
    """What the files of a layout that is one tree hold together."""
    checkpoint = load_checkpoint(candidate, files, WeightChoice())
    if checkpoint.state is not None:
        return whole_state(checkpoint)
    checkpoint.require_weights()
    return checkpoint.weights


def whole_state(checkpoint: Checkpoint) -> Value:
    """The checkpoint's whole tree. Raises at any damage, also outside the weights, since that leaves holes in it."""
    for finding in (*checkpoint.faults, *checkpoint.findings):
        if finding.severity is Severity.ERROR:
            raise CheckpointError(finding)
    if checkpoint.state is None:
        checkpoint.require_weights()
    return checkpoint.state


def _entries(top: Folder, candidates: list[Candidate], files: FileCache) -> Iterator[tuple[str, Value]]:
    def relative(path: str) -> str:
        return "." if path == top.path else path.removeprefix(top.join(""))

    for candidate in candidates:
        folder = candidate.folders[0]
        if candidate.layout.is_one_tree:
            path = folder.path if candidate.layout.is_named_by_folder else folder.join(candidate.model_name)
            yield relative(path), joined_root(candidate, files)
            continue
        for file in files.load_all(candidate.sources.values()):
            if not (candidate.is_guess and file.errors):
                yield relative(file.path), whole_root(file)
