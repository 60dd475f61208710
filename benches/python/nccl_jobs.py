"""Runs a script's ranks on one GPU, on NCCL or on our libnccl.so.2."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

DIRECT = {"NCCL_SOCKET_IFNAME": "lo"}
SOCKETS = DIRECT | {"NCCL_NET": "Socket", "NCCL_P2P_DISABLE": "1"}


def job(script: str, size: int, settings: dict[str, str], *, drop_in: bool) -> Any:
    """Returns the JSON that the last rank prints, and checks which library has served it.

    The script's arguments are the path of a FileStore, and its rank.
    """
    launcher = [sys.executable, "-m", "warpwire", "nccl", "--"] if drop_in else []
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(
                [*launcher, sys.executable, script, f"{folder}/store", str(rank)],
                # Ranks that seem to NCCL to be on different hosts may share a GPU.
                env=os.environ | settings | {"NCCL_HOSTID": f"host-{rank}"},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(size)
        ]
        outputs = [rank.communicate() for rank in ranks]
    for rank, (_, log) in zip(ranks, outputs, strict=True):
        assert rank.returncode == 0, log
        assert ("stands in for NCCL" in log) == drop_in, log
    return json.loads(outputs[-1][0].splitlines()[-1])
