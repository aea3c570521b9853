"""The state_dict in the training dtype: `module`, and the files of experts and pipeline layers."""

from itertools import pairwise

from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates
from ckpt_doctor.loaders.layouts.deepspeed.tag import Tag
from ckpt_doctor.loaders.layouts.flattening import flatten
from ckpt_doctor.loaders.layouts.weights import Weights


def read_module_weights(tag: Tag, models: list[ModelStates]) -> Weights:
    """The weights as the run held them. Under ZeRO-3 the parameters among them are empty placeholders."""
    parts = [("", flatten(models[0].entries["module"], models[0].file.path))]
    parts += [("", _tensors_of(file)) for _, file in sorted(tag.experts.items())]
    parts += [(f"{index}.", _tensors_of(file)) for index, file in sorted(tag.layers.items())]
    tensors = {prefix + name: tensor for prefix, part in parts for name, tensor in part.tensors.items()}
    return Weights(tensors, left_out=[name for _, part in parts for name in part.left_out])


def _tensors_of(file: File) -> Weights:
    file.require_intact()
    return flatten(file.root, file.path)


def missing_experts(tag: Tag, model: ModelStates) -> Finding | None:
    absent = [
        f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt"
        for layer, count in enumerate(model.experts_per_layer)
        for expert in range(count)
        if (layer, expert) not in tag.experts
    ]
    return tag.missing(absent, "the weights of an expert") if absent else None


def missing_layers(tag: Tag, models: list[ModelStates]) -> Finding | None:
    """The error for a pipeline's lost layer files, if any.

    Indices may skip, so only the names of parameters and buffers tell which layers there were.
    """
    recorded = [name for model in models for name in (*model.trained_names, *model.buffers)]
    heads = {name.partition(".")[0] for name in recorded}
    indices = {int(head) for head in heads if head.isdecimal() and len(head) < 10}
    absent = [f"layer_{index:02}-model_states.pt" for index in sorted(indices - tag.layers.keys())]
    if not absent and not tag.layers:
        absent = ["layer_00-model_states.pt"]
    return tag.missing(absent, "the weights of a pipeline layer") if absent else None


def skipped_layers(tag: Tag) -> list[str]:
    """A remark on gaps in the layer numbers. Nothing records a frozen or tied layer, or any layer without ZeRO."""
    present = sorted(tag.layers)
    after = [later for earlier, later in pairwise([-1, *present]) if later > earlier + 1]
    if not after:
        return []
    return [f"layer numbers skip before {listed(after)}: a function has no file, but check that none was lost"]
