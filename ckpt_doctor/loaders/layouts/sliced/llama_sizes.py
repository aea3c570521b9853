"""How many slices one of Meta's Llamas is cut into, which only a shape tells."""

from collections.abc import Mapping

from ckpt_doctor.core.tensors.recipes import AnyTensor
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Value

QUERIES = "layers.0.attention.wq.weight"
_MOST_SLICES = 100  # Their numbers have two digits.


def count_slices(tensors: Mapping[str, AnyTensor], params: Mapping[str, Value] | None = None) -> int | None:
    """The number of slices of which these tensors are one. None if their shapes do not tell.

    The whole matrix of the queries is square, unless `params` gives the heads a size of their own.
    """
    queries = tensors.get(QUERIES)
    if queries is None or len(queries.shape) != 2 or not queries.numel:
        return None
    rows, whole = queries.shape
    heads, head_size = (as_count((params or {}).get(field)) for field in ("n_heads", "head_dim"))
    if heads and head_size:
        whole = heads * head_size
    count, rest = divmod(whole, rows)
    return None if rest or count > _MOST_SLICES else count
