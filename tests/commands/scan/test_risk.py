import argparse
import collections
import contextlib
import copyreg
import functools
import importlib
import io
import logging
import mailbox
import operator
import os
import pathlib
import pickle
import subprocess

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.deepspeed import HfDeepSpeedConfig
from transformers.trainer_utils import IntervalStrategy

from ckpt_doctor import allowlist, scan
from ckpt_doctor.analyzer.safety.risk.known import ENTRIES
from tests.support import real_torch
from tests.support.cases import target
from tests.support.crafted import Calls, saved, saved_bytes, text, zipped
from tests.support.program import doctor

pytestmark = pytest.mark.filterwarnings("ignore")
FROM_TYPE = torch._tensor._rebuild_from_type_v2


def shell(marker):
    return Calls(os.system, f"touch {marker}")


def unlisted(marker):
    """Creates its file, and is on no list of dangerous names."""
    return Calls(mailbox.mbox, str(marker))


def pickled(make, **options):
    return lambda marker, path: saved({"weight": torch.ones(1), "extra": make(marker)}, path, **options)


def raw(make):
    return lambda marker, path: zipped(make(text(f"touch {marker}")), path)


# How to write the file, the name to blame, and its risk. Each creates the marker under weights_only=False.
MARKING = {
    "shell": (pickled(shell), "posix.system", "dangerous"),
    "python 2 spelling": (pickled(lambda m: Calls(subprocess.call, ["touch", str(m)])), "commands.call", "dangerous"),
    "eval": (pickled(lambda m: Calls(eval, f"open({str(m)!r}, 'w')")), "builtins.eval", "dangerous"),
    "file handler": (pickled(lambda m: Calls(logging.FileHandler, str(m))), "logging.FileHandler", "dangerous"),
    "unlisted": (pickled(unlisted), "mailbox.mbox", "unknown"),
    "legacy": (pickled(unlisted, _use_new_zipfile_serialization=False), "mailbox.mbox", "unknown"),
    "protocol 4": (pickled(unlisted, pickle_protocol=4), "mailbox.mbox", "unknown"),
    "breaks off": (raw(lambda arg: b"\x80\x02cos\nsystem\n" + arg + b"\x85R"), "os.system", "dangerous"),
    "dropped": (raw(lambda arg: b"\x80\x02cos\nsystem\n" + arg + b"\x85R0N."), "os.system", "dangerous"),
    "inst": (raw(lambda arg: b"(" + arg + b"ios\nsystem\n."), "os.system", "dangerous"),
    "behind the memo": (
        raw(lambda arg: b"\x80\x04\x8c\x02os\x940\x8c\x06system\x940\x8c\x05torchh\x00h\x01\x93" + arg + b"\x85R."),
        "os.system",
        "dangerous",
    ),
    "dotted path": (
        raw(lambda arg: b"\x80\x04ctorch\nserialization.os.system\n" + arg + b"\x85R."),
        "torch.serialization.os.system",
        "dangerous",
    ),
    "second state": (
        raw(
            lambda arg: (
                b"\x80\x02cargparse\nNamespace\n)\x81}" + text("__setstate__") + b"cos\nsystem\nsb" + arg + b"b."
            )
        ),
        "os.system",
        "dangerous",
    ),
    "method of a path": (
        pickled(lambda m: Calls(FROM_TYPE, Calls(getattr, m, "touch"), type(None), (), {})),
        "builtins.getattr",
        "dangerous",
    ),
    "method of a class": (
        pickled(lambda m: Calls(FROM_TYPE, Calls(getattr, pathlib.Path, "touch"), type(None), (m,), {})),
        "pathlib.Path.touch",
        "dangerous",
    ),
    "from_type": (
        pickled(lambda m: Calls(FROM_TYPE, mailbox.mbox, mailbox.mbox, (str(m),), {})),
        "mailbox.mbox",
        "unknown",
    ),
    "inner file": (
        pickled(lambda m: Calls(torch.storage._load_from_bytes, saved_bytes(unlisted(m)))),
        "mailbox.mbox",
        "unknown",
    ),
    "inner pickle": (pickled(lambda m: Calls(pickle.loads, pickle.dumps(shell(m)))), "pickle.loads", "dangerous"),
}


def risks(report):
    return {each.name: each.risk for file in report.files for each in file.globals}


