"""The default options of a group's collectives on the CPU. Those of the library suit a GPU."""

import json
import os
from typing import Any

from .._communicator import Communicator

#: A block's staging. With more, the pieces that it reduces in one step outgrow a core's cache.
BLOCK_BYTES = 4 << 20
#: With less than this for each rank, the steps are too short for their barriers.
RANK_BYTES = 512 << 10
MOST_BYTES = 64 << 20


def cpu_defaults(comm: Communicator) -> dict[str, Any]:
    """Collective: on one host, gives a block to each core that every rank can have to itself."""
    if any(comm.route(peer) != "direct" for peer in range(comm.size)):
        return {}
    mine = comm.sms, sorted(os.sched_getaffinity(0))
    # Ranks may share all cores, or each be bound to its own.
    offers = [json.loads(one) for one in comm.all_gather(json.dumps(mine).encode())]
    cores = {core for _, theirs in offers for core in theirs}
    blocks = max(min(len(cores) // comm.size, *(sms for sms, _ in offers)), 1)
    staging = blocks * max(BLOCK_BYTES, comm.size * RANK_BYTES)
    return {"sms": blocks, "staging_bytes": min(staging, MOST_BYTES)}
