"""What sentence-transformers makes of a folder: a list of modules, of which the first is a model of transformers."""

from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.frameworks.libraries.checks.parts import check_parts, lacks_weights
from ckpt_doctor.frameworks.libraries.library import Identity, Library
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder
from ckpt_doctor.frameworks.libraries.transformers import WEIGHTS_FILES
from ckpt_doctor.loaders.discovery.names import CONFIG

MODULES = "modules.json"
_OWN_CONFIGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
_WITH_FILES = ("Transformer", "Pooling", "Dense")
"""The modules that cannot do without their folder. That of Normalize is empty, and Git drops it."""
_ROUTERS = ("Router", "Asym")
"""These have no weights of their own. Each of their modules has a folder, which is checked by itself."""


def _check(model: ModelFolder) -> Identity | None:
    modules = model.read(MODULES, object)
    if modules is None:
        return Identity(None)
    kinds = _kinds_by_path(modules)
    if not kinds:
        return None
    for name in _OWN_CONFIGS:
        model.read(name)
    if not set(kinds.values()) <= {*_WITH_FILES, "Normalize"}:
        model.doubt()
    parts: list[Folder] = []
    if "" in kinds and kinds[""] not in _ROUTERS and not lacks_weights(model, model.folder):
        parts.append(model.folder)
    inside = [path for path, kind in kinds.items() if path and kind in _WITH_FILES]
    parts += check_parts(model, MODULES, inside, has_no_weights=lambda path: kinds[path] == "Pooling")
    dense = [part for part in parts if part is not model.folder and kinds[part.name] == "Dense"]
    for part in dense:
        _check_dense(model, model.part(part))
    return Identity(None, parts=[part for part in parts if part not in dense])


def files_of_modules(folder: Folder) -> dict[str, Source]:
    """All that makes the model of transformers in a folder one of sentence-transformers, by relative name."""
    kinds = _kinds_by_path(ModelFolder(folder).read(MODULES, object))
    if kinds.get("") != "Transformer":
        return {}
    files = {name: folder.files[name] for name in (MODULES, *_OWN_CONFIGS) if name in folder.files}
    for path in sorted(kinds.keys() & folder.folders.keys()):
        files |= {f"{path}/{name}": source for name, source in folder.folders[path].files.items()}
    return files


def _kinds_by_path(modules: object) -> dict[str, str]:
    """The class of each module by its folder. Empty if the file is some other program's modules.json."""
    if not isinstance(modules, list):
        return {}
    kinds = {}
    for module in modules:
        match module:
            case {"path": str(path), "type": str(kind)}:
                kinds[path] = kind.rpartition(".")[2]
    return kinds


def _check_dense(model: ModelFolder, dense: ModelFolder) -> None:
    dense.open_weights(WEIGHTS_FILES)
    weight = dense.weights.get("linear.weight")
    match dense.read(CONFIG):
        case {"in_features": int(columns), "out_features": int(rows)} if weight is not None:
            if weight.shape != (rows, columns):
                message = f"linear.weight has shape {list(weight.shape)}, but {CONFIG} asks for {[rows, columns]}"
                dense.mismatch(message, f"take {CONFIG} and the weights from the same save")
        case _:
            dense.doubt()
    model.include(dense)


SENTENCE_TRANSFORMERS = Library(
    "sentence-transformers",
    config=MODULES,
    weights_files=WEIGHTS_FILES,
    recognises=lambda folder: MODULES in folder.files,
    check=_check,
)
