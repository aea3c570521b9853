"""Tensors whose items have to be rearranged are read at most twice, as the kernel counts it."""

import re
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckpt_doctor import convert, diff, scan
from tests.support.conversions import assert_identical, refusal_of, saved
from tests.support.faults import flip
from tests.support.many_ranks import write_many_ranks

VIEWS = {
    "transposed": lambda: torch.rand(2500, 2400).T,
    "tall": lambda: torch.rand(400_000, 16).T,
    "wide": lambda: torch.rand(16, 400_000).T,
    "permuted": lambda: torch.rand(200_000, 8, 4).permute(1, 0, 2),
}


def bytes_read_by(action):
    def so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    action()  # The first time also reads the modules that it imports.
    before = so_far()
    action()
    return so_far() - before


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_read_twice_to_convert_it_and_once_to_examine_it(tmp_path, view):
    weight = VIEWS[view]()
    path, out = saved(tmp_path, {"weight": weight}), tmp_path / "out.safetensors"
    slack = 200_000

    assert bytes_read_by(lambda: convert(path, output=out, force=True)) < 2 * weight.nbytes + slack
    assert_identical(load_file(out), {"weight": weight})
    assert bytes_read_by(lambda: diff(path, out)) < 2 * weight.nbytes + slack  # Once for each side.
    assert bytes_read_by(lambda: scan(path, deep=True)) < weight.nbytes + slack


def test_the_first_difference_of_a_transposed_tensor_is_the_first_by_rows(tmp_path):
    weight = VIEWS["transposed"]()
    other = weight.contiguous()
    other[700, 2499] = other[701, 0] = other[2399, 3] = -1
    save_file({"weight": other}, tmp_path / "other.safetensors")

    [change] = diff(saved(tmp_path, {"weight": weight}), tmp_path / "other.safetensors").changes

    assert (change.differing, change.first) == (3, (700, 2499))


def test_shards_of_columns_are_read_once_and_still_checked(tmp_path):
    weight = torch.rand(2500, 2400)
    folder, out = write_many_ranks(tmp_path / "dcp", {"weight": weight}, 4, axis=1), tmp_path / "out.safetensors"

    assert bytes_read_by(lambda: convert(folder, output=out, force=True)) < weight.nbytes + 200_000
    assert_identical(load_file(out), {"weight": weight})

    flip(folder / "__2_0.distcp", zipfile.ZipFile(folder / "__2_0.distcp").getinfo("archive/data/0"))
    assert refusal_of(folder).code == "checksum-mismatch"


@pytest.mark.parametrize("order", [1, -1], ids=["ascending", "descending"])
@pytest.mark.parametrize("blocks", [4, 3], ids=["all", "most"])
def test_transposed_views_of_one_storage_are_checked_in_any_order(tmp_path, order, blocks):
    views = {str(n): block.T for n, block in enumerate(torch.rand(4, 300, 200)[:blocks])}
    path = saved(tmp_path, dict(list(views.items())[::order]))

    assert convert(path, output=tmp_path / "out.safetensors").unchecked_bytes == 0
    assert_identical(load_file(tmp_path / "out.safetensors"), views)

    flip(path, zipfile.ZipFile(path).getinfo("in/data/0"))
    assert refusal_of(path).code == "checksum-mismatch"
