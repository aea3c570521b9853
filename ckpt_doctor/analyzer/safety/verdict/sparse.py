"""The one rule that depends on a tensor's values: some releases refuse sparse indices outside the shape."""

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.tensors.recipes import SpecialTensor, Tensor
from ckpt_doctor.core.values.tree import Instance, walk
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.pickles.nodes import Global

SPARSE = Global("torch._utils", "_rebuild_sparse_tensor")


def has_stray_indices(file: File) -> bool:
    """Whether some sparse tensor of the file has an index outside its shape."""
    budget = file.source.size  # Views could have the same bytes read without end.
    special = dict.fromkeys(value for _, value in walk(file.root) if isinstance(value, SpecialTensor))
    for tensor in special:
        indices, bounds = _indices(tensor)
        if indices is None or not 0 < indices.nbytes <= budget:
            continue
        budget -= indices.nbytes
        try:
            if not _lie_within(indices, bounds):
                return True
        except CheckpointError:
            return False  # Damage is for --deep to report.
    return False


def _indices(tensor: SpecialTensor) -> tuple[Tensor | None, tuple[int, ...]]:
    """The indices, and a bound for each of their rows."""
    match tensor.args:
        case [Instance(_, ["torch.sparse_coo"]), [Tensor(shape=[rows, _]) as indices, *_]] if rows <= len(tensor.shape):
            return indices, tensor.shape[:rows]
        case [Instance(_, ["torch.sparse_csr" | "torch.sparse_csc" as layout]), [_, Tensor(shape=[_]) as indices, *_]]:
            if len(tensor.shape) >= 2:
                return indices, (tensor.shape[layout == "torch.sparse_csr"],)
    return None, ()


def _lie_within(indices: Tensor, bounds: tuple[int, ...]) -> bool:
    from ckpt_doctor.core.tensors.reading import bands, read_region

    if indices.dtype.name not in ("int32", "int64"):
        return False
    for region in bands(indices.shape):
        rows = region[0] if len(region) == 2 else range(1)
        for row, values in zip(rows, read_region(indices, region).reshape(len(rows), -1), strict=True):
            if values.min() < 0 or int(values.max()) >= bounds[row]:
                return False
    return True
