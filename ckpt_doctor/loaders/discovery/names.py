"""What the files and folders of checkpoints are called."""

import re

from ckpt_doctor.core.patterns import regex

TRAINER_STATE = "trainer_state.json"
TRAINING_ARGS = "training_args.bin"
TRAINING_ARGS_JSON = "training_args.json"
"""What `convert` writes in place of the pickle."""
TRAINER_OPTIMIZER = "optimizer.pt"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ZERO_SCRIPT = "zero_to_fp32.py"
DCP_METADATA = ".metadata"
UNIVERSAL_OPTIMIZER = "zero/optimizer_state.pt"

_N = "[0-9]{1,9}"
ZERO_OPTIMIZER = regex(rf"(?P<bf16>bf16_)?zero_pp_rank_(?P<rank>{_N})_?mp_rank_(?P<mp>{_N})_?optim_states\.pt")
ZERO_MODEL = regex(rf"(?:zero_pp_rank_(?P<rank>{_N})_)?mp_rank_(?P<mp>{_N})_model_states\.pt")
EXPERT = regex(rf"(?:layer_(?P<layer>{_N})_)?expert_(?P<expert>{_N})_mp_rank_(?P<mp>{_N})_model_states\.pt")
EXPERT_OPTIMIZER = regex(rf"expp_rank_{_N}_mp_rank_{_N}_optim_states\.pt")
PIPELINE_LAYER = regex(rf"layer_(?P<layer>{_N})(?:-model_(?P<slice>{_N}))?-model_states\.pt")
DTENSOR_RANK = regex(rf"(?P<what>.+)_world_size_(?P<world>{_N})_rank_(?P<rank>{_N})\.pt")
DCP_FILE = regex(rf".+\.distcp|(?:__{_N})?\.metadata")
HUB_SHARD = regex(rf"(?P<stem>.+?)-(?P<number>{_N})-of-(?P<count>{_N})(?P<suffix>\.safetensors|\.bin|\.pt|\.pth)")
PARTIAL_SHARD = regex(rf"shard-(?P<rank>{_N})-(?P<stem>.+?)-(?P<number>{_N})-of-(?P<count>{_N})\.safetensors")
"""One rank's file from DCP's Hugging Face writer."""
ANY_SHARD = regex(rf".*[-_]{_N}-of-(?!0*1\.){_N}\..+")
"""One of several, however the rest of its name is spelled."""
HUB_INDEX = regex(r"(?P<stem>.+?)(?P<suffix>\.safetensors|\.bin)\.index(?P<variant>\.[^.]+)?\.json")
MEGATRON_FOLDER = regex(rf"mp_rank_{_N}(?:_{_N})*")
MEGATRON_FILE = regex(r"model_(?:optim_)?rng\.pt")
LLAMA_SLICE = regex(r"consolidated\.(?P<rank>[0-9]{2})\.pth")

CHECKPOINT_FILE = regex(
    r".+\.(?:pt|pth|ckpt|safetensors|pkl|pickle|th|pth\.tar|pt\.tar)"
    r"|(?:.*pytorch_model.*|adapter_model|training_args|optimizer.*|scheduler.*|learned_embeds.*)\.bin"
)
MODEL_FILES = (
    *("model.safetensors", "adapter_model.safetensors", "diffusion_pytorch_model.safetensors"),
    *("pytorch_model.bin", "adapter_model.bin", "diffusion_pytorch_model.bin"),
)
"""What `from_pretrained` looks for, in the order of its preference."""
MODEL_FILE = regex("|".join(map(re.escape, MODEL_FILES)))
STATE_FILE = regex(
    r"(?:optimizer|optim|scheduler|scaler|sampler|rng_state|random_states|training_args|extra_state"
    r"|custom_checkpoint|dl_state_dict)(?:[_-].*)?(?:\.(?:pt|pth|bin|pkl))?"
)
"""Training state that lies beside the weights, as a file or a folder."""
FSDP_MODEL = regex(r"pytorch_model_fsdp(?:_.*|\.bin)?")
"""The file or folder in which accelerate saves a model under FSDP."""
OPTIMIZER_FILE = regex(r"(?:rank[0-9]+-of-[0-9]+-)?optim(?:izer)?(?:[_.-].*)?|.*optim_states\.pt")
"""The optimizer's share of the training state, as a file or a folder."""
MODEL_TAG = regex(rf"pytorch_model(?:_{_N})?")
"""accelerate's `save_state` gives each of its models such a DeepSpeed tag."""
UNFINISHED = regex(r".+\.(?:tmp|incomplete|part|crdownload)")
_ARCHIVES = "zip|tar|tgz|tbz2?|txz|gz|bz2|xz|lzma|z|nemo|mar|npz|pt2|keras"
ARCHIVE = regex(rf".+\.(?:{_ARCHIVES})")
NEVER_AN_ARCHIVE = regex(r".+\.(?:pt|pth|ckpt|safetensors|th|bin|distcp|pth\.tar|pt\.tar|np[yz]|pt2|json)")
"""Whoever opens such a file expects the format that it is named for."""
MAY_BE_PICKLED = regex(rf".+\.(?:bin|joblib|npy|dill|sav|{_ARCHIVES})|{CHECKPOINT_FILE.pattern}")
WEIGHTS_FILE = regex(rf".+\.(?:onnx|gguf|h5|msgpack|tflite)|{MAY_BE_PICKLED.pattern}")
OPENED_BY_NAME = (".pth", ".zip", ".npz", ".mar", ".pt2", ".keras")
"""The endings of path files and zips, which their first bytes do not give away."""
PLAINLY_OTHER = regex(
    r"\..*|.+\.(?:jsonl?|txt|md|py|ya?ml|jinja|csv|log|png|jpe?g|gif|parquet|arrow|h5|msgpack|onnx|gguf|tflite|ot|model)"
)


def unsharded_name(name: str) -> str | None:
    """For a Hub shard or its index, the name that one file of all the weights would have."""
    if match := HUB_SHARD.fullmatch(name):
        return match["stem"] + match["suffix"]
    if match := HUB_INDEX.fullmatch(name):
        return match["stem"] + (match["variant"] or "") + match["suffix"]
    return None


def is_ignored_file(name: str) -> bool:
    return name.startswith(("._", ".ckpt-doctor")) or name.endswith((".bak", "~"))


def is_leftover(name: str) -> bool:
    """Whether a file is a backup, or what an unfinished save or download left."""
    return is_ignored_file(name) or UNFINISHED.fullmatch(name) is not None


def is_ignored_folder(name: str) -> bool:
    tooling = ("__MACOSX", "__pycache__", "node_modules", "site-packages")
    return name.startswith(".") or name.endswith(".bak") or name in tooling


def is_of_model_file(name: str) -> bool:
    """Whether it is a file that `from_pretrained` looks for, or a shard or the index of one."""
    return (unsharded_name(name) or name) in MODEL_FILES
