"""Holds a model's embedding and head against its config and its tokenizer."""

import re
from collections.abc import Sequence

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error, warning
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.libraries.checks.families import Config
from ckpt_doctor.frameworks.libraries.checks.layers import AT_RANDOM, SAME_SAVE, outside_layers
from ckpt_doctor.frameworks.libraries.checks.tokenizer import Tokens
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder, size_in

_EMBEDDING = regex(
    r"(?:[a-z_][\w]*\.)*(?:embed_tokens|(?:word|tok)_embeddings|token_embedding|tokens_embed|shared|wte|embed_in"
    r"|(?:backbone|rwkv)\.embeddings|transformer\.w)\.weight"
)
_HEAD = regex(r"(?:\w+\.)*(?:lm_head|embed_out)\.weight|(?:head|output)\.weight")
_WITH_PADDING_ROW = regex(r"(?:model\.)?embed_tokens\.weight|(?:\w+\.)?embeddings\.word_embeddings\.weight")
"""These embeddings are built with `padding_idx`, which torch checks."""
_PLACEHOLDER = regex(r"[<\[].*(?:mask|image|img|audio|video).*[>\]]", re.IGNORECASE)
"""BART's and Gemma 3's own tokenizers have such a token past the last row. No plain text gives it."""
_PREDICTS_TOKENS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
_CLASSIFIES = regex(r".+For(?:Sequence|Token|Image)Classification")
_CLASSIFIERS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_OWN_WIDTHS = ("embedding_size", "input_embedding_size", "word_embed_proj_dim")
_RESIZE = "model.resize_token_embeddings()"


def check_vocabulary(model: ModelFolder, config: Config, tokenizer: Sequence[Tokens]) -> None:
    size = config.size("vocabulary")
    embeddings = {name: tensor.shape for name, tensor in model.weights.items() if _EMBEDDING.fullmatch(name)}
    heads = {name: tensor.shape for name, tensor in model.weights.items() if _HEAD.fullmatch(name)}
    is_untied = _is_untied(config)
    predicts_tokens = (config.architecture or "").endswith(_PREDICTS_TOKENS)
    if not embeddings and (is_untied or not heads):
        if config.family or (size and predicts_tokens):
            has_another = any(re.search("embed|wte|shared$", name.removesuffix(".weight")) for name in model.weights)
            is_certain = config.family is not None or not has_another
            model.mismatch(f"it lacks the embedding of the tokens, {AT_RANDOM}", SAME_SAVE, is_certain=is_certain)
        return
    name, shape = max((embeddings or heads).items(), key=lambda entry: entry[1])
    if len(shape) != 2:
        message = f"{name} has shape {list(shape)}: it is flattened, as in one rank's slice under FSDP"
        if model.loads is not False:
            model.mismatch(message, "gather the weights before saving", is_certain=not config.is_quantized)
        return
    rows = shape[0]
    if size is None:
        model.doubt()
    elif not _check_rows(model, config, {name: shape, **(heads if config.family else {})}, size):
        return
    _check_width(model, config, name)
    if predicts_tokens and is_untied and not heads:
        _check_head(model, config, list(embeddings), rows)
    _check_tokens(model, tokenizer, name, rows)
    _check_token_ids(model, config, name, rows)


def check_classifier(model: ModelFolder, config: Config) -> None:
    """Find a classifier that is lost, or that has another number of labels than the config."""
    if not _CLASSIFIES.fullmatch(config.architecture or ""):
        return
    name = next((name for name in _CLASSIFIERS if name in model.weights), None)
    if name is None:
        is_certain = config.family is not None and _is_base_model_only(model, config)
        message = f"it lacks the classifier of a {config.architecture}, {AT_RANDOM}"
        model.mismatch(message, SAME_SAVE, is_certain=is_certain)
        return
    labels, shape = config.fields.get("id2label"), model.weights[name].shape
    if isinstance(labels, dict) and "num_labels" not in config.fields and shape[:1] != (len(labels),):
        message = f"{name} has shape {list(shape)}, but id2label in config.json has {len(labels):,} labels"
        model.mismatch(message, SAME_SAVE, is_certain=not config.is_quantized)


