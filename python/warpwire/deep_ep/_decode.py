"""The low-latency calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator
from .._errors import InvalidError
from .._moe import Format, Shape, experts_of
from ._queue import Queue

Hook: TypeAlias = Callable[[], None]


class Plan(NamedTuple):
    """All of a call that does not change with its tokens."""

    native: _native.Plan
    #: An empty tensor of each type. Its `new_empty` is the quickest way to allocate.
    element: Tensor
    scale: Tensor | None
    rows: tuple[int, int, int]
    scales: tuple[int, int, int]
    scale_strides: tuple[int, int, int]
    rest_words: int


class Handle:
    """The way back of one dispatch."""

    __slots__ = ("batch", "ids", "memory", "outputs", "owner", "rows")

    def __init__(
        self, owner: Decode, batch: _native.Batch, memory: Tensor, plan: Plan, ids: tuple[int, int]
    ) -> None:
        self.owner, self.batch, self.memory = owner, batch, memory
        #: The shapes of the rows, and of `topk_idx`.
        self.rows, self.ids = plan.rows, ids
        self.outputs: Tensor | None = None


class Decode:
    def __init__(self, comm: Communicator, size: int, masking: bool) -> None:
        self._queue, self._size, self._masking = Queue(comm), size, masking
        self._plans: dict[tuple[int, int, int, int, Format], Plan] = {}
        self._words = torch.empty(0, dtype=torch.int32, device=comm.device)
        self._bf16 = self._words.to(torch.bfloat16)
        #: With masking its size depends on the shape, so the first dispatch makes it.
        self._moe = None if masking else _native.Moe(comm._raw, size, False)
        self._masked_early: list[int] = []

    def _plan(self, shape: Shape, format: Format) -> Plan:
        comm = self._queue.comm
        if self._moe is None:
            comm._agree("low_latency_dispatch", **shape._asdict())
            size = max(self._size, _native.moe_bytes(shape, comm.size, True))
            self._moe = _native.Moe(comm._raw, size, True)
            for rank in self._masked_early:
                self.mask(rank)
        try:
            native = self._moe.plan(shape, format)
        except InvalidError as error:
            raise InvalidError(f"{error} (the window is num_rdma_bytes)") from None
        experts = len(experts_of(shape.experts, comm.rank, comm.size))
        room, scales = comm.size * shape.max_tokens, shape.scales(format)
        element, scale = self._bf16, None
        if format != "bf16":
            element = self._words.new_empty(0, dtype=torch.float8_e4m3fn)
            scale = (
                self._words if format == "fp8-ue8m0" else element.new_empty(0, dtype=torch.float32)
            )
        sizes = (experts, room, shape.hidden), (experts, room, scales), (scales * room, 1, room)
        return Plan(native, element, scale, *sizes, native.parts[2] // 4)

    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        max_tokens: int,
        experts: int,
        totals: Tensor | None,
        format: Format,
        split: bool,
    ) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor, Handle, Hook | None]:
        queue = self._queue
        x = queue.take("x", x, torch.bfloat16, 2)
        topk_idx = queue.take("topk_idx", topk_idx, torch.int64, 2)
        (tokens, hidden), (listed, topk) = x.shape, topk_idx.shape
        if listed != tokens:
            raise InvalidError(f"topk_idx has {listed} tokens, and x has {tokens}")
        if tokens > max_tokens:
            raise InvalidError(
                f"x has {tokens} tokens, and num_max_dispatch_tokens_per_rank is {max_tokens}"
            )
        key = experts, hidden, topk, max_tokens, format
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._plan(Shape(*key[:4]), format)
        local = plan.rows[0]
        if totals is not None:
            name = "cumulative_local_expert_recv_stats"
            if queue.exactly(name, totals, torch.int32, (local,)) is not totals:
                raise InvalidError(f"{name} should be contiguous")

        rows, rest = plan.element.new_empty(plan.rows), self._words.new_empty(plan.rest_words)
        scale = plan.scale
        scales = None if scale is None else scale.new_empty_strided(plan.scales, plan.scale_strides)
        addresses = (
            x.data_ptr(),
            topk_idx.data_ptr(),
            rows.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            rest.data_ptr(),
            0 if totals is None else totals.data_ptr(),
        )
        moe, stream = self._moe, queue.stream()
        assert moe
        batch, sent = moe.dispatch(stream, plan.native, tokens, addresses, split)
        used = x, topk_idx, rows, scales, rest, totals
        queue.finish(stream, used)
        handle = Handle(self, batch, rest, plan, (tokens, topk))
        hook = self._hook(moe, sent, used) if sent else None
        return rows if scales is None else (rows, scales), rest[:local], handle, hook

    def combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: object,
        zero_copy: bool,
        split: bool,
        out: Tensor | None,
    ) -> tuple[Tensor, Hook | None]:
        queue, handle = self._queue, self._own(handle)
        if zero_copy:
            if handle.outputs is None:
                raise InvalidError("zero_copy needs get_next_low_latency_combine_buffer(handle)")
            x = handle.outputs
        x = queue.exactly("x", x, torch.bfloat16, handle.rows)
        queue.exactly("topk_idx", topk_idx, torch.int64, handle.ids)
        topk_weights = queue.exactly("topk_weights", topk_weights, torch.float32, handle.ids)
        shape = handle.ids[0], handle.rows[2]
        y = (
            self._bf16.new_empty(shape)
            if out is None
            else queue.exactly("out", out, torch.bfloat16, shape)
        )

        moe, stream = self._moe, queue.stream()
        assert moe
        addresses = x.data_ptr(), topk_weights.data_ptr(), y.data_ptr()
        sent = moe.combine(stream, handle.batch, addresses, split)
        used = x, topk_weights, y, handle.memory
        queue.finish(stream, used)
        hook = self._hook(moe, sent, used) if sent else None
        if out is None or y is out:
            return y, hook

        def receive_and_copy() -> None:
            if hook:
                hook()
            out.detach().copy_(y)

        if hook:
            return out, receive_and_copy
        receive_and_copy()
        return out, None

    def _hook(self, moe: _native.Moe, sent: _native.Sent, used: object) -> Hook:
        def hook() -> None:
            stream = self._queue.stream()
            moe.receive(stream, sent)
            self._queue.finish(stream, used)

        return hook

    def outputs(self, handle: object) -> Tensor:
        handle = self._own(handle)
        if handle.outputs is None:
            handle.outputs = self._bf16.new_empty(handle.rows)
        return handle.outputs

    def _own(self, handle: object) -> Handle:
        if not isinstance(handle, Handle) or handle.owner is not self:
            raise InvalidError("handle is not from this Buffer's low_latency_dispatch")
        return handle

    def mask(self, rank: int) -> None:
        comm = self._queue.comm
        if not self._masking:
            raise InvalidError("masking needs a Buffer with enable_shrink=True")
        if rank == comm.rank or not 0 <= rank < comm.size:
            raise InvalidError(f"rank_to_mask is {rank}, and should be one of the other ranks")
        if self._moe is None:
            self._masked_early.append(rank)
            return
        stream = self._queue.stream()
        self._moe.mask(stream, rank)
        self._queue.finish(stream)

    def masked(self) -> Tensor:
        """[ranks]: 1 for each that is masked."""
        flags = self._words.new_zeros(self._queue.comm.size)
        if self._moe is None:
            flags[self._masked_early] = 1
        elif self._masking:
            stream = self._queue.stream()
            self._moe.copy_mask(stream, flags.data_ptr())
            self._queue.finish(stream, flags)
        return (flags != 0).int()
