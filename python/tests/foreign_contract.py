"""The contract's main cases, for kernels in any language.

Each takes a communicator and a language, which has `launch(name, devcomm, *arguments, blocks)`,
`check(found, wanted)`, and the `source` file of its kernels.
"""

import contextlib
import time

import pytest
import torch
from support import kill, noise

import warpwire

ROUTES = {
    "direct": (2, {}),
    "tcp": (4, {"hosts": 2, "net": "tcp"}),
    "gdaki-soft": (2, {"hosts": 2, "net": "gdaki-soft"}),
}


def window(comm, shape, dtype):
    made = comm.window("test", shape, dtype)
    return made, torch.from_dlpack(made)


def zeros(comm, count, dtype=torch.int64):
    return torch.zeros(count, dtype=dtype, device=comm.device)


def transfers_of_any_size_and_alignment(comm, language):
    room, devcomm = 600_000, comm.devcomm(barriers=1)
    (to, found), (source, own) = window(comm, room, "uint8"), window(comm, room, "uint8")
    mine, theirs = (
        noise(rank % comm.size, room, dtype=torch.uint8) + 1 for rank in (comm.rank, comm.rank - 1)
    )
    own.copy_(mine)
    for how in range(4):
        for at, start, count in [
            *[(0, 0, 0), (room, room, 0), (3, 5, 1), (8, 16, 8), (1, 2, 9), (4, 4, 29)],
            *[(16, 32, 4096), (7, 7, 70_001), (1, 6, room - 6)],
        ]:
            found.zero_()
            language.launch("transfer", devcomm, to, source, own.clone(), at, start, count, how)
            wanted = torch.zeros_like(theirs)
            wanted[at : at + count] = theirs[start : start + count]
            language.check(found, wanted)


def a_signal_covers_earlier_puts(comm, language):
    devcomm, count = comm.devcomm(contexts=3, signals=3, barriers=3), 20_011
    inbox, source = (comm.window("test", 3 * count, "int32") for _ in range(2))
    wrong = zeros(comm, 1, torch.int32)
    for _ in range(2):
        language.launch("ordering", devcomm, inbox, source, wrong, 10, count, blocks=3)
    language.check(wrong, torch.zeros_like(wrong))


def values_of_each_size(comm, language):
    windows = [window(comm, comm.size, one) for one in ("int8", "int16", "float32", "int64")]
    language.launch("values", comm.devcomm(signals=1), *(one for one, _ in windows))
    ranks = torch.arange(comm.size)
    wanted = -1 - ranks, -300 - ranks, ranks + 0.5, ranks + (1 << 40)
    for (_, found), values in zip(windows, wanted, strict=True):
        language.check(found, values.to(found.dtype))


def counters_free_the_source(comm, language):
    devcomm, count, seen = comm.devcomm(signals=2, counters=2, barriers=1), 50_000, zeros(comm, 6)
    (inbox, found), (source, _) = window(comm, count, "int32"), window(comm, count, "int32")
    language.launch("counting", devcomm, inbox, source, seen, count)
    language.check(found, torch.full_like(found, (comm.rank - 1) % comm.size + 1))
    language.check(seen, torch.tensor([7, 1, 0, 0, 0, 1]))


