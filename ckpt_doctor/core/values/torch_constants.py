"""The few objects that every torch release makes unasked, and that are harmless to make."""

import re

from ckpt_doctor.core.values.tree import Instance

_LAYOUT = r"torch\.(?:strided|jagged|_mkldnn|sparse_(?:coo|csr|csc|bsr|bsc))"
# Others, such as npu, exist only once a vendor's package is imported.
_DEVICES = ("cpu", "cuda", "meta", "mps", "xpu", "xla", "hpu", "mtia")


def is_torch_constant(made: Instance) -> bool:
    """A device or a layout."""
    match made.name, made.args:
        case "torch.device", [str(kind), *index] if kind in _DEVICES and len(index) < 2:
            return _is_bare(made) and all(type(number) is int and 0 <= number < 128 for number in index)
        case "torch.serialization._get_layout", [str(layout)]:
            return _is_bare(made) and is_layout(layout)
    return False


def is_layout(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(_LAYOUT, name))


def is_counter(made: Instance) -> bool:
    return made.name == "collections.Counter" and _is_bare(made) and [type(arg) for arg in made.args] == [dict]


def _is_bare(made: Instance) -> bool:
    return not (made.kwargs or made.items or made.elements) and made.state is None
