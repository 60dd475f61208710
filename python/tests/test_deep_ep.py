"""`warpwire.deep_ep`, called as vLLM and SGLang call DeepEP, against plain torch."""

import functools
import inspect
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, kill, noise, on_group, processes, same

from warpwire import DeadlineError, Error, InvalidError, MismatchError, PeerFailedError, deep_ep

EXPERTS, HIDDEN, TOPK, MOST = 6, 640, 3, 8

#: The parameters of DeepEP 2.1's `Buffer`, in order.
SIGNATURES = {
    "__init__": "group num_nvl_bytes num_rdma_bytes low_latency_mode num_qps_per_rank "
    "allow_nvlink_for_low_latency_mode allow_mnnvl explicitly_destroy enable_shrink comm",
    "get_low_latency_rdma_size_hint": "num_max_dispatch_tokens_per_rank hidden "
    "num_ranks num_experts",
    "get_dispatch_layout": "topk_idx num_experts previous_event async_finish "
    "allocate_on_comm_stream",
    "dispatch": "x handle num_tokens_per_rank num_tokens_per_rdma_rank is_token_in_rank "
    "num_tokens_per_expert topk_idx topk_weights expert_alignment num_worst_tokens config "
    "previous_event async_finish allocate_on_comm_stream",
    "combine": "x handle topk_weights bias config previous_event async_finish "
    "allocate_on_comm_stream",
    "clean_low_latency_buffer": "num_max_dispatch_tokens_per_rank hidden num_experts",
    "low_latency_dispatch": "x topk_idx num_max_dispatch_tokens_per_rank num_experts "
    "cumulative_local_expert_recv_stats dispatch_wait_recv_cost_stats use_fp8 round_scale "
    "use_ue8m0 async_finish return_recv_hook",
    "low_latency_combine": "x topk_idx topk_weights handle use_logfmt zero_copy async_finish "
    "return_recv_hook out combine_wait_recv_cost_stats",
    "low_latency_update_mask_buffer": "rank_to_mask mask",
    "low_latency_query_mask_buffer": "mask_status",
    "get_next_low_latency_combine_buffer": "handle",
    "set_num_sms": "new_num_sms",
    "get_dispatch_config": "num_ranks",
    "get_combine_config": "num_ranks",
}


def test_the_signatures_are_deepeps():
    for method, names in SIGNATURES.items():
        found = inspect.signature(getattr(deep_ep.Buffer, method)).parameters.values()
        ordered = [one.name for one in found if one.kind is one.POSITIONAL_OR_KEYWORD]
        assert [name for name in ordered if name != "self"] == names.split()


def tokens(rank, count, seed=0):
    """With repeated ids and -1s."""
    generator = torch.Generator().manual_seed(100 * seed + rank)
    ids = torch.randint(-1, EXPERTS, (count, TOPK), generator=generator)
    weights = torch.randint(1, 4, (count, TOPK), generator=generator).float()
    x = noise(100 * seed + rank, count, HIDDEN, dtype=torch.bfloat16)
    return x.to(DEVICE), ids.to(DEVICE), weights.to(DEVICE)


def layer(x, ids, weights):
    """Expert e multiplies by e + 1."""
    return (x.float() * (weights * (ids + 1)).sum(1, keepdim=True)).bfloat16()


def buffer_of(size, **options):
    config = deep_ep.Buffer.get_dispatch_config(size)
    nvl = config.get_nvl_buffer_size_hint(2 * HIDDEN, size)
    rdma = deep_ep.Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, size, EXPERTS)
    rdma = max(rdma, config.get_rdma_buffer_size_hint(2 * HIDDEN, size))
    return deep_ep.Buffer(dist.group.WORLD, nvl, rdma, True, allow_mnnvl=True, **options)


def experts(rows, rank):
    first = rank * len(rows)
    return rows * torch.arange(first + 1, first + 1 + len(rows), device=DEVICE).view(-1, 1, 1)


