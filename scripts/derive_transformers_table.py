"""Derives the table behind `convert --to hf` from the installed transformers.

    python scripts/derive_transformers_table.py           # rewrites the table
    python scripts/derive_transformers_table.py --check   # fails if the table differs

Every model class is built once on the meta device, to see which models it contains. That takes a few minutes.
"""

import argparse
import ast
import inspect
import json
import os
import re
import sys
import warnings
from functools import cache
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs name a backbone on the Hub.

import torch
import transformers
from transformers import conversion_mapping
from transformers import core_model_loading as loading
from transformers.models.auto import modeling_auto

TABLE = Path(__file__).resolve().parent.parent / "ckpt_doctor/frameworks/translation/transformers.json"
TASKS = ("", "FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_", "FOR_BACKBONE_")
"""The Auto classes with which one model builds another, and with which a config without a class is opened."""
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "encoder_layers", "decoder_layers")
WITH_WEIGHT = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
PAIRED = {
    "EncoderDecoderConfig": {"encoder": "bert", "decoder": "bert"},
    "VisionEncoderDecoderConfig": {"encoder": "vit", "decoder": "bert"},
    "SpeechEncoderDecoderConfig": {"encoder": "wav2vec2", "decoder": "bert"},
    "VisionTextDualEncoderConfig": {"vision_config": "vit", "text_config": "bert"},
}
"""Configs that have no default, with a model type for each of their parts."""
FILLERS = {
    **dict.fromkeys(("head_dim", "vocab_size", "moe_intermediate_size", "index_head_dim"), 64),
    **dict.fromkeys(("num_key_value_heads", "num_experts", "n_routed_experts", "n_shared_experts"), 2),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "index_n_heads", "index_kv_heads"), 2),
    "prediction_length": 2,
    "vocabulary_map": {"<image>": 1},
    "layer_types": ["full_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse"],
}
"""Values for fields without which a model cannot be built, and which some default configs leave open."""


def derive_rules():
    """Each family's rules, from the live names to the saved ones, in the order in which loading applies them."""
    families = conversion_mapping._build_checkpoint_conversion_mapping()
    del families["legacy"]  # Saving does not undo these.
    table, first_with = {}, {}
    for family, transforms in sorted(families.items()):
        # Saving does not undo a LayerPairCollapse either.
        rules = [rule_of(each) for each in transforms if not isinstance(each, loading.LayerPairCollapse)]
        first = first_with.setdefault(json.dumps(rules), family)
        table[family] = rules if first == family else first
    return table


def rule_of(transform):
    saving = transform.reverse_transform()
    rule = {"save": direction_of(saving), "load": direction_of(transform)}
    if isinstance(transform, loading.WeightConverter):
        rule["steps"] = [step for operation in saving.operations for step in steps_of(operation)]
        if any(isinstance(operation, loading.Inkling2LoopDequantizeExperts) for operation in saving.operations):
            rule["save"][1] = rule["save"][1][:1]  # The scales that loading may take are never written.
    elif isinstance(transform, loading.Inkling2IndexOffsetWeightRename):
        rule["offset"] = saving.offset
    elif isinstance(transform, loading.PrefixChange):
        rule["only_if_loaded"] = True
    elif type(transform) not in (loading.WeightRenaming, loading.GroupWeightRename):
        raise SystemExit(f"teach this script the new kind of rule {type(transform).__name__}")
    return rule


def direction_of(transform):
    """The patterns that a transform looks for, as it compiles them, and the texts that it puts in their place."""
    patterns = [pattern.replace("*.", r".*\.") for pattern in transform.source_patterns]
    patterns = [pattern + r"(?!\w)" if re.search("[a-zA-Z0-9]$", pattern) else pattern for pattern in patterns]
    texts = list(transform.target_patterns)
    if not isinstance(transform, (loading.WeightConverter, loading.GroupWeightRename)):
        texts = texts[:1] * len(patterns)
    return [patterns, texts]