def _is_untied(config: Config) -> bool:
    said = [fields.get("tie_word_embeddings") for fields in (config.fields, config.text)]
    return False in said and True not in said


def _is_base_model_only(model: ModelFolder, config: Config) -> bool:
    """Whether all names lie under the base model's attribute, as when the head of the saved class is gone."""
    roots = {name.partition(".")[0] for name in model.weights}
    return len(roots) == 1 and config.is_attribute(roots.pop())


def _check_rows(model: ModelFolder, config: Config, shapes: dict[str, tuple[int, ...]], size: int) -> bool:
    """Whether no mismatch was reported. Some models keep more rows than `vocab_size`, and none fewer."""
    for name, shape in shapes.items():
        if shape[:1] == (size,):
            continue
        if config.family is None and shape[0] > size:
            model.doubt()
            continue
        message = f"{name} has shape {list(shape)}, but config.json has a vocab_size of {size:,}"
        model.mismatch(message, f"if the embedding was resized, correct vocab_size; else {SAME_SAVE}")
        return False
    return True


def _check_width(model: ModelFolder, config: Config, embedding: str) -> None:
    """Hold the embedding against the hidden size, unless the config gives it a width of its own."""
    tensor, hidden = model.weights[embedding], config.size("hidden")
    own = None if config.family else size_in(config.text, *_OWN_WIDTHS)
    if hidden is not None and tensor.shape[1] not in (hidden, own) and model.loads is not False:
        message = f"{embedding} has shape {list(tensor.shape)}, but config.json has a hidden size of {hidden}"
        model.mismatch(message, SAME_SAVE, is_certain=config.family is not None and tensor.dtype.is_float)


def _check_head(model: ModelFolder, config: Config, embeddings: list[str], rows: int) -> None:
    """Find a lost head, unless a matrix of its size has another name."""
    others = (model.weights[name].shape for name in outside_layers(model.weights) if name not in embeddings)
    if config.family is None and any(len(shape) == 2 and shape[0] == rows for shape in others):
        model.doubt()
        return
    is_certain = not config.is_quantized and _is_base_model_only(model, config)
    message = f"it lacks the head, such as lm_head.weight, {AT_RANDOM}: config.json does not tie it to the embedding"
    help = f"if the two were tied in training, set tie_word_embeddings to true; else {SAME_SAVE}"
    model.mismatch(message, help, is_certain=is_certain)


def _check_tokens(model: ModelFolder, tokenizer: Sequence[Tokens], embedding: str, rows: int) -> None:
    for path, tokens in tokenizer:
        beyond = [token for number, token in tokens.items() if number >= rows and not _PLACEHOLDER.fullmatch(token)]
        if beyond:
            message = (
                f"it has {max(tokens) + 1:,} tokens, but {embedding} has {rows:,} rows, "
                f"so the model fails on {listed(map(repr, beyond[:1]))}"
            )
            help = f"tokens were added without {_RESIZE}. Use the base model's tokenizer, or resize and train again"
            model.report(error(Code.MODEL_MISMATCH, path, message, help))
            return


def _check_token_ids(model: ModelFolder, config: Config, embedding: str, rows: int) -> None:
    path = model.folder.join("config.json")
    for field in ("pad_token_id", "bos_token_id", "eos_token_id"):
        value = config.text.get(field)
        numbers = [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]
        outside = [number for number in numbers if not -rows <= number < rows]
        if not outside:
            continue
        message = f"its {field} is {outside[0]}, but {embedding} has only {rows:,} rows"
        help = f"set {field} to the id that the tokenizer gives that token, or to null"
        if field == "pad_token_id" and _WITH_PADDING_ROW.fullmatch(embedding):
            model.report(error(Code.MODEL_MISMATCH, path, f"{message}, so the model cannot be built", help))
            continue
        model.report(warning(Code.MODEL_MISMATCH, path, message, help))
        if field == "pad_token_id" and config.family is None:
            model.doubt()
