"""torch's forms of the collectives in terms of ours.

Each function checks a call's arguments and returns its plan. So whatever it refuses has enqueued
nothing, and has not poisoned the collectives.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .._collectives import NOTHING, Collectives, checked_splits, wire_dtype
from .._dtypes import name_of
from .._errors import InvalidError
from .._native import Request
from ._batches import DEPTH
from ._reductions import Reduction

Tensors: TypeAlias = Sequence[Tensor]

NAMES = {dtype: name_of(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Place(NamedTuple):
    """This rank in its group."""

    rank: int
    size: int


class Plan(NamedTuple):
    """A call that has been checked."""

    #: A `Request` if that is all there is to do.
    task: Callable[[Collectives], None] | Request
    results: Tensors = ()
    inputs: Tensors = ()

    def run(self, coll: Collectives) -> None:
        """Enqueues the call on the current stream. On the CPU it is then over."""
        if not isinstance(self.task, Request):
            self.task(coll)
            return
        coll._raw.run(stream := coll._comm._streams.current({"torch"}), self.task)
        if coll._comm._gpu is None:
            stream.synchronize()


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


def check_like(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.dtype != like.dtype:
        raise InvalidError(f"{name} is {tensor.dtype}, and should be {like.dtype}")


def check_size(name: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise InvalidError(f"{name} has {found} elements, and should have {wanted}")


def check_list(name: str, tensors: Tensors, like: Tensor, ranks: int) -> list[int]:
    """Checks that a list has a tensor of `like`'s type for each rank, and returns their sizes."""
    if len(tensors) != ranks:
        raise InvalidError(f"{name} has {len(tensors)} tensors, and the group has {ranks} ranks")
    for index, tensor in enumerate(tensors):
        check_like(f"{name}[{index}]", tensor, like)
    return [tensor.numel() for tensor in tensors]


def check_even_list(name: str, tensors: Tensors, like: Tensor, ranks: int) -> None:
    for index, size in enumerate(check_list(name, tensors, like, ranks)):
        check_size(f"{name}[{index}]", size, like.numel())


def check_root(me: Place, root: int) -> None:
    if not 0 <= root < me.size:
        raise InvalidError(f"the root is {root}, and the group has {me.size} ranks")


def check_overlap(output: Tensor, input: Tensor, offset: int) -> None:
    """Refuses tensors that overlap, unless the input starts `offset` bytes into the output."""
    to, source = span(output), span(input)
    if to and source and source[0] - to[0] != offset:  # noqa: SIM102
        if max(to[0], source[0]) < min(sum(to), sum(source)):
            raise InvalidError("the output overlaps the input, other than in place")


def check_whole(me: Place, name: str, whole: Tensor, part: Tensor) -> None:
    """Checks that `whole` has a part like `part` for each rank."""
    check_like(name, whole, part)
    check_size(name, whole.numel(), me.size * part.numel())


def span(tensor: Tensor) -> tuple[int, int] | None:
    """Returns the address and size of a tensor's values, if a kernel can use them as they are."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor.data_ptr(), tensor.nbytes
    return None


def concatenated(tensors: Tensors) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def split_into(flat: Tensor, tensors: Tensors) -> None:
    for tensor, part in zip(tensors, flat.split([one.numel() for one in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def single(
    name: str, output: Tensor | None, input: Tensor, how: Reduction | None = None, root: int = 0
) -> Plan:
    """Plans the collective called `name`. There is no `output` where only the root has one."""
    op, taken_for, factor = how or (None, None, None)
    source, dtype = span(input), NAMES[input.dtype]
    to = source if output is input else NOTHING if output is None else span(output)
    result = input if output is None else output
    inputs = [] if input is result else [input]
    if factor is not None and isinstance(factor, Tensor):
        inputs.append(factor)
    elif to and source:
        elements = (taken_for, dtype) if taken_for else wire_dtype(dtype)
        request = Request(name, (to, source), (elements, op or "sum", root), factor)
        return Plan(request, [result], inputs)
    return Plan(
        lambda coll: coll._run(name, output, input, None, op, root, taken_for, factor),
        [result],
        inputs,
    )


def in_turn(plans: Sequence[Plan]) -> Plan:
    if len(plans) == 1:
        return plans[0]

    def task(coll: Collectives) -> None:
        for plan in plans:
            plan.run(coll)

    results = [tensor for plan in plans for tensor in plan.results]
    return Plan(task, results, [tensor for plan in plans for tensor in plan.inputs])


def reduce(me: Place, output: Tensor, input: Tensor, how: Reduction, root: int) -> Plan:
    check_root(me, root)
    return single("reduce", output if root == me.rank else None, input, how, root)


def broadcast(me: Place, tensor: Tensor, root: int) -> Plan:
    check_root(me, root)
    typed = with_original_dtype(tensor)
    if span(typed):
        return single("broadcast", typed, typed, None, root)._replace(results=[tensor])
    return Plan(lambda coll: coll.broadcast(typed, root), [tensor])


def all_gather_tensor(me: Place, output: Tensor, input: Tensor) -> Plan:
    check_whole(me, "the output", output, input)
    check_overlap(output, input, me.rank * input.nbytes)
    return single("all_gather", output, input)


def gather_tensor(me: Place, output: Tensor, input: Tensor, root: int) -> Plan:
    check_root(me, root)
    if root != me.rank:
        return single("gather", None, input, None, root)
    check_whole(me, "the output", output, input)
    check_overlap(output, input, me.rank * input.nbytes)
    return single("gather", output, input, None, root)


def reduce_scatter_tensor(me: Place, output: Tensor, input: Tensor, how: Reduction) -> Plan:
    check_whole(me, "the input", input, output)
    check_overlap(output, input, -me.rank * output.nbytes)
    return single("reduce_scatter", output, input, how)


def all_gather(me: Place, outputs: Tensors, tensor: Tensor) -> Plan:
    sizes = check_list("tensor_list", outputs, tensor, me.size)
    check_size(f"tensor_list[{me.rank}]", sizes[me.rank], tensor.numel())

    def even(coll: Collectives) -> None:
        flat = tensor.new_empty(sum(sizes))
        coll.all_gather(flat, tensor)
        split_into(flat, outputs)

    def uneven(coll: Collectives) -> None:
        outputs[me.rank].copy_(tensor.reshape(outputs[me.rank].shape))
        for root, output in enumerate(outputs):
            coll.broadcast(output, root)

    return Plan(even if len(set(sizes)) == 1 else uneven, outputs, [tensor])


def all_gather_coalesced(me: Place, outputs: Sequence[Tensors], inputs: Tensors) -> Plan:
    """Plans the gathering of rank `r`'s `inputs` into `outputs[r]`."""
    if [len(one) for one in outputs] != [len(inputs)] * me.size:
        raise InvalidError(
            f"output_tensor_lists should have a list of {len(inputs)} tensors for each of "
            f"{me.size} ranks"
        )
    columns = zip(zip(*outputs, strict=True), inputs, strict=True)
    plan = in_turn([all_gather(me, column, input) for column, input in columns])
    return plan._replace(results=[tensor for row in outputs for tensor in row])


