import argparse
import ast
import json
import pickle
import sys

import numpy as np
import pytest
import torch
from transformers.trainer_utils import IntervalStrategy
from transformers.training_args import OptimizerNames

from ckpt_doctor import CheckpointError, allowlist
from ckpt_doctor.analyzer.safety.allowlist.code import _SUCCESSORS
from tests.support import real_torch
from tests.support.cases import target
from tests.support.crafted import Calls, saved, zipped
from tests.support.program import doctor
from tests.support.random_objects import Mode, Net, Row

ZERO3 = target("hf-zero3-w8-llama")
NET = f"{Net.__module__}.Net"


def respelled(value, path, old, new):
    """As another numpy, Python or script would have saved it."""
    data = pickle.dumps(value, 2)
    assert old in data
    return zipped(data.replace(old, new), path)


def test_zero3_shards_need_exactly_two_classes():
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum

    done = doctor("allowlist", ZERO3 / "global_step4", "--torch", "2.13")

    assert (done.returncode, done.stderr) == (0, "")
    with real_torch.fresh_allowlist():
        before = set(torch.serialization.get_safe_globals())
        exec(done.stdout, {})
        assert set(torch.serialization.get_safe_globals()) - before == {LossScaler, ZeroStageEnum}


def test_the_context_format_loads_the_file_and_leaves_nothing_allowed(tmp_path):
    path = saved(argparse.Namespace(lr=0.5), tmp_path / 'it\'s "é"\n.pt')
    variables = {}

    with real_torch.fresh_allowlist():
        exec(doctor("allowlist", path, "--format", "context", "--torch", "2.13").stdout, variables)
        assert argparse.Namespace not in torch.serialization.get_safe_globals()
    assert variables["checkpoint"].lr == 0.5


@pytest.mark.parametrize("flags", [["--json"], ["--format", "json"]])
def test_json_has_the_names_and_the_code(flags):
    result = json.loads(doctor("allowlist", ZERO3 / "training_args.bin", "--torch", "2.13", *flags).stdout)

    assert (result["schema_version"], result["complete"]) == (1, True)
    assert result["names"] == real_torch.truth(ZERO3 / "training_args.bin")[1]
    assert real_torch.load_after(result["code"], ZERO3 / "training_args.bin").bf16


@pytest.mark.parametrize("release", ["2.4", "2.5", "2.13"])
@pytest.mark.parametrize("module", [b"numpy.core.", b"numpy._core."])
def test_the_code_serves_either_numpys_files(tmp_path, module, release):
    path = respelled([np.arange(3), np.float32(2)], tmp_path / "in.pt", b"numpy._core.", module)

    array, scalar = real_torch.load_after(allowlist(path, torch=release).code, path)

    assert (array.tolist(), scalar) == ([0, 1, 2], 2)


def test_code_for_an_old_release_uses_only_what_it_has(tmp_path):
    code = allowlist(saved([np.ones(1), {1}], tmp_path / "in.pt"), torch="2.4", format="context").code

    registration = ast.parse(code).body[-1].value
    assert registration.func.attr == "add_safe_globals"
    assert not any(isinstance(entry, ast.Tuple) for entry in registration.args[0].elts)


@pytest.mark.parametrize("spelling", [b"pathlib._local\nPosixPath", b"pathlib\nWindowsPath"])
def test_a_path_from_another_python_or_system_loads(tmp_path, spelling):
    path = zipped(b"\x80\x02c" + spelling + b"\nU\x04runs\x85R.", tmp_path / "in.pt")

    assert real_torch.load_after(allowlist(path, torch="2.13").code, path).name == "runs"


def test_getattr_is_narrowed_to_what_the_file_fetches(tmp_path):
    path = saved(Calls(getattr, IntervalStrategy, "STEPS"), tmp_path / "in.pt")
    other = saved(Calls(getattr, IntervalStrategy, "__init__"), tmp_path / "other.pt")

    code = allowlist(path, torch="2.13").code

    assert real_torch.load_after(code, path) is IntervalStrategy.STEPS
    with pytest.raises(AttributeError, match="not allowlisted"):
        real_torch.load_after(code, other)


def test_an_unknown_class_is_a_comment_until_it_is_trusted(tmp_path):
    path = saved(Net(), tmp_path / "in.pt")

    unasked, trusted = (doctor("allowlist", path, "--torch", "2.13", *flags) for flags in ([], ["--trust", NET]))

    assert (unasked.returncode, trusted.returncode) == (1, 0)
    assert [line[0] for line in unasked.stdout.splitlines() if "Net" in line] == ["#"]
    assert "--to torch" in unasked.stderr
    assert isinstance(real_torch.load_after(trusted.stdout, path), Net)


