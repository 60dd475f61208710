"""The default options of a group's collectives on the CPU. Those of the library suit a GPU."""

import json
import os
from typing import Any

from .._communicator import Communicator


def cpu_defaults(comm: Communicator) -> dict[str, Any]:
    """Collective: on one host, gives a block to each core that every rank can have to itself."""
    if any(comm.route(peer) != "direct" for peer in range(comm.size)):
        return {}
    mine = comm.sms, sorted(os.sched_getaffinity(0))
    # Ranks may share all cores, or each be bound to its own.
    offers = [json.loads(one) for one in comm.all_gather(json.dumps(mine).encode())]
    cores = {core for _, theirs in offers for core in theirs}
    return {"sms": max(min(len(cores) // comm.size, *(sms for sms, _ in offers)), 1)}
