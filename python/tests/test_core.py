"""Communicators, windows, streams and the calls on them."""

import gc
import os
import weakref

import numpy
import pytest
import torch
import torch.distributed as dist
from support import DEVICE, kill, noise, on_comm, on_group, processes, same

import warpwire
from warpwire import InvalidError, MismatchError, PeerFailedError

ROUTES = pytest.mark.parametrize("hosts", [1, 2])


def library():
    if DEVICE == "cpu":
        return numpy
    import cupy

    return cupy


def arrays(comm):
    xp, window = library(), comm.window("w", (4, 3), torch.float32)
    tensor, by_dlpack, by_interface = (
        torch.from_dlpack(window),
        xp.from_dlpack(window),
        xp.asarray(window),
    )
    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((4, 3), torch.float32, DEVICE)
    # Until 2.2.5, NumPy makes whatever it takes by DLPack read-only.
    read_only = xp is numpy and numpy.lib.NumpyVersion(numpy.__version__) < "2.2.5"
    (by_interface if read_only else by_dlpack)[1] = 5
    assert by_dlpack[1].tolist() == [5] * 3
    by_interface[2, 1] = 7
    assert tensor.sum() == 22
    assert torch.from_dlpack(window[2]).tolist() == [0, 7, 0]
    assert torch.from_dlpack(window[1:3].view(numpy.int32, 6))[0] == 0x40A00000
    assert torch.from_dlpack(window[4:]).shape == (0, 3)
    # torch takes FP8 by DLPack from 2.10 on.
    fp8 = [torch.float8_e4m3fn] * (torch.__version__ >= "2.10")
    for dtype in (torch.bfloat16, *fp8, torch.bool, torch.complex64, torch.uint16):
        assert torch.from_dlpack(comm.buffer(3, dtype)).dtype == dtype
    with pytest.raises(IndexError):
        window[4]
    with pytest.raises(InvalidError, match="wrong size"):
        window.view("float64")
    with pytest.raises(InvalidError, match="dtype is str"):
        comm.window("w", 1, str)
    comm.close()
    with pytest.raises(InvalidError, match="the Window is closed"):
        torch.from_dlpack(window)
    del tensor, by_dlpack
    assert by_interface.sum() == 22


def test_a_window_is_an_array_of_each_library_and_outlives_its_communicator():
    processes(1, on_comm(arrays))


def one_sided(comm):
    rma, peer, xp = comm.rma(), 1 - comm.rank, library()
    assert comm.route(peer) in ("direct", "tcp")
    window = comm.window("w", (2 + comm.rank, 1001), "float32", uneven=True)
    message = noise(comm.rank, 1001, 2).to(DEVICE)[:, 0]
    rma.put(peer, window[1], message, signal=3)
    rma.wait_signal([peer], 3)
    same(torch.from_dlpack(window[1]), noise(peer, 1001, 2)[:, 0])

    stream, back = comm.stream(), xp.zeros(2002, "float32")
    comm.synchronize()
    rma.barrier(stream=stream)
    rma.get(peer, back[::2], window[1], stream=stream)
    same(torch.as_tensor(back[::2].copy()), message)
    rma.put(peer, window[0][:0], xp.zeros(0, "float32"), signal=0, stream=stream)
    rma.wait_signal([peer], 0, stream=stream)

    with pytest.raises(InvalidError, match="source is float64, and should be float32"):
        rma.put(peer, window[0], message.double())
    with pytest.raises(InvalidError, match="to is a Tensor, and should be a window"):
        rma.put(peer, message, message)
    with pytest.raises(InvalidError, match="source is on meta"):
        rma.put(peer, window[0], message.to("meta"))
    with pytest.raises(InvalidError, match="out of bounds on rank 0"):
        rma.put(0, window[2], message)
    rma.barrier(stream=stream)
    stream.synchronize()

    window.suspend()
    with pytest.raises(InvalidError, match="suspended"):
        rma.put(peer, window[0], message)
    window.resume()
    same(torch.from_dlpack(window[1]), noise(peer, 1001, 2)[:, 0])
    return comm.route(peer)


@ROUTES
def test_puts_gets_and_signals(hosts):
    assert processes(2, on_comm(one_sided, hosts=hosts)) == [["direct", "tcp"][hosts - 1]] * 2


def test_a_stream_keeps_its_arrays_until_it_has_run():
    with warpwire.Communicator.from_env(device="cpu") as comm:
        rma, stream, window = comm.rma(), comm.stream(), comm.window("w", 9, "int64")
        other = comm.rma()
        rma.wait_signal([0], 0, stream=stream)
        message = numpy.arange(9)
        # One `Rma` would run the calls in order, and the signal would never come.
        other.put(0, window, message, stream=stream)
        alive = weakref.ref(message)
        del message
        gc.collect()
        assert alive() is not None
        rma.signal(0, 0)
        stream.synchronize()
        assert numpy.asarray(window).tolist() == list(range(9))
        assert alive() is None


