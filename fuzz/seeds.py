"""The inputs that each harness starts from: the bundled checkpoints, and what the real libraries write."""

import io
import zipfile
from collections.abc import Iterator
from dataclasses import replace

from fuzz.targets import DCP, FIXTURES

CRASHED = FIXTURES / "hf4.38-crash-zero2-w2" / "input" / "tmp-checkpoint-4"


def seeds(target: str) -> Iterator[bytes]:
    if target in _WRITTEN_BY:
        yield from _WRITTEN_BY[target]()
    elif target == "log":
        yield from (path.read_bytes()[:2000] for path in sorted(FIXTURES.glob("*/train.log")))
    elif target == "safetensors":
        yield b'{"__metadata__":{"a":"b"},"w":{"dtype":"F32","shape":[3,4],"data_offsets":[0,48]}}'
        yield b'{"a":{"dtype":"F4","shape":[96],"data_offsets":[0,48]}}'
    else:
        files = list(_saved_by_torch(is_zip=target != "legacy"))
        if target != "legacy":
            files += [(CRASHED / name).read_bytes() for name in ("training_args.bin", "scheduler.pt")]
        yield from map(_pickle_in, files) if target == "pickle" else files


def _pickle_in(archive: bytes) -> bytes:
    members = zipfile.ZipFile(io.BytesIO(archive))
    return members.read(members.namelist()[0])


def _saved_by_torch(is_zip: bool) -> Iterator[bytes]:
    import argparse

    import numpy as np
    import torch

    matrix = torch.arange(12.0).view(3, 4)
    tagged = matrix.clone()
    tagged.note = {1, 2}
    contents = (
        {"w": matrix, "t": matrix.T, "row": matrix[1], "step": 3},
        {"model": {"a.weight": torch.nn.Parameter(matrix), "tagged": tagged}, "args": argparse.Namespace(x=b"\xff")},
        torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False)),
        [np.arange(3), np.float32(1), np.array(["a"]), torch.Size([1]), 1j, matrix, matrix.to("meta")],
        {"z": torch.ones(6, dtype=torch.complex64).conj(), "sparse": matrix.to_sparse()},
    )
    for content in contents:
        for protocol in (2, 4):
            buffer = io.BytesIO()
            torch.save(content, buffer, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
            yield buffer.getvalue()


def _archives() -> Iterator[bytes]:
    import pickle

    import numpy as np

    from tests.support.carriers import CONTAINERS, tar_of, zip_of

    weights = pickle.dumps({"w": np.ones(2, "f4")}, 2)
    yield from (pack("a.pkl", weights) for pack in CONTAINERS.values())
    yield zip_of({"a/b.zip": zip_of({"c": weights}, zipfile.ZIP_STORED)}, zipfile.ZIP_STORED)
    yield tar_of({"long" * 40: weights, "../é": b"words"}).rstrip(b"\0")
    yield from (pickle.dumps([np.float32(1), "text", {1: 2.0}], protocol) for protocol in (0, 1))


def _saved_by_joblib() -> Iterator[bytes]:
    import joblib
    import numpy as np

    matrix = np.arange(6, dtype="f4").reshape(2, 3)
    for content in ({"w": matrix}, [matrix.T, np.array([1, "a"], object), np.zeros(1, "i4,U2")]):
        for protocol in (0, 2, 4):
            joblib.dump(content, buffer := io.BytesIO(), protocol=protocol)
            yield buffer.getvalue()


def _saved_by_numpy() -> Iterator[bytes]:
    import numpy as np

    matrix = np.arange(6, dtype="f4").reshape(2, 3)
    all_in_one = io.BytesIO()
    for array in (matrix, matrix.T, np.arange(2, dtype=">i2"), np.array([1, "a"], object), np.zeros(1, "i4,O")):
        np.save(buffer := io.BytesIO(), array)
        np.save(all_in_one, array)
        yield buffer.getvalue()
    yield all_in_one.getvalue()


def _exported_configs() -> Iterator[bytes]:
    import pickle

    import torch

    from tests.support.carriers import agent_of, members_of

    yield members_of(agent_of({"layer": pickle.dumps(torch.nn.ReLU)}))["data"]
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),)), buffer := io.BytesIO())
    members = zipfile.ZipFile(buffer)
    yield from (members.read(name) for name in members.namelist() if name.endswith("weights_config.json"))


def _dcp_metadata() -> Iterator[bytes]:
    """The bundled metadata, cut down to one entry at a time. All of it takes too long to parse."""
    import pickle

    from torch.distributed.checkpoint import FileSystemReader

    whole = FileSystemReader(DCP).read_metadata()
    by_kind = {type(entry): name for name, entry in reversed(whole.state_dict_metadata.items())}
    for name in by_kind.values():
        part = replace(
            whole,
            state_dict_metadata={name: whole.state_dict_metadata[name]},
            planner_data={name: whole.planner_data[name]},
            storage_data={index: place for index, place in whole.storage_data.items() if index.fqn == name},
        )
        yield pickle.dumps(part)


_WRITTEN_BY = {
    "dcp": _dcp_metadata,
    "archive": _archives,
    "joblib": _saved_by_joblib,
    "numpy": _saved_by_numpy,
    "export": _exported_configs,
}
