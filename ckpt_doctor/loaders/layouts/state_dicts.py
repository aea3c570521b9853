"""Finds where in a tree of values the weights are."""

import re
from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.descent import Allowance
from ckpt_doctor.core.values.keys import follow
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Array, Instance, Ordered, Value, walk
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE, starts_like_a_checkpoint
from ckpt_doctor.loaders.layouts.flattening import (
    PARAMETER_NAME,
    entries_of,
    flatten,
    holds_tensors,
    is_generator_state,
    is_module,
    is_training_state,
    named_children,
)
from ckpt_doctor.loaders.layouts.weights import NoWeights, Reason, Weights

_WEIGHTS_KEY = regex(r"(?:.*_)?(?:state_?dict|model|module|net|network|weights|params|ema)(?:_.*)?", re.I)
_METRIC_KEY = regex(r"(?:\A|[._])(?:loss(?:es)?|acc(?:uracy|s)?|metrics?|scores?|history|labels?|classes)_?(?:\Z|[._])")
_USUAL_KEYS = ("model", "module", "state_dict", "model_state_dict")
_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num", "iter")
_DEEPEST_PLACE = 4

_Place = tuple[str, Value]


def find_weights(root: Value, key: str | None, path: str) -> Weights:
    """The weights at a dotted key or, without one, wherever they plainly are. Raises if two get one name."""
    found = _only_set(root, path) if key is None else _at_key(root, key.strip("."), path)
    if found.tensors or found.no_weights:
        return found
    where = f" under {key}" if key else ""
    return replace(found, no_weights=NoWeights.at(path, f"it holds no weights{where}", _look_inside(path)))


def find_step(root: Value) -> int | None:
    """The step that a training loop recorded beside the weights."""
    entries = entries_of(root) or {}
    steps = (as_count(entries.get(name)) for name in _STEP_KEYS)
    return next((step for step in steps if step is not None), None)


def _look_inside(path: str) -> Help:
    return Help("see what it holds, and name the place with --key", command("show", path))


def _looks_like_a_state_dict(value: Value) -> bool:
    if is_module(value) or (isinstance(value, Instance) and value.name.startswith("__torch__.")):
        return True
    names = (name for name, child in named_children(value) if isinstance(child, AnyTensor | Array))
    has_metadata = isinstance(value, Ordered) and isinstance(value.attributes, dict)
    return any(has_metadata or PARAMETER_NAME.search(name) for name in names)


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
    empty = [(name, child) for name, child in named_children(root) if name in _USUAL_KEYS and entries_of(child) == {}]
    return nested or empty[:1] or whole


def _nested_places(value: Value, prefix: str, depth: int, allowance: Allowance) -> list[_Place]:
    found: list[_Place] = []
    for name, child in named_children(value):
        allowance.spend()
        if not isinstance(child, (dict, list, tuple, Instance)) or is_training_state(name, child):
            continue
        is_state_dict = _looks_like_a_state_dict(child)
        inner = [] if is_state_dict or depth == 1 else _nested_places(child, f"{prefix}{name}.", depth - 1, allowance)
        if inner:
            found += inner
        elif (is_state_dict or _WEIGHTS_KEY.fullmatch(name)) and (holds_tensors(child) or _is_dict_of_arrays(child)):
            found.append((prefix + name, child))
    return found


def _is_dict_of_arrays(value: Value) -> bool:
    children = [child for _, child in named_children(value)] if isinstance(value, dict) else []
    return bool(children) and all(isinstance(child, Array) and not child.is_scalar for child in children)


def _only_set(root: Value, path: str) -> Weights:
    """The weights at the one plausible place, or the reason why there is no such place."""
    places = _plausible_places(root, path)
    if not places:
        return Weights()
    if len(places) > 1:
        keys = [place or "." for place, _ in places]
        message = f"it holds {len(places)} sets of weights: {listed(keys, 12)}"
        example = command("convert", path, "--to", "safetensors", "--key", keys[0])
        help = Help("choose one with --key, or all of them with `--key .`, as in", example)
        return Weights(no_weights=NoWeights(Reason.SEVERAL, error(Code.AMBIGUOUS, path, message, help)))
    place, value = places[0]
    beside = follow(root, place, named_children).beside
    found = _weights_at(place, value, beside, path, skips_training_state=not place)
    if not _looks_like_a_state_dict(value) and (reason := _why_no_model(found, root)):
        return Weights(
            left_out=[*found.tensors, *found.left_out], no_weights=NoWeights.at(path, reason, _look_inside(path))
        )
    if strays := [name for name, other in beside if _may_be_weights(name, other)]:
        remark = f"took {place}, and not the tensors in {listed(strays)}; --key chooses another"
        return replace(found, remarks=[*found.remarks, remark])
    return found


def _why_no_model(found: Weights, root: Value) -> str | None:
    """Why tensors that no name marks as weights are something else, such as labels or a generator's state."""
    tensors = found.tensors.values()
    if not tensors:
        return None
    if found.left_out:
        for place, value in walk(root):
            if (
                isinstance(value, (bytes, bytearray))
                and len(value) >= HEAD_SIZE
                and starts_like_a_checkpoint(bytes(value[:HEAD_SIZE]))
            ):
                return f"its model seems to be packed as the bytes of another file, in {place}"
    if not all(_is_incidental(name, tensor) for name, tensor in found.tensors.items()):
        return None
    if any(is_generator_state(name, tensor) for name, tensor in found.tensors.items()):
        return "it holds the state of a random number generator, and no weights"
    # A file of nothing but such tensors is taken as it is: they are all that anyone could want from it.
    if found.left_out and not found.key:
        return f"it holds no weights, only labels, counts or metrics, in {listed(found.tensors)}"
    return None


def _is_incidental(name: str, tensor: AnyTensor) -> bool:
    """Whether the tensor is of a kind that training loops save beside a model: whole numbers, a scalar or a metric."""
    if not isinstance(tensor, Tensor) or tensor.is_parameter:
        return False
    if not (tensor.dtype.is_float or tensor.dtype.is_complex) or not tensor.shape:
        return True
    return len(tensor.shape) == 1 and bool(_METRIC_KEY.search(name))


def _may_be_weights(place: str, value: Value) -> bool:
    """Floats outside the state dict, such as a learned temperature or a head whose names are its own."""
    if is_training_state(place.rpartition(".")[2], value):
        return False
    inside = [value, *(child for _, child in named_children(value))]
    return any(
        isinstance(each, AnyTensor) and each.dtype.is_float and (each.shape or each.is_parameter) for each in inside
    )


def _at_key(root: Value, key: str, path: str) -> Weights:
    place, value, rest, beside = follow(root, key, named_children)
    found = _weights_at(place, value, beside, path, skips_training_state=False)
    return replace(found.under(rest, path), key=key)  # The key may go on into the dotted names of a state dict.


def _weights_at(place: str, value: Value, beside: list[_Place], path: str, *, skips_training_state: bool) -> Weights:
    if isinstance(value, AnyTensor):
        value = {place.rpartition(".")[2] or "tensor": value}
    found = flatten(value, path, skips_training_state=skips_training_state, takes_arrays=not holds_tensors(value))
    return replace(found, key=place, left_out=[*(name for name, _ in beside), *found.left_out])
