"""One harness per parser. Whatever the bytes, each must return or raise `CheckpointError`.

Every input is parsed in memory. Whole commands on a disk take ten to a hundred times as long, so they get only a
share of the inputs that the parser accepts, chosen by a checksum so that a failure repeats.
"""

import contextlib
import io
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ckpt_doctor
from ckpt_doctor import CheckpointError
from ckpt_doctor.analyzer.coverage.inspection import Inspector
from ckpt_doctor.analyzer.coverage.ledger import Coverage
from ckpt_doctor.analyzer.safety.judge import Judge
from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.core.io.sources import InMemory
from ckpt_doctor.core.limits import applying
from ckpt_doctor.loaders.discovery.exclusions import NONE
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE
from ckpt_doctor.loaders.layouts.dcp.metadata import joined_entries, load_metadata
from ckpt_doctor.loaders.layouts.single import checkpoint_of
from ckpt_doctor.loaders.trainer.log import read_training_log

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
DCP = FIXTURES / "dcp-fsdp2-w3" / "input" / "step-3"
# Low enough that a case past a limit takes no longer than any other.
LIMITS = {
    "opcodes": 200_000,
    "nodes": 50_000,
    "values": 100_000,
    "pickle-bytes": 1_000_000,
    "members": 100,
    "inflated-bytes": 1_000_000,
}
RELEASE = choose_release("2.13")[0]


def _is_intact(name: str, data: bytes) -> bool:
    """Read a file, judge its pickles and look for its weights."""
    file = FileCache().load(InMemory(name, data))
    Judge(RELEASE).judge(file)
    checkpoint_of(file, None)
    return not file.errors


def _holds_a_pickle(name: str, data: bytes) -> bool:
    """Look into a file as a scan does with one beside the checkpoints."""
    coverage = Coverage()
    inspector = Inspector(coverage, FileCache(), NONE, "", {})
    inspector.inspect(InMemory(name, data), data[:HEAD_SIZE], is_aside=False, is_bulk=False)
    return bool(coverage.risk_only)


def _is_either(name: str, data: bytes) -> bool:
    return _is_intact(name, data) | _holds_a_pickle(name, data)


def _is_dcp_metadata(name: str, data: bytes) -> bool:
    return bool(joined_entries([load_metadata(InMemory(name, data), FileCache())]))


def _is_a_log(name: str, data: bytes) -> bool:
    return bool(read_training_log(InMemory(name, data)).entries)


def _scan_and_convert(path: Path) -> None:
    ckpt_doctor.scan(path, torch="2.13")
    for to in ("safetensors", "torch"):
        with contextlib.suppress(CheckpointError):
            ckpt_doctor.convert(path, to, path.parent.parent / to, torch="2.13", jobs=1)


def _with_dcp_data(metadata: Path) -> None:
    for path in DCP.glob("*.distcp"):
        metadata.with_name(path.name).symlink_to(path.resolve())
    _scan_and_convert(metadata)


def _repair_with(log: Path) -> None:
    (log.parent / "run").mkdir()
    ckpt_doctor.repair(log.parent / "run", log=log)


def _zipped(members: dict[str, bytes]) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as opened:
        for name, data in members.items():
            opened.writestr(f"archive/{name}", data)
    return archive.getvalue()


def _as_data_pkl(data: bytes) -> bytes:
    """In a sound zip, so that no change is stopped by a CRC."""
    return _zipped({"data.pkl": data, **{f"data/{key}": bytes(range(48)) for key in range(4)}, "version": b"3\n"})


def _as_safetensors_header(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data + bytes(48)


def _as_json_members(data: bytes) -> bytes:
    """As the list of a .pt2's weights, and as the settings of a stable-baselines3 agent."""
    weights = {f"data/weights/weight_{key}": bytes(range(16)) for key in range(2)}
    return _zipped({"data/weights/model_weights_config.json": data, **weights, "data": data, "archive_format": b"pt2"})


@dataclass(frozen=True)
class Harness:
    name: str
    """Of the file that is made of an input."""
    parse: Callable[[str, bytes], bool]
    """Says whether the file is accepted."""
    wrap: Callable[[bytes], bytes] = bytes
    run_commands: Callable[[Path], None] = _scan_and_convert
    one_in: int = 32

    def __call__(self, data: bytes, *, whole: bool = False) -> None:
        """With `whole`, an accepted input goes through the commands whatever its checksum."""
        content = self.wrap(data)
        with applying(LIMITS):
            try:
                is_accepted = self.parse(self.name, content)
            except CheckpointError:
                return
            if is_accepted and (whole or zlib.crc32(data) % self.one_in == 0):
                self._on_disk(content)

    def _on_disk(self, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(CheckpointError):
            path = Path(scratch, "in", self.name)
            path.parent.mkdir()
            path.write_bytes(content)
            self.run_commands(path)


TARGETS = {
    "pickle": Harness("in.pt", _is_intact, _as_data_pkl),
    "zip": Harness("in.pt", _is_intact),
    "legacy": Harness("in.pt", _is_intact),
    "safetensors": Harness("in.safetensors", _is_intact, _as_safetensors_header),
    "dcp": Harness(".metadata", _is_dcp_metadata, run_commands=_with_dcp_data),
    "log": Harness("train.log", _is_a_log, run_commands=_repair_with),
    "archive": Harness("in.zip", _holds_a_pickle),
    "joblib": Harness("in.joblib", _is_intact),
    "numpy": Harness("in.npy", _is_either),
    "export": Harness("in.pt2", _is_either, _as_json_members),
}
