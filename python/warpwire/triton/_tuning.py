"""Makes `@triton.autotune` collective for kernels that take a devcomm.

Triton repeats a kernel for a time, so ranks would launch it a different number of times, and then
choose differently. Here all launch it equally often, and take the slowest rank's time.
"""

import copy
import functools
import itertools
import json
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

from triton.runtime import Autotuner

from .._communicator import Communicator
from .._errors import InvalidError, MismatchError
from .._kernels import DevComm
from ._launch import dry_run, untraced

#: A configuration is timed for about this long, within these bounds on its launches.
MILLISECONDS, LEAST, MOST = 50, 3, 100


def _slowest(comm: Communicator, what: str, milliseconds: float) -> float:
    parts = [
        json.loads(part) for part in comm.all_gather(json.dumps([what, milliseconds]).encode())
    ]
    for rank, (theirs, _) in enumerate(parts):
        if theirs != parts[0][0]:
            raise MismatchError(f"rank 0 is tuning {parts[0][0]}, and rank {rank} {theirs}")
    return float(max(time for _, time in parts))


def _time(comm: Communicator, launch: Callable[[], None], count: int) -> float:
    events = [sys.modules["torch"].cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events[:-1]:
        event.record()
        launch()
    events[-1].record()
    comm.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)))


def install() -> None:
    bench = Autotuner._bench

    @untraced
    @functools.wraps(bench)
    def wrapped(self: Any, *args: Any, config: Any, **meta: Any) -> Any:
        devcomms = [one for one in (*args, *meta.values()) if isinstance(one, DevComm)]
        if not devcomms:
            return bench(self, *args, config=config, **meta)
        comm, what = devcomms[0]._comm, f"`{self.base_fn.__name__}` with {config}"

        def together(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
            # No rank launches a configuration unless all have compiled it, and can.
            try:
                with dry_run():
                    launch()
            except Exception as error:
                _slowest(comm, what, math.inf)
                if not isinstance(error, InvalidError):
                    raise
                return [math.inf] * len(quantiles)
            time = _slowest(comm, what, 0)
            if time < math.inf:
                once = _slowest(comm, what, _time(comm, launch, 1))
                count = min(MOST, max(LEAST, int(MILLISECONDS / max(once, 1e-3))))
                time = _slowest(comm, what, _time(comm, launch, count))
            return [time] * len(quantiles)

        tuner = copy.copy(self)
        tuner.do_bench = together
        return bench(tuner, *args, config=config, **meta)

    Autotuner._bench = wrapped
