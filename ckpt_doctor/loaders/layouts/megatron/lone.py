"""One of Megatron's rank files, apart from the others. It must not pass as the model."""

from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error, warning
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.megatron.args import args_in, parallel_sizes

_GIVE_ITERATION = (
    "give the iteration's folder, in which Megatron keeps each rank's file as mp_rank_*/model_optim_rng.pt"
)


def unless_one_rank(checkpoint: Checkpoint, file: File) -> Checkpoint:
    """Refuse a file of Megatron's name, and warn of one with its args, which a script may have filled with more."""
    if names.MEGATRON_FILE.fullmatch(file.source.name):
        message = "it is one rank's file of a Megatron checkpoint"
        reason = error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, _GIVE_ITERATION)
        return replace(checkpoint, kind="megatron", title="Megatron rank file").stopped_by(reason)
    sizes = parallel_sizes(args_in(file.root) or {})
    if not sizes or not checkpoint.weights:
        return checkpoint
    message = f"its args are those of a Megatron run with {', '.join(sizes)}, whose files each hold a part of the model"
    return checkpoint.adding(findings=[warning(Code.PARTIAL_WEIGHTS, checkpoint.path, message, _GIVE_ITERATION)])
