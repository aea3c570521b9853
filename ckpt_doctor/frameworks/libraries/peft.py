"""What `PeftModel.from_pretrained` makes of an adapter's folder. The base model is not looked at."""

from collections.abc import Collection, Mapping
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import Shape
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.frameworks.libraries import transformers
from ckpt_doctor.frameworks.libraries.checks.layers import stacks_in
from ckpt_doctor.frameworks.libraries.checks.prefixes import PEFT_PREFIX, check_wrappers
from ckpt_doctor.frameworks.libraries.checks.tokenizer import read_tokenizer
from ckpt_doctor.frameworks.libraries.library import Identity, Library
from ckpt_doctor.frameworks.libraries.model_folder import RESTORE, ModelFolder, has_weights_file, size_in
from ckpt_doctor.loaders.discovery.names import ADAPTER_CONFIG, ADAPTER_FILES, CONFIG

_FACTOR = regex(r"(?P<module>.+)\.(?P<factor>lora_(?:embedding_)?[AB])(?:\.weight)?")
_PLAIN_PATTERN = regex(r"[\w.]+")
_OTHER_SHAPES = ("target_parameters", "use_bdlora", "megatron_config", "arrow_config")
"""With one of these, a factor's size is not the rank."""
_TASK_HEADS = ("classifier", "score", "qa_outputs")
"""PEFT puts a task's usual heads into `modules_to_save`, of which a model has one."""
_MAGNITUDE = ".lora_magnitude_vector"
_OTHER_SAVE = "take the adapter from another save, or convert it from the run's shards"
_SAME_SAVE = f"take {ADAPTER_CONFIG} and the weights from the same save"


def _recognises(folder: Folder) -> bool:
    if ADAPTER_CONFIG not in folder.files:
        return False
    return has_weights_file(folder, ADAPTER_FILES) or not _has_whole_model(folder)


def _has_whole_model(folder: Folder) -> bool:
    return CONFIG in folder.files and has_weights_file(folder, transformers.WEIGHTS_FILES)


def _check(model: ModelFolder) -> Identity | None:
    model.open_weights(ADAPTER_FILES)
    if not model.has_weights:
        return None
    parts = [model.folder] if _has_whole_model(model.folder) else []
    config = model.read(ADAPTER_CONFIG)
    if config is None:
        return Identity(None, "adapter", parts=parts)
    if not isinstance(config.get("peft_type"), str):
        message = "it has no peft_type, so PEFT cannot tell what kind of adapter this is"
        model.report(error(Code.BAD_CONFIG, model.folder.join(ADAPTER_CONFIG), message, RESTORE))
        return Identity(None, "adapter", parts=parts)
    read_tokenizer(model)
    if model.weights and check_wrappers(model) and _is_wrapped_once(model) and _is_gathered(model):
        if config["peft_type"] == "LORA":
            _check_lora(model, config)
        else:
            model.doubt()
    return Identity(None, _described(config), parts=parts)


def _is_wrapped_once(model: ModelFolder) -> bool:
    if not all(name.startswith(2 * PEFT_PREFIX) for name in model.weights):
        return True
    message = (
        f"its names start with `{PEFT_PREFIX}` twice, as when get_peft_model is called on a PEFT model, "
        "so PEFT would leave the adapter untrained"
    )
    model.mismatch(message, model.converting("write it with one", "--rename", f"{2 * PEFT_PREFIX}={PEFT_PREFIX}"))
    return False


def _is_gathered(model: ModelFolder) -> bool:
    empty = [name.removeprefix(PEFT_PREFIX) for name, tensor in model.weights.items() if tensor.shape == (0,)]
    if empty:
        message = f"{empty[0]} has shape [0]: it is ZeRO-3's placeholder, saved without gathering"
        model.mismatch(message, _OTHER_SAVE)
    return not empty


def _described(config: Mapping[str, Any]) -> str:
    """Such as `LoRA adapter of rank 8 on q_proj, v_proj, for gpt2`."""
    kind = config["peft_type"]
    if kind == "LORA":
        kind = "DoRA" if config.get("use_dora") is True else "LoRA"
    words = f"{listed([kind])} adapter"
    if rank := size_in(config, "r"):
        words += f" of rank {rank}"
    targets = config.get("target_modules")
    if isinstance(targets, str | list) and targets:
        words += f" on {listed([targets] if isinstance(targets, str) else sorted(map(str, targets)))}"
    base = config.get("base_model_name_or_path")
    if isinstance(base, str) and base:
        words += f", for {listed([base])}"
    return words


