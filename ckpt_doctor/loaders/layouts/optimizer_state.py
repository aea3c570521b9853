"""Which files and values are an optimizer's state."""

from collections.abc import Iterable, Iterator

from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.values.tree import Instance, Value
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.registry import layout_of
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.flattening import is_optimizer, named_children

_OPTIMIZER_KEY = regex(r"(?:\w*_)?(?:opt|optim|optimi[sz]ers?)(?:_.*|[A-Z]|[0-9]+)?")
_DEEPEST = 3


def is_optimizer_file(file: File) -> bool:
    """Whether its name, or for a distributed checkpoint its folder's, says that it holds an optimizer's state."""
    *above, name = file.path.split("/")
    if above and layout_of(name).is_named_by_folder:
        name = above[-1]
    return bool(names.OPTIMIZER_FILE.fullmatch(name))


def optimizers_in(root: Value, depth: int = _DEEPEST) -> Iterator[Value]:
    """The values near the top of a tree that are an optimizer's state. An entry that is None or empty is none."""
    if is_optimizer(root):
        yield root
        return
    if not depth or (type(root) in (list, tuple) and set(map(type, root)) <= {int, float}):  # Such as a random state.
        return
    for name, child in named_children(root):
        if not isinstance(child, (dict, list, tuple, Instance)):
            continue
        if (
            _OPTIMIZER_KEY.fullmatch(name)
            and isinstance(child, (dict, list, tuple))
            and any(each is not None for _, each in named_children(child))
        ):
            yield child
        else:
            yield from optimizers_in(child, depth - 1)


def has_optimizer_state(files: Iterable[File], checkpoints: Iterable[Checkpoint]) -> bool:
    """Whether a save holds any, in a file of its own or beside the weights."""
    files = list(files)
    if any(map(is_optimizer_file, files)):
        return True
    roots = [
        *(checkpoint.state for checkpoint in checkpoints),
        *(file.root for file in files if file.format != FileFormat.TRAINER_STATE),
    ]
    return any(True for root in roots for _ in optimizers_in(root))


def empty_optimizer_entry(root: Value) -> str | None:
    """The key under which a tree has None where its optimizer would be."""
    return next(
        (name for name, child in named_children(root) if child is None and _OPTIMIZER_KEY.fullmatch(name)), None
    )
