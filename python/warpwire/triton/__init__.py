"""The device API inside `@triton.jit`.

Once this is imported, a kernel takes a `DevComm` and `Window`s as ordinary arguments, and its
programs call the functions below. A whole program makes each call, with scalar arguments. Offsets
and counts are in elements, and peers are ranks in the world.

A call that fails, for a bad index, a missed deadline or a lost peer, ends the program. The host
then gets an error that names the kernel and the line.
"""

from . import _launch, _tuning
from ._language import (
    barrier,
    compare_swap,
    expect,
    fail,
    fetch_add,
    flush,
    get,
    hybrid_barrier,
    is_direct,
    local,
    multimem_store,
    multimem_sum,
    on,
    progress,
    put,
    put_value,
    rank,
    read,
    read_counter,
    reset,
    reset_counter,
    set_signal,
    signal,
    size,
    swap,
    team_index,
    team_peer,
    team_size,
    try_wait,
    wait,
    wait_counter,
    wait_until,
)

__all__ = [
    "barrier",
    "compare_swap",
    "expect",
    "fail",
    "fetch_add",
    "flush",
    "get",
    "hybrid_barrier",
    "is_direct",
    "local",
    "multimem_store",
    "multimem_sum",
    "on",
    "progress",
    "put",
    "put_value",
    "rank",
    "read",
    "read_counter",
    "reset",
    "reset_counter",
    "set_signal",
    "signal",
    "size",
    "swap",
    "team_index",
    "team_peer",
    "team_size",
    "try_wait",
    "wait",
    "wait_counter",
    "wait_until",
]

_launch.install()
_tuning.install()