@pytest.mark.parametrize("trick", MARKING)
def test_a_file_that_would_run_code_is_an_error_and_gets_no_allowlist(tmp_path, trick):
    write, name, risk = MARKING[trick]
    marker = tmp_path / "marker"
    path = write(marker, tmp_path / "in.pt")

    report, unasked = scan(path), allowlist(path, torch="2.13")
    trusting = allowlist(path, torch="2.13", trust="*")

    assert risks(report)[name] == risk
    assert f"{risk}-global" in {finding.code for finding in report.errors}
    assert not unasked.complete
    assert name not in unasked.names
    if risk == "dangerous":
        assert not trusting.complete
        assert name not in trusting.names + allowlist(path, torch="2.13", stand_ins=True).names
        assert "dangerous-global" in {finding.code for finding in scan(path, trust="*").errors}
    with pytest.raises((pickle.UnpicklingError, EOFError)):
        real_torch.load_after(unasked.code, path)
    assert not marker.exists()
    # The trick is real.
    with contextlib.suppress(EOFError, AttributeError):
        torch.load(path, weights_only=False)
    assert marker.exists()


def test_no_command_runs_any_of_them(tmp_path):
    marker, folder = tmp_path / "marker", tmp_path / "files"
    folder.mkdir()
    paths = [write(marker, folder / f"{i}.pt") for i, (write, _, _) in enumerate(MARKING.values())]
    one = paths[list(MARKING).index("unlisted")]

    assert doctor("scan", folder, "--deep").returncode == 1
    assert doctor("allowlist", folder, "--torch", "2.13", "--stand-ins", "--verify").returncode == 1
    assert doctor("allowlist", one, "--trust", "*", "--verify").returncode == 1
    assert doctor("convert", one, "--to", "safetensors").returncode == 0
    assert doctor("convert", one, "--to", "torch", "-o", tmp_path / "out.pt").returncode == 0
    torch.load(tmp_path / "out.pt", weights_only=False)
    for command in (["show", one], ["diff", one, paths[0]], ["repair", folder], ["latest", folder]):
        doctor(*command)
    assert not marker.exists()


