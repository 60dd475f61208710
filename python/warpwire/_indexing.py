"""NumPy's basic indexing, as far as it gives contiguous elements."""

import math
import operator
from types import EllipsisType
from typing import NamedTuple, SupportsIndex

from ._errors import InvalidError

Part = SupportsIndex | slice | EllipsisType
Index = Part | tuple[Part, ...]


class Selection(NamedTuple):
    #: Its first element, and its extents.
    start: int
    shape: tuple[int, ...]
    #: The indices that it takes of the array's first axis.
    rows: range


def select(shape: tuple[int, ...], index: Index) -> Selection:
    """Returns what `index` takes of a contiguous array. A single element has the shape `(1,)`."""
    parts = list(index) if isinstance(index, tuple) else [index]
    gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    del parts[gap : gap + 1]
    if len(parts) > len(shape):
        raise IndexError(f"there are {len(parts)} indices, and {len(shape)} axes")
    parts[gap:gap] = [slice(None)] * (len(shape) - len(parts))
    runs = [run_of(part, extent) for part, extent in zip(parts, shape, strict=True)]
    start, count = 0, math.prod(map(len, runs))
    last = 0
    for run, extent in zip(runs, shape, strict=True):
        start, last = start * extent + run.start, last * extent + run.stop - 1
    if count and last - start + 1 != count:
        raise InvalidError(
            f"the index {index} leaves gaps in an array of {list(shape)}; a view must be "
            "contiguous, and put_pages and get_pages move scattered parts"
        )
    kept = [len(run) for run, part in zip(runs, parts, strict=True) if isinstance(part, slice)]
    return Selection(min(start, math.prod(shape)), tuple(kept) or (1,), runs[0])


def run_of(part: Part, extent: int) -> range:
    if isinstance(part, slice):
        run = range(extent)[part]
        if run.step != 1:
            raise InvalidError(f"a slice's step must be 1, not {run.step}")
        return run
    try:
        if isinstance(part, bool | EllipsisType):
            raise TypeError
        at = operator.index(part)
    except TypeError:
        raise InvalidError(
            f"an index has integers, slices and at most one ..., and not {part!r}"
        ) from None
    if not -extent <= at < extent:
        raise IndexError(f"index {at} is out of range for an axis of {extent}")
    return range(at % extent, at % extent + 1)
