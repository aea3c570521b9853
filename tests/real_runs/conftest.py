import shutil
from functools import cache

import pytest

from ckpt_doctor import CheckpointError, convert, scan
from tests.support.live_weights import read_weights
from tests.support.scenarios.catalog import SCENARIOS


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The PATH and live weights of a scenario, run once. Tests that change it use `copied`."""
    return cache(lambda name, **options: SCENARIOS[name].run(tmp_path_factory.mktemp(name), **options))


@pytest.fixture
def copied(saved, tmp_path):
    def copy(name):
        path, weights = saved(name)
        return shutil.copytree(path, tmp_path / "input"), weights

    return copy


@pytest.fixture
def converted(tmp_path):
    """The weights that `convert` writes to `tmp_path / "out"`."""

    def run(paths, **flags):
        convert(paths, to="safetensors", output=tmp_path / "out", **flags)
        return read_weights(tmp_path / "out")

    return run


@pytest.fixture
def assert_refused(converted, tmp_path):
    """`convert` refuses with this code and writes nothing, and `scan` has said why, naming the file."""

    def check(path, code, file=None):
        with pytest.raises(CheckpointError) as caught:
            converted(path)
        assert caught.value.finding.code == code
        assert not (tmp_path / "out").exists()
        blamed = [finding.path for finding in scan(path).findings if finding.code == code]
        assert blamed if file is None else blamed == [str(file)]
        return caught.value.finding

    return check