def test_a_file_that_needs_a_rewrite_exits_1_with_the_command(tmp_path):
    done = doctor("allowlist", saved(torch.ones(1), tmp_path / "in.pt", pickle_protocol=4))

    assert done.returncode == 1
    assert f"ckpt-doctor convert {tmp_path / 'in.pt'} --to torch" in done.stderr


def test_names_that_clash_get_variables_of_their_own(tmp_path):
    path = zipped(
        b"\x80\x02(ca\nNet\ncb\nNet\ncc\ntorch\ncd\n__Net\nce\nrange\ncf\n_Net\ncg\n___\nt.", tmp_path / "in.pt"
    )

    classes = real_torch.load_after(allowlist(path, torch="2.13", stand_ins=True).code, path)

    assert [kind.__module__ for kind in classes] == list("abcdefg")


@pytest.mark.parametrize("stand_ins", [False, True])
@pytest.mark.parametrize("name", ["a; print(1)\nb", 'a\nb"); print(1) #', "a\rprint(1)\nb", "\uff4fs\nsystem", "a\nif"])
def test_a_name_never_becomes_code(tmp_path, name, stand_ins):
    path = zipped(b"\x80\x02c" + name.encode() + b"\n.", tmp_path / "in.pt")

    result = allowlist(path, torch="2.13", trust="*", stand_ins=stand_ins)

    assert not result.complete
    assert ast.parse(result.code).body == []


def test_a_name_cannot_choose_the_encoding_of_the_code(tmp_path):
    path = zipped(b"\x80\x02ccoding:utf_7 +AAo-print(1)#\nx\n.", tmp_path / "in.pt")

    assert ast.parse(allowlist(path, torch="2.13").code.encode()).body == []


@pytest.mark.parametrize("name", [b"owner", b"name", b"kind", b"attribute"])
def test_a_name_cannot_be_taken_for_a_variable_of_the_narrowed_getattr(tmp_path, name):
    path = zipped(b"\x80\x02c__builtin__\ngetattr\ncmine\n" + name + b"\nU\x04load\x86R.", tmp_path / "in.pt")
    other = saved(Calls(getattr, torch.Tensor, "load"), tmp_path / "other.pt")

    code = allowlist(path, torch="2.13", stand_ins=True).code

    assert real_torch.load_after(code, path).__name__ == "load"
    with pytest.raises(AttributeError, match="not allowlisted"):
        real_torch.load_after(code, other)


@pytest.mark.parametrize("name", _SUCCESSORS)
def test_a_name_that_its_package_dropped_loads_as_its_successor(tmp_path, name):
    path = zipped(b"\x80\x02c" + "\n".join(name.rsplit(".", 1)).encode() + b"\n.", tmp_path / "in.pt")

    result = allowlist(path, torch="2.13", trust=name)

    assert result.complete
    assert callable(real_torch.load_after(result.code, path))


class Samples(np.ndarray):
    pass


def make_tensor():
    return torch.ones(1)


@pytest.mark.parametrize(
    "value",
    [
        np.ones(1).view(Samples),
        np.array(["a"], "T"),
        np.zeros(1, "O,f4"),
        Calls(torch._utils._rebuild_parameter, Calls(make_tensor), False, None),
        Calls(torch._tensor._rebuild_from_type_v2, make_tensor, torch.Tensor, (), {}),
    ],
)
def test_what_numpy_or_torch_computes_with_gets_no_stand_in(tmp_path, value):
    result = allowlist(saved(value, tmp_path / "in.pt"), torch="2.13", stand_ins=True)

    assert (result.complete, result.stand_ins) == (False, [])


def test_a_stand_in_for_a_dotted_name_imports_nothing(tmp_path):
    path = zipped(b"\x80\x02cabsent\nOuter.Inner\n.", tmp_path / "in.pt")

    assert real_torch.load_after(allowlist(path, torch="2.13", stand_ins=True).code, path).__name__ == "Inner"


def test_trusting_an_enum_covers_the_lookup_of_its_members(tmp_path):
    path = saved(Mode.FAST, tmp_path / "in.pt")

    code = allowlist(path, torch="2.13", trust=f"{Mode.__module__}.Mode").code

    assert real_torch.load_after(code, path) is Mode.FAST


def test_a_stand_in_has_the_base_that_protocol_1_names(tmp_path):
    path = saved(Row([1, 2]), tmp_path / "in.pt", pickle_protocol=1)

    assert real_torch.load_after(allowlist(path, torch="2.13", stand_ins=True).code, path) == [1, 2]


