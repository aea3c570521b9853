"""`--restore-objects`: a saved state back as the files that it was, with the known objects in them."""

import io
import json
import os
import pickle

import numpy as np
import pytest
import torch

from ckpt_doctor import convert, scan
from tests.commands.convert.test_with_state import archive, archive_tree, as_state, version_1_tree
from tests.commands.reshard.saves import assert_same_files, load, tag_of
from tests.support.cases import FIXTURES, target
from tests.support.idioms import IDIOMS
from tests.support.trees import assert_same_tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Unknown:
    def __init__(self):
        self.rate = 0.5


class Running:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-pickle",)


def restored(saved, folder):
    return convert(saved, to="torch", output=folder / "back", restore_objects=True)


def without_later_fields(saved):
    """The state as the first release wrote it, which recorded neither how objects are made nor numpy's spelling."""
    for path in saved.rglob("*.tree.json"):
        tree = json.loads(path.read_text())
        for entry in tree["objects"]:
            entry.pop("skips_init", None)
            entry.pop("module", None)
        path.write_text(json.dumps(tree))
    return saved


def pickled(value):
    """Its pickle with no regard to what is shared, and with tensors by their values."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, each):
            return repr((getattr(each, "dtype", None), each.tolist())) if torch.is_storage(each) else None

    buffer = io.BytesIO()
    pickler = Pickler(buffer, protocol=2)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()


@pytest.mark.parametrize("age", [lambda saved: saved, without_later_fields], ids=["new", "first release"])
@pytest.mark.parametrize("case", ["ds0.10.3-zero2-w2-fp16", "zero3-w3-bf16-subgroups", "hf-zero3-w3-lora"])
def test_deepspeeds_files_come_back_as_they_were(tmp_path, case, age):
    result = restored(age(archive(target(case), tmp_path)), tmp_path)

    assert_same_files(tag_of(tmp_path / "back"), tag_of(target(case)))
    assert result.changes == []


@pytest.mark.parametrize("idiom", sorted(IDIOMS.keys() - {"omegaconf", "training_args"}))
def test_what_people_put_in_checkpoints_comes_back_as_it_was(tmp_path, idiom):
    result = restored(archive_tree(as_state(IDIOMS[idiom]()), tmp_path), tmp_path)

    assert result.changes == []
    assert pickled(load(tmp_path / "back" / "in.pt")) == pickled(load(tmp_path / "in.pt"))


@pytest.mark.parametrize("idiom", ["omegaconf", "training_args"])
def test_objects_that_refer_to_each_other_come_back(tmp_path, idiom):
    restored(archive_tree(as_state(IDIOMS[idiom]()), tmp_path), tmp_path)

    found, wanted = (load(folder / "in.pt")["state"] for folder in (tmp_path / "back", tmp_path))
    assert (type(found), str(found)) == (type(wanted), str(wanted))


def test_the_stored_state_of_format_1_comes_back(tmp_path):
    restored(FIXTURES / "state-format-1", tmp_path)

    assert_same_tree(load(tmp_path / "back" / "in.pt"), version_1_tree())


def test_unknown_and_dangerous_objects_become_plain_data_and_the_rest_stays(tmp_path):
    scaler = IDIOMS["deepspeed_fp16"]()
    tree = as_state([Unknown(), Running(), scaler, np.array(["2024-01-02"], "M8[D]")])

    result = restored(archive_tree(tree, tmp_path), tmp_path)

    assert not {"dangerous-global", "unknown-global"} & {each.code for each in scan(tmp_path / "back").findings}
    unknown, running, kept, dates = load(tmp_path / "back" / "in.pt")["state"]
    assert (unknown, running, dates) == ({"rate": 0.5}, "made-by-the-pickle", ["2024-01-02"])
    assert (type(kept), vars(kept)) == (type(scaler), vars(scaler))
    assert len(result.changes) == 3


def test_a_known_class_that_the_input_called_in_another_way_is_not_written(tmp_path):
    saved = archive_tree(as_state(IDIOMS["deepspeed_fp16"]()), tmp_path)
    [path] = saved.rglob("*.tree.json")
    path.write_text(path.read_text().replace('"skips_init": true', '"skips_init": false'))

    restored(saved, tmp_path)

    assert type(load(tmp_path / "back" / "in.pt")["state"]) is dict
