"""From a candidate to its files and its checkpoint. A new layout is a new case here."""

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, error
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.single import load_single
from ckpt_doctor.loaders.layouts.unmerged import load_unmerged


def load_files(candidate: Candidate, files: FileCache) -> list[File]:
    if candidate.layout == "trainer-state":
        from ckpt_doctor.loaders.trainer.state import load_trainer_state

        return [load_trainer_state(source) for source in candidate.sources.values()]
    if candidate.layout in ("dcp", "hub-shards"):
        return load_checkpoint(candidate, files, WeightChoice()).files
    loaded = files.load_all(candidate.sources.values())
    return [] if candidate.is_guess and _is_something_else(loaded[0]) else loaded


def _is_something_else(file: File) -> bool:
    is_noise = file.format == "pickle" and file.errors and not any(pickle.calls for pickle in file.pickles)
    return file.format == "unknown" or bool(is_noise)


def load_checkpoint(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    # Each loader is imported when it is needed, which keeps a scan's start short.
    match candidate.layout:
        case "deepspeed":
            from ckpt_doctor.loaders.layouts.deepspeed.load import load_deepspeed

            checkpoint: Checkpoint = load_deepspeed(candidate, files, choice)
        case "dcp":
            from ckpt_doctor.loaders.layouts.dcp.load import load_dcp

            checkpoint = load_dcp(candidate, files, choice)
        case "dtensor-ranks":
            from ckpt_doctor.loaders.layouts.dtensor.load import load_dtensor_ranks

            checkpoint = load_dtensor_ranks(candidate, files, choice)
        case "hub-shards":
            checkpoint = _load_hub_shards(candidate, files)
        case "megatron" | "universal":
            checkpoint = load_unmerged(candidate, files)
        case _:
            checkpoint = load_single(candidate, files, choice)
    key = (choice.key or "").strip(".")
    # DeepSpeed's weights are those of its `module` entry already.
    if checkpoint.weights and (
        candidate.layout == "hub-shards" or (candidate.layout == "deepspeed" and key != "module")
    ):
        checkpoint.narrow_to(key)
    if any("DCP_SHARDING_INFO" in file.metadata for file in checkpoint.files):
        checkpoint.faults, checkpoint.findings = [], []  # These come from taking the slices for whole tensors.
        message = "its files hold one rank's part of each tensor under the full name"
        help = "join them with torch.distributed.checkpoint's consolidate_safetensors_files"
        checkpoint.record_failure(error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, help))
    if checkpoint.step is None:
        checkpoint.step = _step_in_name(candidate)
    return checkpoint


def _load_hub_shards(candidate: Candidate, files: FileCache) -> Checkpoint:
    from ckpt_doctor.loaders.layouts.hub_shards import load_hub_shards

    try:
        return load_hub_shards(candidate, files)
    except CheckpointError as failure:
        return Checkpoint(candidate.path, "hub-shards", "Hub shards", faults=[failure.finding])


def _step_in_name(candidate: Candidate) -> int | None:
    if not candidate.folders:
        return None
    own = candidate.folders[0]
    # Rank files often lie one level down, as in global_step_40/actor.
    for folder in filter(None, [own] if candidate.layout in ("file", "hub-shards") else [own, own.parent]):
        if (match := names.STEP_FOLDER.fullmatch(folder.name)) and "epoch" not in match["stem"]:
            return int(match["step"])
    return None