def reduce_scatter(me: Place, output: Tensor, inputs: Tensors, how: Reduction) -> Plan:
    sizes = check_list("input_list", inputs, output, me.size)
    check_size(f"input_list[{me.rank}]", sizes[me.rank], output.numel())
    used = [*inputs, how.factor] if isinstance(how.factor, Tensor) else inputs
    if len(set(sizes)) > 1:
        check_overlap(output, inputs[me.rank], 0)
        plans = [reduce(me, output, input, how, root) for root, input in enumerate(inputs)]
        return Plan(in_turn(plans).task, [output], used)

    def task(coll: Collectives) -> None:
        single("reduce_scatter", output, concatenated(inputs), how).run(coll)

    return Plan(task, [output], used)


def gather(me: Place, outputs: Tensors, tensor: Tensor, root: int) -> Plan:
    check_root(me, root)
    if root != me.rank:
        return single("gather", None, tensor, None, root)._replace(results=[], inputs=[tensor])
    check_even_list("gather_list", outputs, tensor, me.size)

    def task(coll: Collectives) -> None:
        flat = tensor.new_empty(me.size * tensor.numel())
        coll.gather(flat, tensor, root)
        split_into(flat, outputs)

    return Plan(task, outputs, [tensor])


def scatter(me: Place, tensor: Tensor, inputs: Tensors, root: int) -> Plan:
    check_root(me, root)
    if root != me.rank:
        return Plan(lambda coll: coll.scatter(tensor, None, root), [tensor])
    check_even_list("scatter_list", inputs, tensor, me.size)
    return Plan(lambda coll: coll.scatter(tensor, concatenated(inputs), root), [tensor], inputs)


def all_to_all(me: Place, outputs: Tensors, inputs: Tensors) -> Plan:
    if not inputs:
        raise InvalidError(f"input_tensor_list is empty, and the group has {me.size} ranks")
    recv_sizes = check_list("output_tensor_list", outputs, inputs[0], me.size)
    send_sizes = check_list("input_tensor_list", inputs, inputs[0], me.size)
    check_size(f"output_tensor_list[{me.rank}]", recv_sizes[me.rank], send_sizes[me.rank])

    def task(coll: Collectives) -> None:
        flat = inputs[0].new_empty(sum(recv_sizes))
        coll.all_to_all(flat, concatenated(inputs), recv_sizes, send_sizes)
        split_into(flat, outputs)

    return Plan(task, outputs, inputs)


def all_to_all_single(
    me: Place, output: Tensor, input: Tensor, recv_rows: Sequence[int], send_rows: Sequence[int]
) -> Plan:
    check_like("the output", output, input)
    coming = checked_splits("output", list(recv_rows) or None, output.shape, me.size)
    going = checked_splits("input", list(send_rows) or None, input.shape, me.size)
    recv_sizes = [rows * output.shape[1:].numel() for rows in coming]
    send_sizes = [rows * input.shape[1:].numel() for rows in going]
    check_size("this rank's own part of the output", recv_sizes[me.rank], send_sizes[me.rank])
    check_overlap(output, input, 0 if recv_sizes == send_sizes else sys.maxsize)
    # One rank may give no splits where another gives equal ones, so all use the general form.
    return Plan(lambda coll: coll.all_to_all(output, input, coming, going), [output], [input])
