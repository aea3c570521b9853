import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ckpt_doctor import convert, scan
from tests.support.conversions import assert_identical, converted, refusal_of, saved


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(2, 3, bias=False)
        self.again = self.first
        self.config = torch.nn.BatchNorm1d(3)
        self.config.bias.requires_grad = False
        self.register_buffer("cache", torch.ones(2), persistent=False)
        self.loose = torch.ones(2)


def training_state(model):
    optimizer = torch.optim.Adam(model.parameters())
    model.first(torch.ones(2)).sum().backward()
    optimizer.step()
    return {"optimizer": optimizer.state_dict(), "rng_state": {"cpu": torch.get_rng_state()}, "epoch": 3}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_a_whole_module_gives_its_state_dict(tmp_path, is_zip):
    model = Net()
    path = saved(tmp_path, model, _use_new_zipfile_serialization=is_zip)

    assert_identical(converted(path), model.state_dict())
    assert converted(path, trainable_only=True).keys() == {"first.weight", "again.weight", "config.weight"}


@pytest.mark.parametrize("key", ["state_dict", "model", "generator", "a.b"])
@pytest.mark.parametrize("is_module", [False, True])
def test_the_weights_are_found_beside_training_state(tmp_path, key, is_module):
    model = Net()
    path = saved(
        tmp_path, {"best": torch.tensor(1.0), key: model if is_module else model.state_dict(), **training_state(model)}
    )

    assert_identical(converted(path), model.state_dict())
    assert convert(path, dry_run=True).left_out == ["best", "optimizer", "rng_state", "epoch"]


def test_two_sets_of_weights_are_listed_and_chosen_by_key(tmp_path):
    raw, ema = Net().state_dict(), Net().state_dict()
    path = saved(tmp_path, {"model": raw, "extra": {"ema": ema}})

    finding = refusal_of(path)

    assert (finding.code, finding.message) == ("ambiguous", "it holds 2 sets of weights: model, extra.ema")
    assert_identical(converted(path, key="extra.ema"), ema)
    assert_identical(converted(path, key="model.first"), {"weight": raw["first.weight"]})
    assert len(converted(path, key=".")) == 2 * len(raw)
    assert refusal_of(path, key="nowhere").code == "no-weights"


def test_an_optimizer_is_not_taken_for_weights(tmp_path):
    assert refusal_of(saved(tmp_path, training_state(Net())["optimizer"])).code == "no-weights"


def test_two_tensors_under_one_dotted_name_are_refused(tmp_path):
    assert refusal_of(saved(tmp_path, {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}})).code == "name-clash"


UNFIT = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "meta": lambda: torch.empty(2, device="meta"),
    "complex128": lambda: torch.ones(2, dtype=torch.complex128),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_what_safetensors_cannot_hold_is_refused_by_name(tmp_path, kind):
    path = saved(tmp_path, {"fine": torch.ones(2), "odd": UNFIT[kind]()})

    assert f"odd ({kind})" in refusal_of(path).message
    assert converted(path, exclude="odd").keys() == {"fine"}


@pytest.mark.parametrize("key", ["model", "state_dict"])
def test_a_loss_beside_an_empty_state_dict_is_not_the_model(tmp_path, key):
    assert refusal_of(saved(tmp_path, {key: {}, "loss": torch.tensor(0.5)})).code == "no-weights"


def test_a_model_may_be_named_like_an_optimizer(tmp_path):
    model = Net()

    assert_identical(
        converted(saved(tmp_path, {"opt_model": model.state_dict(), **training_state(model)})), model.state_dict()
    )


def test_a_numpy_weight_among_tensors_is_written(tmp_path):
    truth = {"a.weight": torch.ones(2), "b.weight": torch.arange(3.0)}

    assert_identical(converted(saved(tmp_path, truth | {"b.weight": truth["b.weight"].numpy()})), truth)


def test_floats_beside_the_state_dict_are_pointed_out(tmp_path):
    model = Net()
    learned = {"scale": torch.nn.Parameter(torch.tensor(1.0)), "head": {"W": torch.ones(2)}}
    path = saved(tmp_path, {"model": model.state_dict(), "loss": torch.tensor(1.0), **learned, **training_state(model)})

    (note,) = convert(path, dry_run=True).notes

    assert "not the tensors in scale, head;" in note


def packed_model():
    packed = io.BytesIO()
    torch.save(torch.nn.Linear(8, 8).state_dict(), packed)
    return packed.getvalue()


NO_MODEL = {
    "labels": lambda: {"epochs": 3, "labels": np.array([0, 1])},
    "labels beside a packed model": lambda: SimpleNamespace(labels=np.array([0.0, 1.0]), net=packed_model()),
    "a loss beside no model": lambda: {"epoch": 3, "loss": torch.tensor(0.3), "model": None},
    "float labels": lambda: {"classifier": SimpleNamespace(depth=3), "labels": np.array([0.0, 1.0, 1.0])},
    "a history": lambda: {"train_losses": np.ones(5), "state_dict": {"fc.weight": [[1.0]]}},
    "a GPU's generator": lambda: {"cuda": [torch.zeros(16, dtype=torch.uint8)]},
    "a generator's state": torch.get_rng_state,
    "generators' states": lambda: {"cpu": torch.get_rng_state(), "cuda": [torch.zeros(16, dtype=torch.uint8)]},
    "a seed and a step": lambda: {"step": 4, "torch_rng": torch.get_rng_state(), "order": torch.randperm(9)},
}


@pytest.mark.parametrize("content", NO_MODEL)
def test_labels_and_generator_states_are_not_taken_for_the_model(tmp_path, content):
    path = saved(tmp_path, NO_MODEL[content]())

    assert refusal_of(path).code == "no-weights"
    assert scan(path, trust="*").checkpoints == []


def test_a_key_still_takes_labels(tmp_path):
    path = saved(tmp_path, {"epochs": 3, "labels": torch.tensor([0, 1])})

    assert_identical(converted(path, key="labels"), {"labels": torch.tensor([0, 1])})


def test_a_file_of_nothing_but_integer_tensors_is_converted(tmp_path):
    tokens = {"input_ids": torch.arange(6).reshape(2, 3)}

    assert_identical(converted(saved(tmp_path, tokens)), tokens)


def test_a_generators_state_among_the_weights_is_left_out(tmp_path):
    weights = dict(torch.nn.Linear(2, 2).state_dict())

    assert_identical(converted(saved(tmp_path, {**weights, "rng_state": torch.get_rng_state()})), weights)


def test_numpy_weights_are_taken_and_not_the_loss_beside_them(tmp_path):
    path = saved(tmp_path, {"model": {"W1": np.eye(2), "b1": np.ones(2)}, "loss": torch.tensor(0.3)})

    assert converted(path).keys() == {"W1", "b1"}
