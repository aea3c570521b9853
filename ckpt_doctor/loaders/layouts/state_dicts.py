"""Finds the weights in a tree of values, and gives them their state_dict names."""

import re
from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.dtypes import UINT8
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, SpecialTensor, Tensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.descent import Allowance, Descent, descend
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Array, Instance, Members, Ordered, Value, key_text, walk
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_TENSORS = (Tensor, SpecialTensor)
_WEIGHTS_KEY = re.compile(r"(?:.*_)?(?:state_?dict|model|module|net|network|weights|params|ema)(?:_.*)?", re.I)
_TRAINING_KEY = re.compile(
    r"(?:.*_)?(?:opt|optim|optimi[sz]ers?|schedulers?|rng|scaler|amp|callbacks|loops|criterion)(?:_.*|[A-Z]|[0-9]+)?"
    r"|hyper_parameters|hparams|random_states?|train_args|args|cfg|config"
)
_MODEL_KEY = re.compile(r".*_(?:model|net)")
_PARAMETER_NAME = re.compile(r"(?:^|\.)(?:weight|bias)$")
_USUAL_KEYS = ("model", "module", "state_dict", "model_state_dict")
_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num", "iter")
_SCRIPT_BOOKKEEPING = ("training", "_is_full_backward_hook")
_DEEPEST_PLACE = 4

_Place = tuple[str, Value]


def take_weights(checkpoint: Checkpoint, key: str | None) -> None:
    """Fill in the weights, the step and what is left out from `checkpoint.state`, or say why there are none."""
    root = checkpoint.state
    entries = _entries(root) or {}
    steps = (as_count(entries.get(name)) for name in _STEP_KEYS)
    checkpoint.step = next((step for step in steps if step is not None), checkpoint.step)
    try:
        if key is None:
            _take_alone(checkpoint, _plausible_places(root, checkpoint.path))
        else:
            _take_at(checkpoint, key.strip("."))
    except CheckpointError as failure:
        checkpoint.faults.append(failure.finding)
    if not checkpoint.weights and not checkpoint.undecided:
        where = f" under {key}" if key else ""
        help = Help("see what it holds, and name the place with --key", command("show", checkpoint.path))
        checkpoint.undecided = error(Code.NO_WEIGHTS, checkpoint.path, f"it holds no weights{where}", help)


def flattened(state_dict: Value, path: str, left_out: list[str]) -> dict[str, AnyTensor]:
    """The tensors of a value that is known to be a state dict. Its other entries are added to `left_out`."""
    collected = Checkpoint(path, "", "")
    descend(_Flattener(collected, skips_training_state=False, takes_arrays=False).visit("", state_dict), path)
    left_out += collected.left_out
    return collected.weights


def is_module(value: Value) -> bool:
    return isinstance(value, Instance) and all(
        isinstance(value.fields.get(part), dict) for part in ("_parameters", "_buffers", "_modules")
    )


def is_training_state(name: str, value: Value) -> bool:
    """Optimizers, schedulers and the like, which hold tensors that are no weights."""
    entries = _entries(value) or (value.fields if isinstance(value, Instance) else {})
    if "param_groups" in entries:
        return True
    if isinstance(value, _TENSORS) or _MODEL_KEY.fullmatch(name):
        return False
    if is_module(value):
        return name == "criterion"
    return bool(_TRAINING_KEY.fullmatch(name))


