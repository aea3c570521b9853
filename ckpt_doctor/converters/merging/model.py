"""The merged model's weights: the base's, with some replaced and some updated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckpt_doctor.converters.merging.formulas import ReplacedRows
from ckpt_doctor.converters.merging.parts import AdapterParts
from ckpt_doctor.converters.merging.settings import USE_PEFT, LoraSettings
from ckpt_doctor.converters.merging.ties import are_equal
from ckpt_doctor.converters.merging.updates import RIGHT_BASE, Updates
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.computed import Formula
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted, fold_numbers, listed

_BY_TOKEN = regex(
    r"(?:.*\.)?(?:(?:embed_tokens|embed_in|embed_out|embeddings?|word_embeddings|tok_embeddings|wte|shared|lm_head"
    r"|output|proj_out|vocab_projector|decoder|predictions)\.(?:weight|bias)|final_logits_bias)"
)
_HEAD = regex(r"(?:.*\.)?(?:score|(?:pre_)?classifier|classification_head|qa_outputs|pooler)\..+")


@dataclass
class MergedModel:
    weights: dict[str, Tensor]
    """Each weight before any update: the base's, or the one that the adapter has in its place."""
    formulas: dict[str, Formula] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)
    head: list[str] = field(default_factory=list)
    """The weights of a task's head that the base lacks, or has in another size."""
    vocabulary: tuple[int, int] | None = None
    """The old and the new number of tokens, if they differ."""
    untied: dict[str, str] = field(default_factory=dict)
    """The ties that the adapter has broken."""


def merge_model(
    base: Mapping[str, Tensor],
    ties: Mapping[str, str],
    parts: AdapterParts,
    settings: LoraSettings,
    prefix: str,
    path: str,
) -> MergedModel:
    """Apply all of an adapter, or refuse it.

    `base` has both names of each tie, and `ties` maps the name that is not saved to the one that is. `prefix` is what
    the base's names have in front of the adapter's. `path` is the adapter, for messages.
    """
    whole = {prefix + name: tensor for name, tensor in parts.whole.items()}
    tokens = {f"{prefix}{module}.weight": rows for module, rows in parts.tokens.items()}
    updates = Updates(base, settings, prefix, path)
    lost = [f"{lora.module}.lora_A" for lora in parts.loras if not updates.finds(lora)]
    lost += [name for name in whole if name not in base and not _is_head(name, settings)]
    lost += [name for name in tokens if name not in base]
    if lost:
        message = f"the base has no place for {counted(len(lost), 'part')} of the adapter: {listed(fold_numbers(lost))}"
        raise refusal(Code.MODEL_MISMATCH, path, message, RIGHT_BASE)

    whole = _through_ties(whole, base, ties, settings)
    model = MergedModel({**base, **whole}, replaced=list(whole))
    _note_new_shapes(model, base, settings, path)
    model.formulas = Updates(model.weights, settings, prefix, path).formulas(parts.loras)
    _add_trained_tokens(model, tokens, ties, settings, path)
    for name, source in ties.items():
        if {name, source}.isdisjoint([*whole, *model.formulas]):
            continue
        if not are_equal(*(model.formulas.get(each, model.weights[each]) for each in (name, source))):
            model.untied[name] = source
    return model


def _is_head(name: str, settings: LoraSettings) -> bool:
    return bool(_HEAD.fullmatch(name)) and settings.saves_whole(name)


def _through_ties(
    whole: dict[str, Tensor], base: Mapping[str, Tensor], ties: Mapping[str, str], settings: LoraSettings
) -> dict[str, Tensor]:
    """The replacements, and the weights that they also replace by being tied to them.

    transformers does not tie two weights that the base's file has with different values, whatever the config says.
    """
    groups: dict[str, list[str]] = {}
    for name, source in ties.items():
        groups.setdefault(source, [source]).append(name)
    shared: dict[str, Tensor] = {}
    for group in groups.values():
        for name in group:
            if name in whole and settings.keeps_ties:
                shared |= dict.fromkeys(group, whole[name])
            elif name in whole and not settings.saves_whole(name):
                shared |= {other: whole[name] for other in group if are_equal(base[other], base[name])}
    return shared | whole


def _note_new_shapes(model: MergedModel, base: Mapping[str, Tensor], settings: LoraSettings, path: str) -> None:
    """Find the new head and the new vocabulary, and refuse any other change of shape."""
    for name in model.replaced:
        old, new = base[name].shape if name in base else (), model.weights[name].shape
        if name in base and old == new:
            continue
        if _is_head(name, settings):
            model.head.append(name)
        elif _BY_TOKEN.fullmatch(name) and old and new and old[1:] == new[1:]:
            model.vocabulary = old[0], new[0]
        else:
            message = f"{name} has shape {list(new)} in the adapter and {list(old)} in the base"
            raise refusal(Code.MODEL_MISMATCH, path, message, RIGHT_BASE)
    if model.vocabulary is None:
        return
    old_size, new_size = model.vocabulary
    for name, tensor in base.items():
        axis = -1 if name.endswith("bias") else 0
        is_by_token = _BY_TOKEN.fullmatch(name) and tensor.shape and tensor.shape[axis] == old_size
        if is_by_token and model.weights[name].shape[axis] != new_size:
            message = f"its vocabulary has {new_size:,} tokens and the base's {old_size:,}, but it lacks a new {name}"
            help = "give --merge-into the base as it was saved after resize_token_embeddings"
            raise refusal(Code.MODEL_MISMATCH, path, message, help)


def _add_trained_tokens(
    model: MergedModel, tokens: dict[str, Tensor], ties: Mapping[str, str], settings: LoraSettings, path: str
) -> None:
    """Put in the rows of `trainable_token_indices`. A tied head shares them."""
    indices = {name: settings.tokens_of(name.removesuffix(".weight")) for name in tokens}
    trained = dict(tokens)
    for name, source in ties.items():
        if source in tokens and indices.get(name) is None and not settings.saves_whole(name):
            trained[name], indices[name] = tokens[source], indices[source]
    for name, rows in trained.items():
        weight, places = model.weights[name], indices[name]
        if name in model.formulas:
            raise refusal(Code.UNSUPPORTED_ADAPTER, path, f"{name} has both a LoRA layer and trained tokens", USE_PEFT)
        if not places or len(weight.shape) != 2 or rows.shape != (len(places), weight.shape[1]):
            message = f"the trained tokens of {name} do not fit it, or trainable_token_indices"
            raise refusal(Code.MODEL_MISMATCH, path, message, RIGHT_BASE)
        if max(places) >= weight.shape[0]:
            message = f"it trained token {max(places):,}, and {name} has {weight.shape[0]:,} rows"
            raise refusal(Code.MODEL_MISMATCH, path, message, RIGHT_BASE)
        model.formulas[name] = ReplacedRows(weight, rows, places)
