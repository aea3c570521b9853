import os
import random
import zipfile

import pytest
import torch

from ckpt_doctor import CheckpointError, convert
from tests.support.conversions import assert_identical, bits, converted, refusal_of, saved
from tests.support.faults import flip

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def random_view(base, chance):
    sizes = [chance.choice([1, 2, 3, 7, 40, 900]) for _ in range(chance.randint(0, 4))]
    while torch.Size(sizes).numel() > 2_000_000:
        sizes.pop()
    strides = [chance.choice([0, 1, 2, 5, 900, 1024, 9000, 16384]) for _ in sizes]
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if reach >= base.numel():
        return random_view(base, chance)
    return base.as_strided(sizes, strides, chance.randrange(base.numel() - reach))


@pytest.mark.parametrize("dtype", ["keep", "bf16"])
def test_random_views_of_a_storage_larger_than_a_task_equal_torchs(tmp_path, dtype):
    chance, base = random.Random(0), torch.rand(9_000_001, generator=torch.Generator().manual_seed(0))
    views = {str(i): random_view(base, chance) for i in range(150)}
    views |= {
        "most": base[3:],
        "transposed": base[1:].view(3000, 3000).T,
        "transposed-power-of-two": base[: 1 << 23].view(4096, 2048).T,
        "windows": base[:300_040].unfold(0, 300_000, 2),
        "permuted": base[1:].view(100, 300, 300).permute(2, 0, 1),
    }

    found = converted(saved(tmp_path, views), dtype=dtype)

    assert_identical(found, {name: view.to(DTYPES.get(dtype, view.dtype)) for name, view in views.items()})


@pytest.mark.parametrize("to", DTYPES)
@pytest.mark.parametrize("stored", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_casts_round_as_torch_does(tmp_path, stored, to):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(0, 256, (1 << 21,), dtype=torch.uint8, generator=generator).view(stored)
    halves = torch.arange(1 << 16).to(torch.int16).view(torch.float16).double()
    ties = (halves[1:] + halves[:-1]) / 2
    tensors = {"noise": noise, "ties": torch.cat([ties, ties * (1 + 1e-12), ties * (1 + 2e-7)]).to(stored)}
    tensors["finite"] = tensors["ties"].double().nan_to_num(0, 0, 0).clamp(-400, 400).to(stored)
    for name in ("noise", "ties"):
        tensors[f"{name} within float16"] = tensors[name].double().nan_to_num(0).clamp(-65519, 65519).to(stored)

    found = converted(saved(tmp_path, tensors | {"count": torch.arange(3)}), dtype=to, allow_lossy=True)

    assert found["count"].dtype == torch.int64
    for name, tensor in tensors.items():
        right = tensor.to(DTYPES[to])
        assert torch.equal(found[name].isnan(), right.isnan())
        assert bits(found[name][~right.isnan()]) == bits(right[~right.isnan()])


@pytest.mark.parametrize("value", [70000.0, -70000.0])
def test_overflow_is_refused_unless_allowed_and_a_stored_infinity_is_none(tmp_path, value):
    path = saved(tmp_path, {"mask": torch.tensor([-torch.inf]), "big": torch.tensor([1.0, value])})

    assert refusal_of(path, dtype="fp16").message.startswith("big has values too large")
    assert converted(path, dtype="fp16", exclude="big")["mask"].isinf()
    assert [f.code for f in convert(path, dtype="fp16", allow_lossy=True).findings] == ["non-finite"]


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[1:]], ids=["whole", "transposed", "most"])
def test_a_flipped_bit_is_refused(tmp_path, view):
    path = saved(tmp_path, {"w": view(torch.rand(2500, 2500))})
    flip(path, zipfile.ZipFile(path).getinfo("in/data/0"))

    finding = refusal_of(path)

    assert finding.code == "checksum-mismatch"
    assert "(w)" in finding.message


def test_a_small_view_of_a_large_storage_is_counted_as_unchecked(tmp_path):
    path = saved(tmp_path, {"whole": torch.rand(100), "slice": torch.rand(1_000_000)[:10]})

    assert convert(path).unchecked_bytes == 40


def test_an_input_that_changes_while_it_is_read_is_noticed(tmp_path):
    path = saved(tmp_path, {"w": torch.rand(30_000_000)})

    with pytest.raises(CheckpointError) as caught:
        convert(path, jobs=1, progress=lambda done, total: os.utime(path, ns=(done, done)))

    assert caught.value.finding.code == "input-changed"
    assert list(tmp_path.iterdir()) == [path]


def test_the_output_does_not_depend_on_the_number_of_threads(tmp_path):
    path = saved(tmp_path, {str(i): torch.rand(700, 900).T if i % 2 else torch.rand(i * 500_000) for i in range(9)})

    outputs = [convert(path, output=tmp_path / f"{jobs}.safetensors", jobs=jobs).path for jobs in (1, 7)]

    assert (tmp_path / outputs[0]).read_bytes() == (tmp_path / outputs[1]).read_bytes()
