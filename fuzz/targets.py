"""One function per parser. Whatever the bytes, each must return or raise `CheckpointError`."""

import contextlib
import io
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import ckpt_doctor
from ckpt_doctor import CheckpointError

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
DCP = FIXTURES / "dcp-fsdp2-w3" / "input" / "step-3"
CRASHED = FIXTURES / "hf4.38-crash-zero2-w2" / "input" / "tmp-checkpoint-4"
# Low enough that a case past a limit takes no longer than any other.
LIMITS = {"opcodes": 200_000, "nodes": 50_000, "values": 100_000, "pickle-bytes": 1_000_000}


def _scan_and_convert(files: dict[str, bytes], name: str = "") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "in")
        folder.mkdir()
        for each, data in files.items():
            (folder / each).write_bytes(data)
        ckpt_doctor.scan(folder / name, torch="2.13", limits=LIMITS)
        for to in ("safetensors", "torch"):
            with contextlib.suppress(CheckpointError):
                ckpt_doctor.convert(folder / name, to, Path(scratch, to), torch="2.13", jobs=1, limits=LIMITS)


def any_file(data: bytes) -> None:
    _scan_and_convert({"in.pt": data}, "in.pt")


def pickle(data: bytes) -> None:
    """As the data.pkl of a sound zip, so that no change is stopped by a CRC."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("archive/data.pkl", data)
        for key in range(4):
            members.writestr(f"archive/data/{key}", bytes(range(48)))
        members.writestr("archive/version", "3\n")
    _scan_and_convert({"in.pt": archive.getvalue()}, "in.pt")


def safetensors_header(data: bytes) -> None:
    _scan_and_convert({"in.safetensors": struct.pack("<Q", len(data)) + data + bytes(48)}, "in.safetensors")


def dcp_metadata(data: bytes) -> None:
    _scan_and_convert({path.name: path.read_bytes() for path in DCP.glob("*.distcp")} | {".metadata": data})


def log(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(CheckpointError):
        Path(scratch, "train.log").write_bytes(data)
        Path(scratch, "run").mkdir()
        ckpt_doctor.repair(Path(scratch, "run"), log=Path(scratch, "train.log"), limits=LIMITS)


TARGETS: dict[str, Callable[[bytes], None]] = {
    "pickle": pickle,
    "zip": any_file,
    "legacy": any_file,
    "safetensors": safetensors_header,
    "dcp": dcp_metadata,
    "log": log,
}


def seeds(target: str) -> Iterator[bytes]:
    """From the bundled checkpoints, and from real torch."""
    if target == "dcp":
        yield (DCP / ".metadata").read_bytes()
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