def reductions_of(comm):
    run, me, xp = comm.collectives(algorithm="two_hops"), comm.rank, library()
    results = []
    for op in "and", "or", "xor":
        run.all_reduce(bits := xp.full(1, 3 << me, "uint8"), bits, op)
        results.append(bits)
    for dtype, factor in ("int8", -me), ("float16", 0.5 + me), ("float64", xp.full(1, 0.25 + me)):
        run.all_reduce(total := xp.zeros(1, dtype), xp.full(1, 4, dtype), factor=factor)
        results.append(total)
    comm.synchronize()
    with pytest.raises(InvalidError, match="algorithm is"):
        comm.collectives(algorithm="ring")
    with pytest.raises(InvalidError, match="a deadline is above zero"):
        run.set_timeout(0)
    with pytest.raises(InvalidError, match="the factor is 128, which is no int8"):
        run.all_reduce(small := xp.zeros(1, "int8"), small, factor=128)
    return [one.item() for one in results]


def test_bitwise_and_premultiplied_reductions():
    assert processes(2, on_comm(reductions_of)) == [[2, 7, 5, -4, 8, 6]] * 2


def collectives_of(comm):
    run, me, xp = comm.collectives(), comm.rank, library()
    window = comm.window("sums", 5, "int32")
    run.all_reduce(window, xp.full(5, me + 1, "int32"), "product")
    gathered = xp.zeros((2, 3), "bool").T
    run.all_gather(gathered, xp.asarray([True, me == 1]))
    text = numpy.frombuffer(b"warpwire", "uint8")
    copy = xp.asarray(text) if me == 2 else xp.zeros(8, "uint8")
    run.broadcast(copy, 2)
    ring = xp.zeros(100_000)
    run.batch(receives=[(ring, (me - 1) % 3)], sends=[(xp.full(100_000, float(me)), (me + 1) % 3)])
    comm.synchronize()
    assert xp.asarray(window).tolist() == [6] * 5
    assert gathered.tolist() == [[True, False], [True, True], [True, False]]
    assert copy.tobytes() == b"warpwire"
    assert (ring == (me - 1) % 3).all()

    wanted = (
        (InvalidError, "output is int64, and should be")
        if me == 1
        else (PeerFailedError, "output is")
    )
    with pytest.raises(wanted[0], match=wanted[1]):  # noqa: PT012
        run.all_reduce(xp.zeros(3, "int64" if me == 1 else "float32"), xp.zeros(3, "float32"))
        comm.synchronize()
    half = comm.split(me % 2)
    return half.size, half.all_gather(b"%d" % me)


def test_collectives_and_a_refusal_that_strands_nobody():
    evens = (2, [b"0", b"2"])
    assert processes(3, on_comm(collectives_of)) == [evens, (1, [b"1"]), evens]


def own_kernels(comm):
    kernels, me = comm.load(os.environ["WARPWIRE_TEST_KERNELS"]), comm.rank
    devcomm, inbox = comm.devcomm(signals=2), comm.window("inbox", 1001, "float32")
    ragged = comm.window("ragged", 3 + me, "uint64", uneven=True)
    out, grid = torch.zeros(4, dtype=torch.float64, device=DEVICE), {"blocks": 2, "threads": 64}
    devcomm.launch(kernels["pass_on"], 1, noise(me, 1001).to(DEVICE), inbox, **grid)
    pair = numpy.array([1, 77], "uint32").tobytes()
    devcomm.launch(kernels["echo"], -5, 0.5, pair, ragged, out, **grid)
    comm.synchronize()
    same(torch.from_dlpack(inbox), noise(1 - me, 1001))
    assert out.tolist() == [-5, 0.5, 77, 4 - me]

    for arguments, complaint in [
        ((256, inbox, inbox), "round is 256, which is no uint8"),
        ((1, out, inbox), "message is float64, and should be float32"),
        ((1, inbox, out.float()), "argument `inbox` of kernel `pass_on` must be a window"),
        ((1, inbox), r"pass_on\(round, message, inbox\)> cannot take 2 arguments"),
    ]:
        with pytest.raises(InvalidError, match=complaint):
            devcomm.launch(kernels["pass_on"], *arguments, **grid)
    with pytest.raises(InvalidError, match="argument `pair` of kernel `echo` has 1 bytes"):
        devcomm.launch(kernels["echo"], 0, 0, b"x", ragged, out, **grid)
    comm.barrier()
    if me == 0:
        with pytest.raises(warpwire.KernelError, match=r"(?s)lib.rs:\d+.*index 3 is out of bounds"):  # noqa: PT012
            devcomm.launch(kernels["echo"], 0, 0, pair, ragged, out[:3], **grid)
            comm.synchronize()
    comm.barrier()


