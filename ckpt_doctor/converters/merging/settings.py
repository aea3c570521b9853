"""What `adapter_config.json` says about a merge, and the adapters that cannot be merged."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, refusal, warning
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import listed, printable
from ckpt_doctor.loaders.formats.json_files import read_json_object

USE_PEFT = "load it with PeftModel.from_pretrained, and call merge_and_unload if PEFT can merge it"
_RESTORE = "restore it from the run's output folder"

_VARIANTS = {
    "alora_invocation_tokens": "an activated LoRA, which acts on some tokens only",
    "arrow_config": "an Arrow router, which picks an adapter for each token",
    "kasa_config": "a KaSA adapter, which also changes the base",
    "layer_replication": "an adapter for a base whose layers are repeated",
    "use_bdlora": "a block-diagonal LoRA",
    "use_qalora": "a QA-LoRA, which is made for a quantized base",
}
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_KNOWN_SETTINGS = regex(
    r"(?:alpha|rank|layers)_pattern|(?:astra|corda|eva|loftq|lora_ga|megatron|monteclora|runtime|velora)_config"
    r"|(?:exclude|target)_modules|lora_(?:alpha|bias|dropout)|peft_(?:type|version)|use_(?:dora|rslora)|auto_mapping"
    r"|base_model_name_or_path|bias|ensure_weight_tying|fan_in_fan_out|inference_mode|init_lora_weights|megatron_core"
    r"|layers_to_transform|modules_to_save|qalora_group_size|r|revision|target_parameters|task_type"
    r"|trainable_token_indices"
)

# A pattern comes from the file, so it may hold only so much that makes a match backtrack.
_REPEATED_GROUP = regex(r"\)[*+{]")
_MOST_REPEATS, _MOST_CHOICES, _LONGEST_NAME = 3, 4, 300


@dataclass(frozen=True)
class LoraSettings:
    path: str
    rank: int | None
    """None if it varies by module."""
    alpha: float
    alpha_patterns: Sequence[tuple[re.Pattern[str], float]]
    is_rank_stabilized: bool
    is_dora: bool
    fan_in_fan_out: bool
    modules_to_save: Sequence[str]
    target_parameters: Sequence[str]
    token_indices: dict[str, list[int]]
    """The trained rows by the end of a module's name. A plain list in the file is under the empty name."""
    keeps_ties: bool
    task: str
    base: str
    findings: Sequence[Finding]

    def scale(self, target: str, rank: int) -> float:
        """What the product of a module's or a parameter's two factors is multiplied by."""
        name = target[-_LONGEST_NAME:]
        alpha = next((alpha for pattern, alpha in self.alpha_patterns if pattern.match(name)), self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)

    def saves_whole(self, weight: str) -> bool:
        """Whether the weight is in a module that PEFT copied, and so cut loose from what it was tied to."""
        return any(f"{module}." in weight for module in self.modules_to_save)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def tokens_of(self, module: str) -> list[int] | None:
        return next((indices for end, indices in self.token_indices.items() if module.endswith(end)), None)


def read_settings(source: Source) -> LoraSettings:
    """Raises `CheckpointError` unless the adapter is a LoRA that adds to an unchanged base."""
    config, path = read_json_object(source, Code.BAD_CONFIG, _RESTORE), source.path
    _require_mergeable(config, path)
    # An absent setting has PEFT's default.
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    alphas = config.get("alpha_pattern") or {}
    if type(rank) is not int:
        raise _malformed(path, "r")
    if not _is_number(alpha):
        raise _malformed(path, "lora_alpha")
    if not (isinstance(alphas, dict) and all(map(_is_number, alphas.values()))):
        raise _malformed(path, "alpha_pattern")
    return LoraSettings(
        path=path,
        rank=None if config.get("rank_pattern") else rank,
        alpha=alpha,
        alpha_patterns=[(_compiled(pattern, path), value) for pattern, value in alphas.items()],
        is_rank_stabilized=bool(config.get("use_rslora")),
        is_dora=bool(config.get("use_dora")),
        fan_in_fan_out=bool(config.get("fan_in_fan_out")),
        modules_to_save=_names(config, "modules_to_save", path),
        target_parameters=_names(config, "target_parameters", path),
        token_indices=_token_indices(config, path),
        keeps_ties=bool(config.get("ensure_weight_tying")),
        task=str(config.get("task_type") or ""),
        base=str(config.get("base_model_name_or_path") or ""),
        findings=_unknown_settings(config, path),
    )


def _require_mergeable(config: dict[str, Any], path: str) -> None:
    method = config.get("peft_type")
    if method != "LORA":
        message = f"its peft_type is {printable(str(method))[:100]}, and only LORA can be merged"
        raise refusal(Code.UNSUPPORTED_ADAPTER, path, message, USE_PEFT)
    for setting, variant in _VARIANTS.items():
        if config.get(setting):
            raise refusal(Code.UNSUPPORTED_ADAPTER, path, f"it sets {setting}, so this is {variant}", USE_PEFT)
    init = str(config.get("init_lora_weights")).lower()
    for method in _INITS_THAT_CHANGE_THE_BASE:
        if init.startswith(method):
            message = f"its init_lora_weights is {method}, which changed the base's weights before the training"
            help = f"if BASE is that changed model, set init_lora_weights to true; else {USE_PEFT}"
            raise refusal(Code.UNSUPPORTED_ADAPTER, path, message, help)


def _unknown_settings(config: dict[str, Any], path: str) -> list[Finding]:
    """Warn of what a newer PEFT has switched on, since a variant of LoRA can have the same tensors."""
    unknown = [name for name, value in config.items() if value and not _KNOWN_SETTINGS.fullmatch(name)]
    if not unknown:
        return []
    message = f"the merge took no account of settings that it does not know: {listed(unknown)}"
    return [warning(Code.UNSUPPORTED_ADAPTER, path, message, "compare the result's logits with the PeftModel's")]


def _compiled(pattern: str, path: str) -> re.Pattern[str]:
    """A key of `alpha_pattern`, to be matched as PEFT does: against the end of a name, from a dot on."""
    repeats = sum(map(pattern.count, "*+{"))
    choices = sum(map(pattern.count, "(?"))
    if repeats > _MOST_REPEATS or choices > _MOST_CHOICES or _REPEATED_GROUP.search(pattern):
        message = f"alpha_pattern has an expression that could take very long to match: {printable(pattern)[:100]}"
        raise refusal(Code.UNSUPPORTED_ADAPTER, path, message, "replace it with the names of the modules")
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, OverflowError):
        raise _malformed(path, "alpha_pattern") from None


def _names(config: dict[str, Any], setting: str, path: str) -> list[str]:
    names = config.get(setting) or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise _malformed(path, setting)
    return names


def _token_indices(config: dict[str, Any], path: str) -> dict[str, list[int]]:
    given = config.get("trainable_token_indices") or {}
    by_module = given if isinstance(given, dict) else {"": given}
    for indices in by_module.values():
        if not (isinstance(indices, list) and all(type(index) is int and index >= 0 for index in indices)):
            raise _malformed(path, "trainable_token_indices")
    return by_module


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < 1e30


def _malformed(path: str, setting: str) -> CheckpointError:
    return refusal(Code.BAD_CONFIG, path, f"its {setting} is nothing that PEFT would write", _RESTORE)
