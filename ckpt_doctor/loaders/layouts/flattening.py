"""Gives the tensors in a state dict or a pickled module their dotted names."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.dtypes import UINT8
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, SpecialTensor, Tensor
from ckpt_doctor.core.values.descent import Allowance, Descent, descend
from ckpt_doctor.core.values.tree import Array, Instance, Members, Value, key_text, walk
from ckpt_doctor.loaders.layouts.weights import Weights

_TRAINING_KEY = regex(
    r"(?:.*_)?(?:opt|optim|optimi[sz]ers?|schedulers?|rng|scaler|amp|callbacks|loops|criterion)(?:_.*|[A-Z]|[0-9]+)?"
    r"|hyper_parameters|hparams|random_states?|train_args|args|cfg|config"
)
_GENERATOR_KEY = regex(r"(?:\w*_)?(?:rng|random|generator|seed)(?:_\w*)?")
_GENERATOR_BYTES = (5048, 5056)
_GPU_GENERATOR_BYTES = (16, 816)
_MODEL_KEY = regex(r".*_(?:model|net)")
PARAMETER_NAME = regex(r"(?:^|\.)(?:weight|bias)$")
_SCRIPT_BOOKKEEPING = ("training", "_is_full_backward_hook")


def is_module(value: Value) -> bool:
    return isinstance(value, Instance) and all(
        isinstance(value.fields.get(part), dict) for part in ("_parameters", "_buffers", "_modules")
    )


def is_optimizer(value: Value) -> bool:
    """Whether it is a torch optimizer or its state_dict."""
    if isinstance(value, Instance) and not value.items:
        return "param_groups" in value.fields
    return "param_groups" in (entries_of(value) or {})


def is_training_state(name: str, value: Value) -> bool:
    """Optimizers, schedulers and the like, which hold tensors that are no weights."""
    if is_optimizer(value):
        return True
    if isinstance(value, AnyTensor) or _MODEL_KEY.fullmatch(name):
        return False
    if is_module(value):
        return name == "criterion"
    return bool(_TRAINING_KEY.fullmatch(name))


def entries_of(value: Value) -> dict[Value, Value] | None:
    """The contents of anything that acts as a dict."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Instance):
        if value.name.startswith("__torch__.") and isinstance(value.state, dict):
            return {name: each for name, each in value.state.items() if name not in _SCRIPT_BOOKKEEPING}
        if value.items:
            return value.items
    return None


def named_children(value: Value) -> Iterator[tuple[str, Value]]:
    """What a container or a plain object holds, under the names that a state_dict would give it."""
    if (entries := entries_of(value)) is not None:
        yield from ((key_text(key), child) for key, child in entries.items())
    elif type(value) in (list, tuple):
        yield from ((str(index), child) for index, child in enumerate(value))
    elif isinstance(value, Instance) and not is_module(value):
        yield from ((key_text(key), child) for key, child in value.fields.items())


def holds_tensors(value: Value) -> bool:
    return any(isinstance(each, AnyTensor | RawStorage) for _, each in walk(value))


def flatten(value: Value, path: str, *, skips_training_state: bool = False, takes_arrays: bool = False) -> Weights:
    """The tensors in a state dict or a module, under dotted names. With `takes_arrays`, numpy's count too."""
    flattener = _Flattener(path, skips_training_state, takes_arrays)
    descend(flattener.visit("", value), path)
    trainable = None
    if flattener.met_module or any(tensor.is_parameter for tensor in flattener.tensors.values()):
        trainable = {name for name, tensor in flattener.tensors.items() if tensor.requires_grad}
    return Weights(flattener.tensors, trainable=trainable, left_out=flattener.left_out, remarks=flattener.remarks)


def is_generator_state(name: str, value: Value) -> bool:
    """Whether it is the bytes that `torch.get_rng_state` or a GPU's generator gives."""
    if not isinstance(value, Tensor) or value.dtype != UINT8 or len(value.shape) != 1:
        return False
    is_of_a_gpu = name.startswith("cuda") and value.numel in _GPU_GENERATOR_BYTES
    return is_of_a_gpu or value.numel in _GENERATOR_BYTES or bool(_GENERATOR_KEY.fullmatch(name))


class _Flattener:
    def __init__(self, path: str, skips_training_state: bool, takes_arrays: bool) -> None:
        self.tensors: dict[str, AnyTensor] = {}
        self.left_out: list[str] = []
        self.remarks: list[str] = []
        self.met_module = False
        self._path, self._skips_training_state, self._takes_arrays = path, skips_training_state, takes_arrays
        self._allowance = Allowance(path)
        self._entered: set[int] = set()
        self._without_tensors: set[int] = set()

    def visit(self, name: str, value: Value) -> Descent[None]:
        prefix = f"{name}." if name else ""
        tensors_before, left_before = len(self.tensors), len(self.left_out)
        self._entered.add(id(value))
        for key, child in self._contents(value):
            self._allowance.spend(1 + len(prefix) // 64)
            if isinstance(child, Array) and not child.is_scalar and (self._takes_arrays or PARAMETER_NAME.search(key)):
                child = child.as_tensor(self._path)
            if self._passes_over(value, key, child):
                self.left_out.append(prefix + key)
            elif isinstance(child, AnyTensor):
                self._add(prefix + key, child)
            elif is_module(child) or entries_of(child) is not None or type(child) in (list, tuple):
                yield self.visit(prefix + key, child)
            elif holds_tensors(child):
                held_by = child.name if isinstance(child, Instance) else type(child).__name__
                self._add(prefix + key, SpecialTensor(UINT8, (0,), "opaque", held_by))
            else:
                self._without_tensors.add(id(child))
                self.left_out.append(prefix + key)
        self._entered.discard(id(value))
        if name and len(self.tensors) == tensors_before:
            self._without_tensors.add(id(value))
            self.left_out[left_before:] = [] if is_module(value) else [name]

    def _add(self, name: str, tensor: AnyTensor) -> None:
        if name in self.tensors:
            message = f"two tensors would both be named {name}"
            raise refusal(Code.NAME_CLASH, self._path, message, "choose a subtree with --key")
        self.tensors[name] = tensor

    def _passes_over(self, parent: Value, key: str, child: Value) -> bool:
        if isinstance(child, AnyTensor):
            # A module's own buffers are weights whatever they hold.
            is_loose = self._skips_training_state and type(parent) is dict
            return is_loose and is_generator_state(key, child) and bool(_GENERATOR_KEY.fullmatch(key))
        if not isinstance(child, (dict, list, tuple, Instance, Members)):
            return True
        if id(child) in self._entered or id(child) in self._without_tensors:
            return True
        return self._skips_training_state and not is_module(parent) and is_training_state(key, child)

    def _contents(self, value: Value) -> Iterator[tuple[str, Value]]:
        if not is_module(value):
            yield from named_children(value)
            return
        self.met_module = True
        fields = value.fields
        unsaved = fields.get("_non_persistent_buffers_set")
        hidden = {key_text(name) for name in unsaved.items} if isinstance(unsaved, Members) else set()
        if fields.get("_state_dict_hooks"):
            self.remarks.append(f"{value.name} has state_dict hooks, which were not run")
        for part in ("_parameters", "_buffers", "_modules"):
            for name, child in named_children(fields[part]):
                if child is not None and not (part == "_buffers" and name in hidden):
                    yield name, child
