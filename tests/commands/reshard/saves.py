"""Reading, editing and comparing DeepSpeed's files with real torch."""

import zipfile

import pytest
import torch

from ckpt_doctor import CheckpointError, reshard


def load(path):
    return torch.load(path, weights_only=False)


def edit(folder, pattern, change):
    """Save each matching file again, after `change` has had its content."""
    paths = sorted(folder.rglob(pattern))
    assert paths
    for path in paths:
        content = load(path)
        change(content)
        torch.save(content, path)


def described(value):
    """A tree as plain data, with tensors by their bits and with the order of each OrderedDict."""
    if torch.is_tensor(value):
        return value.dtype, value.shape, value.detach().flatten().contiguous().view(torch.uint8).tolist()
    if isinstance(value, dict):
        entries = {key: described(each) for key, each in value.items() if key != "ds_config"}
        return entries if type(value) is dict else list(entries.items())
    if isinstance(value, (list, tuple)):
        return type(value), [described(each) for each in value]
    if "LossScaler" in type(value).__name__:
        return type(value), vars(value)
    return type(value), value


def assert_same_files(found, wanted):
    """Two tag folders have the same files with the same content, but for the config. The CRCs of the first hold."""
    names = sorted(path.name for path in wanted.glob("*.pt"))
    assert names
    assert sorted(path.name for path in found.glob("*.pt")) == names
    for name in names:
        assert described(load(found / name)) == described(load(wanted / name)), name
        assert zipfile.ZipFile(found / name).testzip() is None


def tag_of(folder):
    return folder / (folder / "latest").read_text().strip()


def refusal_of(path, folder, world_size=2, **options):
    """The finding of a reshard into `folder` that must fail and leave nothing behind."""
    before = set(folder.rglob("*"))
    with pytest.raises(CheckpointError) as caught:
        reshard(path, world_size, folder / "refused", **options)
    assert set(folder.rglob("*")) == before
    return caught.value.finding
