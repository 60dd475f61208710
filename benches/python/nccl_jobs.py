"""Runs a script's ranks on one GPU, on NCCL, on our libnccl.so.2 or on our backend."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

Library: TypeAlias = Literal["NCCL", "drop-in", "backend"]

DIRECT = {"NCCL_SOCKET_IFNAME": "lo"}
SOCKETS = DIRECT | {"NCCL_NET": "Socket", "NCCL_P2P_DISABLE": "1"}
ROUTES = {"direct": DIRECT, "TCP": SOCKETS}


def run(main: Callable[[], int], one_rank: Callable[[str, str, int], object]) -> None:
    """Runs a script's `main`, or in a `Job` one rank, given a backend and a FileStore's path."""
    if len(sys.argv) == 1:
        sys.exit(main())
    if sys.argv[1] == "warpwire":
        importlib.import_module("warpwire.torch")
    print(json.dumps(one_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]))))


class Job:
    """A script's ranks. Each line that they print is JSON, and the last rank's counts."""

    def __init__(self, script: str, size: int, settings: dict[str, str], library: Library) -> None:
        self._drop_in, self._folder = library == "drop-in", tempfile.TemporaryDirectory()
        backend = "warpwire" if library == "backend" else "nccl"
        if library == "backend" and "NCCL_P2P_DISABLE" in settings:
            settings = {"WARPWIRE_HOSTS": str(size), "WARPWIRE_NET": "tcp"}
        launcher = [sys.executable, "-m", "warpwire", "nccl", "--"] if self._drop_in else []
        command = [*launcher, sys.executable, script, backend, f"{self._folder.name}/store"]
        self._ranks: list[Any] = [
            subprocess.Popen(
                [*command, str(rank)],
                # Ranks that seem to NCCL to be on different hosts may share a GPU.
                env=os.environ | settings | {"NCCL_HOSTID": f"host-{rank}"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(size)
        ]

    def turn(self) -> Any:
        """Gives each rank a line to read, and returns their answer."""
        for rank in self._ranks:
            print(file=rank.stdin, flush=True)
        lines = [rank.stdout.readline() for rank in self._ranks]
        return json.loads(lines[-1]) if all(lines) else self.result()

    def result(self) -> Any:
        """Returns the ranks' last answer, and checks which library has served them."""
        with self._folder:
            outputs = [rank.communicate() for rank in self._ranks]
        for rank, (_, log) in zip(self._ranks, outputs, strict=True):
            assert rank.returncode == 0, log
            assert ("stands in for NCCL" in log) == self._drop_in, log
        return json.loads(outputs[-1][0].splitlines()[-1])
