"""What a scan says of a checkpoint must hold for the command that follows it."""

import zipfile

import pytest
import torch

from ckpt_doctor import scan
from tests.support.conversions import assert_identical, converted, refusal_of, saved

WEIGHTS = {"fc.weight": torch.ones(1000)}


def spoil(path, member, offset):
    data = bytearray(path.read_bytes())
    data[zipfile.ZipFile(path).getinfo(member).header_offset + offset] ^= 0xFF
    path.write_bytes(data)


@pytest.mark.parametrize("offset", [0, 1000], ids=["header", "data"])
@pytest.mark.parametrize("member", ["in/data/0", "in/data/1"], ids=["weights", "optimizer"])
def test_damage_makes_a_file_inconvertible_only_if_it_lies_in_the_weights(tmp_path, member, offset):
    path = saved(tmp_path, {"model": WEIGHTS, "optimizer": {"state": {0: torch.ones(1000)}, "param_groups": []}})
    spoil(path, member, offset)

    report = scan(path, deep=True)

    assert report.errors
    assert [checkpoint.convertible for checkpoint in report.checkpoints] == [member == "in/data/1"]
    if member == "in/data/1":
        assert_identical(converted(path), WEIGHTS)
    else:
        assert refusal_of(path).code in ("corrupt", "checksum-mismatch")


@pytest.mark.parametrize("content", [{"model": WEIGHTS, "ema": dict(WEIGHTS)}, {"w": torch.eye(2).to_sparse()}])
def test_what_needs_a_further_flag_is_not_convertible(tmp_path, content):
    path = saved(tmp_path, content)

    assert [checkpoint.convertible for checkpoint in scan(path).checkpoints] == [False]
    assert refusal_of(path).code in ("ambiguous", "unsupported-tensor")


def test_the_cure_for_a_secret_names_the_file_that_has_it(tmp_path):
    paths = [saved(tmp_path, {**WEIGHTS, "hub_token": "not-a-real-token"}, name) for name in ("first.pt", "second.pt")]

    cures = [finding.help.command for finding in scan(tmp_path).findings if finding.code == "secret"]

    assert cures == [f"ckpt-doctor repair {path}" for path in paths]
