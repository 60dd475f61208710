"""GPU-initiated networking: communicators, symmetric windows, collectives and MoE.

`warpwire.torch`, `warpwire.deep_ep` and `warpwire.dask` are imported apart, since each needs its
library. Importing any of them starts no thread, and touches neither the network nor a GPU.
"""

from ._collectives import Collectives
from ._communicator import Communicator
from ._errors import (
    AbortedError,
    DeadlineError,
    Error,
    InvalidError,
    KernelError,
    MismatchError,
    PeerFailedError,
    SystemCallError,
    UnavailableError,
)
from ._invitation import Invitation, Job
from ._kernels import DevComm, Kernel
from ._memory import Buffer, Window
from ._moe import Batch, Moe
from ._native import VERSION
from ._rma import Rma
from ._settings import Options, Setting, settings
from ._stream import Stream
from ._threads import run_threads

__version__ = VERSION

__all__ = [
    "AbortedError",
    "Batch",
    "Buffer",
    "Collectives",
    "Communicator",
    "DeadlineError",
    "DevComm",
    "Error",
    "InvalidError",
    "Invitation",
    "Job",
    "Kernel",
    "KernelError",
    "MismatchError",
    "Moe",
    "Options",
    "PeerFailedError",
    "Rma",
    "Setting",
    "Stream",
    "SystemCallError",
    "UnavailableError",
    "Window",
    "run_threads",
    "settings",
]
