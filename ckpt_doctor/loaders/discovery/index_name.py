"""The name under which `from_pretrained` looks for the index of some shards."""

from ckpt_doctor.loaders.discovery import names


def index_name_for(shard_name: str) -> str:
    """The name of the index that belongs to a Hub shard. A variant, such as fp16, goes between `index` and `json`."""
    shard = names.HUB_SHARD.fullmatch(shard_name)
    assert shard is not None
    suffix = shard["suffix"]
    # Some repositories repeat the suffix, as in model.safetensors-00001-of-00002.safetensors.
    stem = shard["stem"].removesuffix(suffix)
    base, dot, variant = stem.partition(".")
    if names.MODEL_FILE.fullmatch(base + suffix):
        return f"{base}{suffix}.index{dot}{variant}.json"
    # In any other name, such as llama-3.1, a dot sets off no variant.
    return f"{stem}{suffix}.index.json"
