"""Seeded random object trees, made of what programs keep in checkpoints and of what trips the restricted unpickler."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import pathlib
import random
import re
import types
import uuid

import numpy as np
import torch

Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = "red"


class Mode(str, enum.Enum):
    """Pickled through getattr, as some Python 3.11 releases do with every enum."""

    FAST = "fast"

    def __reduce_ex__(self, protocol):
        return getattr, (type(self), self.name)


@dataclasses.dataclass
class Settings:
    value: object = None

    class Inner:
        def __init__(self, value):
            self.value = value

    def method(self):
        return self.value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Stateful:
    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        return [self.value]

    def __setstate__(self, state):
        (self.value,) = state


class Table(dict):
    pass


class Row(list):
    pass


class Queue(collections.deque):
    pass


class OrderedTable(collections.OrderedDict):
    pass


class Tagged(torch.Tensor):
    pass


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)


def helper():
    pass


def with_attribute(owner, value):
    owner.extra = value
    return owner


def cycle_through(kind, value):
    inner = [value]
    outer = kind([inner])
    inner.append(outer)
    return outer


_NUMPY_CODES = "? i1 i2 i4 i8 q u1 u2 u4 u8 f2 f4 f8 g c8 c16 S3 U2 M8[s] m8[ms] >f4 i4,f8".split()  # noqa: SIM905
_DTYPES = "float32 bfloat16 float16 int64 bool complex64 float8_e4m3fn uint16".split()  # noqa: SIM905
PLAIN = [
    lambda r: r.choice([None, True, 0, -1, 300, 1 << 40, 1 << 100, 0.5, float("nan"), "", "é" * 300]),
    lambda r: torch.ones(r.randrange(3), 2).to(getattr(torch, r.choice(_DTYPES))),
    lambda r: torch.nn.Parameter(torch.ones(2)),
]
LEAVES = [
    lambda r: r.choice([b"", b"\xff", bytearray(), bytearray(b"a"), 1j, 1 << 2100, range(3), slice(2), ...]),
    lambda r: r.choice([set(), {1}, frozenset(), frozenset("a"), collections.Counter("ab"), int, dict, type(None)]),
    lambda r: r.choice([torch.Size([2]), torch.device("cpu"), torch.float16, torch.strided, torch.channels_last]),
    lambda r: r.choice([torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr(), torch.ones(2, device="meta")]),
    lambda r: r.choice([torch.ones(2).as_subclass(Tagged), torch.ones(2).untyped_storage(), torch.__version__]),
    lambda r: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    lambda r: np.zeros(r.randrange(3), r.choice(_NUMPY_CODES)),
    lambda r: np.zeros(1, r.choice(_NUMPY_CODES))[0],
    lambda r: r.choice([np.dtype("f4"), np.float32, np.random.RandomState(0), np.random.default_rng(0)]),
    lambda r: r.choice([datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, tzinfo=datetime.timezone.utc)]),
    lambda r: r.choice([decimal.Decimal(1), fractions.Fraction(1, 3), uuid.UUID(int=1), re.compile("a")]),
    lambda r: r.choice([pathlib.Path("a/b"), pathlib.PurePosixPath("a"), array.array("f", [1]), io.BytesIO(b"a")]),
    lambda r: r.choice([ValueError("x"), KeyError, random.Random(0), Colour.RED, Mode.FAST, helper, Settings]),
    lambda r: r.choice([torch.relu, torch.nn.functional.relu, torch.nn.functional.gelu, torch.nn.ReLU]),
    lambda r: r.choice([Net, torch.nn.Tanh, torch.Generator, Net().state_dict])(),
]
HOLDERS = [
    lambda items: items,
    tuple,
    lambda items: dict(enumerate(items)),
    lambda items: collections.OrderedDict(enumerate(items)),
]
ODD_HOLDERS = [
    lambda items: collections.defaultdict(list, enumerate(items)),
    lambda items: Table(enumerate(items)),
    lambda items: OrderedTable(enumerate(items)),
    lambda items: with_attribute(Table(), items),
    lambda items: with_attribute(collections.OrderedDict(), items),
    lambda items: with_attribute(torch.ones(1), items),
    lambda items: with_attribute(torch.nn.Parameter(torch.ones(1)), items),
    lambda items: np.array([None, dict(enumerate(items))]),
    lambda items: argparse.Namespace(items=items),
    lambda items: types.SimpleNamespace(items=items),
    lambda items: functools.partial(helper, *items),
    lambda items: Pair(items, None),
    lambda items: Settings(items).method,
    lambda items: cycle_through(list, items),
    lambda items: cycle_through(tuple, items),
    *(collections.deque, Queue, Row, Settings, Settings.Inner, Slotted, Stateful),
]


def random_tree(rng, depth=3):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(PLAIN if rng.random() < 0.5 else LEAVES)(rng)
    items = [random_tree(rng, depth - 1) for _ in range(rng.randrange(4))]
    items += items[: rng.randrange(2)]  # Shared, so that the memo is used.
    return rng.choice(HOLDERS if rng.random() < 0.65 else ODD_HOLDERS)(items)


def save_random(seed, path):
    """Save a tree with real torch, drawing again if torch.save or an unrestricted load cannot handle it."""
    rng = random.Random(seed)
    while True:
        options = {
            "pickle_protocol": rng.choice([1, 2, 2, 2, 2, 2, 2, 3, 3, 4, 5]),
            "_use_new_zipfile_serialization": rng.random() < 0.8,
        }
        tree = random_tree(rng)
        try:
            torch.save(tree, path, **options)
            torch.load(path, weights_only=False)
        except Exception:
            continue
        # A legacy file hands a torch.Generator uninitialized memory, so that its load works only by chance.
        if options["_use_new_zipfile_serialization"] or b"Generator" not in path.read_bytes():
            return
