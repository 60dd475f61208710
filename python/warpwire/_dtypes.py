"""Element types, under the names that NumPy and PyTorch share."""

from typing import NamedTuple

from ._errors import InvalidError


class DType(NamedTuple):
    size: int
    dlpack_code: int
    #: Its letter in the array interfaces, if they have it.
    kind: str | None
    #: What kernels call it.
    rust: str | None


DTYPES = {
    **{f"int{8 * n}": DType(n, 0, "i", f"i{8 * n}") for n in (1, 2, 4, 8)},
    **{f"uint{8 * n}": DType(n, 1, "u", f"u{8 * n}") for n in (1, 2, 4, 8)},
    "float16": DType(2, 2, "f", "F16"),
    "float32": DType(4, 2, "f", "f32"),
    "float64": DType(8, 2, "f", "f64"),
    "bfloat16": DType(2, 4, None, "Bf16"),
    "float8_e4m3fn": DType(1, 10, None, "E4m3"),
    "float8_e5m2": DType(1, 12, None, None),
    "complex64": DType(8, 5, "c", None),
    "complex128": DType(16, 5, "c", None),
    "bool": DType(1, 6, "b", None),
}
#: The types that the collectives' kernels can reduce.
NUMBERS = {name for name, dtype in DTYPES.items() if dtype.kind not in ("b", "c")}
INTEGERS = {name for name, dtype in DTYPES.items() if dtype.kind in ("i", "u")}


def name_of(dtype: object) -> str:
    """Returns the name of a dtype of NumPy, CuPy or PyTorch, or of a scalar type of NumPy."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def lookup(name: str) -> DType:
    if name not in DTYPES:
        raise InvalidError(f"dtype is {name}; it can be {', '.join(DTYPES)}")
    return DTYPES[name]