def _entries(value: Value) -> dict[Value, Value] | None:
    """The contents of anything that acts as a dict."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Instance):
        if value.name.startswith("__torch__.") and isinstance(value.state, dict):
            return {name: each for name, each in value.state.items() if name not in _SCRIPT_BOOKKEEPING}
        if value.items:
            return value.items
    return None


def _named_children(value: Value) -> Iterator[_Place]:
    if (entries := _entries(value)) is not None:
        yield from ((key_text(key), child) for key, child in entries.items())
    elif type(value) in (list, tuple):
        yield from ((str(index), child) for index, child in enumerate(value))
    elif isinstance(value, Instance) and not is_module(value):
        yield from ((key_text(key), child) for key, child in value.fields.items())


def _looks_like_a_state_dict(value: Value) -> bool:
    if is_module(value) or (isinstance(value, Instance) and value.name.startswith("__torch__.")):
        return True
    names = (name for name, child in _named_children(value) if isinstance(child, (*_TENSORS, Array)))
    has_metadata = isinstance(value, Ordered) and isinstance(value.attributes, dict)
    return any(has_metadata or _PARAMETER_NAME.search(name) for name in names)


def _holds_tensors(value: Value) -> bool:
    return any(isinstance(each, (*_TENSORS, RawStorage)) for _, each in walk(value))


def _plausible_places(root: Value, path: str) -> list[_Place]:
    """State dicts and modules, or tensors under a telling key. Failing those, the whole tree."""
    if is_training_state("", root):
        return []
    whole = [("", root)]
    if is_module(root):
        return whole
    distinct: dict[int, _Place] = {}
    for place, value in _nested_places(root, "", _DEEPEST_PLACE, Allowance(path)):
        distinct.setdefault(id(value), (place, value))
    nested = list(distinct.values())
    if _looks_like_a_state_dict(root):
        # Weights at the top, beside a nested state dict: one model, unless the nested one is called a model.
        is_named = any(_WEIGHTS_KEY.fullmatch(place.partition(".")[0]) for place, _ in nested)
        return whole + nested if is_named else whole
    # FSDP gives all ranks but the first an empty state dict. A loss that is saved beside it is not the model.
    empty = [(name, child) for name, child in _named_children(root) if name in _USUAL_KEYS and _entries(child) == {}]
    return nested or empty[:1] or whole


def _nested_places(value: Value, prefix: str, depth: int, allowance: Allowance) -> list[_Place]:
    found: list[_Place] = []
    for name, child in _named_children(value):
        allowance.spend()
        if not isinstance(child, (dict, list, tuple, Instance)) or is_training_state(name, child):
            continue
        is_state_dict = _looks_like_a_state_dict(child)
        inner = [] if is_state_dict or depth == 1 else _nested_places(child, f"{prefix}{name}.", depth - 1, allowance)
        if inner:
            found += inner
        elif (is_state_dict or _WEIGHTS_KEY.fullmatch(name)) and _holds_tensors(child):
            found.append((prefix + name, child))
    return found


def _take_alone(checkpoint: Checkpoint, places: list[_Place]) -> None:
    if len(places) > 1:
        names = [place or "." for place, _ in places]
        message = f"it holds {len(places)} sets of weights: {listed(names, 12)}"
        cure = command("convert", checkpoint.path, "--to", "safetensors", "--key", names[0])
        help = Help("choose one with --key, or all of them with `--key .`, as in", cure)
        checkpoint.undecided = error(Code.AMBIGUOUS, checkpoint.path, message, help)
    elif places:
        place, value = places[0]
        _flatten(checkpoint, place, value, skips_training_state=not place)
        if strays := [name for name, other in _beside(checkpoint.state, place) if _may_be_weights(name, other)]:
            checkpoint.remarks.append(f"took {place}, and not the tensors in {listed(strays)}; --key chooses another")


def _may_be_weights(place: str, value: Value) -> bool:
    """Floats outside the state dict, such as a learned temperature or a head whose names are its own."""
    if is_training_state(place.rpartition(".")[2], value):
        return False
    inside = [value, *(child for _, child in _named_children(value))]
    return any(
        isinstance(each, _TENSORS) and each.dtype.is_float and (each.shape or each.is_parameter) for each in inside
    )


def _take_at(checkpoint: Checkpoint, key: str) -> None:
    place, value, rest = "", checkpoint.state, key
    while rest:
        inside = [(name, child) for name, child in _named_children(value) if f"{rest}.".startswith(f"{name}.")]
        if not inside:
            break
        name, value = max(inside, key=lambda each: len(each[0]))
        place, rest = f"{place}.{name}".lstrip("."), rest[len(name) + 1 :]
    _flatten(checkpoint, place, value, skips_training_state=False)
    checkpoint.narrow_to(rest)  # The key may go on into the dotted names of a state dict.
    checkpoint.key = key


def _flatten(checkpoint: Checkpoint, place: str, value: Value, *, skips_training_state: bool) -> None:
    checkpoint.key = place
    checkpoint.left_out = [name for name, _ in _beside(checkpoint.state, place)]
    flattener = _Flattener(checkpoint, skips_training_state, takes_arrays=not _holds_tensors(value))
    if isinstance(value, _TENSORS):
        flattener.add(place.rpartition(".")[2] or "tensor", value)
    else:
        descend(flattener.visit("", value), checkpoint.path)
    if flattener.met_module or any(tensor.is_parameter for tensor in checkpoint.weights.values()):
        checkpoint.trainable = {name for name, tensor in checkpoint.weights.items() if tensor.requires_grad}


def _beside(value: Value, place: str) -> Iterator[_Place]:
    """Whatever is passed on the way down to `place`."""
    prefix = ""
    while place:
        following = None
        for name, child in _named_children(value):
            if following is None and f"{place}.".startswith(f"{name}."):
                following = name, child
            else:
                yield prefix + name, child
        if following is None:
            return
        name, value = following
        prefix, place = f"{prefix}{name}.", place[len(name) + 1 :]


class _Flattener:
    def __init__(self, checkpoint: Checkpoint, skips_training_state: bool, takes_arrays: bool) -> None:
        self._checkpoint = checkpoint
        self._skips_training_state, self._takes_arrays = skips_training_state, takes_arrays
        self._allowance = Allowance(checkpoint.path)
        self._entered: set[int] = set()
        self._barren: set[int] = set()
        self.met_module = False

    def add(self, name: str, tensor: AnyTensor) -> None:
        if name in self._checkpoint.weights:
            message = f"two tensors would both be named {name}"
            raise CheckpointError(error(Code.NAME_CLASH, self._checkpoint.path, message, "choose a subtree with --key"))
        self._checkpoint.weights[name] = tensor

    def visit(self, name: str, value: Value) -> Descent[None]:
        checkpoint, prefix = self._checkpoint, f"{name}." if name else ""
        tensors_before, left_before = len(checkpoint.weights), len(checkpoint.left_out)
        self._entered.add(id(value))
        for key, child in self._contents(value):
            self._allowance.spend(1 + len(prefix) // 64)
            if isinstance(child, Array) and not child.is_scalar and (self._takes_arrays or _PARAMETER_NAME.search(key)):
                child = child.as_tensor(checkpoint.path)
            if isinstance(child, _TENSORS):
                self.add(prefix + key, child)
            elif self._passes_over(value, key, child):
                checkpoint.left_out.append(prefix + key)
            elif is_module(child) or _entries(child) is not None or type(child) in (list, tuple):
                yield self.visit(prefix + key, child)
            elif _holds_tensors(child):
                held_by = child.name if isinstance(child, Instance) else type(child).__name__
                self.add(prefix + key, SpecialTensor(UINT8, (0,), "opaque", held_by))
            else:
                self._barren.add(id(child))
                checkpoint.left_out.append(prefix + key)
        self._entered.discard(id(value))
        if name and len(checkpoint.weights) == tensors_before:
            self._barren.add(id(value))
            checkpoint.left_out[left_before:] = [] if is_module(value) else [name]

    def _passes_over(self, parent: Value, key: str, child: Value) -> bool:
        if not isinstance(child, (dict, list, tuple, Instance, Members)):
            return True
        if id(child) in self._entered or id(child) in self._barren:
            return True
        return self._skips_training_state and not is_module(parent) and is_training_state(key, child)

    def _contents(self, value: Value) -> Iterator[_Place]:
        if not is_module(value):
            yield from _named_children(value)
            return
        self.met_module = True
        fields = value.fields
        unsaved = fields.get("_non_persistent_buffers_set")
        hidden = {key_text(name) for name in unsaved.items} if isinstance(unsaved, Members) else set()
        if fields.get("_state_dict_hooks"):
            self._checkpoint.remarks.append(f"{value.name} has state_dict hooks, which were not run")
        for part in ("_parameters", "_buffers", "_modules"):
            for name, child in _named_children(fields[part]):
                if child is not None and not (part == "_buffers" and name in hidden):
                    yield name, child
