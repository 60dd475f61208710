"""DeepEP's normal (prefill) calls: `get_dispatch_layout`, `dispatch` and `combine`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator
from .._errors import InvalidError, MismatchError
from .._moe import experts_of
from ._launcher import KernelLauncher

#: Rows of up to 256 KiB need no more memory than short ones.
ROW_ELEMENTS = 1 << 17
#: An exchange has room for at least this many tokens from each rank, and grows when more come.
MIN_TOKENS = 1 << 14
MAX_TOPK = 32


class Key(NamedTuple):
    """The sizes that a native exchange is made for, under the names that errors show."""

    num_experts: int
    topk: int
    num_sms: int


@dataclass
class Handle:
    """Where one batch of tokens goes. It holds no rows."""

    owner: Prefill
    exchange: _native.Prefill
    routing: _native.Routing
    memory: Tensor
    tokens: int
    rows: int
    topk: int


def span(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()


class Prefill:
    def __init__(self, comm: Communicator) -> None:
        self.launcher = KernelLauncher(comm)
        self._collectives = comm.collectives(sms=1, staging_bytes=comm.size << 12)
        self._exchanges: dict[Key, tuple[_native.Prefill, int]] = {}
        first = min(
            peer for peer in range(comm.size) if comm.route(peer) == "direct" or peer == comm.rank
        )
        firsts = [int(part) for part in comm.all_gather(b"%d" % first)]
        hosts = [[rank == host for host in sorted(set(firsts))] for rank in firsts]
        #: [ranks, hosts]
        self._hosts = torch.tensor(hosts, device=comm.device)

    def layout(
        self, topk_idx: Tensor, experts: int
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        ids, ranks = (
            self.launcher.check("topk_idx", topk_idx, torch.int64, 2),
            self.launcher.comm.size,
        )
        if experts < 1:
            raise InvalidError(f"num_experts is {experts}, and should be at least 1")
        share = -(-experts // ranks)
        # A column at each end takes the ids that select nothing. `dispatch` reports the bad ones.
        hits = torch.zeros(len(ids), ranks * share + 2, dtype=torch.bool, device=ids.device)
        hits = hits.scatter_(1, ids.clamp(-1, ranks * share) + 1, True)[:, 1:-1]
        in_rank = hits.unflatten(1, (ranks, share)).any(2)
        per_host = None
        if self._hosts.shape[1] > 1:
            per_host = (in_rank.unsqueeze(2) & self._hosts).any(1).sum(0, dtype=torch.int32)
        per_expert = hits[:, :experts].sum(0, dtype=torch.int32)
        return in_rank.sum(0, dtype=torch.int32), per_host, per_expert, in_rank

    def route(
        self,
        tokens: int,
        choices: tuple[Tensor | None, Tensor | None],
        layout: tuple[Any, Any],
        sms: int,
        alignment: int,
        worst: int,
    ) -> tuple[Tensor | None, Tensor | None, list[int], Handle]:
        """Returns the rows' ids and weights, the experts' counts unless `worst`, and the handle."""
        launcher, (ids, weights) = self.launcher, choices
        per_expert = launcher.check("num_tokens_per_expert", layout[1], torch.int32, 1)
        if alignment < 1 or worst < 0:
            raise InvalidError("expert_alignment is below 1, or num_worst_tokens is below 0")
        if ids is None:
            if weights is not None:
                raise InvalidError("topk_weights cannot be given without topk_idx")
            shape = tokens, launcher.comm.size
            in_rank = launcher.check_exact("is_token_in_rank", layout[0], torch.bool, shape)
            return None, None, *self._route_to_ranks(in_rank, per_expert, sms, alignment, worst)
        ids = launcher.check("topk_idx", ids, torch.int64, 2)
        if len(ids) != tokens:
            raise InvalidError(f"topk_idx has {len(ids)} tokens, and x has {tokens}")
        sent = torch.zeros_like(ids, dtype=torch.float32) if weights is None else weights
        sent = launcher.check_exact("topk_weights", sent, torch.float32, ids.shape)
        key = Key(len(per_expert), ids.shape[1], sms)
        handle, recv_ids, recv_weights, counts = self._route(ids, sent, key, alignment, worst)
        return recv_ids, None if weights is None else recv_weights, counts, handle

    def _route(
        self, ids: Tensor, weights: Tensor, key: Key, alignment: int, worst: int
    ) -> tuple[Handle, Tensor, Tensor, list[int]]:
        launcher, tokens = self.launcher, len(ids)
        exchange, capacity = self._exchanges.get(key, (None, 0))
        rows = worst
        if exchange is None or not worst:
            everyone = self._compare(key, tokens, worst)
            rows = worst or sum(theirs for theirs, _ in everyone)
            needed = max(max(pair) for pair in everyone)
            if exchange is None or needed > capacity:
                capacity = max(MIN_TOKENS, 1 << (needed - 1).bit_length())
                shape = key.num_experts, ROW_ELEMENTS, key.topk, capacity
                exchange = _native.Prefill(launcher.comm._raw, shape, key.num_sms)
                self._exchanges[key] = exchange, capacity
        if tokens > capacity:
            raise InvalidError(
                f"x has {tokens} tokens, and there is room for {capacity}; calls with "
                "num_worst_tokens cannot make more, so make the largest of them first"
            )

        memory = ids.new_empty(exchange.routing_bytes() // 4, dtype=torch.int32)
        recv_ids, recv_weights = ids.new_empty(rows, key.topk), weights.new_empty(rows, key.topk)
        sent, received = (span(ids), span(weights)), (span(recv_ids), span(recv_weights))
        stream = launcher.stream()
        routing, address = exchange.route(stream, memory.data_ptr(), sent, received, alignment)
        launcher.finish(stream, memory, ids, weights, recv_ids, recv_weights)
        counts: list[int] = []
        if not worst:
            stream.synchronize()
            first = (address - memory.data_ptr()) // 4
            local = len(experts_of(key.num_experts, launcher.comm.rank, launcher.comm.size))
            rows, *counts = memory[first : first + 1 + local].tolist()
        handle = Handle(self, exchange, routing, memory, tokens, rows, key.topk)
        return handle, recv_ids[:rows], recv_weights[:rows], counts

    def _compare(self, key: Key, tokens: int, worst: int) -> list[list[int]]:
        """Returns every rank's `tokens` and `worst`, and raises unless all have the same key."""
        mine = torch.tensor([tokens, worst, *key], device=self.launcher.device)
        table = mine.new_empty(self.launcher.comm.size, len(mine))
        stream = self.launcher.stream()
        self._collectives.all_gather(table, mine)
        stream.synchronize()
        everyone = table.tolist()
        for rank, theirs in enumerate(everyone):
            for name, first, other in zip(Key._fields, everyone[0][2:], theirs[2:], strict=True):
                if first != other:
                    raise MismatchError(
                        f"ranks disagree on {name} in `dispatch`: "
                        f"rank 0 gave {first}; rank {rank} gave {other}"
                    )
        return [theirs[:2] for theirs in everyone]

    def _route_to_ranks(
        self, in_rank: Tensor, per_expert: Tensor, sms: int, alignment: int, worst: int
    ) -> tuple[list[int], Handle]:
        """Routes without `topk_idx`, by treating each rank as one expert."""
        comm = self.launcher.comm
        if comm.size > MAX_TOPK:
            raise InvalidError(f"with more than {MAX_TOPK} ranks, dispatch needs topk_idx")
        ids = torch.where(in_rank, torch.arange(comm.size, device=in_rank.device), -1)
        key = Key(comm.size, comm.size, sms)
        handle = self._route(ids, torch.zeros_like(ids, dtype=torch.float32), key, 1, worst)[0]
        if worst:
            return [], handle
        totals = torch.empty_like(per_expert)
        self._collectives.all_reduce(totals, per_expert)
        self.launcher.stream().synchronize()
        mine = experts_of(len(totals), comm.rank, comm.size)
        counts = totals[mine.start : mine.stop].tolist()
        return [-(-count // alignment) * alignment for count in counts], handle

    def dispatch(self, handle: Handle, name: str, x: Tensor) -> Tensor:
        x = self.launcher.check(name, x, None, 2)
        if len(x) != handle.tokens:
            raise InvalidError(f"{name} has {len(x)} tokens, and should have {handle.tokens}")
        rows, width = x.new_empty(handle.rows, x.shape[1]), x.shape[1] * x.element_size()
        ends = (x.data_ptr(), x.nbytes), (rows.data_ptr(), rows.nbytes)
        stream = self.launcher.stream()
        handle.exchange.dispatch(stream, handle.routing, (str(x.dtype), width), *ends)
        self.launcher.finish(stream, x, rows, handle.memory)
        return rows

    def combine(self, handle: Handle, x: Tensor) -> Tensor:
        x = self.launcher.check("x", x, torch.bfloat16, 2)
        if len(x) != handle.rows:
            raise InvalidError(f"x has {len(x)} rows, and the dispatch delivered {handle.rows}")
        return self._sum(handle, x, x.shape[1])

    def combine_weights(self, handle: Handle, weights: Tensor) -> Tensor:
        shape = handle.rows, handle.topk
        return self._sum(
            handle, self.launcher.check_exact("topk_weights", weights, torch.float32, shape)
        )

    def _sum(self, handle: Handle, rows: Tensor, width: int | None = None) -> Tensor:
        y, stream = rows.new_empty(handle.tokens, rows.shape[1]), self.launcher.stream()
        handle.exchange.combine(stream, handle.routing, width, span(rows), span(y))
        self.launcher.finish(stream, rows, y, handle.memory)
        return y

    def own(self, handle: object) -> Handle:
        if not isinstance(handle, Handle) or handle.owner is not self:
            raise InvalidError("handle is not from this Buffer's dispatch")
        return handle
