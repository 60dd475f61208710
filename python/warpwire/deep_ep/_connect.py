"""Connects a `Buffer`'s ranks, with the device and deadline that DeepEP's callers expect."""

import os
from typing import Any

import torch

from .._communicator import Communicator, abort_peers_on_error
from .._deadlines import Timeout
from .._errors import InvalidError
from .._settings import Options, device_for_torch, milliseconds
from ._rejoin import Rejoin

#: Long enough for a peer to compile its experts' kernels.
TIMEOUT_SECONDS = 100


def connect(group: Any, mpi: Any, options: Options) -> Communicator:
    if isinstance(group, Rejoin):
        fill_defaults(options)
        return group._connect(options)
    with abort_peers_on_error(lambda: connect_ranks(group, mpi, {"device": "cpu"})):
        fill_defaults(options)
    return connect_ranks(group, mpi, options)


def fill_defaults(options: Options) -> None:
    chosen = {
        *(options.get("settings") or ()),
        *(name for name, text in os.environ.items() if text),
    }
    if (timeout := options.get("timeout")) is not None:
        argument = "the Buffer's `timeout`, which overrides WARPWIRE_TIMEOUT_MS"
        options["timeout"] = Timeout.set_by(argument, milliseconds(timeout) / 1000)
    elif "WARPWIRE_TIMEOUT_MS" not in chosen:
        argument = "WARPWIRE_TIMEOUT_MS, or the Buffer's `timeout`"
        options["timeout"] = Timeout.set_by(argument, TIMEOUT_SECONDS)
    wanted = str(options.get("device") or os.environ.get("WARPWIRE_DEVICE") or "auto")
    if wanted == "auto":
        options["device"] = wanted = device_for_torch()
    if wanted == "cuda" and torch.cuda.is_available():
        options["device"] = f"cuda:{torch.cuda.current_device()}"


def connect_ranks(group: Any, mpi: Any, options: Options) -> Communicator:
    if group is not None:
        return Communicator.from_group(group, **options)
    if mpi is None:
        raise InvalidError("group and comm are both None")
    rank, size = mpi.Get_rank(), mpi.Get_size()
    return Communicator.connect(lambda part, _: mpi.allgather(part), rank, size, **options)