def test_stand_ins_keep_the_values_and_import_only_torch():
    path = ZERO3 / "training_args.bin"

    code = allowlist(path, torch="2.13", stand_ins=True).code

    stood_in, real = real_torch.load_after(code, path), torch.load(path, weights_only=False)
    assert (stood_in.learning_rate, stood_in.optim.args) == (real.learning_rate, (real.optim.value,))
    imported = {node.module for node in ast.parse(code).body if isinstance(node, ast.ImportFrom)}
    assert imported <= {"datetime"}


def test_verify_loads_the_authors_main_class_through_a_stand_in_and_ignores_modules_beside_it(tmp_path):
    path = respelled(Net.__new__(Net), tmp_path / "in.pt", Net.__module__.encode(), b"__main__")
    (tmp_path / "torch.py").write_text("open('marker', 'w')")

    done = doctor(
        "allowlist", path, "--torch", "2.13", "--stand-ins", "--verify", "--python", sys.executable, cwd=tmp_path
    )

    assert done.returncode == 0
    assert "Verified: torch 2.13" in done.stderr
    assert not (tmp_path / "marker").exists()


def test_verify_reports_the_real_failure(tmp_path):
    path = saved(Calls(torch.device, "no such device"), tmp_path / "in.pt")

    result = allowlist(path, torch="2.12", verify=True, python=sys.executable)

    assert (result.complete, result.verification.failed) == (False, [str(path)])
    assert [finding.code for finding in result.findings] == ["verify-failed", "other-torch"]
    assert "no such device" in result.findings[0].message


def test_verify_reports_a_missing_module(tmp_path):
    path = zipped(b"\x80\x02cabsent\nNet\n.", tmp_path / "in.pt")

    result = allowlist(path, torch="2.13", trust="absent.Net", verify=True, python=sys.executable)

    assert not result.complete
    assert "No module named 'absent'" in result.findings[0].message


def test_a_file_whose_class_is_left_out_is_not_allowlisted(tmp_path):
    path = saved(Net(), tmp_path / "in.pt")

    result = allowlist(path, torch="2.13")

    (finding,) = [finding for finding in result.findings if finding.code == "not-allowlisted"]
    assert (finding.path, finding.severity) == (str(path), "error")
    assert NET in finding.message
    with pytest.raises(pickle.UnpicklingError):
        real_torch.load_after(result.code, path)
    assert allowlist(path, torch="2.13", trust=NET).findings == []


def test_the_files_of_a_distributed_checkpoint_are_not_allowlisted():
    result = allowlist(target("dcp-fsdp2-w3"), torch="2.13")

    blamed = {finding.path for finding in result.findings if finding.code == "not-allowlisted"}
    assert not result.complete
    assert blamed == {str(path) for path in target("dcp-fsdp2-w3").iterdir()}


def test_verify_refuses_wildcard_trust_and_a_python_that_is_none(tmp_path):
    path = saved(Net(), tmp_path / "in.pt")

    with pytest.raises(CheckpointError, match="trusted only by a wildcard") as refused:
        allowlist(path, torch="2.13", trust="tests.*", verify=True)
    assert refused.value.finding.code == "wildcard-trust"
    with pytest.raises(CheckpointError, match="cannot be run"):
        allowlist(path, torch="2.13", trust=NET, verify=True, python=tmp_path / "absent")


@pytest.mark.parametrize("release", ["2.5", "2.13"])
def test_a_member_that_its_enum_has_lost_loads_as_its_value(tmp_path, release):
    path = saved([Calls(OptimizerNames, "adamw_hf"), Calls(OptimizerNames, "sgd")], tmp_path / "training_args.bin")

    result = allowlist(path, torch=release)
    removed, kept = real_torch.load_after(result.code, path)

    assert result.complete
    assert (type(removed), removed) == (str, "adamw_hf")
    assert kept is OptimizerNames.SGD
    with pytest.raises(ValueError, match="adamw_hf"):
        OptimizerNames("adamw_hf")


def test_a_lost_member_that_is_pickled_by_name_loads_as_its_name(tmp_path):
    path = saved([Calls(getattr, OptimizerNames, name) for name in ("ADAMW_HF", "SGD")], tmp_path / "in.bin")

    assert real_torch.load_after(allowlist(path, torch="2.13").code, path) == ["ADAMW_HF", OptimizerNames.SGD]


def test_an_enum_that_the_file_also_keeps_as_a_class_stays_that_class(tmp_path):
    path = saved([OptimizerNames, Calls(OptimizerNames, "sgd")], tmp_path / "in.bin")

    assert real_torch.load_after(allowlist(path, torch="2.13").code, path) == [OptimizerNames, OptimizerNames.SGD]
