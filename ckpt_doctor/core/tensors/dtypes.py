"""torch's dtypes, and what safetensors and numpy call them."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np


class DType(NamedTuple):
    name: str
    size: int
    safetensors: str | None = None
    struct: str | None = None
    storage: str | None = None
    """The X of `torch.XStorage`. Dtypes without one are saved in an untyped storage."""

    def __str__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.name.startswith(("float", "bfloat"))

    @property
    def is_complex(self) -> bool:
        return "complex" in self.name

    @property
    def has_numbers(self) -> bool:
        """Whether numpy, with ml_dtypes, can read one item as one number."""
        return self.name == "complex128" or self.safetensors not in (None, "F4", "F6_E2M3", "F6_E3M2")

    @property
    def opaque(self) -> str:
        """The numpy dtype that items are moved as. numpy copies integers fastest, and no NaN is touched."""
        return f"u{self.size}" if self.size <= 8 else f"V{self.size}"

    @property
    def numpy(self) -> "np.dtype[Any]":
        """Dtypes that numpy cannot compute with travel as opaque items of the same size."""
        import numpy as np

        if not self.has_numbers:
            return np.dtype(f"V{self.size}")
        if self.name.startswith(("bfloat", "float8")):
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar)
        return np.dtype(self.name)


# In the order in which the reference writer lays tensors out: widest first, which keeps each aligned.
_ALL = (
    DType("uint64", 8, "U64", "Q"),
    DType("int64", 8, "I64", "q", "Long"),
    DType("float64", 8, "F64", "d", "Double"),
    DType("complex64", 8, "C64", None, "ComplexFloat"),
    DType("float32", 4, "F32", "f", "Float"),
    DType("uint32", 4, "U32", "I"),
    DType("int32", 4, "I32", "i", "Int"),
    DType("bfloat16", 2, "BF16", None, "BFloat16"),
    DType("float16", 2, "F16", "e", "Half"),
    DType("uint16", 2, "U16", "H"),
    DType("int16", 2, "I16", "h", "Short"),
    DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
    DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
    DType("float8_e8m0fnu", 1, "F8_E8M0"),
    DType("float8_e4m3fn", 1, "F8_E4M3"),
    DType("float8_e5m2", 1, "F8_E5M2"),
    DType("int8", 1, "I8", "b", "Char"),
    DType("uint8", 1, "U8", "B", "Byte"),
    DType("float4_e2m1fn_x2", 1, "F4"),
    DType("bool", 1, "BOOL", "?", "Bool"),
    DType("complex128", 16, storage="ComplexDouble"),
    DType("complex32", 4),
    DType("bcomplex32", 4),
    DType("float8_e5m3fnu", 1),
    DType("qint8", 1, storage="QInt8"),
    DType("quint8", 1, storage="QUInt8"),
    DType("qint32", 4, storage="QInt32"),
    DType("quint4x2", 1, storage="QUInt4x2"),
    DType("quint2x4", 1, storage="QUInt2x4"),
    DType("bits16", 2),
    *(DType(name, 1) for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")),
    *(DType(f"{sign}int{bits}", 1) for sign in ("", "u") for bits in range(1, 8)),
)
DTYPES = {dtype.name: dtype for dtype in _ALL}
BY_SAFETENSORS_CODE = {dtype.safetensors: dtype for dtype in _ALL if dtype.safetensors}
BY_STORAGE_CLASS = {f"{dtype.storage}Storage": dtype for dtype in _ALL if dtype.storage}

FLOAT32, BFLOAT16, FLOAT16, UINT8 = (DTYPES[name] for name in ("float32", "bfloat16", "float16", "uint8"))
FLOAT4_PAIR = DTYPES["float4_e2m1fn_x2"]
