"""`ElasticBuffer`, DeepEP's V2 interface, against plain torch."""

import functools
import inspect
import itertools

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, on_group, processes, same

from warpwire import Error, InvalidError, PeerFailedError, deep_ep

#: The last of three ranks has fewer experts than the others.
EXPERTS, HIDDEN, TOPK, MOST = 8, 136, 5, 40

#: The parameters of DeepEP 2.1's `ElasticBuffer`, in order.
SIGNATURES = {
    "__init__": "group num_bytes num_cpu_bytes num_max_tokens_per_rank hidden num_topk "
    "use_fp8_dispatch deterministic allow_hybrid_mode allow_multiple_reduction "
    "prefer_overlap_with_compute sl_idx num_allocated_qps num_cpu_timeout_secs "
    "num_gpu_timeout_secs explicitly_destroy",
    "get_buffer_size_hint": "group num_max_tokens_per_rank hidden num_topk use_fp8_dispatch "
    "allow_hybrid_mode allow_multiple_reduction",
    "barrier": "use_comm_stream with_cpu_sync sequential",
    "dispatch": "x topk_idx topk_weights cumulative_local_expert_recv_stats num_experts "
    "num_max_tokens_per_rank expert_alignment num_sms num_qps previous_event "
    "previous_event_before_epilogue async_with_compute_stream allocate_on_comm_stream handle "
    "do_handle_copy do_cpu_sync do_expand do_zero_padding use_tma_aligned_col_major_sf",
    "combine": "x handle topk_weights bias num_sms num_qps previous_event "
    "previous_event_before_epilogue async_with_compute_stream allocate_on_comm_stream",
}


def test_the_signatures_are_deepeps():
    for method, names in SIGNATURES.items():
        found = inspect.signature(getattr(deep_ep.ElasticBuffer, method)).parameters.values()
        ordered = [one.name for one in found if one.kind is one.POSITIONAL_OR_KEYWORD]
        assert [name for name in ordered if name != "self"] == names.split()


def batch(rank, count, seed=0, hidden=HIDDEN):
    """With some -1s. The rows' sizes differ so much that sums depend on their order."""
    random = {"generator": torch.Generator().manual_seed(100 * seed + rank)}
    weights, ids = torch.rand(count, EXPERTS, **random).topk(TOPK)
    ids[torch.rand(count, TOPK, **random) < 0.2] = -1
    x = torch.randn(count, hidden, **random).bfloat16()
    return x.to(DEVICE), ids.to(DEVICE), (weights * (ids >= 0)).to(DEVICE)


def expert(x, ids):
    """Even and odd experts nearly cancel, and a third are far smaller."""
    gains = (1 - 2 * (ids % 2)) * torch.where(ids % 3 == 0, 2.0**-22 * (1 + ids), 1.0)
    return (x.float() * (gains * (ids >= 0)).unsqueeze(1)).bfloat16()


def add(terms):
    return functools.reduce(torch.add, (term.float() for term in terms)).bfloat16()


def layer(x, ids, biases, groups):
    """Rounds each group's sum, and adds those at the places of the groups' last selections."""
    terms = []
    for k in range(TOPK):
        fellows = (groups == groups[:, k, None]) & (ids >= 0)
        total = add(expert(x, torch.where(fellows[:, j], ids[:, j], -1)) for j in range(TOPK))
        terms.append(total * ~fellows[:, k + 1 :].any(1, keepdim=True))
    return add([*biases, *terms])


def buffer_of(**options):
    sizes = {"num_max_tokens_per_rank": MOST, "hidden": HIDDEN}
    return deep_ep.ElasticBuffer(dist.group.WORLD, **sizes | options)


