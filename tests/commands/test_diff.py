import json
import math
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from ckpt_doctor import CheckpointError, convert, diff
from ckpt_doctor.analyzer.diff.distance import Tolerance, distances
from ckpt_doctor.core.values.tree import Array
from tests.support.cases import FIXTURES, copy_of, expected, target
from tests.support.program import doctor

NUMERIC = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint64, torch.uint32, torch.uint16, torch.uint8),
    *(torch.bool, torch.complex64, torch.complex128),
]


@pytest.fixture
def saved(tmp_path):
    def save(*objects):
        paths = [tmp_path / f"{name}.pt" for name in "ab"]
        for content, path in zip(objects, paths, strict=True):
            torch.save({"w": content} if isinstance(content, torch.Tensor) else content, path)
        return paths

    return save


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_a_single_changed_element_is_found(saved, dtype):
    ones = torch.ones(700, 900)
    changed = ones.clone()
    changed[650, 7] = 0

    [change] = diff(*saved(changed.to(dtype), ones.to(dtype))).changes

    assert (change.differing, change.first, change.max_absolute, change.max_relative) == (1, (650, 7), 1, 1)


def test_one_changed_bit_in_a_dtype_without_arithmetic_is_found(saved):
    a, b = (torch.tensor([1, last], dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for last in (2, 3))

    [change] = diff(*saved(a, b)).changes

    assert (change.differs, change.differing, change.max_absolute) == (True, 1, None)


def numbers(dtype):
    if dtype.kind == "f":
        return st.floats(allow_nan=False, allow_infinity=False, width=32) | st.sampled_from([2.0**53, 2.0**63])
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return st.integers(low, high) | st.sampled_from([low, high, min(high, 2**53), min(high, 2**53 + 1)])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.data())
def test_differences_equal_those_of_exact_arithmetic(data):
    dtypes = [np.dtype(data.draw(st.sampled_from(["i8", "u8", "i1", "u4", "f8", "f4"]))) for _ in "ab"]
    a, b = (data.draw(st.lists(numbers(dtype), min_size=3, max_size=3)) for dtype in dtypes)
    x, y = (
        Array(dtype.str, (3,), np.array(values, dtype).tobytes()).as_tensor("")
        for dtype, values in zip(dtypes, (a, b), strict=True)
    )
    gaps = [abs(Fraction(left) - Fraction(right)) for left, right in zip(a, b, strict=True)]

    [found] = distances([(x, y)], Tolerance(0, 0), lambda _: None)

    assert found.differing == sum(map(bool, gaps))
    assert found.absolute == (float(max(gaps)) if "f" in (dtypes[0].kind, dtypes[1].kind) else max(gaps))


@pytest.mark.parametrize(("atol", "rtol"), [(0, 0), (1e-3, 0), (0, 2e-3), (5e-4, 1e-3)])
def test_tolerances_mean_what_they_do_in_torch(saved, atol, rtol):
    torch.manual_seed(0)
    a = torch.randn(5000)
    b = a.bfloat16()
    gaps = (a.double() - b.double()).abs()

    [change] = diff(*saved(a, b), atol=atol, rtol=rtol).changes

    assert change.differing == (~torch.isclose(a.double(), b.double(), atol=atol, rtol=rtol)).sum()
    assert (change.max_absolute, change.max_relative) == (gaps.max(), (gaps / b.double().abs()).max())


def test_a_cast_is_a_difference_unless_told_otherwise(saved):
    paths = saved(torch.ones(3), torch.ones(3).half())

    assert not diff(*paths).same
    assert diff(*paths, ignore_dtype=True).same


def test_nan_equals_nan_and_nothing_else(saved):
    a = torch.tensor([math.nan, math.inf, 0.0, math.nan, math.inf, 1.0])
    b = torch.tensor([-math.nan, math.inf, -0.0, 1.0, -math.inf, 0.0])

    assert diff(*saved(a[:3], b[:3])).same
    done = doctor("diff", *saved(a, b), "--json", "--rtol", "1e9")
    [change] = json.loads(done.stdout)["changes"]
    assert done.returncode == 1
    assert [change[name] for name in ("differing", "non_finite", "max_absolute", "max_relative")] == [3, 2, 1, None]


def test_a_transposed_view_equals_its_packed_copy(tmp_path):
    view = torch.arange(1_200_000.0).reshape(1000, 1200).T
    torch.save({"w": view}, tmp_path / "a.pt")
    save_file({"w": view.contiguous()}, tmp_path / "b.safetensors")

    assert diff(tmp_path / "a.pt", tmp_path / "b.safetensors").same


def test_names_and_shapes_are_compared_without_values(saved):
    a = {"same": torch.ones(2), "grown": torch.ones(2), "old": torch.ones(1)}
    b = {"same": torch.zeros(2), "grown": torch.ones(3), "new": torch.ones(1)}

    report = diff(*saved(a, b), names_only=True)

    assert (report.only_in_a, report.only_in_b, report.fixes) == (["old"], ["new"], [])
    assert [(change.name, change.shapes) for change in report.changes] == [("grown", ((2,), (3,)))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [torch.Tensor.to_sparse, lambda t: torch.quantize_per_tensor(t, 0.5, 0, torch.qint8)],
    ids=["sparse", "int8"],
)
def test_special_tensors_are_compared_by_their_parts(saved, make):
    assert diff(*saved(make(torch.eye(3)), make(torch.eye(3)))).same
    assert not diff(*saved(make(torch.eye(3)), make(2 * torch.eye(3)))).same


