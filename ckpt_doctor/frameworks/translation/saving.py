"""A checkpoint's tensors as `save_pretrained` of transformers would write them, with the config that describes them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, refusal, warning
from ckpt_doctor.core.tensors.names import unwrapping
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import listed, quote
from ckpt_doctor.frameworks.translation.architecture import Architecture, find_architecture, table
from ckpt_doctor.frameworks.translation.foreign.family import Family, translated
from ckpt_doctor.frameworks.translation.foreign.registry import family_of
from ckpt_doctor.frameworks.translation.steps import Config
from ckpt_doctor.loaders.discovery.names import CONFIG
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint


@dataclass
class SavedModel:
    tensors: dict[str, AnyTensor]
    config: Config | None
    """None if none was given, and the checkpoint records none."""
    left_out: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def saved_model(
    checkpoint: Checkpoint, tensors: Mapping[str, AnyTensor], config: Config | None, origin: Collection[str] = ()
) -> SavedModel:
    """Bring the wanted `tensors` of a checkpoint under the names that transformers saves.

    `origin` has the names in a file of the same model, such as the one that the run started from.
    """
    model = SavedModel(unwrapped(tensors, checkpoint.path), config)
    if family := family_of(checkpoint.weights, config):
        model = _from_foreign(checkpoint, model.tensors, family, config)
        config = model.config
    elif config and config.get("auto_map") and (family := family_of(checkpoint.weights)):
        message = f"the config is for code of its own, for which there are no rules, so {family.title}'s names are kept"
        help = "unless that code has these very names, give --config that of a model which transformers has built in"
        model.findings.append(warning(Code.LIVE_NAMES, checkpoint.path, message, help))
    if config is None or "model_type" not in config:
        return model
    architecture = find_architecture(config, model.tensors)
    if architecture is None:
        model.remarks.append(
            f"the model type {str(config['model_type'])[:80]} is not in our table of transformers "
            f"{table()['release']}, so the tensors keep their names, and tied ones are all written"
        )
        return model
    if config.get("architectures") == [f"FSDP{architecture.name}"]:
        model.config = {**config, "architectures": [architecture.name]}
    _take_out_of_wrapper(model, architecture, checkpoint)
    if architecture.find_live(model.tensors):
        _drop_copies(model, architecture, {name: name for name in model.tensors}, checkpoint.path)
        model.tensors = _like(architecture, model.tensors, origin).to_saved(model.tensors, checkpoint.path)
    else:
        _drop_copies(model, architecture, _by_live_name(architecture, model.tensors), checkpoint.path)
    return model


def as_foreign_model(checkpoint: Checkpoint, family: Family, *others: Checkpoint) -> SavedModel | None:
    """All the weights of a checkpoint with foreign names, translated. None if that would be refused.

    The config is the one beside it, else one made from its own settings, else one that lies beside the `others`.
    """
    for config in (_config_beside(checkpoint), *filter(None, map(_config_beside, others))):
        with suppress(CheckpointError):
            return _from_foreign(checkpoint, unwrapped(checkpoint.weights, checkpoint.path), family, config)
    return None


def _config_beside(checkpoint: Checkpoint) -> Config | None:
    for folder in checkpoint.model_folders:
        if CONFIG in folder.files:
            with suppress(CheckpointError):
                return read_json_object(folder.files[CONFIG], Code.BAD_CONFIG, "")
    return None


def _from_foreign(
    checkpoint: Checkpoint, tensors: Mapping[str, AnyTensor], family: Family, config: Config | None
) -> SavedModel:
    translation = family.plan(checkpoint, config)
    unneeded = list(filter(translation.unneeded.fullmatch, tensors)) if translation.unneeded else []
    needed = {name: tensor for name, tensor in tensors.items() if name not in unneeded}
    renaming = unwrapping(checkpoint.weights)
    whole = {renaming.apply(name): tensor for name, tensor in checkpoint.weights.items()}
    excluded = {name: tensor for name, tensor in whole.items() if name not in tensors}
    made = translated(needed, translation, checkpoint.path, excluded)
    return SavedModel(made, translation.config, unneeded, list(translation.remarks), list(translation.findings))


def unwrapped(tensors: Mapping[str, AnyTensor], path: str) -> dict[str, AnyTensor]:
    """The tensors without what torch.compile, DDP and the like have added to their names."""
    renaming = unwrapping(tensors)
    renamed = {renaming.apply(name): tensor for name, tensor in tensors.items()}
    if len(renamed) < len(tensors):
        message = f"without {listed(renaming.parts)} some tensors would have the same name"
        raise refusal(Code.NAME_CLASH, path, message, "leave one of each pair out with --exclude")
    return renamed


def _take_out_of_wrapper(model: SavedModel, architecture: Architecture, checkpoint: Checkpoint) -> None:
    """Take off the attribute under which a class of the user's, such as a LightningModule, kept the model."""
    prefixes = _wrapper_prefixes(architecture, model.tensors)
    if not prefixes:
        return
    prefix = prefixes[0]
    if all(name.startswith(prefix) for name in model.tensors):
        model.tensors = {name.removeprefix(prefix): tensor for name, tensor in model.tensors.items()}
        model.remarks.append(f"`{prefix}` was taken off the names, since {architecture.name} does not have it")
        return
    message = (
        f"the {architecture.name} lies under {listed(f'`{each}`' for each in prefixes)} among other weights, "
        "so from_pretrained would start it at random"
    )
    key = ".".join(filter(None, (checkpoint.key, "".join(unwrapping(checkpoint.weights).prefixes) + prefix[:-1])))
    help = f"unless a class of your own will open the output, take the model alone with --key {quote(key)}"
    model.findings.append(warning(Code.MODEL_MISMATCH, checkpoint.path, message, help))


