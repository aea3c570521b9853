"""Sound containers with a value of the wrong type somewhere inside. Byte-level fuzzing seldom gets that deep."""

import contextlib
import itertools
import os
import pickle
import pickletools
import random
import shutil
import zipfile

import pytest

import ckpt_doctor
from fuzz.seeds import seeds
from fuzz.targets import TARGETS
from tests.support.cases import copy_of

ROUNDS = int(os.environ.get("MALFORMED_ROUNDS", 15))
STRANGE = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    10**5000,
    1.5,
    float("nan"),
    "",
    "x.9",
    "\ud800",
    b"\xff",
    (),
    (1, "a"),
    [],
    [[2]],
    {},
    {1: 2},
]
VICTIMS = [
    ("zero2-w4-bf16-moe", "*/*.pt"),
    ("zero1-w4-bf16-pipeline", "*/*.pt"),
    ("zero3-w2-bf16", "*/*.pt"),
    ("hf-zero3-w3-lora", "*/*rank_0*.pt"),
    ("hf-crash-tensor-plain", "[ost]*.[pb][ti]*"),
    ("dcp-fsdp2-w3", ".metadata"),
    ("fsdp2-per-rank-w3", "model*"),
    ("lightning-namespace", ""),
]


def with_a_strange_value(data, chance):
    """Pops the value that some opcode has just made, and pushes another."""
    opcodes = [(opcode, at) for opcode, _, at in pickletools.genops(data)]
    places = [
        at for (before, _), (_, at) in itertools.pairwise(opcodes) if before.stack_after and before.name != "MARK"
    ]
    at = chance.choice(places)
    return data[:at] + pickle.POP + pickletools.optimize(pickle.dumps(chance.choice(STRANGE), 3))[2:-1] + data[at:]


def spoil(path, chance):
    if not zipfile.is_zipfile(path):
        path.write_bytes(with_a_strange_value(path.read_bytes(), chance))
        return
    members = {name: zipfile.ZipFile(path).read(name) for name in zipfile.ZipFile(path).namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, with_a_strange_value(data, chance) if name.endswith(".pkl") else data)


@pytest.mark.parametrize(("case", "pattern"), VICTIMS, ids=[case for case, _ in VICTIMS])
def test_a_strange_value_gives_a_result_or_a_refusal(tmp_path, case, pattern):
    path, out = copy_of(case, tmp_path), tmp_path / "out"
    outcomes = set()
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        victim = chance.choice(sorted(path.glob(pattern))) if pattern else path
        intact = victim.read_bytes()
        spoil(victim, chance)

        outcomes.add(tuple(finding.code for finding in ckpt_doctor.scan(path, deep=True).findings))
        for command, arguments in [("convert", {"output": out, "with_state": seed % 3 == 0}), ("repair", {})]:
            with contextlib.suppress(ckpt_doctor.CheckpointError):
                getattr(ckpt_doctor, command)(path, **arguments)

        victim.write_bytes(intact)
        shutil.rmtree(out, ignore_errors=True)
    assert len(outcomes) > 1


@pytest.mark.parametrize("target", sorted(TARGETS.keys() - {"log"}))
def test_each_fuzzing_harness_gets_its_seeds_as_far_as_a_conversion(target, monkeypatch):
    """A harness whose input is refused at the door would fuzz nothing behind it."""
    real_convert, results = ckpt_doctor.convert, []
    monkeypatch.setattr(ckpt_doctor, "convert", lambda *args, **flags: results.append(real_convert(*args, **flags)))

    for seed in seeds(target):
        TARGETS[target](seed, whole=True)

    assert any(result.tensors for result in results)


def test_the_fuzzing_harness_for_logs_gets_its_seeds_past_the_parser(monkeypatch):
    real_repair, reports = ckpt_doctor.repair, []
    monkeypatch.setattr(ckpt_doctor, "repair", lambda *args, **flags: reports.append(real_repair(*args, **flags)))
    logs = list(seeds("log"))

    for seed in [b"no log", *logs]:
        TARGETS["log"](seed, whole=True)

    assert len(reports) == len(logs) > 0
