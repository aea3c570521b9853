"""What torch's tensor-rebuilding functions would return, given values as arguments."""

from dataclasses import replace

from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.tensors.dtypes import BY_STORAGE_CLASS, DTYPES, UINT8, DType
from ckpt_doctor.core.tensors.recipes import (
    MOST_DIMENSIONS,
    AnyTensor,
    Box,
    RawStorage,
    SpecialTensor,
    Tensor,
    is_shape,
)
from ckpt_doctor.core.values.tree import Array, Instance, Symbol, Value
from ckpt_doctor.pickles.nodes import PLAIN_HOOKS, PLAIN_TENSOR, Call, Global, PersistentId

_REBUILD = "torch._utils._rebuild_"
_PARAMETER = "torch.nn.parameter.Parameter"
_VARIABLE = "torch.autograd.variable.Variable"
_ORIGINS = [(0,) * dimensions for dimensions in range(MOST_DIMENSIONS + 1)]
_SPECIAL_KINDS = {
    "qtensor": "quantized",
    "sparse_tensor": "sparse",
    "sparse_csr_tensor": "sparse",
    "meta_tensor_no_storage": "meta",
    "nested_tensor": "nested",
    "wrapper_subclass": "wrapped",
}


def is_usual(call: Call) -> bool:
    """Whether the call makes a plain dense tensor, which needs no look at anything but its storage."""
    args = call.args
    if not (type(args) is tuple and len(args) == 6 and type(call.callee) is Global and call.callee == PLAIN_TENSOR):
        return False
    hooks = args[5]
    return (
        type(args[0]) is PersistentId
        and not call.is_filled
        and type(hooks) is Call
        and type(hooks.callee) is Global
        and hooks.callee == PLAIN_HOOKS
    )


def storage_dtype(name: str) -> DType | None:
    """The dtype of a storage class such as `torch.cuda.FloatStorage`."""
    module, _, short = name.rpartition(".")
    if short in ("UntypedStorage", "_UntypedStorage") and module in ("torch", "torch.storage"):
        return UINT8
    return BY_STORAGE_CLASS.get(short) if module in ("torch", "torch.cuda") else None


def named_dtype(value: Value) -> DType | None:
    return DTYPES.get(value.name.removeprefix("torch.")) if isinstance(value, Symbol) else None


def view(
    path: str,
    raw: Value,
    offset: Value,
    shape: Value,
    strides: Value,
    requires_grad: Value = False,
    dtype: DType | None = None,
    signs: Value = None,
) -> Tensor:
    """Check the arguments of a dense tensor as a file gives them, and make it."""
    if not (
        isinstance(raw, RawStorage)
        and type(offset) is int
        and 0 <= offset < 1 << 63
        and is_shape(shape)
        and isinstance(strides, (tuple, list))
        and len(shape) == len(strides)
        and all(type(stride) is int and 0 <= stride < 1 << 63 for stride in strides)
    ):
        raise corrupt(path, "a tensor's storage, offset, size or stride is malformed")
    dtype = dtype or raw.dtype
    conj = neg = False
    if isinstance(signs, dict):
        conj, neg = bool(signs.get("conj")), bool(signs.get("neg"))
    shape = tuple(shape)
    skipped = raw.offset * raw.dtype.size // dtype.size
    box = Box(raw.storage, skipped + offset, shape, tuple(strides), _ORIGINS[len(shape)], conj, neg)
    span = box.span
    needed, held = (offset + span) * dtype.size, raw.length * raw.dtype.size
    if span and needed > held:
        message = f"a tensor of shape {list(shape)} needs {needed:,} bytes, but {raw.storage.name} has {held:,}"
        raise corrupt(path, message)
    return Tensor(dtype, shape, (box,), dtype, requires_grad=requires_grad is True)


