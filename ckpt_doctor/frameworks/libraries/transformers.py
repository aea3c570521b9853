"""What `from_pretrained` of transformers makes of a folder."""

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.frameworks.libraries.library import Library, Model
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.json_files import read_json_object

CONFIG = "config.json"


def _recognises(folder: Folder) -> bool:
    has_weights = any(names.MODEL_FILE.fullmatch(names.unsharded_name(name) or name) for name in folder.files)
    return CONFIG in folder.files and has_weights


def _examine(loaded: Loaded) -> Model | None:
    assert loaded.folder is not None
    try:
        config = read_json_object(
            loaded.folder.files[CONFIG], Code.BAD_CONFIG, "copy it again, or take the base model's"
        )
    except CheckpointError as failure:
        return Model(
            loaded.path, "transformers", None, None if failure.finding.is_about_access else False, [failure.finding]
        )
    match config:
        case {"model_type": str(), "architectures": [str(architecture), *_]}:
            return Model(loaded.path, "transformers", architecture, None)
    return None


TRANSFORMERS = Library("transformers", _recognises, _examine)
