"""Things that people really put in checkpoints, each saved by the real torch.save."""

import argparse
import collections
import datetime
import decimal
import fractions
import functools
import pathlib
import random
import re
import types
import uuid

import numpy as np
import omegaconf
import torch
import transformers
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address


def tagged():
    tensor = torch.ones(3)
    tensor.ds_id = 4
    return tensor


def scheduler(kind, **options):
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1)
    return kind(optimizer, **options).state_dict()


IDIOMS = {
    "state_dict": lambda: torch.nn.BatchNorm1d(3).state_dict(),
    "set_and_size": lambda: [{1, 2}, torch.Size([2, 3])],
    "bytes_complex": lambda: [b"\xff\x00", bytearray(b"ab"), 1j],
    "empty_bytes": lambda: b"",
    "tensor_with_attrs": tagged,
    "sparse": lambda: torch.eye(3).to_sparse(),
    "float8": lambda: torch.ones(4).to(torch.float8_e4m3fn),
    "multistep_lr": lambda: scheduler(torch.optim.lr_scheduler.MultiStepLR, milestones=[3, 5]),
    "python_rng": random.getstate,
    "huge_int": lambda: 1 << 3000,
    "frozenset": lambda: frozenset({1}),
    "range_slice": lambda: [range(3), slice(1, 2)],
    "namespace": lambda: argparse.Namespace(lr=0.1, out=pathlib.PosixPath("runs/a")),
    "simple_namespace": lambda: types.SimpleNamespace(a=1),
    "numpy_rng": np.random.get_state,
    "numpy_scalar": lambda: np.float64(0.93),
    "numpy_arrays": lambda: [np.arange(3), np.ones(2, np.float32), np.array([True])],
    "numpy_strings": lambda: np.array(["cat", "dog"]),
    "numpy_generator": lambda: np.random.default_rng(0),
    "numpy_random_state": lambda: np.random.RandomState(0),
    "torch_generator": torch.Generator,
    "empty_defaultdict": lambda: collections.defaultdict(list),
    "defaultdict": lambda: collections.defaultdict(list, loss=[1.0]),
    "deque": lambda: collections.deque([1.0, 2.0], maxlen=5),
    "datetime": lambda: [datetime.datetime(2024, 1, 2), datetime.timedelta(1)],
    "decimal_fraction": lambda: [decimal.Decimal("1.5"), fractions.Fraction(1, 3)],
    "uuid": lambda: uuid.UUID(int=5),
    "regex": lambda: re.compile("a+"),
    "partial": lambda: functools.partial(torch.nn.LayerNorm, eps=1e-6),
    "torch_version": lambda: torch.__version__,
    "whole_module": lambda: torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()),
    "transformer_layer": lambda: torch.nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"),
    "whole_optimizer": lambda: torch.optim.Adam(torch.nn.Linear(2, 2).parameters()),
    "deepspeed_zero3": lambda: [ZeroStageEnum.weights, LossScaler(1.0), tagged()],
    "deepspeed_zero2": lambda: [ZeroStageEnum.gradients, fragment_address(numel=3, start=0)],
    "deepspeed_fp16": lambda: DynamicLossScaler(2**16, 1000, 1, 2, False),
    "omegaconf": lambda: omegaconf.OmegaConf.create({"model": {"dims": [1, 2]}}),
    "training_args": lambda: transformers.TrainingArguments("out", report_to="none"),
}
SAVE_OPTIONS = {
    "protocol_4": ("state_dict", {"pickle_protocol": 4}),
    "protocol_5": ("numpy_arrays", {"pickle_protocol": 5}),
    "legacy_state_dict": ("state_dict", {"_use_new_zipfile_serialization": False}),
    "legacy_namespace": ("namespace", {"_use_new_zipfile_serialization": False}),
    "legacy_numpy": ("numpy_scalar", {"_use_new_zipfile_serialization": False}),
}


NAMES = [*IDIOMS, *SAVE_OPTIONS]


def save_idiom(name, folder):
    """Write `folder/name.pt`, holding a tensor under "weight" and the idiom under "extra", and return its path."""
    idiom, options = SAVE_OPTIONS.get(name, (name, {}))
    path = folder / f"{name}.pt"
    torch.save({"weight": torch.arange(6.0).view(2, 3), "extra": IDIOMS[idiom]()}, path, **options)
    return path
