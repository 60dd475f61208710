"""The settings, and the options that override them."""

import math
import numbers
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TypedDict

from . import _native
from ._deadlines import Timeout
from ._errors import InvalidError, UnavailableError

#: The longest deadline that there is.
YEAR = timedelta(days=365)


class Options(TypedDict, total=False):
    """The keyword arguments of every way to make a communicator, like `ncclConfig_t`.

    `None` selects an option's default.
    """

    #: "cpu", "cuda", "cuda:1" or a `torch.device`. The default is a GPU if there is one: PyTorch's
    #: current one, if it has begun to use CUDA, and else that of the launcher's local rank.
    device: object
    #: The deadline of each wait and collective call, in seconds. Infinity is a year.
    timeout: float | timedelta | None
    #: The route between hosts, such as "tcp".
    net: str | None
    #: Treats the ranks as this many hosts.
    hosts: int | None
    #: Any other settings, by the names of their variables.
    settings: Mapping[str, object] | None


@dataclass(frozen=True)
class Setting:
    """A setting's value, where that came from, and what it does."""

    value: str | None
    source: str
    help: str


def settings() -> dict[str, Setting]:
    """Returns the settings that the environment gives, by the names of their variables.

    It is like `ncclParamDumpAll`.
    """
    return settings_of(None)


def settings_of(comm: _native.Comm | None) -> dict[str, Setting]:
    return {name: Setting(*rest) for name, *rest in _native.settings(comm)}  # type: ignore[arg-type]


def resolve(options: Options) -> tuple[list[tuple[str, str]], int | None]:
    """Checks `options`, and returns the settings and the GPU ordinal that they stand for."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"there is no option {name!r}; there are {', '.join(Options.__annotations__)}"
        )
    values = options.get("settings") or {}
    given = {name: "" if value is None else str(value) for name, value in values.items()}
    if (timeout := options.get("timeout")) is not None:
        given["WARPWIRE_TIMEOUT_MS"] = str(milliseconds(timeout))
        if isinstance(timeout, Timeout):
            given["timeout argument"] = timeout.argument
    if (net := options.get("net")) is not None:
        given["WARPWIRE_NET"] = str(net)
    if (hosts := options.get("hosts")) is not None:
        given["WARPWIRE_HOSTS"] = str(hosts)

    default = given.get("WARPWIRE_DEVICE", os.environ.get("WARPWIRE_DEVICE"))
    device = str(options.get("device") or default or "auto")
    kind, _, ordinal = device.partition(":")
    if ordinal and not (kind == "cuda" and ordinal.isdecimal()):
        raise InvalidError(f"device is {device!r}; it can be cpu, cuda, or cuda and a GPU's number")
    gpu = int(ordinal) if ordinal else None
    torch = sys.modules.get("torch")
    if gpu is None and kind in ("auto", "cuda") and torch and torch.cuda.is_initialized():
        gpu = torch.cuda.current_device()
    if options.get("device") is not None:
        given["WARPWIRE_DEVICE"] = kind
    return list(given.items()), gpu


def milliseconds(timeout: object) -> int:
    if isinstance(timeout, timedelta):
        seconds = math.inf if timeout == timedelta.max else timeout.total_seconds()
    elif isinstance(timeout, numbers.Real) and not isinstance(timeout, bool):
        seconds = float(timeout)
    else:
        raise InvalidError(f"timeout is {timeout!r}; it can be seconds, a timedelta or None")
    if seconds == math.inf:
        seconds = YEAR.total_seconds()
    if not 0 < seconds <= YEAR.total_seconds():
        raise InvalidError(f"timeout is {timeout!r}; a deadline is above zero and at most a year")
    return math.ceil(seconds * 1000)


def device_for_torch() -> str:
    """Returns the device that "auto" means for torch's tensors. A faulty driver is an error."""
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if _native.has_gpu() and torch.version.cuda:
        raise UnavailableError(
            f"there is a GPU, but PyTorch, built for CUDA {torch.version.cuda}, cannot use its "
            "driver. Update the driver, or set WARPWIRE_DEVICE=cpu to run on the emulator"
        )
    return "cpu"
