"""The command-line arguments that Megatron saves with a checkpoint."""

from collections.abc import Mapping

from ckpt_doctor.core.values.tree import Instance, Value

Args = Mapping[str, Value]
_PARALLEL_SIZES = {
    "TP": "tensor_model_parallel_size",
    "PP": "pipeline_model_parallel_size",
    "EP": "expert_model_parallel_size",
}


def args_in(root: Value) -> Args | None:
    """The args in a saved dict, without those that are None. None if it has none."""
    args = root.get("args") if isinstance(root, dict) else None
    fields = args.fields if isinstance(args, Instance) else args
    if not isinstance(fields, dict) or not fields:
        return None
    return {name: value for name, value in fields.items() if isinstance(name, str) and value is not None}


def size_of(args: Args, name: str) -> int | None:
    """An argument that is a whole number above 0."""
    value = args.get(name)
    return value if type(value) is int and 0 < value < 1 << 31 else None


def parallel_sizes(args: Args) -> list[str]:
    """Such as `TP 4`, for each way in which the model was cut."""
    return [f"{word} {size}" for word, name in _PARALLEL_SIZES.items() if (size := size_of(args, name) or 1) > 1]