OBJECTS_AS_BYTES = Calls(np.dtype, "O8", False, True, state=(3, "|", None, None, None, -1, -1, 0))
SHORT_OF_OBJECTS = Calls(np.ones(1).__reduce__()[0], np.ndarray, (0,), b"b", state=(1, (9,), np.dtype("O"), 0, [1]))
POSING_AS_A_TENSOR = argparse.Namespace(to=functools.partial(torch.nn.Linear, 2, 2))
MISUSES = {
    "too few objects": (SHORT_OF_OBJECTS, "numpy._core.multiarray._reconstruct", "dangerous"),
    "posing as a tensor": (
        Calls(torch._utils._rebuild_device_tensor_from_cpu_tensor, POSING_AS_A_TENSOR, torch.float32, "cpu", False),
        "torch._utils._rebuild_device_tensor_from_cpu_tensor",
        "unknown",
    ),
    "from_type in a partial": (
        functools.partial(FROM_TYPE, np.dtype),
        f"torch._tensor.{FROM_TYPE.__name__}",
        "unknown",
    ),
    "called by numpy": (
        Calls(np.random.default_rng().__reduce__()[0], 10**12, bytearray),
        "numpy.random._pickle.__generator_ctor",
        "unknown",
    ),
    "fetched from a list": (Calls(operator.getitem, [1], 0), "_operator.getitem", "dangerous"),
    "protocol 0, loaded later": (io.BytesIO(pickle.dumps(shell("marker"), 0)), "_io.BytesIO", "dangerous"),
    "forged pointer": (Calls(np.ndarray, (1,), "O", b"A" * 8), "numpy.ndarray", "dangerous"),
    "forged dtype": (OBJECTS_AS_BYTES, "numpy.dtype", "unknown"),
    "shared dtype": (
        Calls(np.dtype, "f8", False, False, state=(3, ">", None, None, None, -1, -1, 0)),
        "numpy.dtype",
        "unknown",
    ),
    "reads a file": (
        Calls(HfDeepSpeedConfig, "ds.json"),
        f"{HfDeepSpeedConfig.__module__}.HfDeepSpeedConfig",
        "dangerous",
    ),
    "called by from_type": (Calls(FROM_TYPE, np.ndarray, torch.Tensor, ((1,),), {}), "numpy.ndarray", "dangerous"),
    "from_type twice": (
        Calls(FROM_TYPE, FROM_TYPE, torch.Tensor, (np.ndarray, torch.Tensor, ((1,),), {}), {}),
        "torch._tensor._rebuild_from_type_v2",
        "dangerous",
    ),
    "wrapped in partial": (functools.partial(np.ndarray, (1,), "O"), "numpy.ndarray", "unknown"),
    "as a default": (collections.defaultdict(getattr), "builtins.getattr", "dangerous"),
    "as a base": (Calls(copyreg._reconstructor, np.ndarray, np.ndarray, (1,)), "copyreg._reconstructor", "dangerous"),
    "called, not filled": (Calls(torch.nn.Linear, 10**6, 10**6), "torch.nn.modules.linear.Linear", "unknown"),
    "allocation": (Calls(bytearray, 10**12), "builtins.bytearray", "unknown"),
    "endless set": (Calls(set, range(10**12)), "builtins.set", "unknown"),
    "another codec": (Calls(importlib.import_module("_codecs").encode, "a", "zip"), "_codecs.encode", "unknown"),
    "special attribute": (Calls(getattr, argparse.Namespace, "__init__"), "builtins.getattr", "dangerous"),
    "method of an enum": (Calls(getattr, IntervalStrategy, "format"), "builtins.getattr", "unknown"),
    "loaded later": (io.BytesIO(saved_bytes(shell("marker"))), "_io.BytesIO", "dangerous"),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_known_name_that_is_misused_is_an_error_and_is_not_allowed(tmp_path, misuse):
    value, name, risk = MISUSES[misuse]
    path = saved(value, tmp_path / "in.pt")

    report, result = scan(path, torch="2.13"), allowlist(path, torch="2.13")

    assert risks(report)[name] == risk
    assert f"{risk}-global" in {finding.code for finding in report.errors}
    assert report.files[0].verdict != "loads"
    assert not result.complete
    assert name not in result.names


@pytest.mark.parametrize("array", [np.zeros(2, [("a", "f4", (2,)), ("b", "O")]), np.array(["a"], "T")])
def test_an_array_with_an_unusual_dtype_can_be_trusted(tmp_path, array):
    path = saved(array, tmp_path / "in.pt")

    result = allowlist(path, torch="2.13", trust="numpy.*")

    assert [finding.code for finding in scan(path, torch="2.13").errors] == ["unknown-global"]
    assert result.complete
    assert real_torch.load_after(result.code, path).dtype == array.dtype


@pytest.mark.parametrize("name", ["PretrainedConfig", "LlamaConfig.from_pretrained", "logging"])
def test_only_a_models_own_config_is_known(tmp_path, name):
    path = zipped(
        f"\x80\x02ctransformers.models.llama.configuration_llama\n{name}\n.".encode("latin-1"), tmp_path / "a.pt"
    )

    assert set(risks(scan(path)).values()) == {"unknown"}


def test_changing_a_known_class_is_dangerous(tmp_path):
    path = zipped(b"\x80\x02cargparse\nNamespace\nN}" + text("a") + b"Ns\x86b.", tmp_path / "in.pt")

    assert risks(scan(path))["argparse.Namespace"] == "dangerous"


def test_one_files_abuse_takes_the_name_away_from_all(tmp_path):
    saved(np.ones(1), tmp_path / "good.pt")
    saved(MISUSES["forged pointer"][0], tmp_path / "bad.pt")

    assert allowlist(tmp_path, torch="2.13", trust="*").left_out == ["numpy.ndarray"]


def test_trust_lifts_only_what_it_matches(tmp_path):
    path = zipped(b"\x80\x02cmine.nets\nNet\ncother\nThing\n\x86.", tmp_path / "in.pt")

    (finding,) = scan(path, trust="mine.*").errors

    assert "other.Thing" in finding.message
    assert "Net" not in finding.message
    assert scan(path, trust=["mine.*", "other.Thing"]).errors == []


def test_a_storage_inside_a_pickle_is_known_but_never_allowed(tmp_path):
    inner = saved_bytes(torch.ones(1).storage(), _use_new_zipfile_serialization=False)
    path = saved(Calls(torch.storage._load_from_bytes, inner), tmp_path / "in.pt")

    assert scan(path).errors == []
    assert allowlist(path, torch="2.13", trust="*").left_out == ["torch.storage._load_from_bytes"]


def test_each_global_says_where_it_sits():
    path = target("hf-zero3-w8-llama") / "global_step4/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"

    (file,) = scan(path, torch="2.13").files

    assert {each.name.rpartition(".")[2]: each.where for each in file.globals if not each.allowed} == {
        "LossScaler": ["optimizer_state_dict.loss_scaler"],
        "ZeroStageEnum": ["optimizer_state_dict.zero_stage"],
    }


def test_a_class_that_is_never_named_is_implicit(tmp_path):
    (file,) = scan(saved({"best": np.float32(1)}, tmp_path / "in.pt"), torch="2.13").files

    assert [(each.name, each.where) for each in file.globals if each.implicit] == [
        ("numpy.dtypes.Float32DType", ["best"])
    ]


def schedulers():
    optimizer = torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())
    kinds = torch.optim.lr_scheduler
    return [kinds.OneCycleLR(optimizer, 0.1, 10).state_dict(), kinds.ReduceLROnPlateau(optimizer), optimizer]


