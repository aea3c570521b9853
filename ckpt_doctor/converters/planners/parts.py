"""Plans a model of several parts, such as a diffusers pipeline or a sentence-transformers model, as a whole."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.converters.commit_order import model_order
from ckpt_doctor.converters.companions import copies_of, lies_in
from ckpt_doctor.converters.description import Description, describe
from ckpt_doctor.converters.destination import Destination, chosen, folder_for_folder
from ckpt_doctor.converters.model_files import ModelFile, model_file
from ckpt_doctor.converters.output_checks import check_tree
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion
from ckpt_doctor.converters.planners.export import Export, export_weights
from ckpt_doctor.converters.precision import main_dtype
from ckpt_doctor.converters.trainer_files import trainer_files
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.names import unwrapping
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.libraries.peft import PEFT
from ckpt_doctor.frameworks.libraries.registry import has_parts
from ckpt_doctor.frameworks.libraries.sentence_transformers import MODULES
from ckpt_doctor.frameworks.libraries.transformers import TRANSFORMERS
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.steps import step_name
from ckpt_doctor.loaders.discovery.survey import Candidate, Survey, survey_folder
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.formats.json_files import read_strict_json
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.loading import load_checked
from ckpt_doctor.loaders.saved_state.reader import MANIFEST, STATE

_OTHER_RUNTIMES = regex(r".+\.(?:onnx(?:[._]data)?|msgpack|h5|gguf|tflite|ot|mlmodel|pb)|openvino_.+\.(?:bin|xml)")
"""The same weights for another program, which no conversion of ours would reach."""
_TRAINERS_OWN = (names.TRAINER_STATE, names.TRAINING_ARGS, LATEST)
_INNER_MODEL = regex(r"(?:auto_)?model\.")
"""Where the Transformer module of sentence-transformers keeps its model."""


class _Part(NamedTuple):
    """One set of weights, and the folder of the model that it belongs in."""

    checkpoint: Checkpoint
    folder: Folder
    file: ModelFile


def root_of_parts(conversion: Conversion) -> Folder | None:
    """The folder of a model of several parts, if that is what the conversion asks for."""
    options = conversion.options
    if conversion.file is not None or conversion.folder is None or options.with_state or options.config is not None:
        return None
    if options.choice.key is not None or options.selection.narrows:
        return None
    if options.output and chosen(options.output, options.to).is_file:
        return None
    if has_parts(conversion.folder) and not options.best:
        return conversion.folder
    return next(filter(has_parts, conversion.checkpoint.model_folders), None)


def plan_parts(conversion: Conversion) -> Plan:
    """Mirror the tree: each set of weights gets the name that its library opens, and the other files are copied."""
    options, root = conversion.options, root_of_parts(conversion)
    assert root is not None and conversion.folder is not None
    if options.output:
        destination = chosen(options.output, options.to)
    else:
        destination = folder_for_folder(conversion.folder, [root], options.to)
    found = survey_folder(root)
    for finding in found.findings:
        if finding.is_about_access:
            raise CheckpointError(finding)
    folders, passed_over = _own_folders(found, destination)
    from_shards = _from_shards(conversion, root, found)
    parts = from_shards or list(_from_model_files(conversion, found, folders))
    if not parts:
        raise refusal(Code.NO_WEIGHTS, root.path, "none of the model's parts has weights", "check the path")

    plan = Plan(
        source=root.path,
        inputs=[source for folder in folders for source in folder.files.values()],
        destination=destination,
        outputs=[],
        remarks=conversion.remarks if from_shards or root is not conversion.folder else [],
        findings=[] if from_shards else check_tree(root),
    )
    dtypes = {}
    for part in parts:
        export = _export(part, conversion)
        plan = _with_part(plan, part, export, _inside(root, part.folder))
        if not part.file.variant and not part.file.is_adapter:
            dtypes[part.folder.path] = main_dtype(export.selected.tensors)

    outputs, left_out, findings = list(plan.outputs), list(plan.left_out), list(plan.findings)
    if not lies_in(destination, [root]):
        for folder in folders:
            copied, others = _other_files(folder, root, found, parts)
            copies, problems = copies_of(copied, dtypes.get(folder.path))
            outputs, left_out, findings = outputs + copies, left_out + others, findings + problems
        read = {file.path.rpartition("/")[0] for part in parts for file in part.checkpoint.files}
        passed_over = [name for name in passed_over if root.join(name.rstrip("/")) not in read]
        states, problems = trainer_files(root, conversion.files)
        outputs, left_out, findings = [*outputs, *states], left_out + passed_over, findings + problems
    weights = [_inside(root, part.folder) + part.file.name for part in parts]
    return replace(plan, outputs=outputs, order=model_order(outputs, *weights), left_out=left_out, findings=findings)


def _export(part: _Part, conversion: Conversion) -> Export:
    checkpoint, is_adapter = part.checkpoint, part.file.is_adapter
    description = describe([part.folder])
    if not is_adapter:
        description = description.without(PEFT.config)
    elif PEFT.config not in description.files:
        description = Description({})
    return export_weights(
        checkpoint, part.file.name, description, conversion.options, conversion.files, may_shard=not is_adapter
    )


def _with_part(plan: Plan, part: _Part, export: Export, prefix: str) -> Plan:
    """The plan with one more set of weights, which go into the subfolder `prefix`."""
    checkpoint = part.checkpoint
    for output in export.outputs:
        output.name = prefix + output.name
    selected = export.selected
    return replace(
        plan,
        inputs=[*plan.inputs, *(file.source for file in checkpoint.files)],
        outputs=[*plan.outputs, *export.outputs],
        tensors={
            **plan.tensors,
            **{f"{prefix}{part.file.name}:{name}": each for name, each in selected.tensors.items()},
        },
        left_out=[*plan.left_out, *(prefix + name for name in (*selected.left_out, *checkpoint.left_out))],
        changes=[*plan.changes, *export.changes],
        remarks=[*plan.remarks, *(f"{prefix}{part.file.name}: {remark}" for remark in selected.remarks)],
        findings=[*plan.findings, *checkpoint.all_findings, *export.findings],
    )


def _inside(root: Folder, folder: Folder) -> str:
    """What the names in a folder start with, counted from the root."""
    return "" if folder is root else f"{folder.path.removeprefix(root.join(''))}/"


def _own_folders(found: Survey, destination: Destination) -> tuple[list[Folder], list[str]]:
    """The folders that belong to the model, and the names of the others."""
    root = found.folders[0]
    folders, passed_over = [root], []
    reachable = set(root.folders.values())
    for folder in found.folders[1:]:
        if folder not in reachable or lies_in(destination, [folder]):
            continue
        if _belongs_to_the_run(folder, found):
            passed_over.append(_inside(root, folder))
        else:
            folders.append(folder)
            reachable.update(folder.folders.values())
    return folders, passed_over


def _belongs_to_the_run(folder: Folder, found: Survey) -> bool:
    """Whether a folder holds a save, shards, training state or logs, and no part of the model."""
    if any(each.layout.has_ranks and folder in each.folders for each in found.candidates):
        return True
    if MODULES in folder.files and MODULES in found.folders[0].files:
        return True
    is_save = folder.name.startswith("checkpoint") and step_name(folder.name) is not None
    return is_save or folder.name == "runs" or (folder.name == STATE and MANIFEST in folder.files)


def _from_model_files(conversion: Conversion, found: Survey, folders: list[Folder]) -> Iterator[_Part]:
    """Each set of weights that a library would open. Of two formats that is safetensors."""
    for folder in folders:
        sets: dict[ModelFile, list[tuple[ModelFile, Candidate]]] = {}
        for candidate in found.candidates:
            file = model_file(candidate.model_name) if folder in candidate.folders and candidate.sources else None
            if file is not None:
                sets.setdefault(file._replace(format=conversion.options.format), []).append((file, candidate))
        for file, forms in sets.items():
            # One whole file wins over shards, and an index without shards is left from a partial download.
            _, candidate = min(forms, key=lambda form: (form[1].is_lone_index, form[0].format, len(form[1].sources)))
            yield _Part(load_checked(candidate, conversion.files, conversion.options.choice), folder, file)


def _has_shards(found: Survey, root: Folder) -> bool:
    """Whether the root is a save with a training loop's shards, and not a run with such saves in it."""
    if MODULES not in root.files:
        return False
    homes = [folder for each in found.candidates if each.layout.has_ranks for folder in each.folders]
    return any(folder is root or (folder in root.folders.values() and not has_parts(folder)) for folder in homes)


