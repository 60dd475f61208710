"""The kernels of foreign_contract.py in Triton. contract.cu has the same ones."""

import triton
import triton.language as tl

import warpwire.triton as ww

BLOCK = tl.constexpr(1024)


@triton.jit
def neighbours(comm):
    me = ww.rank(comm)
    return (me + 1) % ww.size(comm), (me + ww.size(comm) - 1) % ww.size(comm)


@triton.jit
def fill(start, count, value):
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(start + at, value, at < count)


@triton.jit(do_not_specialize=["at", "start", "count", "how"])
def transfer(comm, to, source, plain, at, start, count, how):
    after, before = neighbours(comm)
    ww.barrier(comm, 0)
    if how == 0:
        ww.put(comm, after, to, at, source, start, count)
    if how == 1:
        ww.put(comm, after, to, at, plain, start, count)
    if how == 2:
        ww.get(comm, before, to, at, source, start, count)
    if how == 3:
        ww.get(comm, before, ww.local(to), at, source, start, count)
    ww.flush(comm)
    ww.barrier(comm, 0)


@triton.jit
def ordering(comm, inbox, source, wrong, rounds, count):
    after, before = neighbours(comm)
    me = tl.program_id(0)
    first = me * count
    for turn in range(1, rounds + 1):
        fill(ww.local(source) + first, count, 1000 * turn + ww.rank(comm))
        ww.put(comm, after, inbox, first, source, first, count - 1, context=me)
        ww.put(comm, after, inbox, first + count - 1, source, first, 1, signal=me, context=me)
        ww.wait(comm, me, ww.expect(comm, me))
        for start in range(0, count, BLOCK):
            at = start + tl.arange(0, BLOCK)
            found = tl.load(ww.local(inbox) + first + at, at < count)
            tl.atomic_add(
                wrong, tl.sum(tl.where((at < count) & (found != 1000 * turn + before), 1, 0))
            )
        ww.flush(comm, context=me)
        ww.barrier(comm, me)


@triton.jit
def values(comm, small, shorts, floats, longs):
    me = ww.rank(comm)
    for peer in range(ww.size(comm)):
        ww.put_value(comm, peer, small, me, -1 - me)
        ww.put_value(comm, peer, shorts, me, -300 - me)
        ww.put_value(comm, peer, floats, me, me + 0.5)
        ww.put_value(comm, peer, longs, me, me.to(tl.int64) + (1 << 40), signal=0, add=2)
    ww.wait(comm, 0, 2 * ww.size(comm))


@triton.jit
def counting(comm, inbox, source, seen, count):
    after, before = neighbours(comm)
    fill(ww.local(source), count, ww.rank(comm) + 1)
    ww.put(comm, after, inbox, 0, source, 0, count, signal=1, add=5, weak=True, counter=1)
    ww.wait_counter(comm, 1, 1)
    fill(ww.local(source), count, 0)
    ww.signal(comm, after, 1, 2)
    ww.wait(comm, 1, 7, peer=before)
    tl.store(seen, ww.read(comm, 1))
    tl.store(seen + 1, ww.read_counter(comm, 1))
    ww.reset(comm, 1)
    ww.reset_counter(comm, 1)
    tl.store(seen + 2, ww.read(comm, 1))
    tl.store(seen + 3, ww.read_counter(comm, 1))
    tl.store(seen + 4, ww.try_wait(comm, 1, 1, peer=before, timeout=0.001))
    tl.store(seen + 5, ww.try_wait(comm, 1, 0, peer=before))
    ww.barrier(comm, 0)


@triton.jit
def teams(comm, marks, seen):
    tl.store(seen, ww.team_size(comm, "direct"))
    tl.store(seen + 1, ww.team_index(comm, "direct"))
    tl.store(seen + 2, ww.team_size(comm, "rail"))
    tl.store(seen + 3, ww.team_peer(comm, "rail", ww.team_size(comm, "rail") - 1))
    for peer in range(ww.size(comm)):
        if ww.is_direct(comm, peer):
            tl.store(ww.on(comm, peer, marks, ww.rank(comm), 1), 7)
    ww.barrier(comm, 0, team="direct")
    tl.store(seen + 4, tl.sum(tl.load(ww.local(marks) + tl.arange(0, ww.size(comm)))))
    ww.barrier(comm, 0, team="rail")
    ww.hybrid_barrier(comm, 0)


@triton.jit
def send(comm, inbox, source, count):
    ww.put(comm, neighbours(comm)[0], inbox, 0, source, 0, count, signal=0)
    ww.flush(comm)


@triton.jit(do_not_specialize=["which", "number"])
def misuse(comm, window, went_on, which, number: tl.int64):
    if which == 0:
        ww.put(comm, 1, window, number, window, 0, 4, signal=0)  # <0>
    if which == 1:
        ww.get(comm, 1, window, 0, window, number, 4)  # <1>
    if which == 2:
        ww.put_value(comm, number, window, 0, 1)  # <2>
    if which == 3:
        ww.signal(comm, 1, number)  # <3>
    if which == 4:
        ww.flush(comm, context=number)  # <4>
    if which == 5:
        ww.barrier(comm, number)  # <5>
    if which == 6:
        tl.store(ww.on(comm, 0, window, number, 4), 1)  # <6>
    if which == 7:
        ww.fail(comm, "expert {} is unknown", number)  # <7>
    if which == 8:
        ww.wait(comm, 0, number, timeout=0.1)  # <8>
    if which == 9:
        ww.wait(comm, 0, number, peer=1)  # <9>
    tl.store(went_on, 1)


@triton.jit
def sum_and_spread(comm, values, sums, count):
    mine = ww.team_index(comm, "direct") * count
    ww.barrier(comm, 0, team="direct")
    ww.multimem_sum(comm, sums, mine, values, mine, count)
    ww.multimem_store(comm, sums, mine, sums, mine, count)
    ww.barrier(comm, 0, team="direct")


@triton.jit
def take_turns(comm, cells, seen):
    after = neighbours(comm)[0]
    ww.fetch_add(comm, 0, cells, 0, ww.rank(comm) + 1)
    tl.store(seen, ww.swap(comm, after, cells, 1, 5))
    tl.store(seen + 1, ww.compare_swap(comm, after, cells, 1, 4, 6))
    tl.store(seen + 2, ww.compare_swap(comm, after, cells, 1, 5, 7))
    ww.set_signal(comm, after, 0, 9)
    tl.store(seen + 3, ww.wait_until(comm, 0, "!=", 0))
    ww.barrier(comm, 0)
