"""An all-gather through one of PyTorch's key-value stores."""

import contextlib
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _watch
from ._deadlines import running_time
from ._errors import DeadlineError, PeerFailedError

MAX_POLL_SECONDS = 0.05
#: How often the ranks' processes are checked. One that has ended is named at the second check,
#: since it may have left in good order after it had connected.
LIVENESS_SECONDS = 0.4


def machine() -> str:
    """Returns a name that is the same for all processes of one host and PID namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return secrets.token_hex(16)


def has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError as error:
        return isinstance(error, ProcessLookupError)


class StoreGather:
    """The all-gathers that connect one communicator. Only rank 0 polls more than one key.

    A store outlives restarts, so whatever is in it can be stale. Each rank therefore publishes a
    fresh nonce, and trusts only the reply under that key. The reply is rank 0's nonce, which
    prefixes all later keys.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._nonce = f"warpwire/{secrets.token_hex(16)}"
        self._round = 0
        self._machine = machine()
        #: The process ids of the ranks on this machine, after the first all-gather.
        self._local_pids: dict[int, int] = {}
        self._ended: list[int] = []
        self._last_check = running_time()

    def __call__(self, part: bytes, timeout: float) -> list[bytes]:
        self._round += 1
        if self._round == 1:
            part = f"{self._machine} {os.getpid()} ".encode() + part
        listed = self._lead(part, timeout) if self._rank == 0 else self._follow(part, timeout)
        parts = [bytes.fromhex(one) for one in listed.split(",")]
        for rank, one in enumerate(parts if self._round == 1 else ()):
            where, process, parts[rank] = one.split(b" ", 2)
            if where.decode() == self._machine:
                self._local_pids[rank] = int(process)
        return parts

    def check(self) -> None:
        """Raises if a rank's process has ended since the first all-gather.

        The ranks on its machine notice that, and tell the others through the store.
        """
        if not self._local_pids or running_time() < self._last_check + LIVENESS_SECONDS:
            return
        self._last_check, key = running_time(), f"{self._nonce}/ended"
        ended = ", ".join(f"rank {rank}" for rank in self._ended)
        self._ended = [rank for rank, process in self._local_pids.items() if has_ended(process)]
        # The store may have gone with a rank that has connected and left.
        with contextlib.suppress(RuntimeError):
            if self._store.check([key]):
                ended = self._store.get(key).decode()
            elif ended:
                self._store.set(key, ended)
        if ended:
            raise PeerFailedError(f"rank {self._rank} cannot connect: {ended} ended meanwhile")

    def _lead(self, part: bytes, timeout: float) -> str:
        store, here = self._store, f"{self._nonce}/{self._round}"
        missing = list(range(1, self._size))

        def all_arrived() -> bool:
            missing[:] = [rank for rank in missing if not store.check([f"{here}/{rank}"])]
            for nonce_key in (f"warpwire/nonce/{rank}" for rank in missing if self._round == 1):
                if store.check([nonce_key]):
                    store.set(store.get(nonce_key).decode(), self._nonce)
            return not missing

        self._await(all_arrived, timeout, lambda: f"ranks {missing}")
        theirs = [store.get(f"{here}/{rank}").decode() for rank in range(1, self._size)]
        parts = ",".join([part.hex(), *theirs])
        store.set(here, parts)
        return parts

    def _follow(self, part: bytes, timeout: float) -> str:
        if self._round == 1:
            self._store.set(f"warpwire/nonce/{self._rank}", self._nonce)
            self._nonce = self._get(self._nonce, timeout, lambda: "rank 0")
        here = f"{self._nonce}/{self._round}"
        self._store.set(f"{here}/{self._rank}", part.hex())

        def waiting_for() -> str:
            missing = [r for r in range(1, self._size) if not self._store.check([f"{here}/{r}"])]
            return f"ranks {missing}" if missing else "rank 0"

        return self._get(here, timeout, waiting_for)

    def _get(self, key: str, timeout: float, waiting_for: Callable[[], str]) -> str:
        self._await(lambda: self._store.check([key]), timeout, waiting_for)
        return str(self._store.get(key).decode())

    def _await(
        self, done: Callable[[], bool], timeout: float, waiting_for: Callable[[], str]
    ) -> None:
        """Polls, since Ctrl-C does not interrupt a store's own wait."""
        began = running_time()
        while not done():
            _watch.poll()
            waited = running_time() - began
            if waited > timeout:
                raise DeadlineError(
                    f"rank {self._rank} timed out after {timeout:g} s while connecting, "
                    f"waiting for {waiting_for()}; to wait longer, raise the `timeout` argument, "
                    "or without one WARPWIRE_TIMEOUT_MS"
                )
            time.sleep(min(0.001 + waited / 8, MAX_POLL_SECONDS))


def address_towards_master() -> str | None:
    """Returns this machine's address on the route to `MASTER_ADDR`, as names may not resolve."""
    master = os.environ.get("MASTER_ADDR")
    if not master:
        return None
    try:
        family, kind, _, _, there = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            # This only picks a route, and sends nothing.
            probe.connect(there)
            here = ipaddress.ip_address(probe.getsockname()[0])
    except OSError:
        return None
    return None if here.is_loopback or here.is_link_local else str(here)
