"""The low-latency calls. A call takes about as long on the host as on the GPU, so they are lean."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator
from .._errors import InvalidError
from .._moe import Format, Shape, experts_of
from ._launcher import KernelLauncher

Hook: TypeAlias = Callable[[], None]
#: A shape, its strides and a type.
Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

BF16, F32, I32, I64 = torch.bfloat16, torch.float32, torch.int32, torch.int64
#: What the code of torch.compile allocates with. It takes a third of the usual time.
FAST_ALLOC: Any = torch._C._dynamo.guards
BLOCK_BYTES, BLOCK_SLOTS = 4 << 20, 64


class SizeHint(int):
    """A `num_rdma_bytes` that also knows the size with `enable_shrink`, which the shape sets."""

    with_masking: int


class HandlePool:
    """Memory for dispatches' handles: the experts' counts, then the routing. No slot is reused.

    Slicing a block in one go takes a fifth of the time of allocating and slicing for each call.
    """

    def __init__(self, size: int, experts: int, device: torch.device) -> None:
        self._words, self._experts, self._device = -(-size // 256) * 64, experts, device
        self._stream: _native.Stream | None = None
        self._ready: list[tuple[Tensor, int]] = []

    def take(self, stream: _native.Stream, capturing: bool) -> tuple[Tensor, int]:
        """Returns a slot's counts, which keep their block alive, and its address."""
        if capturing:
            # A graph's memory must come from the graph's own pool.
            return self._block(1)[0]
        if stream is not self._stream or not self._ready:
            slots = min(max(BLOCK_BYTES // (4 * self._words), 1), BLOCK_SLOTS)
            self._stream, self._ready = stream, self._block(slots)
        return self._ready.pop()

    def _block(self, slots: int) -> list[tuple[Tensor, int]]:
        # Counts may be used outside the mode that their block happened to be made in. To autograd
        # they are no views of it, so that a write to one does not count as a write to all.
        with torch.inference_mode(False), torch._C._AutoDispatchBelowADInplaceOrView():
            block = torch.empty(slots, self._words, dtype=I32, device=self._device)
            addresses = itertools.count(block.data_ptr(), 4 * self._words)
            return list(zip(block[:, : self._experts].unbind(), addresses, strict=False))


class Plan(NamedTuple):
    """All that follows from a call's shapes, once they have been checked."""

    native: _native.Plan
    tokens: int
    rows: Layout
    scales: Layout | None
    pool: HandlePool
    counts: tuple[int]
    ids: tuple[int, int]
    result: Layout
    shape: Shape


class Handle:
    """The routing of one dispatch, which its combine follows back."""

    __slots__ = ("memory", "outputs", "owner", "plan")

    owner: Decode
    plan: Plan
    #: From `HandlePool.take`.
    memory: tuple[Tensor, int]
    outputs: Tensor | None

    def __getitem__(self, index: int) -> Tensor | int:
        """Returns an element of DeepEP's tuple, once the dispatch has been received.

        0 is int32 `[local experts, rows]`: each row's token on its rank. 1 is int64
        `[local experts, ranks]`: in the low halves, the rows from each rank. The high halves are
        -1, since a rank's rows are not adjacent. Then come max tokens, hidden and experts.
        """
        shape, (experts, capacity, _) = self.plan.shape, self.plan.rows[0]
        index = range(5)[operator.index(index)]
        if index > 1:
            return (0, 0, shape.max_tokens, shape.hidden, shape.experts)[index]
        rows, ranks, tokens = self._origins()
        if index == 0:
            table = tokens.new_full((experts * capacity,), -1, dtype=I32)
            return table.index_put_((rows,), tokens.int()).view(experts, capacity)
        size = self.owner._launcher.comm.size
        counts = torch.bincount(rows // capacity * size + ranks, minlength=experts * size)
        return counts.view(experts, size) | -1 << 32

    def _origins(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each valid row's index, rank and token, from the kernels' `Routing`."""
        plan, comm = self.plan, self.owner._launcher.comm
        starts, places = plan.native.routing_parts()
        words = self.memory[0].as_strided((plan.native.rest_bytes() // 4,), (1,))
        returned, returns, selections, own_rows = (words[start // 4 :] for start in starts)
        far = returns[: 4 * int(returned[0])].view(-1, 4).long()
        selected, topk = plan.tokens * plan.shape.topk, plan.shape.topk
        selection, first = selections[: 2 * selected].view(-1, 2).unbind(1)
        at = torch.arange(selected, device=words.device)
        mine = experts_of(plan.shape.experts, comm.rank, comm.size)
        expert = selection & 0xFFFF
        here = (expert >= mine.start) & (expert < mine.stop)
        own = at[(selection != -1) & (first == at % topk) & here]
        return (
            torch.cat([far[:, 0], own_rows[own].long()]),
            torch.cat([far[:, 1], torch.full_like(own, comm.rank)]),
            torch.cat([far[:, 2] // places, own // topk]),
        )


class Decode:
    def __init__(self, comm: Communicator, size: int, masking: bool) -> None:
        if masking:
            # No rank is waited for after this, so the memory must do for any top-k.
            wanted = b"%d" % getattr(size, "with_masking", size)
            size = max(map(int, comm.all_gather(wanted)))
        self._launcher, self._size, self._masking = KernelLauncher(comm), size, masking
        self._device = self._launcher.device
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._empty = (
            FAST_ALLOC._empty_strided_cpu if comm._gpu is None else FAST_ALLOC._empty_strided_cuda
        )
        self._pools: dict[tuple[int, int], HandlePool] = {}
        self._moe: Any = _native.Moe(comm._raw, size, masking)

    def _plan(
        self, x: Tensor, topk_idx: Tensor, max_tokens: int, experts: int, format: Format
    ) -> Plan:
        comm = self._launcher.comm
        tokens, hidden = self._launcher.check("x", x, BF16, 2).shape
        listed, topk = self._launcher.check("topk_idx", topk_idx, I64, 2).shape
        if listed != tokens:
            raise InvalidError(f"topk_idx has {listed} tokens, and x has {tokens}")
        if tokens > max_tokens:
            raise InvalidError(
                f"x has {tokens} tokens, and num_max_dispatch_tokens_per_rank is {max_tokens}"
            )
        shape = Shape(experts, hidden, topk, max_tokens)
        needed = _native.moe_bytes(shape, comm.size, self._masking)
        if self._masking and needed > self._size and not self._plans:
            # A size that was not a `SizeHint` can be too small for masking.
            comm._agree("low_latency_dispatch", **shape._asdict())
            masked = self.absent()
            self._size, self._moe = needed, _native.Moe(comm._raw, needed, True)
            for rank in masked:
                self.mask(rank)
        if needed > self._size:
            raise InvalidError(f"{shape} needs {needed} bytes, and num_rdma_bytes is {self._size}")

        native, local = (
            self._moe.plan(shape, format),
            len(experts_of(experts, comm.rank, comm.size)),
        )
        capacity, words = comm.size * max_tokens, shape.scales(format)
        element = BF16 if format == "bf16" else torch.float8_e4m3fn
        scales = (
            (local, capacity, words),
            (words * capacity, 1, capacity),
            I32 if format == "fp8-ue8m0" else F32,
        )
        sizes = native.rest_bytes(), local
        return Plan(
            native,
            tokens,
            rows=((local, capacity, hidden), (capacity * hidden, hidden, 1), element),
            scales=scales if words else None,
            pool=self._pools.setdefault(sizes, HandlePool(*sizes, self._device)),
            counts=(local,),
            ids=(tokens, topk),
            result=((tokens, hidden), (hidden, 1), BF16),
            shape=shape,
        )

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
        launcher, device, empty = self._launcher, self._device, self._empty
        stream = launcher.stream()
        if not (
            type(x) is Tensor is type(topk_idx)
            and x.dtype is BF16
            and topk_idx.dtype is I64
            and x.device == device == topk_idx.device
            and x.is_contiguous()
            and topk_idx.is_contiguous()
        ):
            x, topk_idx = (
                launcher.check("x", x, BF16, 2),
                launcher.check("topk_idx", topk_idx, I64, 2),
            )
        key = x.shape, topk_idx.shape, max_tokens, experts, format
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._plan(x, topk_idx, max_tokens, experts, format)
        native, tokens, of_rows, of_scales, pool, of_counts, _, _, _ = plan
        if totals is not None:
            name = "cumulative_local_expert_recv_stats"
            if launcher.check_exact(name, totals, I32, of_counts) is not totals:
                raise InvalidError(f"{name} should be contiguous")

        handle = Handle()
        handle.owner, handle.plan = self, plan
        handle.outputs = hook = None
        handle.memory = counts, rest = pool.take(
            stream, launcher.capturable and torch._C._cuda_isCurrentStreamCapturing()
        )
        rows, scales = empty(*of_rows), empty(*of_scales) if of_scales else None
        sent = self._moe.dispatch(
            stream,
            native,
            split,
            tokens,
            x.data_ptr(),
            topk_idx.data_ptr(),
            rows.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            rest,
            0 if totals is None else totals.data_ptr(),
        )
        if split or launcher.emulated:
            hook = self._finish(stream, sent, (x, topk_idx, rows, scales, counts, totals))
        return rows if scales is None else (rows, scales), counts, handle, hook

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
        launcher, handle = self._launcher, self._own(handle)
        stream, plan = launcher.stream(), handle.plan
        if zero_copy:
            if handle.outputs is None:
                raise InvalidError("zero_copy needs get_next_low_latency_combine_buffer(handle)")
            x = handle.outputs
        x = launcher.check_exact("x", x, BF16, plan.rows[0])
        launcher.check_exact("topk_idx", topk_idx, I64, plan.ids)
        topk_weights = launcher.check_exact("topk_weights", topk_weights, F32, plan.ids)
        y = (
            self._empty(*plan.result)
            if out is None
            else launcher.check_exact("out", out, BF16, plan.result[0])
        )

        addresses = handle.memory[1], x.data_ptr(), topk_weights.data_ptr(), y.data_ptr()
        sent, hook = self._moe.combine(stream, plan.native, split, plan.tokens, *addresses), None
        if split or launcher.emulated:
            hook = self._finish(stream, sent, (x, topk_weights, y, handle.memory))
        if out is None or y is out:
            return y, hook
        return out, copying(out, y, hook)

    def _finish(
        self, stream: _native.Stream, sent: _native.Sent | None, used: object
    ) -> Hook | None:
        """Returns the receive hook, if the call has one. It keeps the `used` tensors alive."""
        launcher, moe = self._launcher, self._moe
        launcher.finish(stream, used)

        def hook() -> None:
            stream = launcher.stream()
            moe.receive(stream, sent)
            launcher.finish(stream, used)

        return hook if sent else None

    def outputs(self, handle: object) -> Tensor:
        handle = self._own(handle)
        if handle.outputs is None:
            handle.outputs = torch.empty(handle.plan.rows[0], dtype=BF16, device=self._device)
        return handle.outputs

    def _own(self, handle: object) -> Handle:
        if not isinstance(handle, Handle) or handle.owner is not self:
            raise InvalidError("handle is not from this Buffer's low_latency_dispatch")
        return handle

    def mask(self, rank: int) -> None:
        comm = self._launcher.comm
        if not self._masking:
            raise InvalidError("masking needs a Buffer with enable_shrink=True")
        if rank == comm.rank or not 0 <= rank < comm.size:
            raise InvalidError(f"rank_to_mask is {rank}, and should be one of the other ranks")
        stream = self._launcher.stream()
        self._moe.mask(stream, rank)
        self._launcher.finish(stream)

    def masked(self) -> Tensor:
        """Returns int32 `[ranks]`, with 1 for each rank that is masked."""
        flags = torch.zeros(self._launcher.comm.size, dtype=I32, device=self._device)
        if self._masking:
            stream = self._launcher.stream()
            self._moe.copy_mask(stream, flags.data_ptr())
            self._launcher.finish(stream, flags)
        return (flags != 0).int()

    def absent(self) -> set[int]:
        """Waits for the device, and returns the ranks that are masked or have failed."""
        masked = self.masked().nonzero().flatten().tolist()
        return {*masked, *self._launcher.comm.failed_ranks()}

    def call_roll(self) -> None:
        """Collective: masks the ranks that do not call it, by a dispatch of nothing."""
        if self._plans:
            x, ids = (torch.empty(0, 1, dtype=dtype, device=self._device) for dtype in (BF16, I64))
            self.dispatch(x, ids, 1, self._launcher.comm.size, None, "bf16", False)


def copying(out: Tensor, y: Tensor, hook: Hook | None) -> Hook | None:
    """Copies `y` into an `out` that is not contiguous: now, or after the hook."""

    def receive_and_copy() -> None:
        if hook:
            hook()
        out.detach().copy_(y)

    if hook:
        return receive_and_copy
    receive_and_copy()
    return None