def teams_and_pointers(comm, language):
    seen, marks = zeros(comm, 5), comm.window("test", comm.size, "int32")
    language.launch("teams", comm.devcomm(barriers=1), marks, seen)
    near = sum(comm.route(peer) == "direct" for peer in range(comm.size))
    place = comm.rank % near
    language.check(
        seen, torch.tensor([near, place, comm.size // near, comm.size - near + place, 7 * near])
    )


def multimem_sums_and_stores(comm, language):
    near = [peer for peer in range(comm.size) if comm.route(peer) == "direct"]
    count = 1000
    (values, own), (sums, found) = (window(comm, len(near) * count, "float32") for _ in range(2))
    assert values.multimem() == sums.multimem()
    steps = torch.arange(len(near) * count, dtype=torch.float32)
    own.copy_(steps + comm.rank)
    language.launch("sum_and_spread", comm.devcomm(barriers=1), values, sums, count)
    language.check(found, len(near) * steps + sum(near))


def remote_atomics_and_signals_that_are_set(comm, language):
    devcomm = comm.devcomm(signals=1, barriers=1, remote_atomics=True)
    (cells, found), seen = window(comm, 2, "int64"), zeros(comm, 4)
    language.launch("take_turns", devcomm, cells, seen)
    language.check(seen, torch.tensor([0, 5, 5, 9]))
    language.check(found, torch.tensor([0 if comm.rank else sum(range(comm.size + 1)), 7]))


CASES = [
    transfers_of_any_size_and_alignment,
    a_signal_covers_earlier_puts,
    values_of_each_size,
    counters_free_the_source,
    teams_and_pointers,
    multimem_sums_and_stores,
    remote_atomics_and_signals_that_are_set,
]


def a_target_that_runs_no_kernel_receives(comm, language):
    devcomm, count = comm.devcomm(signals=1), 1 << 18
    (inbox, found), (source, own) = window(comm, count, "int32"), window(comm, count, "int32")
    own.fill_(9)
    if comm.rank == comm.size - 1:
        language.launch("send", devcomm, inbox, source, count)
    deadline = time.monotonic() + 60
    while comm.rank == 0 and not (found.cpu() == 9).all():
        assert time.monotonic() < deadline
    comm.barrier()


def a_grid_that_waits_must_be_resident(comm, language):
    devcomm, seen = comm.devcomm(barriers=1), zeros(comm, 5)
    marks = comm.window("test", comm.size, "int32")
    with pytest.raises(
        warpwire.InvalidError, match=r"`teams\w*` has 9000 blocks .* can be resident"
    ):
        language.launch("teams", devcomm, marks, seen, blocks=9000)
    stranger = comm.split(0).window("stranger", comm.size, "int32")
    with pytest.raises(warpwire.InvalidError, match="belongs to another communicator"):
        language.launch("teams", devcomm, stranger, seen)
    devcomm.check()


def _place(language, which):
    lines = language.source.read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith(f"<{which}>"))
    return rf"in `misuse` at \S*{language.source.name}:{line} "


def mistakes_are_named_and_write_nothing(comm, language):
    (guarded, found), went_on = window(comm, 24, "int32"), zeros(comm, 1)
    found.copy_(before := torch.arange(24, dtype=torch.int32) + 100 * comm.rank)
    for which, number, words in [
        (0, 5, "elements 5..9 are out of bounds: the length is 8 on rank 1"),
        (0, -1, "elements -1..3 are out of bounds"),
        (0, 1 << 62, "elements 4611686018427387904.."),
        (1, 6, "elements 6..10 are out of bounds"),
        (2, 1 << 32, "peer 4294967296 is out of range"),
        (3, 1, "signal 1 is out of range: the devcomm has 1"),
        (4, 1, "context 1 is out of range: the devcomm has 1"),
        (5, 0, "barrier 0 is out of range: the devcomm has 0"),
        (6, 5, "elements 5..9 are out of bounds"),
        (7, -3, "expert -3 is unknown"),
        (8, 2, "waiting for signal 0 on context 0 to reach 2; it is 0"),
    ]:
        devcomm = comm.devcomm(signals=1)
        if comm.rank == 0:
            kind = warpwire.DeadlineError if which == 8 else warpwire.KernelError
            language.launch("misuse", devcomm, guarded[8:16], went_on, which, number)
            with pytest.raises(kind, match=f"(?s){_place(language, which)}.*{words}"):
                comm.synchronize()
            with pytest.raises(kind):
                language.launch("misuse", devcomm, guarded[8:16], went_on, 0, 0)
    comm.barrier()
    language.check(went_on, torch.zeros_like(went_on))
    language.check(found, before)


def a_launch_behind_a_fault_sends_no_signal(comm, language):
    devcomm, went_on = comm.devcomm(signals=1), zeros(comm, 1)
    memory = comm.window("test", 8, "int32")
    language.launch("misuse", devcomm, memory, zeros(comm, 1), -1, 0)
    comm.barrier()
    if comm.rank == 0:
        language.launch("misuse", devcomm, memory, went_on, 8, 1)
        language.launch("misuse", devcomm, memory, went_on, 0, 0)
        with pytest.raises(warpwire.DeadlineError):
            comm.synchronize()
    comm.barrier()
    if comm.rank == 1:
        language.launch("misuse", devcomm, memory, went_on, 8, 1)
        with pytest.raises(warpwire.PeerFailedError, match="to reach 1; it is 0"):
            comm.synchronize()
    comm.barrier()
    language.check(went_on, torch.zeros_like(went_on))


def a_dead_peer_is_named(comm, language):
    devcomm, memory = comm.devcomm(signals=1), comm.window("test", 8, "int32")
    language.launch("misuse", devcomm, memory, zeros(comm, 1), -1, 0)
    comm.synchronize()
    kill(1)
    language.launch("misuse", devcomm, memory, zeros(comm, 1), 9, 1)
    with pytest.raises(warpwire.PeerFailedError, match=f"gave up on rank 1 {_place(language, 9)}"):
        comm.synchronize()
    comm.abort("rank 1 has died")


def has_software_nic(comm):
    return any(comm.route(peer) == "gdaki-soft" for peer in range(comm.size))


@contextlib.contextmanager
def sparing_the_software_nic(comm):
    """It stalls while CUDA loads a kernel, so each of Triton's must end before the next loads."""
    import triton

    def finish(_):
        if has_software_nic(comm) and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    triton.knobs.runtime.launch_exit_hook.add(finish)
    yield
    triton.knobs.runtime.launch_exit_hook.remove(finish)


#: These need the kernels to run.
FAULTS = [
    a_target_that_runs_no_kernel_receives,
    a_grid_that_waits_must_be_resident,
    mistakes_are_named_and_write_nothing,
    a_launch_behind_a_fault_sends_no_signal,
]
