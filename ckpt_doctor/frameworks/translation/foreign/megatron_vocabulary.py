"""Which rows of Megatron's embedding are tokens, and which are padding. The args do not always tell."""

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, refusal, warning
from ckpt_doctor.loaders.layouts.megatron.args import Args, size_of

_SIZED_BY_THE_ARGUMENT = (None, "NullTokenizer", "TikTokenizer")
"""Any other tokenizer has a size of its own. Megatron pads that, whatever --vocab-size says."""
_IN_NEWER_RELEASES = "null_tokenizer_pad_id"
"""Before this argument came, the NullTokenizer could put its end-of-document token behind --vocab-size."""
_MOST_USUAL_PADDING = 128 * 16
"""Megatron's default multiple, on 16 tensor ranks."""


def recorded_tokens(args: Args) -> int | None:
    """The size of the run's vocabulary, if the args settle it."""
    tokenizer = args.get("tokenizer_type")
    if tokenizer not in _SIZED_BY_THE_ARGUMENT or args.get("vocab_extra_ids"):
        return None
    if tokenizer == "NullTokenizer" and _IN_NEWER_RELEASES not in args:
        return None
    return size_of(args, "vocab_size")


def check_vocabulary(size: int, rows: int, args: Args, path: str) -> list[Finding]:
    """Hold a config's `vocab_size` against the embedding, which is about to be cut to it."""
    if size > rows:
        message = f"the config's vocab_size is {size:,}, but the embedding has only {rows:,} rows"
        help = (
            f'if the config is this model\'s, set "vocab_size": {rows} in a copy of it. Megatron sizes the embedding '
            "by the tokenizer, and a published config such as Qwen's has spare rows"
        )
        raise refusal(Code.MODEL_MISMATCH, path, message, help)
    if recorded_tokens(args) is not None or _may_be_padding(size, rows, args):
        return []
    message = (
        f"the config's vocab_size leaves out {rows - size:,} of the embedding's {rows:,} rows. That is more than "
        "the run's padding seems to be, so some may be tokens that it added"
    )
    help = f'to keep them, set "vocab_size" in a copy of the config to the length of the run\'s tokenizer, or to {rows}'
    return [warning(Code.MODEL_MISMATCH, path, message, help)]


def _may_be_padding(size: int, rows: int, args: Args) -> bool:
    if size < (size_of(args, "vocab_size") or 0) <= rows:
        return False
    multiple = size_of(args, "make_vocab_size_divisible_by")
    most = multiple * (size_of(args, "tensor_model_parallel_size") or 1) if multiple else _MOST_USUAL_PADDING
    return rows - size < most
