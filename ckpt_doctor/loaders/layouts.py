"""From a candidate to its files and its checkpoint. A new layout is a new case here."""

from ckpt_doctor.core.findings import CheckpointError, error, warning
from ckpt_doctor.core.folders import Folder
from ckpt_doctor.core.values import Value
from ckpt_doctor.loaders import names
from ckpt_doctor.loaders.checkpoint import Checkpoint, Request
from ckpt_doctor.loaders.discovery import Candidate
from ckpt_doctor.loaders.file import File
from ckpt_doctor.loaders.formats import Files
from ckpt_doctor.loaders.weights import take_weights

_TITLES = {
    "torch-zip": "torch file",
    "torch-legacy": "torch file in the legacy format",
    "torch-tar": "torch file in the tar format",
    "torchscript": "TorchScript archive",
    "pickle": "plain pickle",
    "safetensors": "safetensors file",
    "trainer-state": "Trainer state",
}
_NOT_MERGED = {
    "megatron": ("Megatron-LM checkpoint", "convert it with Megatron-LM's tools/checkpoint/convert.py"),
    "llama-slices": (
        "tensor-parallel Llama checkpoint",
        "join the consolidated.*.pth files with transformers' convert_llama_weights_to_hf.py",
    ),
    "universal": (
        "DeepSpeed universal checkpoint",
        "convert the ZeRO checkpoint that it was made from, or load it in DeepSpeed with load_universal",
    ),
}


def load_files(candidate: Candidate, files: Files) -> list[File]:
    if candidate.layout == "trainer-state":
        from ckpt_doctor.loaders.trainer_state import load_trainer_state

        return [load_trainer_state(source) for source in candidate.sources.values()]
    if candidate.layout in ("dcp", "hub-shards"):
        return load_checkpoint(candidate, files, Request()).files
    loaded = files.load_all(candidate.sources.values())
    return [] if candidate.is_guess and _is_something_else(loaded[0]) else loaded


def _is_something_else(file: File) -> bool:
    is_noise = file.format == "pickle" and file.errors and not any(pickle.calls for pickle in file.pickles)
    return file.format == "unknown" or bool(is_noise)


def load_checkpoint(candidate: Candidate, files: Files, request: Request) -> Checkpoint:
    # Each loader is imported when it is needed, which keeps a scan's start short.
    match candidate.layout:
        case "deepspeed":
            from ckpt_doctor.loaders.deepspeed.load import load_deepspeed

            checkpoint: Checkpoint = load_deepspeed(candidate, files, request)
        case "dcp":
            from ckpt_doctor.loaders.dcp import load_dcp

            checkpoint = load_dcp(candidate, files, request)
        case "dtensor-ranks":
            from ckpt_doctor.loaders.dtensor_ranks import load_dtensor_ranks

            checkpoint = load_dtensor_ranks(candidate, files, request)
        case "hub-shards":
            checkpoint = _load_hub_shards(candidate, files)
        case "megatron" | "universal":
            checkpoint = _load_unmerged(candidate, files)
        case _:
            checkpoint = _load_single(candidate, files, request)
    key = (request.key or "").strip(".")
    # DeepSpeed's weights are those of its `module` entry already.
    if checkpoint.weights and (
        candidate.layout == "hub-shards" or (candidate.layout == "deepspeed" and key != "module")
    ):
        checkpoint.narrow_to(key)
    if any("DCP_SHARDING_INFO" in file.metadata for file in checkpoint.files):
        checkpoint.faults, checkpoint.findings = [], []  # These come from taking the slices for whole tensors.
        message = "its files hold one rank's part of each tensor under the full name"
        help = "join them with torch.distributed.checkpoint's consolidate_safetensors_files"
        checkpoint.give_up(error("unsupported-layout", checkpoint.path, message, help))
    if checkpoint.step is None:
        checkpoint.step = _step_in_name(candidate)
    return checkpoint


