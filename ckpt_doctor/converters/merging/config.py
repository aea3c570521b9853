"""The base's config, changed where the adapter has changed the model."""

from copy import deepcopy
from typing import Any

from ckpt_doctor.converters.merging.model import MergedModel
from ckpt_doctor.converters.merging.settings import LoraSettings
from ckpt_doctor.converters.merging.updates import RIGHT_BASE
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.libraries.transformers import with_sub_configs
from ckpt_doctor.frameworks.translation.architecture import table

_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASK_IN_CLASS = regex(r"For[A-Z]\w*|(?:LMHead)?Model")
_LAST_LAYER = regex(r"(?:.*\.)?(?:score|classifier|out_proj|qa_outputs)\.weight")


def for_task(config: dict[str, Any], settings: LoraSettings) -> dict[str, Any]:
    """The config with the class that the adapter was trained in, if that is a head on the base's body."""
    match config.get("architectures"):
        case [str(architecture), *_] if settings.task in _TASK_CLASSES:
            return config | {"architectures": [_task_class(architecture, config, _TASK_CLASSES[settings.task])]}
    return config


def _task_class(architecture: str, config: dict[str, Any], task: str) -> str:
    """The model type's class for a task. It need not be named like the base's, as Gemma3TextFor... shows."""
    alike = _TASK_IN_CLASS.split(architecture)[0] + task
    of_type = [name for name, entry in table()["classes"].items() if entry.get("type") == config.get("model_type")]
    return alike if alike in of_type else next((name for name in of_type if name.endswith(task)), alike)


def merged_config(config: dict[str, Any], model: MergedModel, path: str) -> tuple[dict[str, Any], list[str]]:
    """The config with the merged model's vocabulary, labels and ties, and a line for each change."""
    config, changes = deepcopy(config), []
    if model.vocabulary:
        old, new = model.vocabulary
        sized = [part for part in with_sub_configs(config) if part.get("vocab_size") == old]
        if not sized:
            message = f"the adapter resized the base's {old:,} tokens, but the base's config has no such vocab_size"
            raise refusal(Code.MODEL_MISMATCH, path, message, RIGHT_BASE)
        for part in sized:
            part["vocab_size"] = new
        changes.append(f"vocab_size went from {old:,} to {new:,}")
    if last_layers := [name for name in model.head if _LAST_LAYER.fullmatch(name)]:
        labels = [f"LABEL_{index}" for index in range(model.weights[last_layers[-1]].shape[0])]
        config.pop("num_labels", None)
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
        changes.append(f"id2label became {listed(labels)}, since an adapter does not record the names of its labels")
    if model.untied:
        name, source = next(iter(model.untied.items()))
        if config.get("is_encoder_decoder"):  # There the setting also governs the other ties, and T5's output scale.
            message = f"it trained {name} apart from {source}, and an encoder-decoder model cannot untie them"
            help = "keep it as an adapter, for PeftModel.from_pretrained: PEFT's merge would give another model"
            raise refusal(Code.UNSUPPORTED_ADAPTER, path, message, help)
        for part in with_sub_configs(config):
            if part is config or "vocab_size" in part or "tie_word_embeddings" in part:
                part["tie_word_embeddings"] = False
        changes.append(f"tie_word_embeddings became false, since the adapter trained {name} apart from {source}")
    return config, changes