def _from_shards(conversion: Conversion, root: Folder, found: Survey) -> list[_Part]:
    """Cut a live sentence-transformers model, whose names start with those of its modules, into those modules."""
    if not _has_shards(found, root) or PEFT.config in root.files:
        return []
    checkpoint = conversion.checkpoint
    checkpoint.require_weights()
    folders = _module_folders(root)
    renaming = unwrapping(checkpoint.weights)
    by_module: dict[str, dict[str, str]] = {}
    for name in checkpoint.weights:
        module, _, rest = renaming.apply(name).partition(".")
        by_module.setdefault(module, {})[name] = rest
    if strangers := [module for module in by_module if module not in folders]:
        if len(strangers) == len(by_module) and not checkpoint.world_size:
            return []
        message = f"it has weights under {listed(strangers)}, which are no modules of {MODULES}"
        raise refusal(Code.MODEL_MISMATCH, checkpoint.path, message, "choose the model's weights with --key")
    parts = []
    for module, inner in by_module.items():
        if all(map(_INNER_MODEL.match, inner.values())):
            inner = {name: rest.partition(".")[2] for name, rest in inner.items()}
        weights = {rest: checkpoint.weights[name] for name, rest in inner.items()}
        held = {rest: checkpoint.held_dtypes[name] for name, rest in inner.items() if name in checkpoint.held_dtypes}
        own = replace(checkpoint, weights=weights, held_dtypes=held, trainable=None)
        parts.append(_Part(own, folders[module], ModelFile(TRANSFORMERS, conversion.options.format)))
    return parts


