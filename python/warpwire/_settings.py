"""The settings, and the options that override them."""

import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

from . import _native
from ._deadlines import Timeout
from ._errors import InvalidError


class Options(TypedDict, total=False):
    """The keyword arguments of every way to make a communicator."""

    #: "cpu", "cuda", "cuda:1" or a `torch.device`. The default is a GPU if there is one: PyTorch's
    #: current one, if it has begun to use CUDA, and else a machine's ranks take its GPUs in turn.
    device: object
    #: The deadline of each wait and collective call, in seconds.
    timeout: float
    #: The route between hosts, such as "tcp".
    net: str
    #: Treats the ranks as this many hosts.
    hosts: int
    #: Any other settings, by the names of their variables.
    settings: Mapping[str, object]


@dataclass(frozen=True)
class Setting:
    """A setting's value, where that came from, and what it does."""

    value: str | None
    source: str
    help: str


def settings() -> dict[str, Setting]:
    """The settings that the environment gives, by the names of their variables."""
    return settings_of(None)


def settings_of(comm: _native.Comm | None) -> dict[str, Setting]:
    return {name: Setting(*rest) for name, *rest in _native.settings(comm)}  # type: ignore[arg-type]


def resolve(options: Options) -> tuple[list[tuple[str, str]], int | None, int | None]:
    """The settings, the GPU and the number of hosts."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"there is no option {name!r}; there are {', '.join(Options.__annotations__)}"
        )
    given = {name: str(value) for name, value in options.get("settings", {}).items()}
    if "timeout" in options:
        given["WARPWIRE_TIMEOUT_MS"] = str(math.ceil(options["timeout"] * 1000))
        if isinstance(options["timeout"], Timeout):
            given["timeout argument"] = options["timeout"].argument
    if "net" in options:
        given["WARPWIRE_NET"] = options["net"]

    default = given.get("WARPWIRE_DEVICE", os.environ.get("WARPWIRE_DEVICE"))
    device = str(options.get("device") or default or "auto")
    kind, _, ordinal = device.partition(":")
    if ordinal and not (kind == "cuda" and ordinal.isdecimal()):
        raise InvalidError(f"device is {device!r}; it can be cpu, cuda, or cuda and a GPU's number")
    gpu = int(ordinal) if ordinal else None
    torch = sys.modules.get("torch")
    if gpu is None and kind in ("auto", "cuda") and torch and torch.cuda.is_initialized():
        gpu = torch.cuda.current_device()
    if "device" in options:
        given["WARPWIRE_DEVICE"] = kind
    return list(given.items()), gpu, options.get("hosts")
