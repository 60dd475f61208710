"""The sum of sparse tensors: every rank gathers all entries, and adds them in rank order."""

import torch
from torch import Tensor

from .._collectives import Collectives
from .._dtypes import name_of
from .._errors import InvalidError, MismatchError
from .._native import Request
from ._operations import Place, Plan
from ._reductions import checked

#: The room for a tensor's type and shape, as text.
FORM_BYTES = 256


def all_reduce(me: Place, tensor: Tensor, kind: str) -> Plan:
    """Plans the reduction of a COO tensor on the CPU."""
    if not tensor.is_cpu:
        raise InvalidError(f"the tensor is sparse and on {tensor.device}, and should be on the CPU")
    if kind != "SUM":
        raise InvalidError(f"the tensor is sparse, which cannot be reduced with ReduceOp.{kind}")
    dtype = name_of(tensor.dtype)
    if checked(kind, dtype).dtype.startswith("float8"):
        raise InvalidError(f"the tensor is sparse and {dtype}, which cannot be reduced")
    form = f"{dtype}{list(tensor.shape)} with {tensor.sparse_dim()} sparse axes"

    def task(coll: Collectives) -> None:
        # The result's indices and values are new tensors, which must be of the same kind.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            mine = tensor.coalesce()
            counts = agreed_counts(coll, me, form, mine._nnz())
            indices = gathered(coll, mine.indices().t(), counts)
            values = gathered(coll, mine.values(), counts)
            parts = [
                torch.sparse_coo_tensor(
                    at.t(), value, tensor.shape, device="cpu", check_invariants=False
                )
                for at, value in zip(indices, values, strict=True)
            ]
            total = parts[0]
            for part in parts[1:]:
                total = (total + part).coalesce()
            tensor.copy_(total.coalesce())

    return Plan(task, [tensor])


def agreed_counts(coll: Collectives, me: Place, form: str, count: int) -> list[int]:
    """Returns how many entries each rank has, if their tensors have the same `form`."""
    text = bytearray(f"{count} {form}".encode().ljust(FORM_BYTES)[:FORM_BYTES])
    table = torch.empty(me.size, FORM_BYTES, dtype=torch.uint8)
    places = (table.data_ptr(), table.nbytes), (table[me.rank].data_ptr(), FORM_BYTES)
    table[me.rank] = torch.frombuffer(text, dtype=torch.uint8)
    stream = coll._comm._streams.current()
    # No dense call has this type, so none can be taken for this one.
    coll._raw.run(stream, Request("all_gather", places, (("uint8", "sparse"), "sum", 0)))
    stream.synchronize()
    rows = [bytes(row).decode().rstrip().split(" ", 1) for row in table.tolist()]
    for rank, (_, theirs) in enumerate(rows):
        if theirs != rows[0][1]:
            raise MismatchError(
                f"ranks disagree on a sparse tensor: rank 0 gave {rows[0][1]}; "
                f"rank {rank} gave {theirs}"
            )
    return [int(count) for count, _ in rows]


def gathered(coll: Collectives, rows: Tensor, counts: list[int]) -> list[Tensor]:
    """Returns every rank's `rows`, of which rank `r` has `counts[r]`."""
    table = rows.new_zeros(len(counts), max(counts), *rows.shape[1:])
    mine = table[coll._comm.rank]
    mine[: len(rows)] = rows
    coll.all_gather(table, mine)
    return [part[:count] for part, count in zip(table, counts, strict=True)]