def rebuilt_value(path: str, made: Instance, is_filled: bool) -> Value:
    """The tensor that a call into torch stands for, or the instance as it is."""
    if is_filled:
        return _filled(path, made)
    function, args = made.name.removeprefix(_REBUILD), made.args
    match function, args:
        case "tensor", [_, _, _, _]:
            return view(path, *args)
        case "tensor_v2", [raw, offset, shape, strides, requires_grad, _, *signs] if len(signs) < 2:
            return view(path, raw, offset, shape, strides, requires_grad, None, *signs)
        case "tensor_v3", [raw, offset, shape, strides, requires_grad, _, dtype, *signs] if len(signs) < 2:
            if known := named_dtype(dtype):
                return view(path, raw, offset, shape, strides, requires_grad, known, *signs)
            return _opaque(made)
        case "tensor" | "tensor_v2" | "tensor_v3", _:
            raise corrupt(path, f"{made.name} is given {len(args)} arguments")
        case "parameter" | "torch.nn.parameter.Parameter", [Tensor() | SpecialTensor() as data, *rest]:
            return replace(data, is_parameter=True, requires_grad=not rest or rest[0] is True)
        case "torch.autograd.variable.Variable", [Tensor() as data]:
            return data
        case "parameter_with_state", [Tensor() | SpecialTensor() as data, requires_grad, _, state]:
            return replace(data, is_parameter=True, requires_grad=requires_grad is True, attributes=state)
        case "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type", _:
            return _subclass(path, made)
        case "device_tensor_from_cpu_tensor" | "device_tensor_from_numpy" | "xla_tensor", [data, dtype, _, grad]:
            tensor = data.as_tensor(path) if isinstance(data, Array) else data
            if isinstance(tensor, Tensor) and (known := named_dtype(dtype)) and _can_cast(tensor.stored, known):
                return replace(tensor, dtype=known, requires_grad=grad is True)
            return _opaque(made)
    if function in _SPECIAL_KINDS:
        dtype, shape = _described(function, args)
        return SpecialTensor(dtype, shape, _SPECIAL_KINDS[function], made.name, args)
    return _opaque(made) if made.name.startswith(_REBUILD) else made


def _can_cast(stored: DType, dtype: DType) -> bool:
    return stored == dtype or all(each.is_float and each.has_numbers for each in (stored, dtype))


def _opaque(made: Instance) -> SpecialTensor:
    return SpecialTensor(UINT8, (0,), "opaque", made.name, made.args)


def _subclass(path: str, made: Instance) -> AnyTensor:
    match made.args:
        case [Symbol(function), Symbol(subclass), tuple(args), state] if "_rebuild_from_type" not in function:
            inner = rebuilt_value(path, Instance(function, args), is_filled=False)
            if isinstance(inner, Instance):
                inner = _opaque(inner)
            if isinstance(inner, (Tensor, SpecialTensor)):
                return replace(inner, subclass=None if subclass == "torch.Tensor" else subclass, attributes=state)
    return _opaque(made)


def _filled(path: str, made: Instance) -> Value:
    """The tensor that a call stands for whose result was then given a state, or the instance as it is."""
    if not (made.items or made.elements) and (tensor := _with_state(path, made)) is not None:
        return tensor
    # SETITEM on a tensor changes its values, so the stored bytes would be the wrong ones.
    if made.name.startswith(("torch._utils.", "torch._tensor.")) or made.name in (_PARAMETER, _VARIABLE):
        return _opaque(made)
    return made


def _with_state(path: str, made: Instance) -> Tensor | None:
    """Do what `Tensor.__setstate__` does with each of the states that torch 0.1 to 0.4 pickled."""
    if made.name not in (_PARAMETER, _VARIABLE):
        match made.args, made.state:
            case [], [RawStorage(), _, _, _] if made.name.endswith("Tensor"):
                return view(path, *made.state)
        return None
    is_parameter = made.name == _PARAMETER
    match made.args, made.state:
        case _, [Tensor() as data, _grad, _hooks, requires_grad, _volatile]:
            return replace(data, is_parameter=is_parameter, requires_grad=requires_grad is True)
        case [Tensor() as data, *_], [requires_grad, _volatile, _hooks]:
            return replace(data, is_parameter=is_parameter, requires_grad=requires_grad is True)
        case [Tensor() as data, *rest], dict() if is_parameter:
            return replace(data, is_parameter=True, requires_grad=not rest or rest[0] is True, attributes=made.state)
    return None


def _described(function: str, args: tuple[Value, ...]) -> tuple[DType, tuple[int, ...]]:
    """Find the dtype and shape of a special tensor among the arguments that rebuild it."""
    dtype, shape = None, None
    match function, args:
        case "qtensor", [RawStorage() as raw, _, shape, *_]:
            dtype = raw.dtype
        case "meta_tensor_no_storage", [named, shape, *_]:
            dtype = named_dtype(named)
        case "wrapper_subclass", [_, named, shape, *_]:
            dtype = named_dtype(named)
        case "nested_tensor", [Tensor() as buffer, *_]:
            dtype, shape = buffer.dtype, buffer.shape
        case _, [_, [Tensor(), Tensor(), Tensor() as values, shape] | [Tensor(), Tensor() as values, shape, *_]]:
            dtype = values.dtype
    return dtype or UINT8, tuple(shape) if shape is not None and is_shape(shape) else (0,)
