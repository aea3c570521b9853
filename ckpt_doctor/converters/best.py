"""The checkpoint that Trainer recorded as a run's best."""

from itertools import islice
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.frameworks.trainer.folder import TrainerFolder, checkpoints_in
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint


class _Best(NamedTuple):
    step: int
    folder: Folder | None
    """None if it is gone."""


def best_checkpoint(folder: Folder, files: FileCache) -> Folder:
    """The best checkpoint of a run, or of the run that a checkpoint is from. Refuses if there is none."""
    best = _recorded(folder, files)
    if best is None:
        help = "Trainer records one under metric_for_best_model; leave out --best, or give a checkpoint as the path"
        raise refusal(Code.NO_WEIGHTS, folder.path, "no best checkpoint is recorded", help)
    if best.folder is None:
        message = f"the best checkpoint was that of step {best.step}, and it is not here any more"
        raise refusal(Code.MISSING_FILE, folder.path, message, "fetch it, or leave out --best")
    return best.folder


def mention_best(run: Folder, taken: Checkpoint, files: FileCache) -> list[str]:
    """A remark if the folder is a run whose best checkpoint is not the one that was taken."""
    best = _recorded(run, files) if checkpoints_in(run) else None
    if best is None or best.folder is None or best.folder.path in (each.path for each in taken.model_folders):
        return []
    is_final_model = run.path in (each.path for each in taken.model_folders)
    if is_final_model and TrainerFolder(run, files).args.get("load_best_model_at_end") is True:
        return []
    words = f"Trainer recorded {best.folder.name} as the best checkpoint; to take that instead, add --best"
    return [Help(words, command("convert", run.path, "--best", "--to", "hf"))]


def _recorded(folder: Folder, files: FileCache) -> _Best | None:
    """What the newest state says. The run's own state can be older than its checkpoints, after a resume."""
    saves = (TrainerFolder(each, files) for each in reversed(checkpoints_in(folder)))
    states = [*islice((save for save in saves if save.state.fields), 1), TrainerFolder(folder, files)]
    recording = [state for state in states if state.best_step is not None]
    if not recording:
        return None
    newest = max(recording, key=lambda state: state.step or 0)
    assert newest.best_step is not None
    return _Best(newest.best_step, newest.best_folder(newest.state.fields["best_model_checkpoint"], newest.step))
