"""Runs a script's ranks as processes on one GPU, on each route. Start MPS first."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import warpwire

RANK = "--rank"


def launch(ranks: int, route: str, command: Sequence[str], **variables: str) -> Any:
    """Runs `command` as a job in which each rank is a host, unless the route is direct. It returns
    the JSON that the job prints."""
    if route != "direct":
        variables |= {"WARPWIRE_HOSTS": str(ranks), "WARPWIRE_NET": route}
    launcher = [sys.executable, "-m", "warpwire", "run", "-n", str(ranks), "--"]
    return json.loads(subprocess.check_output([*launcher, *command], env=os.environ | variables))


def own_ranks(*arguments: str) -> list[str]:
    """Returns the command for the ranks of this script."""
    return [sys.executable, sys.argv[0], RANK, *arguments]


def run(main: Callable[[], int], one_rank: Callable[..., object]) -> None:
    """Runs a script's `main`, or as one of its own ranks, `one_rank` with the arguments."""
    if sys.argv[1:2] != [RANK]:
        sys.exit(main())
    with warpwire.Communicator.from_env() as comm:
        result = one_rank(comm, *sys.argv[2:])
        comm.barrier()
        if comm.rank == 0:
            print(json.dumps(result))
