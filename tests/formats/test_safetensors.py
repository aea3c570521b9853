import json
import struct

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ckpt_doctor import convert
from tests.support.conversions import assert_identical, converted, error_codes, refusal_of


def entry(begin, end, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


FILES = {
    "plain": (json.dumps({"a": entry(0, 8)}), 8),
    "any order": (json.dumps({"b": entry(8, 16), "a": entry(0, 8)}), 16),
    "spaces around": (f" {json.dumps({'a': entry(0, 8)})}\n ", 8),
    "null metadata": (json.dumps({"__metadata__": None, "a": entry(0, 8) | {"more": 1}}), 8),
    "scalar and empty": (json.dumps({"": entry(0, 4, ()), "e": entry(4, 4, (0, 3))}), 4),
    "gap": (json.dumps({"a": entry(4, 12)}), 12),
    "overlap": (json.dumps({"a": entry(0, 8), "b": entry(4, 12)}), 12),
    "a byte too long": (json.dumps({"a": entry(0, 8)}), 9),
    "too short": (json.dumps({"a": entry(0, 8)}), 7),
    "NUL padding": (json.dumps({"a": entry(0, 8)}) + "\0", 8),
    "negative size": (json.dumps({"a": entry(0, 8, (-2, -1))}), 8),
    "float size": (json.dumps({"a": entry(0, 8, (2.0,))}), 8),
    "number in metadata": (json.dumps({"__metadata__": {"a": 1}}), 0),
    "lone surrogate": (json.dumps({"\ud800": entry(0, 8)}), 8),
    "unknown dtype": (json.dumps({"a": entry(0, 8, dtype="F33")}), 8),
    "false as an offset": (json.dumps({"a": entry(False, 8)}), 8),
}


def written(path, header, data_size):
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(data_size))
    return path


@pytest.mark.parametrize("case", FILES)
def test_we_accept_what_the_reference_reader_accepts(tmp_path, case):
    path = written(tmp_path / "in.safetensors", *FILES[case])
    try:
        is_accepted = bool(safe_open(path, "numpy"))
    except SafetensorError:
        is_accepted = False

    assert (error_codes(path) == []) == is_accepted


def test_a_name_that_stands_twice_is_corrupt(tmp_path):
    one = json.dumps(entry(0, 8))

    assert error_codes(written(tmp_path / "in.safetensors", f'{{"a":{one},"a":{one}}}', 8)) == ["corrupt"]


def test_metadata_is_kept_and_format_added(tmp_path):
    save_file({"a": torch.ones(2)}, tmp_path / "in.safetensors", {"title": "mine"})

    convert(tmp_path / "in.safetensors", output=tmp_path / "out.safetensors", dtype="fp16")

    assert safe_open(tmp_path / "out.safetensors", "pt").metadata() == {"title": "mine", "format": "pt"}


@pytest.fixture(params=[True, False], ids=["safetensors", "bin"])
def shards(request, tmp_path):
    from huggingface_hub import save_torch_state_dict

    state = {f"layer{i}.weight": torch.rand(5, 5) for i in range(3)}
    (tmp_path / "model").mkdir()
    save_torch_state_dict(state, tmp_path / "model", max_shard_size=120, safe_serialization=request.param)
    return tmp_path / "model", state


def test_hub_shards_convert_from_the_folder_and_from_the_index(shards):
    folder, state = shards

    assert error_codes(folder) == []
    assert_identical(converted(folder), state)
    assert_identical(converted(next(folder.glob("*.index.json"))), state)


def test_without_their_index_shards_convert_only_if_all_are_there(shards):
    folder, state = shards
    next(folder.glob("*.index.json")).unlink()

    assert error_codes(folder) == ["bad-index"]
    assert_identical(converted(folder), state)
    next(folder.glob("*00003-of*")).unlink()
    assert "00003-of-00003" in refusal_of(folder).path


def test_one_shard_alone_is_said_to_be_partial(shards):
    result = convert(next(shards[0].glob("*00002-of*")), output=shards[0].parent / "out")

    assert (result.tensors, [finding.code for finding in result.findings]) == (1, ["partial-weights"])


def test_an_index_saved_by_notepad_gives_the_same_weights(shards):
    folder, state = shards
    index = next(folder.glob("*.index.json"))
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))

    assert_identical(converted(folder), state)
