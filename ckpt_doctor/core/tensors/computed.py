"""A tensor whose values come from arithmetic. It exists only between a planner's selection and the writers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import Shape, Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Formula(ABC):
    """How values are computed, some rows at a time. It is picklable, so that a cluster can run it."""

    @property
    @abstractmethod
    def inputs(self) -> list[Tensor]:
        """Every tensor that it reads. The stream checks their CRCs."""

    @property
    @abstractmethod
    def row_length(self) -> int:
        """How many neighbouring items are computed together."""

    @abstractmethod
    def blocks(self, rows: range) -> Iterator["NDArray[Any]"]:
        """Give these rows in order, as contiguous arrays of float32 or float64 that have not been rounded."""


@dataclass(frozen=True, eq=False)
class Computed:
    """The values of a formula, in row-major order. The stream rounds them to `dtype`, once."""

    dtype: DType
    shape: Shape
    formula: Formula

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.size
