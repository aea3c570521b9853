"""A torch distributed checkpoint: `.metadata` and the `.distcp` files that hold its items."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.help import FETCH_FROM_NODE
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.parallel import reading_each
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.dcp.checks import check_step_counters
from ckpt_doctor.loaders.layouts.dcp.data_files import DataFiles
from ckpt_doctor.loaders.layouts.dcp.items import ItemReader
from ckpt_doctor.loaders.layouts.dcp.metadata import Metadata, joined_entries, load_metadata
from ckpt_doctor.loaders.layouts.megatron import torch_dist
from ckpt_doctor.loaders.layouts.rank_checks import check_ranks
from ckpt_doctor.loaders.layouts.state_dicts import find_step, find_weights
from ckpt_doctor.loaders.layouts.weights import Reason

_RANK_IN_NAME = regex(r"__([0-9]{1,9})[_.]")


@dataclass(frozen=True, eq=False, repr=False)
class _DistributedCheckpoint(Checkpoint):
    step_counters: Sequence[Tensor] = ()
    """Adam's. They date the files that they lie in."""
    is_sampled: bool = False
    """Whether only one chunk of each file was read."""


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    sources = candidate.sources
    describing = [source for name, source in sources.items() if name.endswith(".metadata")]
    is_remote = any(source.is_remote for source in sources.values())
    metadata = reading_each(lambda source: load_metadata(source, files), describing, is_remote)
    data = {name: File(source, FileFormat.DCP_DATA) for name, source in sources.items() if name.endswith(".distcp")}
    title = f"torch distributed checkpoint, {counted(len(data), 'data file')}"
    folders = [_model_folder(folder) for folder in candidate.folders]
    checkpoint = _DistributedCheckpoint(
        candidate.path,
        "dcp",
        title,
        [*(each.file for each in metadata), *data.values()],
        folders,
        world_size=max(_ranks_in(candidate), default=0) + 1,
    )
    try:
        entries = joined_entries(_describing(candidate, metadata))
    except CheckpointError as failure:
        return checkpoint.stopped_by(failure.finding)
    described_in = metadata[0].file.path
    items = ItemReader(candidate.path, described_in, entries, DataFiles(candidate.path, described_in, data, files))
    is_sampled = is_remote and choice.is_metadata_only
    try:
        state = items.state()
        counters = items.step_counters()
        checkpoint = replace(
            checkpoint, state=state, step=find_step(state), step_counters=counters, is_sampled=is_sampled
        )
        if torch_dist.is_torch_dist(state):
            checkpoint = torch_dist.with_record(checkpoint, candidate.folders[0], files)
            weights = torch_dist.model_weights(state, choice.prefix, candidate.path)
        else:
            weights = find_weights(state, choice.key, candidate.path)
        is_ambiguous = weights.no_weights is not None and weights.no_weights.reason is Reason.SEVERAL
        check_chunks = items.check_one_chunk_a_file if is_sampled else items.check_chunks
        check_chunks(items.values if is_ambiguous else weights.tensors.values())
        checkpoint = checkpoint.holding(weights)
    except CheckpointError as failure:
        checkpoint = checkpoint.stopped_by(failure.finding)
    return checkpoint.adding(findings=items.findings)


def check(checkpoint: _DistributedCheckpoint, files: FileCache) -> Checkpoint:
    checked = checkpoint if checkpoint.is_sampled else check_ranks(checkpoint, repeats_ties=True)
    if checked.faults:
        return checked
    try:
        return checked.adding(
            faults=check_step_counters(checkpoint.step_counters, checkpoint.step, checkpoint.files[0].source.is_remote)
        )
    except CheckpointError as failure:  # Damage in the optimizer's items does not touch the weights.
        return checked.adding(findings=[failure.finding])


def _model_folder(folder: Folder) -> Folder:
    """Where the config lies. Trainer and accelerate keep it one folder up."""
    return folder.parent if folder.parent and folder.name.startswith("pytorch_model_fsdp") else folder


def _describing(candidate: Candidate, metadata: list[Metadata]) -> list[Metadata]:
    """The files that describe the checkpoint: the joint `.metadata`, or else one of each rank."""
    if not metadata:
        message = "it is missing: it is written last, so the save did not finish, or it lies on rank 0's node"
        help = "fetch it from that node, or use an earlier checkpoint"
        raise refusal(Code.MISSING_FILE, f"{candidate.path}/{names.DCP_METADATA}", message, help)
    if joint := [each for each in metadata if each.file.source.name == names.DCP_METADATA]:
        return joint
    _require_metadata_of_each_rank(candidate)
    return metadata


def _ranks_in(candidate: Candidate) -> set[int]:
    return {int(match[1]) for match in map(_RANK_IN_NAME.match, candidate.sources) if match}


def _require_metadata_of_each_rank(candidate: Candidate) -> None:
    """Raise if a rank has none. Saved with `use_collectives=False`, each rank describes only its own files."""
    ranks = _ranks_in(candidate)
    for rank in sorted(ranks | set(range(len(ranks)))):
        if f"__{rank}.metadata" not in candidate.sources:
            message = f"it is missing, so nothing describes what rank {rank} saved"
            raise refusal(Code.MISSING_FILE, f"{candidate.path}/__{rank}.metadata", message, FETCH_FROM_NODE)