def steps_of(operation):
    """An operation of transformers as steps of ckpt_doctor/frameworks/translation/steps.py."""
    match type(operation).__name__:
        case "Chunk" if operation.num_shards_attribute:
            return [{"step": "shard", "axis": operation.dim, "count": operation.num_shards_attribute}]
        case "Chunk":
            return [{"step": "split", "axis": operation.dim}]
        case "Concatenate":
            return [{"step": "join", "axis": operation.dim}]
        case "SplitModulelist":
            return [{"step": "unstack", "axis": operation.dim}]
        case "ErnieSplitAndDecoupleTextVisionExperts":
            return [{"step": "split", "axis": operation.concat_dim}, {"step": "unstack", "axis": operation.stack_dim}]
        case "Transpose" if not operation.check_dims:
            return [{"step": "transpose", "axes": [operation.dim0, operation.dim1]}]
        case "Transpose" | "Inkling2LoopDequantizeExperts":
            return [{"step": "keep"}]
        case "Interleave" if operation.inverse:
            return [{"step": "interleave", "axis": operation.dim}]
        case "PermuteForRope" if operation.inverse:
            step = {"step": "interleave_heads", "part": operation.subconfig_key, "only": operation.permute_layer_names}
            return [step]
        case "Inkling2UnpadVocab":
            return [{"step": "pad", "rows": "vocab_size"}]
        case "Inkling2LoopMergeMessageQueries":
            return [{"step": "pick", "columns": [[0, 3], [1, 2]]}]
    raise SystemExit(f"teach this script the new operation {operation!r}")


def derive_tasks():
    """For each task, the class that its Auto class builds for a model type."""
    tasks = {}
    for task in TASKS:
        names = getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES")
        key = task.removeprefix("FOR_").rstrip("_").lower() or "base"
        tasks[key] = {kind: name if isinstance(name, str) else name[0] for kind, name in sorted(names.items())}
    return tasks


def model_classes():
    for name, module in sorted(transformers._class_to_module.items()):
        if ".modeling_" in module and ".auto." not in module and not name.endswith("PreTrainedModel"):
            try:
                kind = getattr(transformers, name)
                if issubclass(kind, transformers.PreTrainedModel):
                    yield kind
            except (ImportError, TypeError):
                continue  # It needs a package that is not installed, or is no class.


def build(kind):
    """A model of this class without values, or None if its default config does not make one."""
    for adjust in (shallow, None, filled):
        try:
            parts = PAIRED.get(kind.config_class.__name__, {})
            parts = {key: transformers.AutoConfig.for_model(each).to_dict() for key, each in parts.items()}
            config = kind.config_class(**parts)
            if adjust:
                config = kind.config_class.from_dict(adjust(config.to_dict()))
            with torch.device("meta"):
                return kind(config)
        except Exception:
            continue
    return None


def shallow(config):
    """The config with two layers, which is quicker to build."""
    layers = config.get("num_hidden_layers")
    result = {}
    for field, value in config.items():
        if isinstance(value, dict):
            value = shallow(value)
        elif field in DEPTHS and type(value) is int:
            value = min(value, 2)
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            value = [value[0], value[-1]]
        result[field] = value
    return result


def filled(config):
    """The shallow config with its gaps filled, and a ResNet in place of a model that needs the timm package."""
    if str(config.get("model_type")).startswith("timm"):
        return transformers.ResNetConfig().to_dict()
    result = shallow(config)
    for field, value in result.items():
        if isinstance(value, dict):
            result[field] = filled(value)
        elif value is None:
            result[field] = FILLERS.get(field)
    if "model_type" in result:
        result = {"shared_expert_intermediate_size": 64, "rope_theta": 10000} | result
    if "hidden_size" in result and "num_attention_heads" in result:
        result["num_attention_heads"] = 2
    return result


def describe(model):
    """The table's entry for a model's class. What is empty or false is left out."""
    entry = {
        "type": model.config.model_type,
        "prefix": model.base_model_prefix,
        "parts": [[path, type(part).__name__, config_key(model, part)] for path, part in parts_of(model)],
        "ties": model._tied_weights_keys,
        "tied_by_default": bool(getattr(model.config, "tie_word_embeddings", False)),
        "unsaved": sorted(type(model)._keys_to_ignore_on_save or ()),
        "always": modules_always_built(model),
    }
    return {key: value for key, value in entry.items() if value}


def modules_always_built(model):
    """The modules with a weight, and the parts, that a class has under any config. Of a list, the first counts."""
    may_lack = model._keys_to_ignore_on_load_missing or ()
    return [path for path in always_inside(model) if not any(re.search(each, f"{path}.weight") for each in may_lack)]


def always_inside(module, prefix=""):
    for name, child in module.named_children():
        if name not in always_assigned(type(module)) and not (name == "0" and type(module) is torch.nn.ModuleList):
            continue
        if isinstance(child, transformers.PreTrainedModel) or has_fixed_weight(child):
            yield prefix + name
        else:
            yield from always_inside(child, f"{prefix}{name}.")
        if asks_for_pooler(module, child):
            yield f"{prefix}{name}.pooler.dense"


