"""The pickled objects that a framework's own loader needs, so that plain data in their place will not do."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, warning
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.tensors.recipes import SpecialTensor, Tensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.torch_constants import is_counter, is_torch_constant
from ckpt_doctor.core.values.tree import Array, Instance, Symbol, Value, walk
from ckpt_doctor.frameworks.loops.lightning import is_saved_by_lightning

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class Need(NamedTuple):
    loader: str
    """Such as "Lightning's load_from_checkpoint"."""
    objects: list[str]
    """The classes or functions that it needs, by name."""

    def unmet(self, path: str, help: Help) -> Finding:
        """The warning for a file that is written with plain data in their place."""
        message = f"{self.loader} may fail on the output, which has plain data in place of {listed(self.objects)}"
        return warning(Code.OBJECT_NEEDED, path, message, help)


def find_need(root: Value) -> Need | None:
    """What the framework that saved a file's tree needs of its objects. It looks only at the few places that count."""
    for loader, find in _LOADERS.items():
        if objects := [name[:200] for name in dict.fromkeys(find(root))]:
            return Need(loader, objects)
    return None


def _lightning(root: Value) -> Iterator[str]:
    """The hyperparameters go to the module's constructor as they are."""
    if not is_saved_by_lightning(root):
        return
    for key in _HYPERPARAMETERS:
        settings = root.get(key)
        if isinstance(settings, Instance) and settings.name.endswith(".AttributeDict"):
            settings = settings.items  # Lightning copies these into a dict of its own.
        for _, value in walk(settings):
            if name := _object_name(value):
                yield name
                break  # The objects inside this one would only lengthen the message.


def _object_name(value: Value) -> str | None:
    if isinstance(value, Instance) and not (is_torch_constant(value) or is_counter(value)):
        return value.name
    if isinstance(value, Symbol) and value.name.rpartition(".")[0] != "torch":  # A dtype stays as it is.
        return value.name
    if isinstance(value, Array) and not value.is_scalar:
        return "numpy.ndarray"
    return None


def _ultralytics(root: Value) -> Iterator[str]:
    """The file holds whole modules, and no config to build them from. YOLOv5's classes lie in `models`."""
    if not isinstance(root, dict):
        return
    for key in ("ema", "model"):
        module = root.get(key)
        if isinstance(module, Instance) and module.name.startswith(("ultralytics.", "models.yolo.")):
            yield module.name


def _fastai(root: Value) -> Iterator[str]:
    if isinstance(root, Instance) and root.name.startswith("fastai."):
        yield root.name


def _torchao(root: Value) -> Iterator[str]:
    """Its quantized weights are tensor subclasses, in a state dict that is the file or one of its entries."""
    if not isinstance(root, dict):
        return
    for mapping in (root, *(value for value in root.values() if isinstance(value, dict))):
        for value in mapping.values():
            if isinstance(value, (Tensor, SpecialTensor)) and value.subclass and value.subclass.startswith("torchao."):
                yield value.subclass


_LOADERS: dict[str, Callable[[Value], Iterator[str]]] = {
    "Lightning's load_from_checkpoint": _lightning,
    "ultralytics' YOLO()": _ultralytics,
    "fastai's load_learner": _fastai,
    "a model quantized by torchao": _torchao,
}
