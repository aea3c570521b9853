"""FSDP state saved as one torch file per rank, such as `model_world_size_8_rank_0.pt`."""

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.help import FETCH_FROM_NODE, SAME_SAVE
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.tensors.sampling import peek, sample_places
from ckpt_doctor.core.text import counted, fold_numbers, listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.dtensor.placements import Share, join, sharding_class, shares_of
from ckpt_doctor.loaders.layouts.rank_checks import check_ranks
from ckpt_doctor.loaders.layouts.state_dicts import find_step, find_weights
from ckpt_doctor.loaders.layouts.weights import NoWeights, Weights

_MOST_RANKS = 1 << 20
_COMPARED_TENSORS = 4
_Parts = dict[int, tuple[str, AnyTensor]]
"""For each rank that holds a tensor: the path of its file, and what it holds."""


class _Rank(NamedTuple):
    path: str
    step: int | None
    weights: Weights


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    matches = [match for name in candidate.sources if (match := names.DTENSOR_RANK.fullmatch(name))]
    world = min(Counter(int(match["world"]) for match in matches).most_common(1)[0][0], _MOST_RANKS)
    title = f"FSDP, one file for each of {counted(world, 'rank')}"
    # RL trainers keep the config and the tokenizer in a subfolder.
    folders = [folder.folders.get("huggingface", folder) for folder in candidate.folders]
    checkpoint = Checkpoint(
        candidate.path, "dtensor-ranks", title, files.load_all(candidate.sources.values()), folders, world_size=world
    )
    try:
        in_order = _in_rank_order(checkpoint, matches, world)
        if candidate.is_training_state and choice.key is None:
            message = "it holds training state, not weights"
            return replace(checkpoint, no_weights=NoWeights.at(in_order[0].path, message, "give the model's files"))
        ranks = [_Rank(f.path, find_step(f.root), find_weights(f.root, choice.key, f.path)) for f in in_order]
        if lacking := next((rank for rank in ranks if rank.weights.no_weights), None):
            return replace(checkpoint, no_weights=lacking.weights.no_weights)
        return replace(checkpoint, step=_common_step(ranks)).holding(_merged(ranks))
    except CheckpointError as failure:
        return checkpoint.stopped_by(failure.finding)


def check(checkpoint: Checkpoint, files: FileCache) -> Checkpoint:
    return check_ranks(checkpoint)


def _in_rank_order(checkpoint: Checkpoint, matches: list[re.Match[str]], world: int) -> list[File]:
    """The files of ranks 0 to `world` - 1. Raises if one is foreign, missing or damaged."""
    by_rank = {}
    for match, file in zip(matches, checkpoint.files, strict=True):
        if int(match["world"]) != world or int(match["rank"]) >= world:
            message = f"it does not belong to the save of {world} ranks that it lies in"
            raise refusal(Code.MIXED_SHARDS, file.path, message, "move the files of the other save away")
        by_rank[int(match["rank"])] = file
    if absent := [f"{matches[0]['what']}_world_size_{world}_rank_{r}.pt" for r in range(world) if r not in by_rank]:
        message = f"{len(absent)} of {world} ranks are missing: {listed(fold_numbers(absent))}"
        raise refusal(Code.MISSING_FILE, f"{checkpoint.path}/{absent[0]}", message, FETCH_FROM_NODE)
    for file in by_rank.values():
        file.require_intact()
    return [by_rank[rank] for rank in range(world)]


def _common_step(ranks: list[_Rank]) -> int | None:
    for rank in ranks:
        if rank.step != ranks[0].step:
            message = f"it is from step {rank.step}, and rank 0 from step {ranks[0].step}"
            raise refusal(Code.MIXED_SHARDS, rank.path, message, SAME_SAVE)
    return ranks[0].step


def _merged(ranks: list[_Rank]) -> Weights:
    first = ranks[0].weights
    is_sharded = any(map(sharding_class, first.tensors.values()))
    tensors: dict[str, AnyTensor] = {}
    by_pieces: dict[object, AnyTensor] = {}
    shares: dict[str, list[Share]] = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank.weights.tensors):
        parts = {
            number: (rank.path, rank.weights.tensors[name])
            for number, rank in enumerate(ranks)
            if name in rank.weights.tensors
        }
        if is_sharded:
            tensor, shares[name] = _joined(name, parts)
        else:
            tensor = _replicated(name, parts)
        # Tied names are joined apart, from the same pieces.
        pieces = (tensor.shape, *tensor.pieces) if isinstance(tensor, Tensor) and tensor.numel else name
        tensors[name] = by_pieces.setdefault(pieces, tensor)
    sharded = [name for name in shares if shares[name]]
    for name in sorted(sharded, key=lambda name: -tensors[name].numel)[:_COMPARED_TENSORS]:
        _require_equal_replicas(name, shares[name])
    return Weights(tensors, first.key, left_out=first.left_out)


def _joined(name: str, parts: _Parts) -> tuple[AnyTensor, list[Share]]:
    """The whole tensor and its shares. A plain tensor among sharded ones is a buffer, of which rank 0's is taken."""
    _, whole = parts[min(parts)]
    for path, tensor in parts.values():
        if (tensor.dtype, tensor.shape, sharding_class(tensor)) != (whole.dtype, whole.shape, sharding_class(whole)):
            raise refusal(Code.MIXED_SHARDS, path, f"its {name} has another dtype or shape than rank 0's", SAME_SAVE)
    if not sharding_class(whole):
        return whole, []
    shares = shares_of(name, parts)
    last_path, _ = parts[max(parts)]
    return join(name, whole, shares, last_path), shares


def _require_equal_replicas(name: str, shares: list[Share]) -> None:
    """Raise if two ranks hold one shard with other values. No such file records its step, so this has to tell."""
    replicas: dict[object, list[Share]] = {}
    for share in shares:
        replicas.setdefault(share.chunk, []).append(share)
    # A tensor that is not sharded at all may drift apart under tensor parallelism.
    if len(replicas) == 1:
        return
    for alike in replicas.values():
        if len(alike) == 1:
            continue
        samples = {
            share.path: repr([peek(share.local, *place) for place in sample_places(0, share.local.numel)])
            for share in alike
        }
        if len(votes := Counter(samples.values())) > 1:
            odd = min(reversed(samples), key=lambda path: votes[samples[path]])
            other = next(path for path in samples if samples[path] != samples[odd]).rpartition("/")[2]
            message = f"it and {other} hold the same shard of {name} with other values, so one is from another save"
            raise refusal(Code.MIXED_SHARDS, odd, message, SAME_SAVE)


def _replicated(name: str, parts: _Parts) -> AnyTensor:
    """The tensor that all ranks hold alike. Without DTensors nothing records how different ones would fit together."""
    (path, first), *rest = parts.values()
    others = [tensor for _, tensor in rest]
    if isinstance(first, Tensor) and first.numel and not all(_has_same_bytes(first, other) for other in others):
        message = f"the ranks hold different values of {name}, and nothing records how they fit together"
        help = "load the ranks with the code that saved them, and save a full state_dict"
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, help)
    return first


def _has_same_bytes(first: Tensor, other: AnyTensor) -> bool:
    if not isinstance(other, Tensor) or other.shape != first.shape:
        return False
    mine, theirs = first.pieces[0], other.pieces[0]
    return mine.storage.crc == theirs.storage.crc != 0 and mine.offset == theirs.offset
