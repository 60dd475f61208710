"""torch's forms of the collectives, which take lists of tensors, in terms of ours."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._collectives import Collectives, Op
from .._errors import InvalidError
from ._batches import DEPTH

OPS: dict[str, Op] = {"SUM": "sum", "AVG": "avg", "MIN": "min", "MAX": "max", "PRODUCT": "product"}
#: What complex numbers are made of.
PARTS = {torch.complex32: "float16", torch.complex64: "float32", torch.complex128: "float64"}


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"the warpwire backend does not have {what}")


def op_of(options: Any) -> Op:
    name = "SUM" if options is None else options.reduceOp.op.name
    if name not in OPS:
        raise unsupported(f"ReduceOp.{name}")
    return OPS[name]


def reduced_as(op: Op, tensor: Tensor) -> str | None:
    """Returns the type in which the kernels apply `op` to booleans or complex numbers."""
    if tensor.dtype == torch.bool and op != "avg":
        return "uint8"
    return PARTS.get(tensor.dtype) if op in ("sum", "avg") else None


def with_original_dtype(tensor: Tensor) -> Tensor:
    """Undoes `dist.broadcast`'s view of FP8 as bytes, from the arguments up the stack."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(DEPTH if tensor.dtype == torch.uint8 else 0):
        if frame is None:
            break
        if frame.f_code is dist.broadcast.__code__:
            given = (*frame.f_locals.get("args", ()), *frame.f_locals.get("kwargs", {}).values())
            for one in given:
                if type(one) in (Tensor, torch.nn.Parameter) and one.is_set_to(tensor):
                    return tensor.view(one.dtype)
            break
        frame = frame.f_back
    return tensor


def check_list(name: str, tensors: Sequence[Tensor], like: Tensor, ranks: int) -> list[int]:
    """Checks that a list has a tensor like `like` for each rank, and returns their sizes."""
    if len(tensors) != ranks:
        raise InvalidError(f"{name} has {len(tensors)} tensors, and the group has {ranks} ranks")
    for index, tensor in enumerate(tensors):
        if (tensor.dtype, tensor.device) != (like.dtype, like.device):
            raise InvalidError(
                f"{name}[{index}] is {tensor.dtype} on {tensor.device}, "
                f"and should be {like.dtype} on {like.device}"
            )
    return [tensor.numel() for tensor in tensors]


def check_size(name: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise InvalidError(f"{name} has {found} elements, and should have {wanted}")


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def split_into(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([one.numel() for one in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def all_reduce(coll: Collectives, tensor: Tensor, op: Op) -> None:
    coll._run("all_reduce", tensor, tensor, None, op, 0, reduced_as(op, tensor))


def reduce(coll: Collectives, output: Tensor, input: Tensor, op: Op, root: int) -> None:
    coll._run("reduce", output, input, None, op, root, reduced_as(op, input))


def reduce_scatter_tensor(coll: Collectives, output: Tensor, input: Tensor, op: Op) -> None:
    coll._run("reduce_scatter", output, input, None, op, 0, reduced_as(op, input))


def all_gather(coll: Collectives, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    me, sizes = coll._comm.rank, check_list("tensor_list", outputs, tensor, coll._comm.size)
    check_size(f"tensor_list[{me}]", sizes[me], tensor.numel())
    if len(set(sizes)) == 1:
        flat = tensor.new_empty(sum(sizes))
        coll.all_gather(flat, tensor)
        split_into(flat, outputs)
        return
    outputs[me].copy_(tensor.reshape(outputs[me].shape))
    for root, output in enumerate(outputs):
        coll.broadcast(output, root)


def reduce_scatter(coll: Collectives, output: Tensor, inputs: Sequence[Tensor], op: Op) -> None:
    me, sizes = coll._comm.rank, check_list("input_list", inputs, output, coll._comm.size)
    check_size(f"input_list[{me}]", sizes[me], output.numel())
    if len(set(sizes)) == 1:
        reduce_scatter_tensor(coll, output, concatenated(inputs), op)
        return
    for root, input in enumerate(inputs):
        reduce(coll, output, input, op, root)


def gather(coll: Collectives, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    if root != coll._comm.rank:
        coll.gather(None, tensor, root)
        return
    for index, size in enumerate(check_list("gather_list", outputs, tensor, coll._comm.size)):
        check_size(f"gather_list[{index}]", size, tensor.numel())
    flat = tensor.new_empty(len(outputs) * tensor.numel())
    coll.gather(flat, tensor, root)
    split_into(flat, outputs)


def scatter(coll: Collectives, tensor: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    if root != coll._comm.rank:
        coll.scatter(tensor, None, root)
        return
    for index, size in enumerate(check_list("scatter_list", inputs, tensor, coll._comm.size)):
        check_size(f"scatter_list[{index}]", size, tensor.numel())
    coll.scatter(tensor, concatenated(inputs), root)


def all_to_all(coll: Collectives, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    like, ranks = [*inputs, *outputs][0], coll._comm.size
    recv_sizes = check_list("output_tensor_list", outputs, like, ranks)
    send_sizes = check_list("input_tensor_list", inputs, like, ranks)
    flat = like.new_empty(sum(recv_sizes))
    coll.all_to_all(flat, concatenated(inputs), recv_sizes, send_sizes)
    split_into(flat, outputs)


def all_to_all_single(
    coll: Collectives,
    output: Tensor,
    input: Tensor,
    recv_sizes: Sequence[int],
    send_sizes: Sequence[int],
) -> None:
    # One rank may give no splits where another gives equal ones, so all use the general form.
    ranks = coll._comm.size
    even = [len(input) // ranks] * ranks if input.dim() else []
    coll.all_to_all(output, input, recv_sizes or None, send_sizes or even)
