import argparse
import codecs
import collections
import pickle
import zipfile

import numpy as np
import pytest
import torch

from ckpt_doctor import CheckpointError, allowlist, scan
from tests.support import idioms, real_torch
from tests.support.cases import CASES, expected, target
from tests.support.crafted import Calls, saved, zipped
from tests.support.random_objects import Row, Slotted

pytestmark = pytest.mark.filterwarnings("ignore")


def judged(path, torch="2.13", **options):
    report = scan(path, torch=torch, **options)
    (file,) = (each for each in report.files if not each.risk_only)
    return file, {finding.code: finding for finding in report.findings}


@pytest.mark.parametrize("idiom", idioms.NAMES)
def test_an_idiom_gets_real_torchs_verdict_no_error_and_code_that_works(tmp_path, idiom):
    path = idioms.save_idiom(idiom, tmp_path)

    report, result = scan(path, torch=real_torch.RELEASE), allowlist(path, torch=real_torch.RELEASE)

    (file,) = report.files
    assert (file.verdict, file.needs) == real_torch.truth(path)
    assert report.errors == []
    assert result.names == file.needs
    assert result.complete == (file.verdict != "needs-rewrite")
    if result.complete:
        assert real_torch.load_after(result.code, path)["weight"].sum() == 15


@pytest.mark.parametrize("case", CASES)
def test_bundled_files_get_the_recorded_verdicts_and_load_with_the_code(case):
    report = scan(target(case), torch="2.13")

    assert not {"unknown-global", "dangerous-global", "undetermined"} & {finding.code for finding in report.findings}
    for name, truth in expected(case).get("weights_only", {}).items():
        for file in (file for file in report.files if file.path.endswith(f"/{name}")):
            assert (file.verdict, file.needs) == (truth["verdict"], sorted(truth.get("needs", [])))
    needy = [file.path for file in report.files if file.verdict == "needs-allowlist"]
    result = allowlist(needy, torch="2.13") if needy else None
    for path in needy:
        assert result.complete
        assert real_torch.load_after(result.code, path) is not None


# From the source of each release. scripts/check_torch_drift.py holds the rules against whichever is installed.
BY_RELEASE = {
    "bytes": (b"a", {"2.4": ["_codecs.encode"], "2.5": "loads"}),
    "set": ({1}, {"2.5": ["builtins.set"], "2.6": "loads"}),
    "slots": (Slotted(1), {"2.5": "needs-rewrite", "2.6": [f"{Slotted.__module__}.Slotted"]}),
    "defaultdict": (collections.defaultdict(None, a=1), {"2.9": ["collections.defaultdict"], "2.10": "needs-rewrite"}),
    "list subclass": (Row([1]), {"2.13": "needs-rewrite", "2.14": [f"{Row.__module__}.Row"], "2.15": "needs-rewrite"}),
    "deque": (collections.deque([1]), {"2.14": "needs-rewrite"}),
    "exception": (ValueError(), {"2.5": "needs-rewrite", "2.13": ["exceptions.ValueError"], "2.14": "loads"}),
    "new dtype": (torch.float8_e8m0fnu, {"2.6": "needs-rewrite", "2.7": "loads"}),
    "uint16": (torch.ones(1).to(torch.uint16), {"2.5": "needs-rewrite", "2.6": "loads"}),
    "nested": (
        Calls(torch._utils._rebuild_nested_tensor, *[torch.ones(1)] * 4),
        {"2.14": "loads", "2.15": ["torch._utils._rebuild_nested_tensor"]},
    ),
}


@pytest.mark.parametrize("kind", BY_RELEASE)
def test_the_verdict_follows_the_release(tmp_path, kind):
    value, outcomes = BY_RELEASE[kind]
    path = saved(value, tmp_path / "in.pt")

    files = {release: judged(path, release)[0] for release in outcomes}

    assert {release: file.needs or file.verdict for release, file in files.items()} == outcomes


def test_the_newest_release_refuses_the_legacy_format(tmp_path):
    path = saved(torch.ones(1), tmp_path / "in.pt", _use_new_zipfile_serialization=False)

    assert [judged(path, release)[0].verdict for release in ("2.15", "2.16")] == ["loads", "needs-rewrite"]


def test_the_report_says_when_an_upgrade_would_do(tmp_path):
    _, findings = judged(saved({1}, tmp_path / "in.pt"), "2.4")

    assert "torch 2.6 loads it as it is" in findings["needs-allowlist"].message
    assert "no security boundary" in findings["old-torch"].message


@pytest.mark.parametrize(("flag", "used"), [("2.13.0+cpu", "2.13"), ("1.13", "2.4"), ("3.0", "2.16")])
def test_a_release_outside_the_table_gets_the_nearest_with_a_warning(tmp_path, flag, used):
    report = scan(saved(torch.ones(1), tmp_path / "in.pt"), torch=flag)

    assert (report.torch, report.torch_source) == (used, "flag")
    assert any(finding.code == "unknown-torch" for finding in report.findings) == (used != "2.13")


