"""A checkpoint goes to safetensors plus JSON and back, and the real Trainer trains on from it."""

import pytest

from ckpt_doctor import convert
from tests.support.live_weights import assert_same_weights
from tests.support.real_torch import loads
from tests.support.trainer_runs import train


@pytest.mark.parametrize("layout", [{}, {"ranks": 2, "zero": 2}, {"ranks": 2, "zero": 3}], ids=str)
def test_the_run_ends_as_if_it_had_never_stopped(tmp_path, layout):
    unbroken = train(tmp_path / "run", **layout)
    checkpoint = tmp_path / "resumed" / "checkpoint-4"

    convert(tmp_path / "run" / "checkpoint-4", to="safetensors", with_state=True, output=tmp_path / "archive")
    needs_objects = layout.get("zero") == 3
    convert(tmp_path / "archive", to="torch", output=checkpoint, restore_objects=needs_objects)

    pickled = [path for path in checkpoint.rglob("*") if path.suffix in (".pt", ".pth", ".bin")]
    assert len(pickled) >= 4 and all(map(loads, pickled)) != needs_objects
    resumed = train(tmp_path / "resumed", resume=checkpoint, **layout)
    assert (resumed.first_step, resumed.losses) == (4, unbroken.losses)
    assert_same_weights(resumed.weights, unbroken.weights)