def low_latency(hosts, rank, size):
    buffer, local, counts = buffer_of(size, hosts=hosts), EXPERTS // size, [MOST, 0, 5]
    totals = torch.zeros(local, dtype=torch.int32, device=DEVICE)
    everyone = [tokens(peer, counts[peer]) for peer in range(size)]
    x, ids, weights = everyone[rank]
    all_x, all_ids = (torch.cat([one[part] for one in everyone]) for part in (0, 1))
    wanted = [all_x[(all_ids == rank * local + expert).any(1)] for expert in range(local)]

    for fp8, rounded, packed in (
        (False, False, False),
        (True, False, False),
        (True, True, False),
        (True, True, True),
    ):
        rows, count, handle, event, hook = buffer.low_latency_dispatch(
            x.t().contiguous().t(),
            ids,
            MOST,
            EXPERTS,
            totals,
            use_fp8=fp8,
            round_scale=rounded,
            use_ue8m0=packed,
            async_finish=True,
        )
        event.current_stream_wait()
        assert hook is None
        if fp8:
            rows, scales = rows
            assert (rows.dtype, scales.dtype) == (
                torch.float8_e4m3fn,
                torch.int32 if packed else torch.float32,
            )
            assert scales.shape == (local, size * MOST, 2 if packed else 5)
            assert scales.stride()[1:] == (1, size * MOST)
            if packed:
                scales = (scales.contiguous().view(torch.uint8)[..., :5].int() << 23).view(
                    torch.float32
                )
            rows = (rows.float() * scales.repeat_interleave(128, 2)).round().bfloat16()
        assert rows.shape == (local, size * MOST, HIDDEN)
        assert count.tolist() == [len(one) for one in wanted]
        for found, expected in zip(rows, wanted, strict=True):
            assert sorted(found[: len(expected)].tolist()) == sorted(expected.tolist())
        for expert, (found, numbers) in enumerate(zip(rows, handle[0], strict=True)):
            sent = [(one[1] == rank * local + expert).any(1) for one in everyone]
            assert handle[1][expert].tolist() == [int(one.sum()) - (1 << 32) for one in sent]
            pairs = zip(numbers[: count[expert]].tolist(), found.tolist(), strict=False)
            tokens_sent = torch.cat([one.nonzero().flatten() for one in sent]).tolist()
            assert sorted(pairs) == sorted(zip(tokens_sent, wanted[expert].tolist(), strict=True))
        assert tuple(handle)[2:] == (MOST, HIDDEN, EXPERTS)
        y, event, _ = buffer.low_latency_combine(experts(rows, rank), ids, weights, handle)
        assert event.event is None
        same(y, layer(x, ids, weights))
    same(totals, 4 * count)

    # Counts are cut from one block, but a write to some leaves those that autograd has saved valid.
    weight = torch.ones(local, device=DEVICE, requires_grad=True)
    loss = (weight * count).sum()
    buffer.low_latency_dispatch(x, ids, MOST, EXPERTS)[1].zero_()
    loss.backward()
    same(weight.grad, count.float())

    # Two batches in flight, with hooks, as in vLLM's dual-batch overlap.
    batches = [tokens(rank, 4, seed) for seed in (1, 2)]
    sent = [
        buffer.low_latency_dispatch(*batch[:2], MOST, EXPERTS, use_fp8=False, return_recv_hook=True)
        for batch in batches
    ]
    results = []
    for zero_copy, batch, (rows, _, handle, _, hook) in zip(
        (False, True), batches, sent, strict=True
    ):
        hook()
        outputs, out = experts(rows, rank), rows.new_empty(4, HIDDEN)
        if zero_copy:
            buffer.get_next_low_latency_combine_buffer(handle).copy_(outputs)
            outputs, out = rows, rows.new_empty(HIDDEN, 4).t()
        results.append(
            buffer.low_latency_combine(
                outputs, *batch[1:], handle, zero_copy=zero_copy, return_recv_hook=True, out=out
            )
        )
        assert results[-1][0] is out
    for batch, (y, _, hook) in zip(batches, results, strict=True):
        hook()
        same(y, layer(*batch))
    with pytest.raises(InvalidError, match="already been called"):
        hook()
    buffer.destroy()
    with pytest.raises(InvalidError, match="destroyed"):
        buffer.low_latency_dispatch(x, ids, MOST, EXPERTS)


@pytest.mark.parametrize("hosts", [1, 2])
def test_low_latency(hosts):
    processes(3, on_group(functools.partial(low_latency, hosts), "gloo"))


