"""DeepEP's normal (prefill) calls: `get_dispatch_layout`, `dispatch` and `combine`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator
from .._errors import InvalidError, MismatchError
from .._moe import Shape, experts_of
from ._base import unsupported
from ._rows import Bias, Mover, Routing, span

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


class Layout(NamedTuple):
    """The results of `get_dispatch_layout` that a dispatch has been given."""

    per_rank: Tensor | None
    per_expert: Any
    in_rank: Any


class Handle:
    """Where one batch of tokens goes. Of DeepEP's tuple, it has only the first element."""

    def __init__(self, routing: Routing, sent: Tensor | None) -> None:
        self._routing, self._sent = routing, sent

    def __getitem__(self, index: int) -> Tensor:
        """Element 0 is int32 `[ranks, ranks]`: the tokens that ranks 0 to `i` send to rank `j`."""
        if index != 0:
            raise unsupported(f"element {index} of a dispatch's handle, only element 0")
        if self._sent is None:
            raise unsupported("handle[0] with num_worst_tokens, or without num_tokens_per_rank")
        return self._sent.cumsum(0, dtype=torch.int32)


class Prefill:
    def __init__(self, comm: Communicator, result_bytes: int) -> None:
        self.mover = Mover(comm, result_bytes)
        self.launcher, firsts = self.mover.launcher, self.mover.hosts
        self._exchanges: dict[Key, tuple[_native.Prefill, int]] = {}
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
        layout: Layout,
        sms: int,
        alignment: int,
        worst: int,
    ) -> tuple[Tensor | None, Tensor | None, list[int], Handle]:
        """Returns the rows' ids and weights, the experts' counts unless `worst`, and the handle."""
        launcher, (ids, weights) = self.launcher, choices
        per_expert = launcher.check("num_tokens_per_expert", layout.per_expert, torch.int32, 1)
        per_rank, ranks = layout.per_rank, launcher.comm.size
        if per_rank is not None:
            per_rank = launcher.check_exact("num_tokens_per_rank", per_rank, torch.int32, (ranks,))
        if alignment < 1 or worst < 0:
            raise InvalidError("expert_alignment is below 1, or num_worst_tokens is below 0")
        if ids is None:
            if weights is not None:
                raise InvalidError("topk_weights cannot be given without topk_idx")
            shape = tokens, ranks
            in_rank = launcher.check_exact("is_token_in_rank", layout.in_rank, torch.bool, shape)
            layout = Layout(per_rank, per_expert, in_rank)
            return None, None, *self._route_to_ranks(layout, sms, alignment, worst)
        ids = launcher.check("topk_idx", ids, torch.int64, 2)
        if len(ids) != tokens:
            raise InvalidError(f"topk_idx has {len(ids)} tokens, and x has {tokens}")
        sent = torch.zeros_like(ids, dtype=torch.float32) if weights is None else weights
        sent = launcher.check_exact("topk_weights", sent, torch.float32, ids.shape)
        key = Key(len(per_expert), ids.shape[1], sms)
        routed = self._route((ids, sent), per_rank, key, alignment, worst)
        handle, recv_ids, recv_weights, counts = routed
        return recv_ids, None if weights is None else recv_weights, counts, handle

    def _route(
        self,
        choices: tuple[Tensor, Tensor],
        per_rank: Tensor | None,
        key: Key,
        alignment: int,
        worst: int,
    ) -> tuple[Handle, Tensor, Tensor, list[int]]:
        launcher, (ids, weights), tokens = self.launcher, choices, len(choices[0])
        exchange, capacity = self._exchanges.get(key, (None, 0))
        rows, sent = worst, None
        if exchange is None or not worst:
            everyone, sent = self._compare(key, tokens, worst, per_rank)
            rows = worst or sum(theirs for theirs, _ in everyone)
            needed = max(max(pair) for pair in everyone)
            if exchange is None or needed > capacity:
                capacity = max(MIN_TOKENS, 1 << (needed - 1).bit_length())
                shape = Shape(key.num_experts, ROW_ELEMENTS, key.topk, capacity)
                exchange = self.mover.exchange(shape, key.num_sms)
                self._exchanges[key] = exchange, capacity
        if tokens > capacity:
            raise InvalidError(
                f"x has {tokens} tokens, and there is room for {capacity}; calls with "
                "num_worst_tokens cannot make more, so make the largest of them first"
            )

        memory = ids.new_empty(exchange.routing_bytes() // 4, dtype=torch.int32)
        recv_ids, recv_weights = ids.new_empty(rows, key.topk), weights.new_empty(rows, key.topk)
        arrays, stream = [*map(span, (*choices, recv_ids, recv_weights))], launcher.stream()
        native = exchange.route(stream, memory.data_ptr(), arrays, alignment, None)
        launcher.finish(stream, memory, ids, weights, recv_ids, recv_weights)
        counts: list[int] = []
        if not worst:
            stream.synchronize()
            local = len(experts_of(key.num_experts, launcher.comm.rank, launcher.comm.size))
            rows, *counts = memory[: 1 + local].tolist()
        routing = Routing(self.mover, exchange, native, (memory,), tokens, rows, key.topk)
        handle = Handle(routing, None if worst else sent)
        return handle, recv_ids[:rows], recv_weights[:rows], counts

    def _compare(
        self, key: Key, tokens: int, worst: int, per_rank: Tensor | None
    ) -> tuple[list[list[int]], Tensor | None]:
        """Returns every rank's `tokens` and `worst`, and their `per_rank` if all have one. It
        raises unless all have the same key."""
        ranks, head = self.launcher.comm.size, [tokens, worst, *key, per_rank is not None]
        mine = torch.tensor(head + [0] * ranks, device=self.launcher.device)
        if per_rank is not None:
            mine[len(head) :] = per_rank
        table, stream = mine.new_empty(ranks, len(mine)), self.launcher.stream()
        self.mover.collectives.all_gather(table, mine)
        stream.synchronize()
        everyone = table[:, : len(head)].tolist()
        for rank, theirs in enumerate(everyone):
            for name, first, other in zip(Key._fields, everyone[0][2:], theirs[2:], strict=False):
                if first != other:
                    raise MismatchError(
                        f"ranks disagree on {name} in `dispatch`: "
                        f"rank 0 gave {first}; rank {rank} gave {other}"
                    )
        sent = table[:, len(head) :] if all(theirs[-1] for theirs in everyone) else None
        return [theirs[:2] for theirs in everyone], sent

    def _route_to_ranks(
        self, layout: Layout, sms: int, alignment: int, worst: int
    ) -> tuple[list[int], Handle]:
        """Routes without `topk_idx`, by treating each rank as one expert."""
        comm, (per_rank, per_expert, in_rank) = self.launcher.comm, layout
        if comm.size > MAX_TOPK:
            raise InvalidError(f"with more than {MAX_TOPK} ranks, dispatch needs topk_idx")
        ids = torch.where(in_rank, torch.arange(comm.size, device=in_rank.device), -1)
        key = Key(comm.size, comm.size, sms)
        choices = ids, torch.zeros_like(ids, dtype=torch.float32)
        handle = self._route(choices, per_rank, key, 1, worst)[0]
        if worst:
            return [], handle
        totals = torch.empty_like(per_expert)
        self.mover.collectives.all_reduce(totals, per_expert)
        self.launcher.stream().synchronize()
        mine = experts_of(len(totals), comm.rank, comm.size)
        counts = totals[mine.start : mine.stop].tolist()
        return [-(-count // alignment) * alignment for count in counts], handle

    def combine(
        self, handle: object, x: Tensor, weights: Tensor | None, bias: Bias
    ) -> tuple[Tensor, Tensor | None]:
        mover, x = self.mover, self.launcher.check("x", x, torch.bfloat16, 2)
        routing = mover.own(handle, Handle)
        if len(x) != routing.rows:
            raise InvalidError(f"x has {len(x)} rows, and the dispatch delivered {routing.rows}")
        y = mover.combine(routing, x, mover.biases(bias, (routing.tokens, x.shape[1])))
        if weights is None:
            return y, None
        return y, mover.combine_weights(routing, weights, (routing.rows, routing.topk))
