"""Finds the subfolders of a model of several parts, and those that are lost."""

from collections.abc import Callable, Sequence

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, error
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.frameworks.libraries.checks.tokenizer import read_tokenizer
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder

_FETCH = "copy or download it again"
_OTHER_FORMS = regex(r"onnx|openvino|global_step[0-9]+|pytorch_model_fsdp_0")
_TEXT_FILES = (".json", ".txt", ".md", ".jinja")


def check_parts(
    model: ModelFolder, index: str, names: Sequence[str], has_no_weights: Callable[[str], bool] = lambda name: False
) -> list[Folder]:
    """The named subfolders that hold a model. Of the others, such as a scheduler's, the JSON files are read."""
    parts = []
    for name in names:
        folder = model.folder.folders.get(name)
        try:
            if "/" in name:
                model.doubt()
            elif folder is None or not folder.files:
                message = f"{index} lists this part, but it is not there"
                model.report(error(Code.MISSING_FILE, model.folder.join(name), message, _FETCH))
            elif has_no_weights(name) or not _is_for_a_model(folder):
                _check_settings(model, folder)
            elif not lacks_weights(model, folder):
                parts.append(folder)
        except CheckpointError as failure:  # It cannot be listed, which the survey reports.
            model.weigh(failure.finding)
    return parts


def lacks_weights(model: ModelFolder, part: Folder) -> bool:
    """Whether a part has no weights for any program, not even for ONNX or Flax. If so, that is reported."""
    has_other_files = any(not name.endswith(_TEXT_FILES) and not name.startswith(".") for name in part.files)
    if has_other_files or any(map(_OTHER_FORMS.fullmatch, part.folders)):
        return False
    model.report(error(Code.MISSING_FILE, part.path, "the weights of this part of the model are not there", _FETCH))
    return True


def _is_for_a_model(folder: Folder) -> bool:
    return "config.json" in folder.files or any(name.endswith((".safetensors", ".bin")) for name in folder.files)


def _check_settings(model: ModelFolder, folder: Folder) -> None:
    part = model.part(folder)
    read_tokenizer(part)
    for name in ("config.json", "scheduler_config.json", "preprocessor_config.json"):
        part.read(name)
    model.include(part)
