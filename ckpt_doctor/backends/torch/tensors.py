"""Real torch tensors from recipes."""

from collections.abc import Hashable
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.reading import CheckedReader
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, SpecialTensor, Tensor, row_major
from ckpt_doctor.core.tensors.views import buffer_of, view_of

# By kind, and not by the name in the file: a file never chooses what is called.
REBUILT_BY = {
    "sparse": "_rebuild_sparse_tensor",
    "quantized": "_rebuild_qtensor",
    "meta": "_rebuild_meta_tensor_no_storage",
    "nested": "_rebuild_nested_tensor",
}


def import_torch(path: str) -> Any:
    try:
        import torch
    except ImportError as failure:
        help = "install torch, or read the weights as numpy arrays with open_checkpoint(path)"
        raise refusal(Code.MISSING_PACKAGE, path, f"torch tensors need torch: {failure}", help) from failure
    return torch


class TorchTensors:
    """Makes tensors on the CPU. torch's own errors are left to the caller."""

    def __init__(self, reader: CheckedReader, path: str) -> None:
        self.torch, self._reader, self._path = import_torch(path), reader, path
        self._storages: dict[Hashable, tuple[Any, Tensor]] = {}

    def alone(self, tensor: Tensor) -> Any:
        """A contiguous copy of the values."""
        return self._empty(tensor.dtype).set_(self._read(tensor), 0, tensor.shape, row_major(tensor.shape))

    def view(self, tensor: Tensor) -> Any:
        """Make a tensor as it was saved: on one storage with the other views of it."""
        view = view_of(tensor)
        made = self._empty(tensor.dtype).set_(self._shared(view.buffer), view.offset, tensor.shape, view.strides)
        made = made.conj() if view.conj else made
        return self._flagged(self.torch._neg_view(made) if view.neg else made, tensor)

    def storage(self, raw: RawStorage) -> Any:
        held, dtype = self._shared(buffer_of(raw)), self._dtype(raw.dtype)
        return self.torch.storage.TypedStorage(wrap_storage=held, dtype=dtype, _internal=True)

    def special(self, tensor: SpecialTensor, args: list[Any]) -> Any:
        self._dtype(tensor.dtype)
        made = getattr(self.torch._utils, REBUILT_BY[tensor.kind])(*args)
        # An index out of range would make later operations read foreign memory.
        with self.torch.sparse.check_sparse_tensor_invariants():
            self.torch._utils._validate_loaded_sparse_tensors()
        return self._flagged(made, tensor)

    def _flagged(self, made: Any, tensor: AnyTensor) -> Any:
        if tensor.is_parameter:
            return self.torch.nn.Parameter(made, tensor.requires_grad)
        return made.requires_grad_() if tensor.requires_grad else made

    def _shared(self, buffer: Tensor) -> Any:
        if buffer.identity not in self._storages:
            self._storages[buffer.identity] = self._read(buffer), buffer
        return self._storages[buffer.identity][0]

    def _read(self, tensor: Tensor) -> Any:
        if not tensor.nbytes:
            return self.torch.UntypedStorage(0)
        return self.torch.from_numpy(self._reader.array(tensor).reshape(-1).view("u1")).untyped_storage()

    def _empty(self, dtype: DType) -> Any:
        return self.torch.empty(0, dtype=self._dtype(dtype), device="cpu")

    def _dtype(self, dtype: DType) -> Any:
        if not hasattr(self.torch, dtype.name):
            message = f"it holds a tensor of dtype {dtype}, which torch {self.torch.__version__} does not have"
            raise refusal(Code.UNSUPPORTED_TENSOR, self._path, message, "upgrade torch")
        return getattr(self.torch, dtype.name)
