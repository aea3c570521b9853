"""ZenFlow stores matrices transposed, and trains their most important columns in the 16-bit weights alone."""

import pytest
import torch

from ckpt_doctor import convert, scan
from tests.support.live_weights import assert_same_weights, read_weights
from tests.support.scenarios.zero_variants import ZENFLOW


@pytest.mark.parametrize("name", ["zenflow-zero1-w1", "zenflow-zero2-w2"])
def test_before_stage_3_the_output_is_the_model_that_was_trained(saved, tmp_path, name):
    path, live = saved(name)

    result = convert(path, output=tmp_path / "out")

    assert_same_weights(read_weights(tmp_path / "out"), live)
    assert any("ZenFlow" in note for note in result.notes)
    assert {finding.code for finding in scan(path, deep=True).findings} == {"needs-allowlist"}


def test_stage_3_has_not_saved_the_model_that_was_trained(saved, assert_refused):
    path, _ = saved("zenflow-zero3-w2")

    assert "--weights master" in assert_refused(path, "unsupported-layout").help


@pytest.mark.parametrize("name", ZENFLOW)
def test_masters_that_are_asked_for_come_with_a_warning(saved, tmp_path, name):
    path, live = saved(name)

    result = convert(path, output=tmp_path / "out", weights="master")

    masters = read_weights(tmp_path / "out")
    assert [finding.code for finding in result.findings if "ZenFlow" in finding.message] == ["partial-weights"]
    assert not all(torch.equal(masters[key].bfloat16(), live[key]) for key in live)


@pytest.mark.parametrize("name", ["zenflow-zero2-w2", "zenflow-zero3-w2"])
def test_masters_are_laid_out_as_the_model_uses_them(saved, converted, name):
    path, live = saved(name, steps=0)  # They cannot lag yet.

    masters = converted(path, weights="master")

    assert_same_weights({key: value.bfloat16() for key, value in masters.items()}, live)


def test_a_rank_from_another_step_is_found_though_the_16_bit_weights_do_not_need_it(saved, copied, converted):
    path, live = copied("zenflow-zero2-w2")
    (earlier,) = saved("zenflow-zero2-w2", steps=4)[0].glob("*/*rank_1_*optim*")
    (victim,) = path.glob("*/*rank_1_*optim*")
    victim.write_bytes(earlier.read_bytes())

    assert [finding.code for finding in scan(path).errors] == ["mixed-shards"]
    assert_same_weights(converted(path), live)