def _load_hub_shards(candidate: Candidate, files: Files) -> Checkpoint:
    from ckpt_doctor.loaders.hub_shards import load_hub_shards

    try:
        return load_hub_shards(candidate, files)
    except CheckpointError as failure:
        return Checkpoint(candidate.path, "hub-shards", "Hub shards", faults=[failure.finding])


def _load_single(candidate: Candidate, files: Files, request: Request) -> Checkpoint:
    (source,) = candidate.sources.values()
    file = load_files(candidate, files)[0] if candidate.layout == "trainer-state" else files.load(source)
    kind = "torch" if file.format.startswith("torch-") else file.format
    checkpoint = Checkpoint(file.path, kind, _TITLES.get(file.format, "file"), [file], state=file.root)
    checkpoint.homes = candidate.folders if names.MODEL_FILE.fullmatch(source.name) else []
    checkpoint.faults = file.errors
    take_weights(checkpoint, request.key)
    _check_single(checkpoint, file)
    if layout := _sliced_layout(source.name, candidate.folders):
        _refuse_unmerged(checkpoint, layout)
    elif isinstance(file.root, dict) and "module" in file.root:
        _check_deepspeed_copy(checkpoint, file.root)
    return checkpoint


def _check_single(checkpoint: Checkpoint, file: File) -> None:
    if file.is_unwritten and len(checkpoint.weights) > 1:
        message = "every weight is zero: the data was never written"
        checkpoint.faults.append(error("hollow-weights", file.path, message, "use the file that has the data"))
    if names.ANY_SHARD.fullmatch(file.source.name):
        message = "it is one shard of several, and holds only part of the model"
        checkpoint.findings.append(warning("partial-weights", file.path, message, "give its folder to get them all"))
    if len(file.pickles) > 1 and file.format == "pickle":
        checkpoint.left_out.append(f"the {len(file.pickles) - 1} pickles after the first")


def _sliced_layout(name: str, folders: list[Folder]) -> str | None:
    """The layout that a lone file is one slice of, going by its name and its neighbours."""
    if names.MEGATRON_FILE.fullmatch(name):
        return "megatron"
    if name == "fp32.pt" and any(folder.parent and folder.parent.name == "zero" for folder in folders):
        return "universal"
    match = names.LLAMA_SLICE.fullmatch(name)
    if match and (int(match["rank"]) or any("consolidated.01.pth" in folder.files for folder in folders)):
        return "llama-slices"
    return None


def _check_deepspeed_copy(checkpoint: Checkpoint, root: dict[Value, Value]) -> None:
    """A model states file under another name."""
    if root.get("mp_world_size", 1) != 1:
        message = "it is one model-parallel rank's slice of a DeepSpeed checkpoint"
        help = "give the tag folder with all its files"
        checkpoint.give_up(error("unsupported-layout", checkpoint.path, message, help))
    elif root.get("param_shapes"):
        checkpoint.remarks.append("this is DeepSpeed's 16-bit copy; the fp32 masters are in the tag folder")


def _load_unmerged(candidate: Candidate, files: Files) -> Checkpoint:
    checkpoint = Checkpoint(candidate.path, "", "", files.load_all(candidate.sources.values()))
    _refuse_unmerged(checkpoint, candidate.layout)
    return checkpoint


def _refuse_unmerged(checkpoint: Checkpoint, layout: str) -> None:
    checkpoint.kind, (checkpoint.title, help) = layout, _NOT_MERGED[layout]
    message = f"the weights of a {checkpoint.title} are not merged here: its files do not record how they fit together"
    checkpoint.give_up(error("unsupported-layout", checkpoint.path, message, help))


def _step_in_name(candidate: Candidate) -> int | None:
    if not candidate.folders:
        return None
    own = candidate.folders[0]
    # Rank files often lie one level down, as in global_step_40/actor.
    for folder in filter(None, [own] if candidate.layout in ("file", "hub-shards") else [own, own.parent]):
        if (match := names.STEP_FOLDER.fullmatch(folder.name)) and "epoch" not in match["stem"]:
            return int(match["step"])
    return None