ORDINARY = {
    "every layer": lambda: [kind for kind in vars(torch.nn).values() if is_layer(kind)],
    "models": lambda: [torch.nn.Transformer(4, 2, 1, 1, 4), torch.nn.LSTM(1, 1), torch.nn.LazyLinear(1)],
    "hooks": lambda: [torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2)), torch.relu, torch.tanh],
    "schedulers": schedulers,
    "numpy": lambda: [np.zeros(2, "i4,f8"), np.array([{}]), np.datetime64("2024"), np.ones((2, 2)).T, np.str_("")],
    "enum through getattr": lambda: Calls(getattr, IntervalStrategy, "STEPS"),
    "seq2seq": lambda: transformers.Seq2SeqTrainingArguments("out", generation_config=transformers.GenerationConfig()),
    "partial": lambda: functools.partial(torch.optim.AdamW, lr=0.1),
    "results": lambda: [torch.ones(2, 2).max(0), torch.nn.utils.rnn.pack_sequence([torch.ones(2)])],
    "settings": lambda: [logging.getLogger("a"), max, np.mean, transformers.LlamaConfig(), transformers.GPT2Config()],
    "warmup": lambda: transformers.get_cosine_schedule_with_warmup(schedulers()[-1], 1, 2),
    "other bytes": lambda: [io.BytesIO(b"config\nname\n"), io.BytesIO(bytes(range(256))), io.BytesIO()],
    "extra state": lambda: io.BytesIO(saved_bytes({"scale": torch.ones(1)})),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
}


def is_layer(kind):
    return isinstance(kind, type) and issubclass(kind, torch.nn.Module)


@pytest.mark.parametrize("protocol", [1, 2, 4])
@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_contents_raise_no_error(tmp_path, kind, protocol):
    try:
        path = saved(ORDINARY[kind](), tmp_path / "in.pt", pickle_protocol=protocol)
    except TypeError:  # Protocol 1 cannot hold every class.
        path = saved(ORDINARY[kind](), tmp_path / "in.pt", pickle_protocol=3)

    assert scan(path, torch="2.13").errors == []


def test_the_table_spells_the_installed_classes_as_a_pickle_would():
    packages = ("omegaconf.", "deepspeed.", "peft.tuners.", "accelerate.", "torch.nn.modules.", "torch.optim.")
    older = {"_LinearWithBias", "Adafactor"}
    for module, name in (member for entry in ENTRIES for member in entry.members()):
        if module.startswith(packages) and name not in older and "." not in name and module != "peft.tuners.lora":
            assert getattr(importlib.import_module(module), name).__module__ == module, name


@pytest.mark.parametrize("ending", [pickle.STOP, b""], ids=["whole", "broken off"])
def test_a_pickle_that_follows_a_plain_one_is_judged_too(tmp_path, ending):
    marker, path = tmp_path / "marker", tmp_path / "in.pkl"
    path.write_bytes(pickle.dumps({"step": 1}, 2) + pickle.dumps([], 2) + pickle.dumps(shell(marker), 2)[:-1] + ending)

    report = scan(path)

    assert risks(report)["posix.system"] == "dangerous"
    assert "dangerous-global" in {finding.code for finding in report.errors}
    assert not marker.exists()
    # The trick is real.
    with path.open("rb") as file, contextlib.suppress(EOFError):
        for _ in range(3):
            pickle.load(file)
    assert marker.exists()


def test_raw_bytes_after_a_plain_pickle_are_no_error(tmp_path):
    path = tmp_path / "in.pkl"
    path.write_bytes(pickle.dumps({"step": 1}, 2) + np.full(8, -1.5).tobytes())

    assert scan(path).errors == []


def test_more_plain_pickles_than_are_examined_do_not_pass_as_harmless(tmp_path):
    path = tmp_path / "in.pkl"
    path.write_bytes(pickle.dumps(None, 2) * 100_001 + pickle.dumps(shell(tmp_path / "marker"), 2))

    report = scan(path)

    assert [finding.code for finding in report.errors] == ["undetermined"]
