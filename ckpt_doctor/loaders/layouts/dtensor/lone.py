"""One rank's DTensors or ShardedTensors, apart from the other ranks'. They must not pass as the model."""

import re
from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error, warning
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.core.values.tree import fields_of
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.dtensor.placements import sharding_class

_NAMES_A_RANK = regex(r"(?:rank|shard|part|(?<![a-z])[dt]p)[_-]?[0-9]", re.IGNORECASE)


def check_slices(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Find sharded tensors of which the file holds only one rank's part, under the name and shape of the whole."""
    slices = [name for name, tensor in checkpoint.weights.items() if _is_one_slice(tensor)]
    if not slices:
        return
    message = f"it holds only one rank's slices of {counted(len(slices), 'weight')}, such as {listed(slices[:1])}"
    help = (
        "put the files of all N ranks into one folder as model_world_size_N_rank_0.pt and so on, and convert that. "
        "If only one rank saved, the rest is lost: gather a full state dict before saving"
    )
    # A file that is named for its rank does not pose as the whole model.
    report = warning if _NAMES_A_RANK.search(checkpoint.files[0].source.name) else error
    yield report(Code.PARTIAL_WEIGHTS, checkpoint.path, message, help)


def _is_one_slice(tensor: AnyTensor) -> bool:
    if not sharding_class(tensor):
        return False
    match tensor.attributes:
        case [list(shards), *_]:  # A ShardedTensor's state.
            held = [fields_of(shard).get("tensor") for shard in shards]
        case _:
            held = [fields_of(tensor.attributes).get("_local_tensor")]
    parts = [part for part in held if isinstance(part, Tensor)]
    return len(parts) == len(held) and sum(part.numel for part in parts) < tensor.numel