@ROUTES
def test_a_rust_kernel_is_loaded_and_launched(hosts):
    processes(2, on_comm(own_kernels, hosts=hosts))


def test_a_file_without_kernels_is_refused(tmp_path):
    (tmp_path / "notes.so").write_text("no library" * 20)
    with warpwire.Communicator.from_env(device="cpu") as comm:
        for path, complaint in [
            (tmp_path / "absent.so", "No such file"),
            (tmp_path / "notes.so", "invalid ELF header"),
            (numpy.random.mtrand.__file__, "not built with warpwire-device"),
        ]:
            with pytest.raises(InvalidError, match=complaint):
                comm.load(path)


def decode(comm):
    moe = comm.moe(experts=3, hidden=130, topk=2, max_tokens=4)
    batch, x = moe.batch(), noise(comm.rank, 3, 130, dtype=torch.bfloat16).to(DEVICE)
    ids = torch.tensor([[0, 2], [1, -1], [2, 2]], device=DEVICE)
    moe.dispatch(batch, x.view(torch.uint16), ids)
    y = torch.empty_like(x)
    moe.combine(y, batch, batch.rows, torch.ones(3, 2, device=DEVICE))
    same(y, x * torch.tensor([[2], [1], [2]], device=DEVICE))
    return list(moe.local_experts), torch.from_dlpack(batch.counts).tolist()


def test_moe_without_torch_groups():
    assert processes(2, on_comm(decode)) == [([0, 1], [2, 2]), ([2], [4])]


def disagree(comm):
    with pytest.raises(MismatchError, match=r"shape in `window`: rank 0 gave \(2, 3\); rank 1"):
        comm.window("w", (3, 2) if comm.rank else (2, 3), "int8")
    with pytest.raises(MismatchError, match="signals"):
        comm.devcomm(signals=-comm.rank)
    with pytest.raises(InvalidError, match="shape is"):
        comm.window("w", -1, "int8")
    return comm.settings["WARPWIRE_TIMEOUT_MS"]


def test_ranks_that_disagree_are_told_of_the_argument():
    settings = warpwire.run_threads(2, disagree, device="cpu", timeout=61)
    assert {(one.value, one.source) for one in settings} == {("61000", "builder")}


def test_bad_options_and_a_failing_thread():
    with pytest.raises(InvalidError, match="WARPWIRE_TCP_SOCKETS"):
        warpwire.Communicator.from_env(settings={"WARPWIRE_TCP_SOCKETS": 0})
    with pytest.raises(InvalidError, match="device is 'cuda:first'"):
        warpwire.Communicator.from_env(device="cuda:first")
    with pytest.raises(TypeError, match="no option 'timeout_ms'"):
        warpwire.Communicator.from_env(timeout_ms=1)
    with pytest.raises(ZeroDivisionError):
        warpwire.run_threads(3, lambda comm: (1 / comm.rank, comm.barrier()), device="cpu")


def test_a_wait_ends_at_its_deadline():
    with warpwire.Communicator.from_env(device="cpu", timeout=3) as comm:
        rma = comm.rma()
        with pytest.raises(warpwire.DeadlineError, match="waiting for signal 2 from rank 0"):
            rma.wait_signal([0], 2)


def survive(comm):
    run = comm.collectives()
    kill(0)
    with pytest.raises(PeerFailedError, match="rank 0"):
        run.barrier()
    with comm.shrink() as rest:
        rest.collectives().barrier()
        return rest.rank, rest.size


def test_a_rank_that_dies_raises_on_the_others_who_can_go_on():
    assert processes(3, on_comm(survive, device="cpu"), dying=[0]) == [(0, 2), (1, 2)]


def twice_from_a_stale_store(store, rank, size):
    if rank == 1:
        # Rank 0 has answered the stale nonce before the real one comes.
        store.set("warpwire/nonce/1", "warpwire/of-a-rank-that-died")
        store.wait(["warpwire/of-a-rank-that-died"])
    for _ in range(2):
        with warpwire.Communicator.from_store(store, rank, size, device="cpu") as comm:
            comm.barrier()


def from_a_subgroup(rank, size):
    group = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(InvalidError, match="group"):
            warpwire.Communicator.from_group(group)
        return None
    with warpwire.Communicator.from_group(group, device="cpu") as comm:
        return comm.all_gather(b"%d" % rank)


def test_communicators_from_torch():
    processes(2, twice_from_a_stale_store)
    pair = [b"0", b"2"]
    assert processes(3, on_group(from_a_subgroup, "gloo")) == [pair, None, pair]
    with pytest.raises(warpwire.DeadlineError, match=r"waiting for ranks \[1\]"):
        warpwire.Communicator.from_store(dist.HashStore(), 0, 2, timeout=0.1)
