"""Small archives that stand for a great deal are refused, in little time and memory."""

import bz2
import json
import lzma
import pickle
import resource
import struct
import subprocess
import sys
import tarfile
import zlib

import numpy as np
import pytest

from ckpt_doctor import scan
from tests.support.carriers import tar_of, torch_bytes, written, zip_of

MIB = 1 << 20


def deflated(start, mebibytes, filling=b"\0"):
    """A raw deflate stream. After a full flush, the same bytes always inflate to the same block."""
    packer = zlib.compressobj(9, wbits=-15)
    first = packer.compress(start) + packer.flush(zlib.Z_FULL_FLUSH)
    block = packer.compress(filling * (MIB // len(filling))) + packer.flush(zlib.Z_FULL_FLUSH)
    return first + block * mebibytes + packer.flush()


def gzipped(start, mebibytes, filling=b"\0"):
    return b"\x1f\x8b\x08" + bytes(7) + deflated(start, mebibytes, filling) + bytes(8)


def zip_naming_one_member_often(packed, size, count):
    header = struct.pack("<4s4xH8xIIHH", b"PK\3\4", 8, len(packed), size, 1, 0) + b"a"
    entry = struct.pack("<4s6xH8xIIH16x", b"PK\1\2", 8, len(packed), size, 8)
    directory = b"".join(entry + b"%08d" % number for number in range(count))
    end = struct.pack("<4s4xHHII2x", b"PK\5\6", count % 65536, count % 65536, len(directory), len(header + packed))
    return header + packed + directory + end


def tar_header(size):
    entry = tarfile.TarInfo("model.pt")
    entry.size = size
    return entry.tobuf()


def nested(depth):
    data = pickle.dumps(1)
    for _ in range(depth):
        data = zip_of({"inner.zip": data})
    return data


LONG_STRING = b"\x80\x04\x8e" + struct.pack("<Q", 8000 * MIB)
BOMBS = {
    "zeros.pt.gz": lambda: gzipped(b"", 4000),
    "string.pkl.gz": lambda: gzipped(LONG_STRING, 4000),
    "member.tar.gz": lambda: gzipped(tar_header(4000 * MIB), 4000),
    "string.pkl.bz2": lambda: bz2.compress(LONG_STRING) + bz2.compress(bytes(8 * MIB)) * 1000,
    "string.pkl.xz": lambda: lzma.compress(LONG_STRING) + lzma.compress(bytes(8 * MIB), preset=0) * 1000,
    "overlapping.zip": lambda: zip_naming_one_member_often(deflated(b"", 100), 100 * MIB, 5000),
    "members.zip": lambda: zip_naming_one_member_often(deflated(b"a", 0), 1, 1_000_000),
    "members.tar.gz": lambda: gzipped(b"", 200, tar_header(0)),
    "nested.zip": lambda: nested(100),
    "many_bombs.zip": lambda: zip_of({f"{n}.gz": gzipped(LONG_STRING, 100) for n in range(100)}),
    "arrays.zip": lambda: zip_of({"a.npy": written(lambda file: np.save(file, np.ones(1))) * 1_000_000}),
    "short_pickles.zip": lambda: zip_of({f"{n}.pkl": pickle.dumps(None, 2) * 99_000 for n in range(100)}),
    "many_pickles.zip": lambda: zip_naming_one_member_often(deflated(b"\x80\x02", 1, b"N0"), 2 + MIB, 200),
}


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_named"), [*((name, False) for name in BOMBS), ("member.tar.gz", True), ("many_bombs.zip", True)]
)
def test_a_bomb_is_refused_within_30_seconds_and_2_gib(tmp_path, name, is_named):
    (tmp_path / name).write_bytes(BOMBS[name]())
    command = [sys.executable, "-m", "ckpt_doctor", "scan", tmp_path / name if is_named else tmp_path, "--json"]

    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=capped, timeout=120)

    assert (done.returncode, done.stderr) == (1, "")
    assert "over-limit" in [finding["code"] for finding in json.loads(done.stdout)["findings"]]


@pytest.mark.parametrize(
    ("limit", "too_low", "enough"), [("nesting", 1, 2), ("members", 3, 4), ("inflated-bytes", 1000, 100_000)]
)
def test_a_limit_counts_all_that_is_inside_and_can_be_raised(tmp_path, limit, too_low, enough):
    inner = zip_of({"a.pt": torch_bytes(1), "b.pt": torch_bytes(2)})
    (tmp_path / "a.tar.gz").write_bytes(tar_of({"inner.zip": inner, "README": b"words"}, "gz"))

    refused = [finding for finding in scan(tmp_path, limits={limit: too_low}).errors if finding.code == "over-limit"]

    assert f"--limit {limit}=" in refused[0].help
    assert scan(tmp_path, limits={limit: enough}).findings == []


def test_a_large_mask_is_no_bomb(tmp_path):
    np.savez_compressed(tmp_path / "masks.npz", np.broadcast_to(np.uint8(0), (300 * MIB,)))
    (tmp_path / "model.pt").write_bytes(torch_bytes(1))

    assert scan(tmp_path, torch="2.13").findings == []
