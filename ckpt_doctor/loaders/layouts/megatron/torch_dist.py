"""Megatron's `torch_dist`: a torch distributed checkpoint with flat names, and the args beside it or inside."""

from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.discovery.megatron import COMMON, describing_folders
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.megatron.args import args_in, parallel_sizes, size_of
from ckpt_doctor.loaders.layouts.weights import NoWeights, Weights

Loaded = TypeVar("Loaded", bound=Checkpoint)

COMMON_ITEM = "common_state/shard_0_1"
"""From release 0.19 on, this item takes the place of common.pt."""
OPTIMIZER = regex(r"(?:chained_[0-9]+\.)?optimizer\.")
MOMENT = regex(r"\.(?:exp_avg|exp_avg_sq|momentum_buffer)(?:\.|$)")
_OBJECT = regex(r"/shard_[0-9.]+_[0-9.]+$")
_OWN_NAME = regex(r"(?:module\.)*(?:embedding\.word_embeddings|decoder\.layers\.\w+\.linear_\w+)\.weight")


def is_torch_dist(state: dict[Value, Value]) -> bool:
    """Whether Megatron saved this state. torch's own planner would have nested the weights under a key."""
    return any(isinstance(name, str) and (_OBJECT.search(name) or _OWN_NAME.fullmatch(name)) for name in state)


def with_record(checkpoint: Loaded, folder: Folder, files: FileCache) -> Loaded:
    """Add what Megatron recorded of the run, and the folders with its config and tokenizer."""
    tensors = ((str(name), each) for name, each in checkpoint.state.items() if isinstance(each, Tensor))
    buckets = {each for name, each in tensors if ".bucket_idx_" in name}
    checkpoint = replace(checkpoint, model_folders=describing_folders(folder), padded=buckets)
    try:
        common = _common_state(checkpoint.state, folder, files)
    except CheckpointError as failure:
        finding = failure.finding
        if not finding.is_about_access:
            finding = replace(finding, help=Help("copy it again; without a copy, move it away and give --config"))
        return checkpoint.adding(faults=[finding])
    args = args_in(common)
    return replace(
        checkpoint,
        title=", ".join(["Megatron torch_dist", *parallel_sizes(args or {})]),
        settings=args,
        step=as_count(common.get("iteration")),
        world_size=size_of(args or {}, "world_size") or checkpoint.world_size,
    )


def model_weights(state: dict[Value, Value], key: str, path: str) -> Weights:
    """The model's own tensors, or those under `key`. The optimizer's are flat buffers or copies in fp32."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor) and _is_weight(name, key)}
    weights = Weights(tensors, left_out=_kinds_of([name for name in state if name not in tensors]))
    if not tensors:
        return replace(weights, no_weights=NoWeights.at(path, "it holds no weights", "give the model's folder"))
    return weights.under(key, path)


def common_state_in(state: Value) -> dict[Value, Value] | None:
    """The dict with the args and the iteration, if it is an item of this state."""
    match state.get(COMMON_ITEM) if isinstance(state, dict) else None:
        case [dict(common)]:
            return common
    return None


def moments_in(state: Value) -> dict[str, Tensor]:
    """The optimizer's moments, if the state has Megatron's flat names. They are whole buckets, or one for a weight."""
    entries = state.items() if isinstance(state, dict) else ()
    return {
        name: value
        for name, value in entries
        if isinstance(value, Tensor) and isinstance(name, str) and OPTIMIZER.match(name) and MOMENT.search(name)
    }


def _is_weight(name: Value, key: str) -> bool:
    if not isinstance(name, str) or name.endswith("._extra_state"):
        return False
    return bool(key) or not OPTIMIZER.match(name)


def _kinds_of(names: Collection[Value]) -> list[str]:
    """What the names stand for. There is one for each rank, layer or bucket."""
    kinds = {}
    for name in map(str, names):
        if OPTIMIZER.match(name):
            kinds["optimizer"] = True
        else:
            kinds["*._extra_state" if "._extra_state" in name else name.partition("/")[0]] = True
    return list(kinds)


def _common_state(state: dict[Value, Value], folder: Folder, files: FileCache) -> dict[Value, Value]:
    """Empty if only the model was saved."""
    if (common := common_state_in(state)) is not None:
        return common
    if COMMON not in folder.files:
        return {}
    file = files.load(folder.files[COMMON])
    file.require_intact()
    if not isinstance(file.root, dict):
        raise refusal(Code.CORRUPT, file.path, "it does not hold the dict that Megatron saves there", "")
    return file.root