def many_tokens(hosts, rank, size):
    buffer, local = buffer_of(size, hosts=hosts), EXPERTS // size
    everyone = [tokens(peer, [70, 0, 33][peer]) for peer in range(size)]
    x, ids, weights = everyone[rank]
    all_x, all_ids, _ = (torch.cat(parts) for parts in zip(*everyone, strict=True))
    here = (all_ids // local == rank).any(1)

    per_rank, per_host, per_expert, in_rank, event = buffer.get_dispatch_layout(
        ids,
        EXPERTS,
        previous_event=buffer.capture(),
        async_finish=True,
        allocate_on_comm_stream=True,
    )
    layout = {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_host,
        "is_token_in_rank": in_rank,
        "num_tokens_per_expert": per_expert,
    }
    rows, recv_ids, recv_weights, counts, handle, event = buffer.dispatch(
        x,
        topk_idx=ids,
        topk_weights=weights,
        expert_alignment=4,
        **layout,
        previous_event=event,
        async_finish=True,
        config=deep_ep.Config(num_sms=20),
    )
    event.current_stream_wait()
    same(in_rank, torch.stack([(ids // local == peer).any(1) for peer in range(size)], 1))
    same(per_rank, in_rank.sum(0).int())
    assert per_expert.tolist() == [(ids == expert).any(1).sum() for expert in range(EXPERTS)]
    across = [in_rank[:, :2].any(1).sum(), in_rank[:, 2].sum()]
    assert per_host is None if hosts == 1 else per_host.tolist() == across
    same(rows, all_x[here])
    sent = [[(one[1] // local == to).any(1).sum() for to in range(size)] for one in everyone]
    same(handle[0], torch.tensor(sent).cumsum(0).int())
    taken = [(all_ids == rank * local + expert).any(1).sum().item() for expert in range(local)]
    assert counts == [-(-count // 4) * 4 for count in taken]

    outputs = layer(rows, torch.where(recv_ids < 0, -1, recv_ids + rank * local), recv_weights)
    y, back, event = buffer.combine(outputs, handle, recv_weights, (x, x), async_finish=True)
    with event:
        pass
    same(y, layer(x, ids, weights) + 2 * x)
    same(back.sum(1), (weights * (ids >= 0)).sum(1))

    quantised = x.to(torch.float8_e4m3fn), x[:, :5].float().t().contiguous().t()
    (fp8, scales), *rest, _ = buffer.dispatch(quantised, handle)
    assert rest == [None] * 4
    same(fp8.bfloat16(), rows)
    same(scales, rows[:, :5].float())

    padded, padded_ids, _, counts, handle, _ = buffer.dispatch(
        x, topk_idx=ids, topk_weights=weights, num_worst_tokens=210, **layout
    )
    assert (len(padded), counts) == (210, [])
    same(padded[: len(rows)], rows)
    assert (padded_ids[len(rows) :] == -1).all()
    same(buffer.combine(padded, handle)[0], x * in_rank.sum(1, keepdim=True))

    again, no_ids, no_weights, counts, _, _ = buffer.dispatch(x, **layout)
    same(again, rows)
    assert (no_ids, no_weights, counts) == (None, None, taken)

    # More tokens on one rank than the exchange has room for.
    crowd = noise(rank, 20_000 if rank == 0 else 1, 8, dtype=torch.bfloat16).to(DEVICE)
    chosen = torch.tensor([[EXPERTS - 1, -1, -1]], device=DEVICE).expand(len(crowd), 3)
    rows, _, _, _, handle, _ = buffer.dispatch(crowd, topk_idx=chosen, **layout)
    same(buffer.combine(rows, handle)[0], crowd)
    buffer.destroy()


@pytest.mark.parametrize("hosts", [1, 2])
def test_dispatch_and_combine(hosts):
    processes(3, on_group(functools.partial(many_tokens, hosts), "gloo"))


def training(rank, size):
    buffer, local = buffer_of(size), EXPERTS // size
    gains = torch.arange(1.0, EXPERTS + 1, device=DEVICE)

    def apply(x, ids, weights, gains):
        return (x.float() * (weights * gains[ids] * (ids >= 0)).sum(1, keepdim=True)).bfloat16()

    gradients = []
    for spread in True, False:
        x, ids, weights = tokens(rank, 9)
        leaves = [one.clone().requires_grad_() for one in (x[:, :16], weights, gains)]
        x, weights, mine = leaves
        if spread:
            got = deep_ep.autograd.dispatch(buffer, x, ids, weights, EXPERTS)
            outputs = apply(got.x, got.topk_idx, got.topk_weights, mine[rank * local :][:local])
            y = deep_ep.autograd.combine(buffer, outputs, got.handle)
        else:
            y = apply(x, ids, weights, mine)
        (y * noise(7 + rank, 9, 16).to(DEVICE)).sum().backward()
        dist.all_reduce(mine.grad)
        gradients.append([y.detach(), *(leaf.grad for leaf in leaves)])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    buffer.destroy()


def test_gradients_are_those_of_the_layer_in_one_process():
    processes(2, on_group(training))


def dispatch(buffer, x, ids, weights, experts=EXPERTS):
    per_expert = buffer.get_dispatch_layout(ids, experts)[2]
    return buffer.dispatch(x, num_tokens_per_expert=per_expert, topk_idx=ids, topk_weights=weights)


def decode(buffer, x, ids, most=MOST):
    return buffer.low_latency_dispatch(x, ids, most, EXPERTS)


def mistakes(rank, size):
    x, ids, weights = tokens(rank, 4)
    right = {decode: (x, ids), dispatch: (x, ids, weights)}
    for call, wrong, kind, words in [
        (
            decode,
            (x.float(), ids),
            InvalidError,
            "x is torch.float32, and should be torch.bfloat16",
        ),
        (decode, (x, ids[:3]), InvalidError, "topk_idx has 3 tokens"),
        (decode, (x.to("meta"), ids), InvalidError, "x is on meta"),
        (decode, (x, ids, 3), InvalidError, "num_max_dispatch_tokens_per_rank is 3"),
        (decode, (x, ids, 4096), InvalidError, "num_rdma_bytes"),
        (decode, (x[:, :128], ids), Error, "dispatched with hidden"),
        (decode, (x, ids + 99), Error, "expert"),
        (dispatch, (x, ids, weights[:, :2]), InvalidError, r"topk_weights is \[4, 2\]"),
        (dispatch, (x, ids, weights, 8), MismatchError, "num_experts"),
    ]:
        buffer = buffer_of(size)
        with pytest.raises((kind, PeerFailedError), match=words):  # noqa: PT012
            call(buffer, *(wrong if rank else right[call]))
            buffer.destroy()


def test_a_mistake_is_named_on_every_rank():
    processes(2, on_group(mistakes, "gloo"))


def masking(rank, size):
    buffer = buffer_of(size, enable_shrink=True)
    x, ids, weights = tokens(rank, 5)

    def step(alive):
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, use_fp8=False)
        y = buffer.low_latency_combine(experts(rows, rank), ids, weights, handle)[0]
        same(y, layer(x, ids, weights * (ids < alive * EXPERTS // size)))

    step(3)
    buffer.low_latency_clean_mask_buffer()
    kill(2)
    if rank == 0:
        buffer.low_latency_update_mask_buffer(2, True)
    step(2)
    buffer.low_latency_query_mask_buffer(mask := torch.ones(3, dtype=torch.int32, device=DEVICE))
    with pytest.raises(NotImplementedError, match="unmask"):
        buffer.low_latency_clean_mask_buffer()
    buffer.destroy()
    return mask.tolist()


def test_a_dead_rank_is_masked():
    assert processes(3, on_group(masking, "gloo"), dying=[2]) == [[0, 0, 1]] * 2


def decode_without(buffer, rank, absent):
    x, ids, weights = tokens(rank, 5)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, use_fp8=False)
    y = buffer.low_latency_combine(experts(rows, rank), ids, weights, handle)[0]
    served = ~torch.isin(ids // len(rows), torch.tensor(absent, device=DEVICE))
    same(y, layer(x, ids, weights * served))


def returning(store, rank, _):
    """Rank 0 dies before any dispatch, and process 3 takes its place. Then 4 replaces rank 2.

    Each first comes with a wrong argument, which leaves the others serving.
    """
    size, meeting = 3, dist.PrefixStore("rejoin", store)
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, size, EXPERTS)
    options = {"num_rdma_bytes": hint, "low_latency_mode": True, "enable_shrink": True}
    lost = {3: 0, 4: 2}
    if rank < size:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        buffer = deep_ep.Buffer(dist.group.WORLD, **options)
    else:
        store.wait([f"start/{rank}"])
        with pytest.raises((MismatchError, PeerFailedError), match="enable_shrink"):
            deep_ep.Buffer(deep_ep.Rejoin(meeting, lost[rank], size), 0, hint, True)
        buffer = deep_ep.Buffer(deep_ep.Rejoin(meeting, lost[rank], size), **options)
        decode_without(buffer, lost[rank], [])
    for spare in range(max(rank + 1, size), 5):
        store.set(f"ready/{spare}/{buffer.rank}", "")
        if buffer.rank == lost[spare]:
            store.wait([f"ready/{spare}/{peer}" for peer in range(size)])
            os.kill(os.getpid(), signal.SIGKILL)
        back, steps = [], 0
        with pytest.warns(UserWarning, match="could not rejoin"):  # noqa: PT031
            while not back:
                decode_without(buffer, buffer.rank, [lost[spare]])
                back, steps = buffer.admit(meeting), steps + 1
                if steps == 2:
                    store.set(f"start/{spare}", "")
        assert back == [lost[spare]]
        decode_without(buffer, buffer.rank, [])
    buffer.clean_low_latency_buffer(MOST, HIDDEN, EXPERTS)
    buffer.destroy()
    return buffer.rank


def test_a_restarted_rank_rejoins_while_the_others_serve():
    assert processes(5, returning, dying=[0, 2]) == [1, 0, 2]


def test_a_rank_that_nobody_admits_gives_up():
    with pytest.raises(DeadlineError, match="rank 1 was not admitted"):
        deep_ep.Buffer(deep_ep.Rejoin(dist.HashStore(), 1, 2, timeout=0.1), device="cpu")


def test_one_command_makes_deep_ep_ours_in_spawned_workers_too(tmp_path):
    (tmp_path / "deep_ep").mkdir()
    (tmp_path / "deep_ep/__init__.py").write_text("raise ImportError('the installed DeepEP')")
    (tmp_path / "app").mkdir()
    program = tmp_path / "app/program.py"
    program.write_text(
        inspect.cleandoc("""
        import multiprocessing, os
        def work():
            from deep_ep.utils.event import EventOverlap
            from deep_ep.buffers.elastic import ElasticBuffer
            import deep_ep, warpwire.deep_ep as ours
            assert (deep_ep, EventOverlap) == (ours, ours.EventOverlap)
            assert ElasticBuffer is ours.ElasticBuffer
            assert deep_ep.utils.EventHandle is ours.EventHandle
            print(os.environ["EP_DISABLE_GIN"], "libnccl" in os.environ["LD_PRELOAD"])
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
        """)
    )
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "warpwire", "deep-ep", "--nccl", "--", sys.executable, program]
    assert subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}) == b"1 True\n"


def graphs(rank, size):
    buffer, batch = buffer_of(size), tokens(rank, MOST)

    def step():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            *batch[:2], MOST, EXPERTS, use_fp8=False, return_recv_hook=True
        )
        hook()
        y = buffer.low_latency_combine(experts(rows, rank), *batch[1:], handle)[0]
        per_expert = buffer.get_dispatch_layout(batch[1], EXPERTS)[2]
        rows, _, _, _, handle, event = buffer.dispatch(
            batch[0],
            num_tokens_per_expert=per_expert,
            topk_idx=batch[1],
            num_worst_tokens=size * MOST,
            async_finish=True,
        )
        event.current_stream_wait()
        return y, buffer.combine(rows, handle)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, copies = step()
    for seed in 1, 2, 3:
        for tensor, fresh in zip(batch, tokens(rank, MOST, seed), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        same(y, layer(*batch))
        same(copies, step()[1])
    buffer.destroy()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
def test_both_kinds_of_call_can_be_captured():
    processes(2, on_group(graphs, "gloo"))


def from_threads(rank, size):
    buffer, batch = buffer_of(size, device="cpu"), [one.cpu() for one in tokens(rank, 4)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: dispatch(buffer, *batch)[0], range(8)))
    for rows in found:
        same(rows, found[0])


def test_dispatches_from_several_threads_run_one_at_a_time():
    processes(2, on_group(from_threads, "gloo"))
