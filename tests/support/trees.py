"""Live object trees: ones worth saving, and comparing two of them exactly."""

import collections
import struct
import warnings

import numpy as np
import torch
from hypothesis import strategies as st

from tests.support.real_torch import fresh_allowlist


def load_restricted(path, **options):
    with fresh_allowlist():
        return torch.load(path, weights_only=True, **options)


def assert_same_tree(actual, expected):
    """Types, bits, order, and which containers, tensors and storages are shared."""
    assert _describe(actual, {}) == _describe(expected, {})


def _describe(value, seen):
    if isinstance(value, (list, dict, set, torch.Tensor, np.ndarray)):
        if id(value) in seen:
            return "again", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        flags = type(value), value.dtype, value.requires_grad, value.layout, value.device
        return flags, _tensor(value.detach(), seen), [(k, _describe(v, seen)) for k, v in vars(value).items()]
    if isinstance(value, (np.ndarray, np.generic)):
        data = _describe(value.tolist(), seen) if value.dtype == object else value.tobytes()
        return type(value), value.dtype, value.shape, value.flags.f_contiguous, data
    if isinstance(value, dict):
        entries = [*value.items(), *getattr(value, "__dict__", {}).items()]
        return type(value), [(_describe(k, seen), _describe(v, seen)) for k, v in entries]
    if isinstance(value, (list, tuple)):
        return type(value), [_describe(each, seen) for each in value]
    if isinstance(value, (float, complex)):
        return type(value), struct.pack("dd", value.real, value.imag)
    if isinstance(value, torch.storage.TypedStorage):
        return value.dtype, _storage(value._untyped_storage, seen)
    return type(value), value


def _tensor(tensor, seen):
    if tensor.is_nested:
        return [each.tolist() for each in tensor.unbind()]
    if tensor.layout != torch.strided:
        return tensor.to_dense().tolist(), tensor._nnz()
    place = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
    if tensor.is_meta:
        return place
    quantized = tensor.is_quantized and (tensor.qscheme(), tensor.dequantize().tolist())
    return place, quantized, _storage(tensor.untyped_storage(), seen)


def _storage(storage, seen):
    number = seen.setdefault(("storage", storage.data_ptr()), (len(seen), storage))[0] if storage.nbytes() else None
    return number, storage.tolist()


def _views():
    base = torch.arange(24.0).view(4, 6)
    return [base, base, base.T, base[2:], base[:, ::2], base[0].expand(3, 6), base[1, 1], base[:0], torch.empty(0, 3)]


def _dtypes():
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex32"
    names += " complex64 complex128 float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2 bits16"
    return {name: (torch.arange(48) % 2).byte().view(getattr(torch, name))[1:] for name in names.split()}


def _signs():
    z = torch.tensor([1 + 2j, 3 - 4j])
    return [z, z.conj(), z.conj().resolve_conj(), torch._neg_view(z), torch.tensor([1j]).conj().imag]


def _parameters():
    tagged, plain = torch.nn.Parameter(torch.ones(2), requires_grad=False), torch.ones(2, requires_grad=True)
    tagged.ds_id, plain.notes = 4, {"scale": torch.tensor(2.0)}
    return [torch.nn.Parameter(torch.ones(3)), tagged, tagged.data, plain, torch.nn.Parameter(torch.eye(2).to_sparse())]


def _quantized():
    values, scales, zeros = torch.arange(6.0).view(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([1, 2])
    by_tensor = [torch.quantize_per_tensor(values, 0.1, 3, dtype) for dtype in (torch.qint8, torch.qint32)]
    return [*by_tensor, torch.quantize_per_channel(values, scales, zeros, 0, torch.quint8)]


def _cycles():
    ring, shared = [], {"a": torch.ones(1)}
    ring.append({"ring": ring, "pair": (ring, 1)})
    return [ring, shared, shared]


def _storages():
    tensor = torch.arange(4.0)
    return [tensor[1:], tensor.storage()]


_TORCH_TREES = {
    "views": _views,
    "dtypes": _dtypes,
    "signs": _signs,
    "parameters": _parameters,
    "sparse": lambda: [torch.eye(4).to_sparse(), torch.eye(4).to_sparse_csr(), torch.eye(4).to_sparse_bsc((2, 2))],
    "quantized": _quantized,
    "meta": lambda: torch.nn.Linear(2, 3, device="meta", dtype=torch.bfloat16).state_dict(keep_vars=True),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.arange(3.0)]),
    "storages": _storages,
    "constants": lambda: [torch.bfloat16, torch.device("cuda", 1), torch.sparse_coo, {torch.device("cpu"): 1}],
    "cycles": _cycles,
    "counter": lambda: collections.Counter({3: 1, (4, "a"): 2}),
    "state_dict": lambda: torch.nn.BatchNorm1d(3).state_dict(),
}
TORCH_TREES = list(_TORCH_TREES)


def torch_tree(name):
    """One of the trees that torch itself loads with no allowlist."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _TORCH_TREES[name]()


_TEXT = st.text(st.characters(exclude_categories=()), max_size=5) | st.just("\ud83d\ude00") | st.just("long " * 60)
_ATOMS = st.none() | st.booleans() | st.integers() | st.integers(-(2**2039), 2**2039 - 1) | _TEXT | st.binary()
_KEYS = _ATOMS | st.tuples(_ATOMS, _ATOMS) | st.floats(allow_nan=False)
PLAIN_TREES = st.recursive(
    _ATOMS | st.floats() | st.complex_numbers() | st.binary().map(bytearray) | st.sets(_KEYS, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=5)
        | st.lists(inner, max_size=5).map(tuple)
        | inner.map(lambda value: [value, value])
        | st.dictionaries(_KEYS, inner, max_size=4)
        | st.dictionaries(_KEYS, inner, max_size=4).map(collections.OrderedDict)
    ),
    max_leaves=20,
)
