"""FSDP state saved as one torch file per rank, such as `model_world_size_8_rank_0.pt`."""

from collections import Counter

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, error, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.tensors.sampling import peek, sample_places
from ckpt_doctor.core.text import counted, fold_numbers, listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.dtensor.placements import Share, join, sharding_class, shares_of
from ckpt_doctor.loaders.layouts.state_dicts import take_weights

_MOST_RANKS = 1 << 20
_COMPARED_TENSORS = 4


def load_dtensor_ranks(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    checkpoint = Checkpoint(candidate.path, "dtensor-ranks", "FSDP, one file a rank")
    checkpoint.files = files.load_all(candidate.sources.values())
    # RL trainers keep the config and the tokenizer in a subfolder.
    checkpoint.model_folders = [folder.folders.get("huggingface", folder) for folder in candidate.folders]
    try:
        ranks = [Checkpoint(file.path, "", "", state=file.root) for file in _in_rank_order(checkpoint, candidate)]
        if candidate.is_training_state and choice.key is None:
            message = "it holds training state, not weights"
            checkpoint.undecided = error(Code.NO_WEIGHTS, ranks[0].path, message, "give the model's files")
        else:
            _merge(checkpoint, ranks, choice)
    except CheckpointError as failure:
        checkpoint.record_failure(failure.finding)
    return checkpoint


def _in_rank_order(checkpoint: Checkpoint, candidate: Candidate) -> list[File]:
    matches = [match for name in candidate.sources if (match := names.DTENSOR_RANK.fullmatch(name))]
    world = min(Counter(int(match["world"]) for match in matches).most_common(1)[0][0], _MOST_RANKS)
    checkpoint.title = f"FSDP, one file for each of {counted(world, 'rank')}"
    by_rank = {}
    for match, file in zip(matches, checkpoint.files, strict=True):
        if int(match["world"]) != world or int(match["rank"]) >= world:
            message = f"it does not belong to the save of {world} ranks that it lies in"
            raise refusal(Code.MIXED_SHARDS, file.path, message, "move the files of the other save away")
        by_rank[int(match["rank"])] = file
    if absent := [f"{matches[0]['what']}_world_size_{world}_rank_{r}.pt" for r in range(world) if r not in by_rank]:
        message = f"{len(absent)} of {world} ranks are missing: {listed(fold_numbers(absent))}"
        help = "fetch them from the nodes that wrote them, or give those nodes' folders as further PATHs"
        raise refusal(Code.MISSING_FILE, f"{candidate.path}/{absent[0]}", message, help)
    for file in by_rank.values():
        file.require_intact()
    return [by_rank[rank] for rank in range(world)]


def _merge(checkpoint: Checkpoint, ranks: list[Checkpoint], choice: WeightChoice) -> None:
    for rank in ranks:
        take_weights(rank, choice.key)
        if rank.faults or rank.undecided:
            checkpoint.faults, checkpoint.undecided = rank.faults, rank.undecided
            return
        if rank.step != ranks[0].step:
            message = f"it is from step {rank.step}, and rank 0 from step {ranks[0].step}"
            raise refusal(Code.MIXED_SHARDS, rank.path, message, SAME_SAVE)
    checkpoint.step, checkpoint.key, checkpoint.left_out = ranks[0].step, ranks[0].key, ranks[0].left_out
    is_sharded = any(map(sharding_class, ranks[0].weights.values()))
    joined: dict[object, AnyTensor] = {}
    shares: dict[str, list[Share]] = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank.weights):
        holders = {number: rank for number, rank in enumerate(ranks) if name in rank.weights}
        tensor = _joined(name, holders, shares) if is_sharded else _replicated(name, holders)
        # Tied names are joined apart, from the same pieces.
        pieces = (tensor.shape, *tensor.pieces) if isinstance(tensor, Tensor) and tensor.numel else name
        checkpoint.weights[name] = joined.setdefault(pieces, tensor)
    for name in sorted(shares, key=lambda name: -checkpoint.weights[name].numel)[:_COMPARED_TENSORS]:
        _require_equal_replicas(name, shares[name])


def _joined(name: str, holders: dict[int, Checkpoint], shares: dict[str, list[Share]]) -> AnyTensor:
    """Also adds the tensor's shares to `shares`. A plain tensor among sharded ones is a buffer, and rank 0's counts."""
    tensors = {number: (rank.path, rank.weights[name]) for number, rank in holders.items()}
    whole = tensors[min(tensors)][1]
    for path, tensor in tensors.values():
        if (tensor.dtype, tensor.shape, sharding_class(tensor)) != (whole.dtype, whole.shape, sharding_class(whole)):
            raise refusal(Code.MIXED_SHARDS, path, f"its {name} has another dtype or shape than rank 0's", SAME_SAVE)
    if not sharding_class(whole):
        return whole
    shares[name] = shares_of(name, tensors)
    return join(name, whole, shares[name], tensors[max(tensors)][0])


def _require_equal_replicas(name: str, shares: list[Share]) -> None:
    """Under HSDP, the ranks that hold one shard get the same gradients. No such file records its step."""
    replicas: dict[object, list[Share]] = {}
    for share in shares:
        replicas.setdefault(share.chunk, []).append(share)
    # A tensor that is not sharded at all may drift apart under tensor parallelism.
    for alike in (alike for alike in replicas.values() if len(alike) > 1 and len(replicas) > 1):
        samples = {
            share.path: repr([peek(share.local, *place) for place in sample_places(0, share.local.numel)])
            for share in alike
        }
        if len(votes := Counter(samples.values())) > 1:
            odd = min(reversed(samples), key=lambda path: votes[samples[path]])
            other = next(path for path in samples if samples[path] != samples[odd]).rpartition("/")[2]
            message = f"it and {other} hold the same shard of {name} with other values, so one is from another save"
            raise refusal(Code.MIXED_SHARDS, odd, message, SAME_SAVE)


def _replicated(name: str, holders: dict[int, Checkpoint]) -> AnyTensor:
    """Without DTensors nothing records a placement, so one rank's tensor may stand only for equal ones."""
    first, *others = (rank.weights[name] for rank in holders.values())
    if isinstance(first, Tensor) and first.numel and not all(_has_same_bytes(first, other) for other in others):
        message = f"the ranks hold different values of {name}, and nothing records how they fit together"
        help = "load the ranks with the code that saved them, and save a full state_dict"
        raise refusal(Code.UNSUPPORTED_LAYOUT, holders[min(holders)].path, message, help)
    return first


def _has_same_bytes(first: Tensor, other: AnyTensor) -> bool:
    if not isinstance(other, Tensor) or other.shape != first.shape:
        return False
    mine, theirs = first.pieces[0], other.pieces[0]
    return mine.storage.crc == theirs.storage.crc != 0 and mine.offset == theirs.offset