def asks_for_pooler(module, child):
    """Whether a classifier reads its base model's pooler, which that model by itself may go without."""
    if not type(module).__name__.endswith("ForSequenceClassification"):
        return False
    is_optional = "add_pooling_layer" in inspect.signature(type(child).__init__).parameters
    return is_optional and hasattr(getattr(child, "pooler", None), "dense")


def has_fixed_weight(module):
    kind = type(module)
    is_fixed = issubclass(kind, WITH_WEIGHT) or kind is torch.nn.LayerNorm
    return module._parameters.get("weight") is not None and (is_fixed or "weight" in always_assigned(kind))


@cache
def always_assigned(kind):
    """The attributes that the constructor sets just once, outside any branch, to an instance of a fixed class."""
    owner = next(each for each in kind.__mro__ if "__init__" in vars(each))
    constructor = constructors_in(owner.__module__).get(owner.__name__)
    if constructor is None:
        return set()
    attributes = [node for node in ast.walk(constructor) if isinstance(node, ast.Attribute)]
    stored = [node.attr for node in attributes if isinstance(node.ctx, ast.Store)]
    names = set()
    for statement in constructor.body:
        match statement:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], ast.Call() as call) if stored.count(name) == 1:
                if builds_fixed_class(call):
                    names.add(name)
    return names


@cache
def constructors_in(module):
    """Each class's `__init__` as it is written, before any decorator has wrapped it."""
    if not module.startswith("transformers."):
        return {}
    classes = [node for node in ast.parse(inspect.getsource(sys.modules[module])).body if type(node) is ast.ClassDef]
    return {each.name: node for each in classes for node in each.body if getattr(node, "name", "") == "__init__"}


def builds_fixed_class(call):
    """Whether it calls a class by name. A list must be of a model's layers, and all of one such class."""
    match call:
        case ast.Call(ast.Attribute(attr="ModuleList"), [ast.ListComp(ast.Call() as each, [loop])]):
            return builds_fixed_class(each) and bool(re.search("layer|depth", ast.unparse(loop.iter))) and not loop.ifs
        case ast.Call(ast.Attribute(attr="ModuleList")):
            return False
    is_class = re.fullmatch(r"(?:\w+\.)*[A-Z]\w+(?:\._?from_config)?", ast.unparse(call.func))
    return bool(is_class) and not re.search("affine|with_scale", ast.unparse(call))


def parts_of(module, prefix=""):
    """The models directly inside a model, by their paths."""
    for name, child in module.named_children():
        if isinstance(child, transformers.PreTrainedModel):
            yield prefix + name, child
        else:
            yield from parts_of(child, f"{prefix}{name}.")


def config_key(model, part):
    """Where in a model's config that of its part lies. Empty if they share one, and None if it is made up."""
    if type(part.config) is type(model.config):
        return ""
    configs = {key: getattr(model.config, key, None) for key in model.config.sub_configs}
    same = [key for key, config in configs.items() if config is part.config]
    alike = [key for key, config in configs.items() if type(config) is type(part.config)]
    return next(iter(same + alike), None)


def derive_classes(models):
    classes, inner = {}, {}
    for model in models:
        classes[type(model).__name__] = describe(model)
        for part in model.modules():
            if isinstance(part, transformers.PreTrainedModel) and type(part).__name__ not in inner:
                inner[type(part).__name__] = describe(part)
    return dict(sorted((inner | classes).items()))


def derive(models):
    return {
        "release": transformers.__version__,
        "rules": derive_rules(),
        "tasks": derive_tasks(),
        "classes": derive_classes(models),
    }


def as_text(table):
    """JSON with one entry a line, so that a new release makes a readable diff."""
    sections = [f'"release": "{table["release"]}"']
    for section in ("rules", "tasks", "classes"):
        lines = (f"{json.dumps(key)}:{json.dumps(each, separators=(',', ':'))}" for key, each in table[section].items())
        sections.append(f'"{section}": {{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(sections) + "\n}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    is_check = parser.parse_args().check
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    text = as_text(derive(model for model in map(build, model_classes()) if model is not None))
    if not is_check:
        TABLE.write_text(text)
    elif text != TABLE.read_text():
        sys.exit(f"{TABLE.name} differs from transformers {transformers.__version__}: run this script without --check")


if __name__ == "__main__":
    main()