def _check_lora(model: ModelFolder, config: Mapping[str, Any]) -> None:
    modules: dict[str, dict[str, Shape]] = {}
    for match in filter(None, map(_FACTOR.fullmatch, model.weights)):
        modules.setdefault(match["module"], {})[match["factor"]] = model.weights[match.string].shape
    # transformers' own load_adapter takes names without the prefix, and PEFT does not.
    if not modules or not all(module.startswith(PEFT_PREFIX) and _is_targeted(module, config) for module in modules):
        model.doubt()
    if _may_lack_layers(model, config):
        model.doubt()
    _check_pairs(model, modules)
    if config.get("use_dora") is True:
        _check_magnitudes(model, modules)
    if not any(config.get(option) for option in _OTHER_SHAPES):
        _check_ranks(model, modules, config)


def _is_targeted(module: str, config: Mapping[str, Any]) -> bool:
    """Whether the config names the module. A pattern from a file is never run, so any is taken to match."""
    targets = config.get("target_modules")
    return not isinstance(targets, list) or any(module.endswith(f".{target}") for target in targets)


def _may_lack_layers(model: ModelFolder, config: Mapping[str, Any]) -> bool:
    """Whether the config names what the file has nothing for, or some layer has less than another.

    Only the base can settle that: PEFT passes over a name that matches nothing, and layers may differ.
    """
    if not all(_has_module(model, name) for name in _names_in(config, "target_modules")):
        return True
    saved = _names_in(config, "modules_to_save")
    heads = [name for name in saved if name in _TASK_HEADS]
    if not all(_has_module(model, name) for name in saved if name not in heads):
        return True
    if heads and not any(_has_module(model, name) for name in heads):
        return True
    if config.get("layers_to_transform") is not None or not isinstance(config.get("target_modules"), list):
        return False
    if any("." in name for name in _names_in(config, "target_modules")):  # It may pick layers by their numbers.
        return False
    stacks = stacks_in(model.weights).values()
    return any(len(layers) <= max(layers) or len(set(map(frozenset, layers.values()))) > 1 for layers in stacks)


def _names_in(config: Mapping[str, Any], setting: str) -> list[str]:
    names = config.get(setting)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _has_module(model: ModelFolder, module: str) -> bool:
    return any(f"{module}." in name for name in model.weights)


def _check_magnitudes(model: ModelFolder, modules: Collection[str]) -> None:
    present = {name.partition(_MAGNITUDE)[0] for name in model.weights if _MAGNITUDE in name}
    if lacking := [module.removeprefix(PEFT_PREFIX) + _MAGNITUDE for module in modules if module not in present]:
        model.mismatch(f"it lacks {listed(fold_numbers(lacking), 2)}, which use_dora asks for", _SAME_SAVE)


def _check_pairs(model: ModelFolder, modules: Mapping[str, Mapping[str, Shape]]) -> None:
    lacking = []
    for module, factors in modules.items():
        for factor in factors:
            other = factor[:-1] + ("B" if factor.endswith("A") else "A")
            if other not in factors:
                lacking.append(f"{module.removeprefix(PEFT_PREFIX)}.{other}")
    if lacking:
        message = f"it lacks {listed(fold_numbers(lacking), 2)}: half of a pair, which PEFT would leave untrained"
        model.mismatch(message, _OTHER_SAVE)


def _check_ranks(model: ModelFolder, modules: Mapping[str, Mapping[str, Shape]], config: Mapping[str, Any]) -> None:
    for module, factors in modules.items():
        name = module.removeprefix(PEFT_PREFIX)
        ranks = _ranks_of(name, config)
        if len(ranks) != 1:
            model.doubt()
        for factor, shape in factors.items():
            axis = 0 if factor.endswith("A") else 1
            # A grouped convolution divides the rank of its second factor.
            if ranks and len(shape) <= 2 and (len(shape) < 2 or shape[axis] not in ranks):
                said = " or ".join(map(str, sorted(ranks)))
                message = f"{name}.{factor} has shape {list(shape)}, but {ADAPTER_CONFIG} gives it rank {said}"
                model.mismatch(message, _SAME_SAVE)
                return


def _ranks_of(module: str, config: Mapping[str, Any]) -> set[int]:
    """The ranks that a module may have. There are several if `rank_pattern` has true patterns, which are not run."""
    patterns = config.get("rank_pattern")
    if not isinstance(patterns, dict):
        patterns = {}
    ranks = set()
    for pattern, rank in patterns.items():
        if type(rank) is not int:
            return set()
        if not _PLAIN_PATTERN.fullmatch(pattern):
            ranks.add(rank)
        elif f".{module}".endswith(f".{pattern}"):
            return ranks | {rank}
    default = size_in(config, "r")
    return ranks | {default} if default else set()


PEFT = Library(
    "peft",
    config=ADAPTER_CONFIG,
    weights_files=ADAPTER_FILES,
    recognises=_recognises,
    check=_check,
    opens_adapters=True,
)
