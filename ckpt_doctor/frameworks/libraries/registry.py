"""The libraries, and the models that they would open under a path. A new library is one module and one row here."""

from collections.abc import Sequence

from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.frameworks.libraries.library import Library, Model
from ckpt_doctor.frameworks.libraries.transformers import TRANSFORMERS
from ckpt_doctor.frameworks.loaded import Loaded, LoadedIndex

LIBRARIES: tuple[Library, ...] = (TRANSFORMERS,)
"""The first that recognises a folder gets it."""


def find_models(folders: Sequence[Folder], whole: Loaded) -> list[Model]:
    """The models in `folders`, which list each folder before those inside it."""
    index = LoadedIndex(whole)
    models = []
    for folder in folders:
        library = next((library for library in LIBRARIES if library.recognises(folder)), None)
        if library is not None and (model := library.examine(index.in_folder(folder))):
            models.append(model)
    return models