@pytest.mark.parametrize("flag", ["", "new", "2"])
def test_a_flag_that_is_no_release_is_refused(tmp_path, flag):
    with pytest.raises(CheckpointError, match="no torch release"):
        scan(tmp_path, torch=flag)


def test_the_default_release_is_the_active_environments(tmp_path, monkeypatch):
    (tmp_path / "env/lib/python3.12/site-packages/torch-2.7.1+cu126.dist-info").mkdir(parents=True)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "env"))

    report = scan(saved(torch.ones(1), tmp_path / "in.pt"))

    assert (report.torch, report.torch_source) == ("2.7", "environment")


def test_a_factorys_result_with_a_state_is_undetermined(tmp_path):
    path = zipped(b"\x80\x02cfactories\nmake_settings\n)R}b.", tmp_path / "in.pt")

    file, findings = judged(path, trust="*")

    assert (file.verdict, file.needs) == ("undetermined", [])
    assert "make_settings" in findings["undetermined"].message


@pytest.mark.parametrize(
    "call",
    [
        Calls(torch.Size, ["a"]),
        Calls(complex, "a"),
        Calls(torch.serialization._get_layout, "a"),
        Calls(torch.nn.Parameter, "a"),
        Calls(torch._utils._rebuild_parameter, 1, True, None),
        Calls(torch._utils._rebuild_sparse_tensor, 1, 2),
        Calls(torch._utils._rebuild_meta_tensor_no_storage),
        Calls(collections.OrderedDict, [1]),
        Calls(collections.OrderedDict, state=1),
        Calls(codecs.encode, "\u1234", "latin1"),
    ],
)
def test_a_default_name_with_arguments_that_it_refuses_is_not_said_to_load(tmp_path, call):
    path = saved(call, tmp_path / "in.pt")

    assert not real_torch.loads(path)
    assert judged(path)[0].verdict == "undetermined"


def rezipped(path):
    with zipfile.ZipFile(saved(torch.ones(1), path)) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


REFUSED = {
    "plain pickle": lambda path: path.write_bytes(pickle.dumps({"weight": torch.ones(1)}, 2)),
    "TorchScript": lambda path: torch.jit.script(torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1))).save(str(path)),
    "zipped again": rezipped,
    "Python 2 strings": lambda path: zipped(b"\x80\x02U\x01\xff.", path),
    "whole module": lambda path: saved(torch.nn.Linear(1, 1), path, _use_new_zipfile_serialization=False),
    "dtype": lambda path: saved(torch.ones(1).to(torch.uint16), path, _use_new_zipfile_serialization=False),
    "protocol 0 or 1": lambda path: saved(argparse.Namespace(a=np.ones(1)), path, pickle_protocol=1),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_harmless_file_that_no_allowlist_helps_says_why_and_is_no_error(tmp_path, reason):
    REFUSED[reason](path := tmp_path / "in.pt")

    file, findings = judged(path)

    assert not real_torch.loads(path, [torch.nn.Linear, argparse.Namespace])
    assert file.verdict == "needs-rewrite"
    assert reason in findings["needs-rewrite"].message
    assert {finding.severity for finding in findings.values()} == {"warning"}


def test_a_torch_file_named_safetensors_fails_once_torch_goes_by_the_suffix(tmp_path):
    path = saved(torch.ones(1), tmp_path / "in.safetensors")

    assert not real_torch.loads(path)
    assert [judged(path, release)[0].verdict for release in ("2.12", "2.13")] == ["loads", "needs-rewrite"]


def test_a_file_without_its_data_loads_as_torch_loads_it(tmp_path):
    with torch.serialization.skip_data():
        path = saved({"weight": torch.ones(100)}, tmp_path / "in.pt")

    file, findings = judged(path)

    assert real_torch.loads(path)
    assert (file.verdict, list(findings)) == ("loads", ["partial-weights"])


@pytest.mark.parametrize(("index", "verdict"), [(1, "loads"), (2, "unreadable"), (-1, "unreadable")])
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_stray_sparse_indices_fail_only_where_torch_checks_them(tmp_path, layout, index, verdict):
    make = getattr(torch, f"sparse_{layout}_tensor")
    indices = ([[2], [index]],) if layout == "coo" else ([0, 0, 0, 1], [index])
    path = saved(make(*indices, [1.0], (3, 2), check_invariants=False), tmp_path / "in.pt")

    assert real_torch.loads(path)
    assert [judged(path, release)[0].verdict for release in ("2.13", "2.14")] == ["loads", verdict]


def test_past_a_limit_the_verdict_is_undetermined(tmp_path):
    file, findings = judged(saved(list(range(100)), tmp_path / "in.pt"), limits={"opcodes": 50})

    assert (file.verdict, list(findings)) == ("undetermined", ["over-limit"])