def _wrapper_prefixes(architecture: Architecture, names: Collection[str]) -> list[str]:
    """The prefixes under which all of the class's fixed weights lie, if the names are not the class's as they are."""
    config = architecture.config
    if config.get("auto_map") or config.get("architectures") not in (None, [architecture.name]):
        return []
    fixed = architecture.always_built()
    ties = architecture.ties(fixed)
    forms = [{name, *architecture.saved_names(name)} for name in fixed if name not in ties]
    if not forms or any(form in names for each in forms for form in each):
        return []
    found = {name.removesuffix(form) for name in names for form in forms[0] if name.endswith(f".{form}")}
    if not any(name.startswith(f"{architecture.prefix}.") for name in fixed):
        found.discard(f"{architecture.prefix}.")  # A base model takes the weights of a class with a head.
    return sorted(start for start in found if all(any(start + form in names for form in each) for each in forms))


def _like(architecture: Architecture, live: Collection[str], origin: Collection[str]) -> Architecture:
    """The architecture that gives the names of `origin` back, if those are of this model and not live themselves."""
    if not origin or architecture.find_live(origin):
        return architecture
    loaded = Architecture(architecture.name, architecture.config, origin)

    def hits(candidate: Architecture) -> int:
        return sum(candidate.saved_names(name)[0].replace("*", "0") in origin for name in live)

    return loaded if hits(loaded) > hits(architecture) else architecture


def _by_live_name(architecture: Architecture, names: Collection[str]) -> dict[str, str]:
    """For tensors that have their saved names already. Experts are never tied, and there can be very many."""
    return {architecture.live_names(name)[0]: name for name in names if ".experts." not in name}


def _drop_copies(model: SavedModel, architecture: Architecture, names: Mapping[str, str], path: str) -> None:
    """Leave out what loading fills in by itself. `names` gives each tensor's name by its live one."""
    dropped = [names[name] for name in sorted(architecture.unsaved) if name in names]
    differing = []
    for copy, original in architecture.ties(names).items():
        if _are_equal(model.tensors[names[copy]], model.tensors[names[original]]):
            dropped.append(names[copy])
        else:
            differing.append(f"{names[copy]} and {names[original]}")
    for name in dict.fromkeys(dropped):
        del model.tensors[name]
        model.left_out.append(name)
    if differing:
        message = f"the config ties {listed(differing, 2)}, but their values differ, so both are written"
        help = 'set "tie_word_embeddings": false in the output\'s config.json, or a loader may use one for both'
        model.findings.append(warning(Code.MODEL_MISMATCH, path, message, help))


def _are_equal(first: AnyTensor, second: AnyTensor) -> bool:
    """Compare the values unless they are the same bytes. FSDP saves a tied weight twice, and a run can untie it."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    if first.identity == second.identity:
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    from ckpt_doctor.core.tensors.reading import read_bands

    bands = zip(read_bands(first), read_bands(second), strict=True)
    return all(one.tobytes() == other.tobytes() for one, other in bands)
