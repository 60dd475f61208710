"""The calls that a Triton program can make. In a kernel, the first argument is the devcomm."""

from typing import Any

import triton.language as tl
from triton.language import core

from ._lowering import Call, builtin

SIGNAL, WEAK, COUNTER, FROM_PEER = 1, 2, 4, 8
ARRIVE_AND_WAIT = 3
FETCH_ADD, SWAP, COMPARE_SWAP = range(3)
COMPARISONS = {"<": 1, "==": 2, "<=": 3, ">": 4, "!=": 5, ">=": 6}
TEAMS = {"world": 0, "direct": 1, "rail": 2}


def _team(name: Any) -> int:
    if name not in TEAMS:
        raise ValueError(f"team is {name!r}; it can be {', '.join(TEAMS)}")
    return TEAMS[name]


def _bytes(dtype: Any) -> int:
    return max(1, int(dtype.primitive_bitwidth) // 8)


def _notification(signal: Any, add: Any, weak: bool, counter: Any) -> list[Any]:
    flags = SIGNAL * (signal is not None) + WEAK * bool(weak) + COUNTER * (counter is not None)
    return [flags, 0 if signal is None else signal, add, 0 if counter is None else counter]


def _transfer(call: Call, to: tuple[Any, Any], source: tuple[Any, Any], count: Any) -> list[Any]:
    (dtype, to_words), (other, words) = call.memory("to", *to), call.memory("source", *source)
    if dtype != other:
        raise TypeError(f"`to` has elements of {dtype}, and `source` of {other}")
    return [*to_words, *words, count, _bytes(dtype)]


def _atomic(call: Call, at: tuple[Any, Any, Any, Any], *update: Any) -> Any:
    context, peer, cells, offset = at
    dtype, words = call.memory("cells", call.window("cells", cells), offset)
    if dtype not in (tl.int64, tl.uint64):
        raise TypeError(f"a remote atomic takes int64 or uint64, and not {dtype}")
    return call.semantic.cast(call.acquiring("atomic", context, peer, *words, *update), dtype)


def _int32(call: Call, word: Any) -> Any:
    return call.semantic.cast(word, tl.int32)


def _bool(call: Call, word: Any) -> Any:
    return call.semantic.cast(word, tl.int1)


@builtin
def rank(call: Call) -> Any:
    """Returns this rank, like `nvshmem_my_pe`."""
    return _int32(call, call("team_index", TEAMS["world"], pure=True))


@builtin
def size(call: Call) -> Any:
    """Returns the number of ranks as a constant, like `nvshmem_n_pes`."""
    return call.comm.size


@builtin
def team_size(call: Call, team: str) -> Any:
    """Returns the number of ranks in the team "world", "direct" or "rail"."""
    return _int32(call, call("team_size", _team(team), pure=True))


@builtin
def team_index(call: Call, team: str) -> Any:
    """Returns this rank's position in a team."""
    return _int32(call, call("team_index", _team(team), pure=True))


@builtin
def team_peer(call: Call, team: str, index: Any) -> Any:
    """Returns the rank at position `index` of a team, like `ncclTeamRankToWorld`."""
    return _int32(call, call("team_peer", _team(team), index))


@builtin
def is_direct(call: Call, peer: Any) -> Any:
    """Returns whether this rank can load from and store to `peer`'s windows."""
    return _bool(call, call("is_direct", peer))


@core.builtin
def local(window: Any, _semantic: Any = None) -> Any:
    """Returns a pointer to this rank's part of a window, like `ncclGetLocalPointer`."""
    return window.local


@builtin
def on(call: Call, peer: Any, window: Any, offset: Any = 0, count: Any = 0) -> Any:
    """Returns a pointer to element `offset` on a direct peer, like `ncclGetPeerPointer`.

    It fails unless the peer is direct, and has `count` elements from there on. Stores through the
    pointer are visible to the peer after a later signal to it, or a barrier.
    """
    dtype, words = call.memory("window", call.window("window", window), offset)
    semantic, pointer = call.semantic, window.local.dtype
    skipped = semantic.mul(call.word(offset), call.word(_bytes(dtype)), False)
    skipped = semantic.add(skipped, call.word(window.start), False)
    address = call("pointer", peer, *words, count, _bytes(dtype))
    # Triton sees what the offsets are multiples of, if it adds them itself.
    base = semantic.cast(semantic.sub(address, skipped, False), tl.pointer_type(tl.uint8))
    return semantic.cast(semantic.add(semantic.multiple_of(base, [256]), skipped, False), pointer)


@builtin
def put(
    call: Call,
    peer: Any,
    to: Any,
    offset: Any,
    source: Any,
    source_offset: Any,
    count: Any,
    *,
    signal: Any = None,
    add: Any = 1,
    weak: bool = False,
    counter: Any = None,
    context: Any = 0,
) -> None:
    """Starts to copy `count` elements into the window `to` on `peer`, like `ncclGin::put`.

    `source` is a window or a pointer, and must stay unchanged until a `flush`, or until `counter`
    ticks. With `signal`, the peer's signal then grows by `add`.
    """
    words = _transfer(call, (call.window("to", to), offset), (source, source_offset), count)
    call.group("put", context, peer, *words, *_notification(signal, add, weak, counter))


@builtin
def put_value(
    call: Call,
    peer: Any,
    to: Any,
    offset: Any,
    value: Any,
    *,
    signal: Any = None,
    add: Any = 1,
    weak: bool = False,
    counter: Any = None,
    context: Any = 0,
) -> None:
    """Stores a scalar in one element of the window `to` on `peer`, like `ncclGin::putValue`."""
    dtype, words = call.memory("to", call.window("to", to), offset)
    is_number = isinstance(value, int | float)
    value = call.semantic.full([], value, dtype) if is_number else call.scalar(value)
    bits = call.semantic.cast(value, dtype)
    if dtype.is_floating():
        bits = call.semantic.bitcast(bits, core.get_int_dtype(dtype.primitive_bitwidth, False))
    elif dtype.is_bool():
        bits = call.semantic.cast(bits, tl.uint8)
    then = _notification(signal, add, weak, counter)
    call.group("put_value", context, peer, *words, bits, _bytes(dtype), *then)


@builtin
def get(
    call: Call,
    peer: Any,
    to: Any,
    offset: Any,
    source: Any,
    source_offset: Any,
    count: Any,
    *,
    context: Any = 0,
) -> None:
    """Starts to copy `count` elements from the window `source` on `peer`, like `ncclGin::get`.

    `to` is a window or a pointer, and can be read after a `flush`.
    """
    words = _transfer(call, (to, offset), (call.window("source", source), source_offset), count)
    call.group("get", context, peer, *words)


@builtin
def multimem_store(
    call: Call, to: Any, offset: Any, source: Any, source_offset: Any, count: Any
) -> None:
    """Copies `count` elements into the window `to` on this rank and every direct peer.

    After the window's `multimem()`, each takes one store. A peer sees them after a later signal to
    it, or a barrier.
    """
    words = _transfer(call, (call.window("to", to), offset), (source, source_offset), count)
    call.group("multimem_store", *words)


@builtin
def multimem_sum(
    call: Call, to: Any, offset: Any, source: Any, source_offset: Any, count: Any
) -> None:
    """Sums `count` elements of the window `source` over this rank and its direct peers, into `to`.

    They are float32, float16 or bfloat16. After the window's `multimem()`, the switch adds them,
    in an order of its own.
    """
    *words, _ = _transfer(call, (to, offset), (call.window("source", source), source_offset), count)
    dtype, types = source.local.dtype.element_ty, [tl.float32, tl.float16, tl.bfloat16]
    if dtype not in types:
        raise TypeError(f"a switch sums float32, float16 and bfloat16, and not {dtype}")
    call.group("multimem_sum", *words, types.index(dtype))


@builtin
def signal(
    call: Call, peer: Any, signal: Any, add: Any = 1, *, weak: bool = False, context: Any = 0
) -> None:
    """Adds to a signal on `peer`, after this context's earlier puts to it and direct stores."""
    call.group("signal", context, peer, WEAK * bool(weak), signal, add)


@builtin
def set_signal(call: Call, peer: Any, signal: Any, value: Any, *, context: Any = 0) -> None:
    """Gives a signal on `peer` this value, like `NVSHMEM_SIGNAL_SET`, after the earlier puts to it.

    No other add or set of the signal may be in flight.
    """
    call.group("set", context, peer, signal, value)


@builtin
def fetch_add(
    call: Call, peer: Any, cells: Any, offset: Any, value: Any, *, context: Any = 0
) -> Any:
    """Adds to a 64-bit integer of the window `cells` on `peer`, and returns its old value.

    Remote atomics are atomic only with each other. The devcomm needs `remote_atomics=True`.
    """
    return _atomic(call, (context, peer, cells, offset), FETCH_ADD, 0, value)


@builtin
def swap(call: Call, peer: Any, cells: Any, offset: Any, value: Any, *, context: Any = 0) -> Any:
    """Stores `value`, and returns the old one. The rest is as for `fetch_add`."""
    return _atomic(call, (context, peer, cells, offset), SWAP, 0, value)


@builtin
def compare_swap(
    call: Call, peer: Any, cells: Any, offset: Any, expected: Any, value: Any, *, context: Any = 0
) -> Any:
    """Does a `swap` if the element holds `expected`, and either way returns its old value."""
    return _atomic(call, (context, peer, cells, offset), COMPARE_SWAP, expected, value)


@builtin
def flush(call: Call, *, context: Any = 0, timeout: float | None = None) -> None:
    """Waits until the sources of earlier puts can be reused, and the results of gets be read."""
    call.acquiring("flush", context, timeout=timeout)


@builtin
def wait(
    call: Call, signal: Any, least: Any, *, peer: Any = None, timeout: float | None = None
) -> None:
    """Waits until a signal has reached `least`, like `ncclGin::waitSignal`.

    If only one `peer` adds to it, name that: a report then does too, and the failure of another
    rank does not end the wait. `timeout` is in seconds, and replaces the devcomm's.
    """
    flags, peer = (0, 0) if peer is None else (FROM_PEER, peer)
    call.acquiring("wait", 0, flags, signal, least, peer, timeout=timeout)


@builtin
def wait_until(
    call: Call, signal: Any, compare: str, value: Any, *, timeout: float | None = None
) -> Any:
    """Waits until a signal compares with `value` like this, as unsigned numbers, and returns it."""
    if compare not in COMPARISONS:
        raise ValueError(f"compare is {compare!r}; it can be {', '.join(COMPARISONS)}")
    return call.acquiring("wait_until", 0, signal, COMPARISONS[compare], value, timeout=timeout)


@builtin
def try_wait(
    call: Call, signal: Any, least: Any, *, peer: Any, timeout: float | None = None
) -> Any:
    """Waits as `wait` does, and returns false if `peer` fails or the deadline passes."""
    return _bool(call, call.acquiring("try_wait", 0, signal, least, peer, timeout=timeout))


@builtin
def expect(call: Call, signal: Any, more: Any = 1) -> Any:
    """Adds `more` to a signal's shadow, and returns that, for `wait` to take as `least`.

    The shadow is a count beside the signal that lasts from launch to launch. So the kernel needs no
    round number, which a graph or an autotuner would repeat.
    """
    return call.group("expect", signal, more)


@builtin
def wait_counter(call: Call, counter: Any, least: Any, *, timeout: float | None = None) -> None:
    """Waits until `least` puts have ticked a counter, like `ncclGin::waitCounter`."""
    call.group("wait", 0, COUNTER, counter, least, 0, timeout=timeout)


@builtin
def read(call: Call, signal: Any) -> Any:
    """Returns a signal's value, like `ncclGin::readSignal`. The program then sees its puts."""
    return call.acquiring("read", 0, signal)


@builtin
def read_counter(call: Call, counter: Any) -> Any:
    """Returns a counter's value, like `ncclGin::readCounter`."""
    return call.group("read", COUNTER, counter)


@builtin
def reset(call: Call, signal: Any) -> None:
    """Sets a signal and its shadow to zero. Put a barrier between this and the next add."""
    call.group("reset", 0, signal)


@builtin
def reset_counter(call: Call, counter: Any) -> None:
    """Sets a counter to zero. No put that ticks it may be in flight."""
    call.group("reset", COUNTER, counter)


@builtin
def barrier(call: Call, index: Any, *, team: str = "world", timeout: float | None = None) -> None:
    """Waits until one program of each member has reached barrier `index`, like `nvshmem_barrier`.

    Their earlier direct stores, and their puts to this rank, are then visible.
    """
    whole, contexts = (_team(team), 0, 0, 0), (0, call.comm.contexts)
    call.acquiring("barrier", *whole, index, *contexts, ARRIVE_AND_WAIT, timeout=timeout)


@builtin
def hybrid_barrier(call: Call, index: Any, *, timeout: float | None = None) -> None:
    """Synchronises all ranks, and uses the network along one rail only. It covers no puts."""
    call.acquiring("hybrid_barrier", index, timeout=timeout)


@builtin
def progress(call: Call) -> Any:
    """Delivers some of what has arrived over TCP, and returns whether there was any.

    Every wait does this. Call it only in a kernel that fills the GPU and computes for long.
    """
    return _bool(call, call.group("progress"))


@builtin
def fail(call: Call, message: str, *numbers: Any) -> None:
    """Ends the program with a fault. Each `{}` in `message` shows one of up to four integers."""
    if not isinstance(message, str) or len(numbers) > 4 or message.count("{}") != len(numbers):
        raise ValueError("a message is a constant, with one `{}` for each of up to four integers")
    call("fail", call.string(message), *numbers, *[0] * (4 - len(numbers)))