def exchanges(hosts, multiple, rank, size):
    buffer = buffer_of(hosts=hosts, allow_multiple_reduction=multiple)
    assert buffer.get_physical_domain_size()[0] == hosts
    share, groups = -(-EXPERTS // size), buffer.get_logical_domain_size()[1]
    assert groups == (2 if (size, hosts) == (4, 2) else size)
    mine = torch.arange(EXPERTS, device=DEVICE)[rank * share :][:share]
    everyone = [batch(peer, [MOST, 0, 13, 1][peer]) for peer in range(size)]
    x, ids, weights = everyone[rank]
    all_x, all_ids, all_weights = (torch.cat(parts) for parts in zip(*everyone, strict=True))
    numbers = torch.cat(
        [peer * MOST + torch.arange(len(one[0])) for peer, one in enumerate(everyone)]
    )
    selects = all_ids == mine.view(-1, 1, 1)
    here, counts = selects.any(0).any(1), selects.sum((1, 2))
    numbers, totals = numbers.to(DEVICE)[here], torch.zeros_like(counts).int()

    modes = [(False, True, 1), (False, False, 8), (True, True, 8), (True, False, 3)]
    for calls, (expand, exact, alignment) in enumerate(modes, 1):
        rows, recv_ids, recv_weights, handle, event = buffer.dispatch(
            x,
            ids,
            weights,
            totals,
            EXPERTS,
            expert_alignment=alignment,
            num_sms=2,
            previous_event=buffer.capture(),
            async_with_compute_stream=True,
            do_cpu_sync=exact,
            do_expand=expand,
        )
        event.current_stream_wait()
        padded = -(-counts // alignment) * alignment
        starts, received = padded.cumsum(0) - padded, len(numbers)
        assert handle.num_recv_tokens == (received if exact else size * MOST)
        assert handle.num_recv_tokens_per_expert_list == (padded.tolist() if exact else [])
        same(
            handle.psum_num_recv_tokens_per_expert, (starts + (counts if expand else padded)).int()
        )
        by_group = torch.bincount(numbers // MOST % groups, minlength=groups)
        same(handle.psum_num_recv_tokens_per_scaleup_rank, by_group.cumsum(0).int())
        same(handle.recv_src_metadata[:received, 0], numbers.int())
        same(totals, calls * counts.int())

        if expand:
            local, token, k = selects.nonzero().unbind(1)
            valid = starts[local] + torch.arange(len(local), device=DEVICE)
            valid -= (counts.cumsum(0) - counts)[local]
            wanted_weights = torch.zeros_like(recv_weights).index_put(
                (valid,), all_weights[token, k]
            )
            assert recv_ids is None
            assert len(rows) == padded.sum() if exact else len(rows) >= padded.sum()
            same(handle.recv_src_metadata[:, 2:][here.cumsum(0)[token] - 1, k], valid.int())
            outputs = torch.full_like(rows, torch.nan)
            outputs[valid] = expert(rows[valid], mine[local])
        else:
            token, valid = here, slice(received)
            wanted_ids = torch.full_like(recv_ids, -1)
            wanted_ids[valid] = torch.where(selects.any(0), all_ids - rank * share, -1)[here]
            wanted_weights = torch.zeros_like(recv_weights)
            wanted_weights[valid] = (all_weights * selects.any(0))[here]
            same(recv_ids, wanted_ids)
            recv_ids[recv_ids >= 0] += rank * share
            outputs = add(expert(rows, column) for column in recv_ids.unbind(1))
        same(rows[valid], all_x[token])
        same(recv_weights, wanted_weights)

        quantised = x.to(torch.float8_e4m3fn), x[:, :3].float().t().contiguous().t()
        (fp8, scales), again, doubled, cached, _ = buffer.dispatch(
            quantised,
            topk_weights=2 * weights,
            handle=handle,
            do_expand=expand,
            do_zero_padding=expand,
            use_tma_aligned_col_major_sf=True,
        )
        assert cached is handle
        assert scales.stride() == (1, -(-len(rows) // 4) * 4)
        same(doubled, 2 * wanted_weights)
        wanted = torch.zeros_like(rows)
        wanted[valid] = all_x[token]
        used = padded.sum() if expand else received
        same(fp8[:used].float(), wanted[:used].to(fp8.dtype).float())
        same(scales[:used], wanted[:used, :3].float())
        if not expand:
            same(again, wanted_ids)

        biases = (x * 2.0**-20, x * 2.0**-23)[: calls % 3]
        noisy = recv_weights + (recv_weights == 0)
        y, back, _ = buffer.combine(outputs, handle, noisy, biases[0] if calls % 3 == 1 else biases)
        same(back, weights)
        wanted = layer(x, ids, biases, ids if expand and not multiple else ids // share)
        if hosts == 1 or not multiple:
            same(y, wanted)
        else:
            assert ((y.float() - wanted.float()).abs() <= x.abs().float() / 32).all()
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()
    with pytest.raises(InvalidError, match="destroyed"):
        buffer.combine(outputs, handle)


@pytest.mark.parametrize(
    ("ranks", "hosts", "multiple"),
    [(1, 1, True), (3, 1, True), (3, 1, False), (3, 2, True), (4, 2, False)],
)
def test_dispatch_and_combine(ranks, hosts, multiple):
    processes(ranks, on_group(functools.partial(exchanges, hosts, multiple), "gloo"))


def mistakes(rank, size):
    x, ids, weights = batch(rank, 4)
    right = {"x": x, "topk_idx": ids, "topk_weights": weights, "num_experts": EXPERTS}
    for wrong, kind, words in [
        ({"num_experts": None}, InvalidError, "num_experts is None"),
        ({"num_max_tokens_per_rank": 3}, InvalidError, "num_max_tokens_per_rank is 3"),
        ({"do_zero_padding": True}, InvalidError, "do_zero_padding needs do_expand"),
        ({"topk_idx": None}, InvalidError, "either topk_idx or a handle"),
        ({"topk_idx": ids + 99}, Error, "out of range"),
        ({"do_expand": True}, Error, "different prefill call"),
    ]:
        buffer = buffer_of()
        with pytest.raises((kind, PeerFailedError), match=words):
            buffer.dispatch(**right | (wrong if rank else {}))
    for wrong, words in [
        ({"do_expand": True}, "do_expand is True, and the handle's is False"),
        ({"do_cpu_sync": True}, "do_cpu_sync cannot be given with a handle"),
    ]:
        buffer = buffer_of()
        handle = buffer.dispatch(**right)[3]
        dist.barrier()
        with pytest.raises(InvalidError, match=words):
            buffer.dispatch(x, handle=handle, **wrong)
    with pytest.raises(NotImplementedError, match="num_cpu_bytes"):
        buffer_of(num_cpu_bytes=1 << 21)
    with pytest.raises(AttributeError, match=r"pp_send.* only its MoE calls"):
        buffer.pp_send(x, 0)


def test_a_mistake_is_named_on_every_rank():
    processes(2, on_group(mistakes, "gloo"))


def graphs(rank, size):
    inputs = batch(rank, MOST)
    for expand, multiple in itertools.product((False, True), repeat=2):
        buffer = buffer_of(allow_multiple_reduction=multiple)

        def step(buffer=buffer, expand=expand):
            rows, _, weights, handle, _ = buffer.dispatch(
                *inputs, num_experts=EXPERTS, do_cpu_sync=False, do_expand=expand
            )
            y, back, event = buffer.combine(rows, handle, weights, async_with_compute_stream=True)
            event.current_stream_wait()
            return y, back

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y, back = step()
        for seed in 1, 2:
            for tensor, fresh in zip(inputs, batch(rank, MOST, seed), strict=True):
                tensor.copy_(fresh)
            graph.replay()
            same(back, inputs[2])
            same(y, step()[0])
        buffer.destroy()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
def test_calls_without_a_host_wait_can_be_captured():
    processes(2, on_group(graphs, "gloo"))


def lifetimes(rank, size):
    tokens, hidden = 512, 4096
    buffer = buffer_of(num_bytes=40 << 20, num_max_tokens_per_rank=tokens, hidden=hidden)
    everyone = [batch(peer, tokens, hidden=hidden) for peer in range(size)]
    all_x, all_ids, _ = (torch.cat(parts) for parts in zip(*everyone, strict=True))
    x, ids, _ = everyone[rank]
    wanted = all_x[(all_ids // (EXPERTS // size) == rank).any(1)]
    first, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=EXPERTS)
    start = buffer._parts[0]._pool.window.local().address()

    def in_window(rows):
        return start <= rows.data_ptr() < start + buffer.num_bytes

    # The window fills up, on one rank sooner than on the other.
    kept = [first]
    for step in range(1, 7):
        kept.append(buffer.dispatch(x * 2**step, handle=handle)[0])
        if rank and step == 1:
            kept[0].untyped_storage().resize_(0)
    assert in_window(kept[1])
    assert not in_window(kept[-1])
    for step in range(1, 7):
        same(kept[step], wanted * 2**step)
    del kept, first

    # A result that another stream still reads is not written over.
    rows, side = buffer.dispatch(x, handle=handle)[0], torch.cuda.Stream()
    assert in_window(rows)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        late = rows.clone()
    rows.record_stream(side)
    del rows
    rows = buffer.dispatch(-x, handle=handle)[0]
    side.synchronize()
    same(late, wanted)

    expanded = buffer.dispatch(x, ids, num_experts=EXPERTS, do_expand=True)[0]
    assert in_window(expanded)
    mine = range(EXPERTS)[rank * EXPERTS // size :][: EXPERTS // size]
    same(expanded, torch.cat([all_x[(all_ids == one).any(1)] for one in mine]))
    buffer.destroy()
    torch.cuda.empty_cache()
    same(rows, -wanted)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
def test_results_that_peers_write_have_ordinary_lifetimes():
    processes(2, on_group(lifetimes, "gloo"))
