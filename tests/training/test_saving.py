import copy
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors import safe_open
from torch import nn

from ckpt_doctor import CheckpointError, save_model
from tests.support.cases import contents
from tests.support.deepspeed_runs import Awkward, batch, start_engine, take_steps
from tests.support.live_weights import assert_same_weights, live_weights, read_weights
from tests.support.ranks import run_ranks
from tests.support.scenarios.trainer import with_lora
from tests.support.trainer_runs import tiny_llama


def test_importing_everything_needs_no_framework():
    code = "import sys; from ckpt_doctor import *; DoctorCallback(); print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_tied_and_strided_tensors_are_written_under_every_name(tmp_path):
    model = Awkward(reused=True, empty=True)
    flat = torch.arange(24.0)
    model.register_buffer("transposed", flat.view(4, 6).T)
    model.register_buffer("stepped", flat[3::4])
    model.register_buffer("conjugate", torch.tensor([1 + 2j]).conj())
    state = {name: tensor.resolve_conj() for name, tensor in model.state_dict().items()}

    saved = save_model(model, tmp_path / "new" / "out")

    file = tmp_path / "new/out/model.safetensors"
    assert_same_weights(read_weights(file), state)
    assert (saved.path, saved.tensors, saved.bytes) == (str(file), len(state), file.stat().st_size)
    assert saved.parameters == sum(tensor.numel() for tensor in state.values())
    assert safe_open(file, "pt").metadata() == {"format": "pt"}
    assert os.listdir(file.parent) == [file.name]
    (tmp_path / "ordinary").touch()
    assert file.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_a_torch_suffix_gives_a_file_that_weights_only_loads(tmp_path):
    model = Awkward()
    save_model(model, tmp_path / "model.pt")
    assert_same_weights(torch.load(tmp_path / "model.pt", weights_only=True), model.state_dict())


def test_the_transform_gets_trainable_stripped_copies(tmp_path):
    model = nn.ModuleDict({"module": nn.Linear(2, 3), "frozen": nn.BatchNorm1d(3).requires_grad_(False)})
    before = copy.deepcopy(model.state_dict())

    def transform(state):
        assert list(state) == ["weight", "bias"]
        return {"w": state["weight"].mul_(2), "again": state["weight"], "row": state["weight"][1]}

    save_model(model, tmp_path, trainable_only=True, strip_prefix="module.", transform=transform)

    doubled = before["module.weight"] * 2
    assert_same_weights(read_weights(tmp_path), {"w": doubled, "again": doubled, "row": doubled[1]})
    assert_same_weights(model.state_dict(), before)


def test_a_transform_by_peft_gives_the_file_that_peft_writes(tmp_path):
    model = with_lora(tiny_llama(), modules_to_save=["lm_head"])
    model.save_pretrained(tmp_path / "peft")
    save_model(model, tmp_path / "ours", trainable_only=True, transform=partial(get_peft_model_state_dict, model))
    assert_same_weights(read_weights(tmp_path / "ours"), read_weights(tmp_path / "peft"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strip_prefix": "inner."}, "two weights would be named weight"),
        ({"transform": lambda state: None}, "returned NoneType"),
        ({"transform": lambda state: {}}, "no weights"),
        ({"transform": lambda state: state | {"step": 3}}, "safetensors has: step"),
        ({"transform": lambda state: {"w": state["weight"].to("meta")}}, "safetensors has: w"),
        ({"transform": lambda state: {"w": state["weight"].to_sparse()}}, "safetensors has: w"),
    ],
)
def test_a_refused_save_keeps_the_earlier_file(tmp_path, options, message):
    model = nn.Linear(2, 2, bias=False)
    model.inner = nn.Linear(2, 2, bias=False)
    save_model(model, tmp_path)
    before = contents(tmp_path)

    with pytest.raises(CheckpointError, match=message):
        save_model(model, tmp_path, **options)

    assert contents(tmp_path) == before


def _ddp_and_compile(model):
    model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager"), {}


def _accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(model)
    assert isinstance(prepared, nn.parallel.DistributedDataParallel)
    return prepared, {"accelerator": accelerator}


def _fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    model.blocks[0] = FullyShardedDataParallel(model.blocks[0], **options)
    return FullyShardedDataParallel(model, **options), {}


def _fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,))), {}


def _save_wrapped(wrap, folder):
    torch.manual_seed(0)
    model = Awkward(frozen=True)
    model.scale = nn.Parameter(torch.ones(1))  # FSDP takes no scalars.
    model.module = nn.Linear(2, 2)
    state = copy.deepcopy(model.state_dict())
    trainable = [name for name, value in model.named_parameters(remove_duplicate=False) if value.requires_grad]
    wrapped, options = wrap(model)
    saved = save_model(wrapped, folder / "all", **options)
    assert_same_weights(read_weights(folder / "all"), state)  # On every rank, as soon as the call returns.
    save_model(wrapped, folder / "part", trainable_only=True, **options)
    assert_same_weights(read_weights(folder / "part"), {name: state[name] for name in trainable})
    return saved


@pytest.mark.parametrize("wrap", [_ddp_and_compile, _accelerate, _fsdp1, _fsdp2])
def test_wrappers_leave_no_trace(tmp_path, wrap):
    first, second = run_ranks(2, _save_wrapped, wrap, tmp_path)
    assert first == second


def _train_under_zero(stage, folder):
    torch.manual_seed(0)
    engine = start_engine(Awkward(frozen=True, reused=True), zero=stage)
    take_steps(engine, 3)
    if folder:
        save_model(engine, folder / "engine")
        save_model(engine.module, folder / "module", trainable_only=True)
    halfway = None if folder else live_weights(engine.module)
    take_steps(engine, 2)
    return halfway, engine(batch(9)).item()


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_is_gathered_and_trains_on_unchanged(tmp_path, stage):
    masters, loss = run_ranks(2, _train_under_zero, stage, None)[0]
    assert run_ranks(2, _train_under_zero, stage, tmp_path)[0][1] == loss

    buffers = [name for name in masters if name.endswith(("calls", "levels"))]
    live = {name: value if name in buffers else value.bfloat16() for name, value in masters.items()}
    assert_same_weights(read_weights(tmp_path / "engine"), live)
    frozen = ("blocks.1.", "blocks.4.", *buffers)
    assert_same_weights(read_weights(tmp_path / "module"), {n: v for n, v in live.items() if not n.startswith(frozen)})


def _fail_then_save(folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(Exception, match="division by zero") as caught:
        save_model(model, folder, transform=lambda state: 1 / 0)
    return caught.type, save_model(model, folder).tensors


def test_a_failure_on_the_main_process_reaches_every_rank(tmp_path):
    assert run_ranks(2, _fail_then_save, tmp_path) == [(ZeroDivisionError, 2), (CheckpointError, 2)]


@pytest.mark.parametrize("prefix", ["model", "model."])
def test_a_prefix_comes_off_with_its_dot(tmp_path, prefix):
    model = torch.nn.ModuleDict({"model": torch.nn.Linear(2, 2, bias=False)})

    saved = save_model(model, tmp_path / "out.safetensors", strip_prefix=prefix)

    assert safe_open(saved.path, "pt").keys() == ["weight"]


def test_older_weights_that_would_win_are_named(tmp_path, caplog):
    save_model(nn.Linear(2, 2), tmp_path)
    assert not caplog.records

    save_model(nn.Linear(2, 2), tmp_path / "pytorch_model.bin")

    assert "would prefer model.safetensors" in caplog.text
