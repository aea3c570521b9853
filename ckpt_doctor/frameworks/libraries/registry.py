"""The libraries, and the models that they would open under a path. A new library is one module and one row here."""

from collections.abc import Iterator, Mapping, Sequence

from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import AnyTensor
from ckpt_doctor.frameworks.libraries.diffusers import DIFFUSERS, MODEL_INDEX
from ckpt_doctor.frameworks.libraries.library import Library, Model
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder, all_load
from ckpt_doctor.frameworks.libraries.peft import PEFT
from ckpt_doctor.frameworks.libraries.sentence_transformers import MODULES, SENTENCE_TRANSFORMERS
from ckpt_doctor.frameworks.libraries.transformers import TRANSFORMERS
from ckpt_doctor.frameworks.loaded import Loaded, LoadedIndex

LIBRARIES: tuple[Library, ...] = (SENTENCE_TRANSFORMERS, DIFFUSERS, PEFT, TRANSFORMERS)
"""The first that recognises a folder gets it."""


def library_of(folder: Folder, among: Sequence[Library] = LIBRARIES) -> Library | None:
    """The library that would open a folder, going by the names in it."""
    return next((library for library in among if library.recognises(folder)), None)


def has_parts(folder: Folder) -> bool:
    """Whether the folder is one model that is spread over subfolders, such as a pipeline."""
    return MODEL_INDEX in folder.files or MODULES in folder.files


def find_models(folders: Sequence[Folder], whole: Loaded) -> list[Model]:
    """The models in `folders`, which list each folder before those inside it. A model of several parts is one."""
    index = LoadedIndex(whole)
    taken: set[str] = set()
    models = []
    for folder in folders:
        if folder.path not in taken and (model := _examine(folder, index, LIBRARIES)):
            models.append(model)
            taken.update(part.path for part in with_parts(model))
    return models


def check_weights(folder: Folder, weights: Mapping[str, AnyTensor], path: str) -> list[Finding]:
    """Hold any weights, which findings call `path`, against the config and the tokenizer in a folder."""
    for library in (PEFT, TRANSFORMERS, DIFFUSERS):
        model = ModelFolder(folder)
        model.give(weights, path)
        if library.config in folder.files and library.check(model):
            return model.findings
    return []


def with_parts(model: Model) -> Iterator[Model]:
    yield model
    for part in model.parts:
        yield from with_parts(part)


def _examine(folder: Folder, index: LoadedIndex, libraries: Sequence[Library]) -> Model | None:
    library = library_of(folder, libraries)
    if library is None:
        return None
    opened = ModelFolder(folder, index)
    identity = library.check(opened)
    if identity is None:
        return None
    later = libraries[libraries.index(library) + 1 :]
    examined = [_examine(part, index, later if part is folder else LIBRARIES) for part in identity.parts]
    parts = [part for part in examined if part is not None]
    inner = next((part for part in parts if part.path == folder.path), None)
    loads = opened.loads if len(parts) == len(examined) else all_load([opened.loads, None])
    return Model(
        folder.path,
        library.name,
        identity.architecture or (inner.architecture if inner else None),
        all_load([loads, *(part.loads for part in parts)]),
        list(dict.fromkeys([*opened.findings, *(finding for part in parts for finding in part.findings)])),
        is_adapter=library.opens_adapters or bool(inner and inner.is_adapter),
        description=identity.description or (inner.description if inner else ""),
        blueprint=identity.blueprint,
        parts=parts,
        loads_but_for_parts=loads,
    )
