"""`ElasticBuffer`'s routings, and the handle that describes their rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._moe import Shape, experts_of
from ._rows import Mover, Routing, span


class Plan(NamedTuple):
    """The arguments of a dispatch that set its rows' layout."""

    experts: int
    max_tokens: int
    alignment: int
    sms: int
    expanded: bool
    #: Whether to wait for the counts. Otherwise there is room for the worst case.
    exact: bool


@dataclass(eq=False)
class EPHandle:
    """Where one batch of tokens goes, like DeepEP's `EPHandle`. It holds no rows.

    Without `do_cpu_sync`, the two numbers of rows are those of the worst case, and the list is
    empty. The tensors are int32 but for `topk_idx`, and must not be written to.
    """

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens: int
    #: The sum of the experts' aligned counts.
    num_expanded_tokens: int
    #: The local experts' aligned counts.
    num_recv_tokens_per_expert_list: list[int]
    #: The running total of the tokens from the ranks at each position of a host.
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    #: The running total of the aligned counts. If expanded, an element omits its own padding.
    psum_num_recv_tokens_per_expert: Tensor
    num_unaligned_recv_tokens_per_expert: Tensor
    #: `[num_recv_tokens, 2 + topk]`: `rank * num_max_tokens_per_rank + token`, the rank, and for
    #: each selection the index of its received weight (if expanded, also of its row) or -1.
    recv_src_metadata: Tensor
    _routing: Routing = field(repr=False)
    _exact: bool = field(repr=False)
    #: What a cached dispatch returns as the rows' ids.
    _ids: Tensor | None = field(default=None, repr=False)
    #: The routing by which each row returns on its own, if no rank may sum them beforehand.
    _apart: Routing | None = field(default=None, repr=False)

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """Returns an empty tensor. DeepEP's has places in its private buffers."""
        return self.recv_src_metadata.new_empty(0)

    @property
    def token_metadata_at_forward(self) -> None:
        """Returns `None`, as DeepEP does within one host."""

    @property
    def channel_linked_list(self) -> None:
        """Returns `None`, as DeepEP does within one host."""


class Router:
    def __init__(self, mover: Mover, max_tokens: int, hidden: int, groups: int) -> None:
        self._mover, self._max_tokens, self._hidden = mover, max_tokens, hidden
        #: The length of `psum_num_recv_tokens_per_scaleup_rank`.
        self._groups = groups
        self._exchanges: dict[tuple[Shape, int], _native.Prefill] = {}

    def exchange(self, plan: Plan, hidden: int, topk: int, copies: int = 1) -> _native.Prefill:
        """Collective: returns the exchange for `copies` times the plan's tokens."""
        tokens = self._max_tokens
        if plan.max_tokens > tokens:
            tokens = 1 << (plan.max_tokens - 1).bit_length()
        key = Shape(plan.experts, max(self._hidden, hidden), topk, copies * tokens), plan.sms
        if key not in self._exchanges:
            self._exchanges[key] = self._mover.exchange(*key)
        return self._exchanges[key]

    def route(
        self,
        exchange: _native.Prefill,
        plan: Plan,
        choices: tuple[Tensor, Tensor],
        totals: Tensor | None,
    ) -> tuple[EPHandle, Tensor | None, Tensor]:
        """Collective: returns the handle, and the rows' ids and weights."""
        launcher, (ids, weights) = self._mover.launcher, choices
        comm, (tokens, topk) = launcher.comm, ids.shape
        local, rows = (
            len(experts_of(plan.experts, comm.rank, comm.size)),
            comm.size * plan.max_tokens,
        )
        padded = rows * min(topk, local) + (plan.alignment - 1) * local
        expanded = -(-padded // plan.alignment) * plan.alignment

        sizes = [exchange.routing_bytes() // 4, rows * (2 + topk), self._groups, local, local]
        # The experts' kernels may want their counts aligned.
        starts = [sum(-(-size // 4) * 4 for size in sizes[:part]) for part in range(6)]
        memory = ids.new_empty(starts[-1], dtype=torch.int32)
        tables = [memory[starts[part] : starts[part] + sizes[part]] for part in range(1, 5)]
        recv_ids = ids.new_empty(0 if plan.expanded else rows, topk)
        recv_weights = weights.new_empty(expanded if plan.expanded else (rows, topk))
        arrays, stream = [*map(span, (*choices, recv_ids, recv_weights))], launcher.stream()
        added = None if totals is None else span(totals)
        index = plan.expanded, plan.max_tokens, [*map(span, tables)], added
        native = exchange.route(stream, memory.data_ptr(), arrays, plan.alignment, index)
        launcher.finish(stream, memory, choices, recv_ids, recv_weights, totals)

        counts: list[int] = []
        if plan.exact:
            stream.synchronize()
            rows, *counts = memory[: 1 + local].tolist()
            expanded = sum(counts)
        results = expanded if plan.expanded else rows
        handle = EPHandle(
            do_expand=plan.expanded,
            num_experts=plan.experts,
            expert_alignment=plan.alignment,
            num_max_tokens_per_rank=plan.max_tokens,
            num_sms=plan.sms,
            topk_idx=ids,
            num_recv_tokens=rows,
            num_expanded_tokens=expanded,
            num_recv_tokens_per_expert_list=counts,
            psum_num_recv_tokens_per_scaleup_rank=tables[1],
            psum_num_recv_tokens_per_expert=tables[2],
            num_unaligned_recv_tokens_per_expert=tables[3],
            recv_src_metadata=tables[0].view(-1, 2 + topk)[:rows],
            _routing=Routing(self._mover, exchange, native, (memory,), tokens, results, topk),
            _exact=plan.exact,
        )
        return handle, None if plan.expanded else recv_ids[:rows], recv_weights[:results]

    def route_apart(self, plan: Plan, hidden: int, ids: Tensor, weights: Tensor) -> Routing:
        """Collective: routes each selection that has a row as a token of its own.

        The rows come in the same order as by the tokens' routing, so a combine along this one
        returns each of them unchanged.
        """
        topk, ranks = ids.shape[1], self._mover.launcher.comm.size
        holders = ids if plan.expanded else ids // -(-plan.experts // ranks)
        same = holders.unsqueeze(2) == holders.unsqueeze(1)
        # An expert's row is that of its first selection. A rank's is summed at its last.
        spare = (same.tril(-1) if plan.expanded else same.triu(1)).any(2)
        choices = ids.masked_fill(spare, -1).view(-1, 1), weights.view(-1, 1)
        apart = plan._replace(max_tokens=plan.max_tokens * topk, exact=False)
        return self.route(self.exchange(plan, hidden, 1, topk), apart, choices, None)[0]._routing
