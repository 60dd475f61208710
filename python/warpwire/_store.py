"""An all-gather through one of PyTorch's key-value stores."""

import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from . import _watch
from ._deadlines import running_time
from ._errors import DeadlineError

LONGEST_NAP = 0.05


class StoreGather:
    """Serves one connection. Only rank 0 polls more than one key.

    A store outlives restarts, so whatever is in it can be stale. Each rank therefore knocks with a
    fresh word, and trusts only the answer to that, which names fresh keys.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._word = f"warpwire/{secrets.token_hex(16)}"
        self._round = 0

    def __call__(self, part: bytes, timeout: float) -> list[bytes]:
        self._round += 1
        parts = self._lead(part, timeout) if self._rank == 0 else self._follow(part, timeout)
        return [bytes.fromhex(one) for one in parts.split(",")]

    def _lead(self, part: bytes, timeout: float) -> str:
        store, here = self._store, f"{self._word}/{self._round}"
        missing = list(range(1, self._size))

        def all_came() -> bool:
            missing[:] = [rank for rank in missing if not store.check([f"{here}/{rank}"])]
            for knock in (f"warpwire/knock/{rank}" for rank in missing if self._round == 1):
                if store.check([knock]):
                    store.set(store.get(knock).decode(), self._word)
            return not missing

        self._await(all_came, timeout, lambda: f"ranks {missing}")
        theirs = [store.get(f"{here}/{rank}").decode() for rank in range(1, self._size)]
        parts = ",".join([part.hex(), *theirs])
        store.set(here, parts)
        return parts

    def _follow(self, part: bytes, timeout: float) -> str:
        if self._round == 1:
            self._store.set(f"warpwire/knock/{self._rank}", self._word)
            self._word = self._get(self._word, timeout, lambda: "rank 0")
        here = f"{self._word}/{self._round}"
        self._store.set(f"{here}/{self._rank}", part.hex())

        def whom() -> str:
            missing = [r for r in range(1, self._size) if not self._store.check([f"{here}/{r}"])]
            return f"ranks {missing}" if missing else "rank 0"

        return self._get(here, timeout, whom)

    def _get(self, key: str, timeout: float, whom: Callable[[], str]) -> str:
        self._await(lambda: self._store.check([key]), timeout, whom)
        return str(self._store.get(key).decode())

    def _await(self, done: Callable[[], bool], timeout: float, whom: Callable[[], str]) -> None:
        """Polls, since a store's own wait is deaf to Ctrl-C."""
        began = running_time()
        while not done():
            _watch.poll()
            waited = running_time() - began
            if waited > timeout:
                raise DeadlineError(
                    f"rank {self._rank} timed out after {timeout:g} s while connecting, "
                    f"waiting for {whom()}; to wait longer, raise the `timeout` argument, "
                    "or without one WARPWIRE_TIMEOUT_MS"
                )
            time.sleep(min(0.001 + waited / 8, LONGEST_NAP))


def address_towards_master() -> str | None:
    """The address from which this machine reaches torch's master, since names may not resolve."""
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
