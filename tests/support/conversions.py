"""Saving with real torch, converting, and reading the result with the real safetensors."""

import pytest
import torch
from safetensors.torch import load_file

from ckpt_doctor import CheckpointError, convert, scan


def saved(folder, content, name="in.pt", **options):
    torch.save(content, folder / name, **options)
    return folder / name


def converted(path, **options):
    output = path.parent / "converted.safetensors"
    convert(path, output=output, **options)
    tensors = {name: tensor.clone() for name, tensor in load_file(output).items()}
    output.unlink()
    return tensors


def bits(tensor):
    values = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    packed = torch.empty(values.shape, dtype=values.dtype).copy_(values)
    return tensor.dtype, tensor.shape, packed.view(torch.uint8).numpy().tobytes()


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if bits(found[name]) != bits(expected[name])] == []


def refusal_of(path, **options):
    """The finding of a conversion that must fail and leave nothing behind."""
    around = (path[0] if isinstance(path, list) else path).parent
    before = set(around.rglob("*"))
    with pytest.raises(CheckpointError) as caught:
        convert(path, **{"output": around / "refused", **options})
    assert set(around.rglob("*")) == before
    return caught.value.finding


def error_codes(path, **options):
    return [finding.code for finding in scan(path, torch="2.13", **options).errors]