def _module_folders(root: Folder) -> dict[str, Folder]:
    """The folder of each module that has one, by the module's name."""
    folders = {}
    for module in read_strict_json(root.files[MODULES], list, Code.BAD_CONFIG, "take it from the base model"):
        match module:
            case {"name": str(name), "path": ""}:
                folders[name] = root
            case {"name": str(name), "path": str(path)} if path in root.folders:
                folders[name] = root.folders[path]
    return folders


def _other_files(
    folder: Folder, root: Folder, found: Survey, parts: list[_Part]
) -> tuple[dict[str, Source], list[str]]:
    """The files of one folder that are copied, by their names in the output, and the names of those that are not."""
    converted = {part.file._replace(format="") for part in parts if part.folder is folder}
    checkpoints = {name for each in found.candidates if folder in each.folders for name in each.sources}
    copied, left_out = {}, []
    for name, source in folder.files.items():
        file, path = model_file(name), _inside(root, folder) + name
        if (file and file._replace(format="") in converted) or (folder is root and name in _TRAINERS_OWN):
            continue
        if names.is_ignored_file(name):
            continue
        is_parts_own = folder is not root and name.endswith(".safetensors")
        is_unwanted = _OTHER_RUNTIMES.fullmatch(name) or names.UNFINISHED.fullmatch(name) or name == names.ZERO_SCRIPT
        if is_unwanted or (name in checkpoints and not is_parts_own):
            left_out.append(path)
        else:
            copied[path] = source
    return copied, left_out