def test_tensors_that_cannot_be_compared_are_never_called_the_same(saved):
    done = doctor("diff", *saved(torch.eye(3).to_sparse(), torch.eye(3)), "--ignore-dtype")

    assert done.returncode == 2
    assert done.stdout.startswith("Undecided: 1 tensor")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("module.{}.{}", "{}.{}"),
        ("{}.{}", "base_model.model.{}.{}"),
        ("module._orig_mod.{}.{}", "{}.{}"),
        ("module.{}._orig_mod.{}", "_orig_mod.{}.{}"),
        ("{}.module.{}", "{}.{}"),
    ],
)
def test_the_printed_commands_remove_a_prefix(saved, tmp_path, left, right):
    weights = {(block, part): torch.rand(2) for block in ("encoder", "head") for part in ("weight", "bias")}
    paths = saved(*({form.format(*name): tensor for name, tensor in weights.items()} for form in (left, right)))

    report = diff(*paths)

    assert (report.same, report.common, report.changes, report.only_in_a, report.only_in_b) == (False, 4, [], [], [])
    for fix in report.fixes:
        subprocess.run(
            fix.replace("ckpt-doctor", f"{sys.executable} -m ckpt_doctor", 1), shell=True, cwd=tmp_path, check=True
        )
        assert load_file(tmp_path / fix.split()[-1] / "model.safetensors").keys() == set(map(".".join, weights))
    assert len(report.fixes) == 2 - [left, right].count("{}.{}")


def test_two_sets_of_weights_in_one_file(saved):
    path, _ = saved({"model": {"weight": torch.ones(2)}, "ema": {"weight": torch.tensor([1, 1.5])}}, {})

    assert diff(path, path, key="ema").same
    assert diff(path, path, key_a="model", key_b="ema").changes[0].max_absolute == 0.5


@pytest.mark.parametrize(
    "case", ["zero2-w2-bf16", "zero3-w3-bf16-subgroups", "hf-zero3-w8-llama", "hf-zero3-w3-lora", "dcp-fsdp2-w3"]
)
def test_a_sharded_checkpoint_equals_its_conversion(tmp_path, case):
    convert(target(case), to="safetensors", output=tmp_path / "out")

    report = diff(target(case), tmp_path / "out")

    assert report.same
    assert report.common == len(expected(case)["weights"])


def test_exit_codes(tmp_path):
    run = FIXTURES / "hf-plain-llama/input"
    damaged = copy_of("zero2-w2-bf16", tmp_path)
    next(damaged.rglob("*rank_1_*optim_states.pt")).unlink()

    assert doctor("diff", run / "checkpoint-4", run / "checkpoint-4/model.safetensors").returncode == 0
    assert doctor("diff", run / "checkpoint-2", run / "checkpoint-4").returncode == 1
    assert doctor("diff", damaged, damaged).returncode == 2
    assert doctor("diff", run, tmp_path / "absent").returncode == 2
    assert doctor("diff", run, run, "--atol", "nan").returncode == 2


def test_a_tiny_file_that_describes_endless_values_is_refused(saved):
    endless = torch.ones(1).expand(1 << 25, 1 << 25)

    with pytest.raises(CheckpointError, match="expansion"):
        diff(*saved(endless, endless))


def test_memory_does_not_grow_with_the_tensor(saved):
    paths = saved(torch.zeros(6000, 6000).T, torch.ones(6000, 6000))  # 144 MB each
    # The child of a small parent, since a child starts with the peak of the process that forked it.
    measure = "import os, subprocess as s, sys; print(os.wait4(s.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss)"
    command = [sys.executable, "-c", measure, sys.executable, "-m", "ckpt_doctor", "diff", *paths]

    *report, peak = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()

    assert "36,000,000 of 36,000,000" in "".join(report)
    assert int(peak) * (1 if sys.platform == "darwin" else 1024) < 100e6


def test_two_optimizer_files_are_compared_by_all_their_tensors(tmp_path):
    path = FIXTURES / "hf-plain-llama/input/checkpoint-4/optimizer.pt"
    state = torch.load(path)
    state["state"][3]["exp_avg"].view(-1)[5] += 1
    torch.save(state, tmp_path / "optimizer.pt")

    assert diff(path, path).same
    assert [(change.name, change.differing) for change in diff(path, tmp_path / "optimizer.pt").changes] == [
        ("state.3.exp_avg", 1)
    ]


@pytest.mark.parametrize(("edit", "is_rounding"), [(0.0, True), (0.5, False)])
def test_a_cast_is_told_from_another_change(tmp_path, edit, is_rounding):
    weights = torch.linspace(1, 2, 100)
    torch.save({"weight": weights}, tmp_path / "a.pt")
    torch.save({"weight": (weights + edit).bfloat16()}, tmp_path / "b.pt")

    remarks = diff(tmp_path / "a.pt", tmp_path / "b.pt").remarks

    assert any("--ignore-dtype --rtol 0.004" in remark for remark in remarks) == is_rounding
    assert diff(tmp_path / "a.pt", tmp_path / "b.pt", ignore_dtype=True, rtol=0.004).same == is_rounding
