"""Reading a checkpoint into memory, running nothing from it."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.backends.torch.objects import live
from ckpt_doctor.backends.torch.tensors import REBUILT_BY, TorchTensors, import_torch
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import misuse, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.spool import release_spools
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.tensors.reading import CheckedReader
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.loaders.contents import contents
from ckpt_doctor.loaders.discovery.survey import PathLike, survey
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice


def load(path: PathLike, *, limits: Mapping[str, int] | None = None) -> Any:
    """All that a file holds, as `torch.load(path, map_location="cpu")` would give it, with the CRCs checked.

    An object of any other class than torch's, numpy's and Python's plain data becomes an inert stand-in with the
    same attributes. A folder gives a dict by relative file name, in which Hub shards are joined into one entry.
    The output of `convert --with-state` gives the original files so, or the tree itself if there was only one.

        state = ckpt_doctor.load("checkpoint-500")
        optimizer.load_state_dict(state["optimizer.pt"])
    """
    with applying(limits):
        found = survey(os.fspath(path))
        return live(contents(found, FileCache()), CheckedReader(), found.path)


def open_checkpoint(
    path: PathLike,
    *,
    framework: str = "numpy",
    key: str | None = None,
    tag: str | None = None,
    weights: str = "auto",
    limits: Mapping[str, int] | None = None,
) -> "OpenCheckpoint":
    """A checkpoint's weights, as a mapping that reads and merges a tensor when it is asked for.

    The names are the live model's. So a PEFT run gives all that it saved, where `convert` writes only the adapter,
    under the names of an adapter file.

    `framework` is "numpy", which needs no torch, or "torch". `key`, `tag` and `weights` are as for `convert`.

        head = ckpt_doctor.open_checkpoint("checkpoint-500")["lm_head.weight"]
    """
    if framework not in ("numpy", "torch"):
        raise misuse("framework", f"{framework!r} is no framework", 'give "numpy" or "torch"')
    with applying(limits):
        checkpoint = choose([os.fspath(path)], FileCache(), WeightChoice(key, tag, weights))
        checkpoint.require_weights()
    if framework == "torch":
        import_torch(checkpoint.path)
    return OpenCheckpoint(checkpoint, framework, limits)


class OpenCheckpoint(Mapping[str, Any]):
    """The weights of a checkpoint by name.

    Each lookup reads the files again and returns new memory. No file is held open, so `with` is optional.
    """

    def __init__(self, checkpoint: Checkpoint, framework: str, limits: Mapping[str, int] | None) -> None:
        self._tensors, self._path = checkpoint.weights, checkpoint.path
        self._framework, self._limits = framework, limits
        self._reader = CheckedReader()

    def __getitem__(self, name: str) -> Any:
        tensor = self._tensors[name]
        if not isinstance(tensor, Tensor) and tensor.kind not in REBUILT_BY:
            help = Help("see what it holds", command("show", self._path))
            raise refusal(Code.UNSUPPORTED_TENSOR, self._path, f"{name} is no plain tensor", help)
        with applying(self._limits):
            if self._framework == "numpy":
                return self._as_array(name, tensor)
            if isinstance(tensor, Tensor):
                return TorchTensors(self._reader, self._path).alone(tensor)
            return live(tensor, self._reader, self._path)

    def _as_array(self, name: str, tensor: AnyTensor) -> Any:
        if isinstance(tensor, Tensor) and tensor.dtype.has_numbers:
            return self._reader.array(tensor)
        kind = tensor.dtype if isinstance(tensor, Tensor) else tensor.kind
        message = f"{name} is a {kind} tensor, which numpy cannot hold"
        raise refusal(Code.UNSUPPORTED_TENSOR, self._path, message, 'pass framework="torch"')

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __enter__(self) -> "OpenCheckpoint":
        return self

    def __exit__(self, *_: object) -> None:
        release_spools()
