"""All that a path holds, as one tree of values."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Severity, refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate, Survey
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.registry import load_checkpoint
from ckpt_doctor.loaders.saved_state.reader import load_saved_state
from ckpt_doctor.loaders.trainer.state import load_trainer_state

_JOINED_LAYOUTS = ("hub-shards", "dcp")


def contents(found: Survey, files: FileCache) -> Value:
    """A file's root, or a dict by relative name. Raises `CheckpointError` if any of it is damaged."""
    if found.file is not None:
        [candidate] = found.candidates
        if candidate.layout in _JOINED_LAYOUTS:
            return joined_root(candidate, files)
        is_json = candidate.layout == "trainer-state"
        return whole_root(load_trainer_state(found.file) if is_json else files.load(found.file))
    assert found.folder is not None
    if (saved := load_saved_state(found.folder, files)) is not None:
        if len(saved) == 1:
            return next(iter(saved.values()))
        beside = [each for each in found.candidates if each.layout == "trainer-state"]
        return saved | dict(_entries(found.folder, beside, files))
    match found.candidates:
        case [Candidate("dcp", _, [folder]) as only] if folder is found.folder:
            return joined_root(only, files)
    if entries := dict(_entries(found.folder, found.candidates, files)):
        return entries
    raise refusal(Code.NOT_A_CHECKPOINT, found.folder.path, "the folder holds no checkpoint file", "check the path")


def whole_root(file: File) -> Value:
    root = file.root
    file.require_intact()
    return root


def joined_root(candidate: Candidate, files: FileCache) -> Value:
    """What Hub shards or a distributed checkpoint hold together."""
    checkpoint = load_checkpoint(candidate, files, WeightChoice())
    if candidate.layout == "dcp":
        return whole_state(checkpoint)
    checkpoint.require_weights()
    return checkpoint.weights


def whole_state(checkpoint: Checkpoint) -> Value:
    """Damage outside the weights is no fault of a checkpoint, but leaves holes in its state."""
    errors = checkpoint.faults + [finding for finding in checkpoint.findings if finding.severity is Severity.ERROR]
    if errors:
        raise CheckpointError(errors[0])
    if checkpoint.state is None:
        checkpoint.require_weights()
    return checkpoint.state


def _entries(top: Folder, candidates: list[Candidate], files: FileCache) -> Iterator[tuple[str, Value]]:
    def relative(path: str) -> str:
        return "." if path == top.path else path.removeprefix(top.join(""))

    for candidate in candidates:
        folder = candidate.folders[0]
        if candidate.layout == "dcp":
            yield relative(folder.path), joined_root(candidate, files)
        elif candidate.layout == "hub-shards":
            _, unsharded = next(filter(None, map(names.group_of, candidate.sources)))
            yield relative(folder.join(unsharded)), joined_root(candidate, files)
        else:
            for source in candidate.sources.values():
                file = load_trainer_state(source) if candidate.layout == "trainer-state" else files.load(source)
                if not (candidate.is_guess and file.errors):
                    yield relative(source.path), whole_root(file)
