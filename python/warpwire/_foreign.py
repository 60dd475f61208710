"""What the launch of a kernel in Triton or CUDA C++ needs, although another runtime makes it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._call import Call
from ._errors import InvalidError, UnavailableError
from ._memory import Window

if TYPE_CHECKING:
    from ._communicator import Communicator
    from ._kernels import DevComm

#: The package is laid out as the C package is.
PREFIX = Path(__file__).parent


class Launch(NamedTuple):
    name: str
    #: The `CUfunction`.
    function: int
    #: Whether a block waits for another block or rank.
    waits: bool
    blocks: int
    threads: int
    shared_bytes: int


def functions_for(arch: int, suffix: str) -> Path:
    """Returns the file of the device functions, "ll" or "ptx", for an architecture such as 90."""
    return PREFIX / "lib" / f"warpwire_device_sm_{80 if arch < 90 else 90}.{suffix}"


def gpu_of(comm: Communicator) -> int:
    if comm._gpu is None:
        raise UnavailableError(
            "kernels in Triton and CUDA C++ need a GPU, and this rank runs on the emulator"
        )
    return comm._gpu


@contextlib.contextmanager
def admitted(
    launch: Launch,
    devcomms: Sequence[DevComm],
    arrays: Sequence[Any],
    stream: object = None,
    library: str | None = None,
) -> Iterator[_native.Stream]:
    """Checks and prepares a launch, which the block then makes on the stream that it is given."""
    comms = [devcomm._comm for devcomm in devcomms]
    windows = [one for one in arrays if isinstance(one, Window)]
    with contextlib.ExitStack() as calls:
        for comm, devcomm in zip(comms, devcomms, strict=True):
            call = calls.enter_context(Call(comm, stream))
            for index, array in enumerate(arrays):
                if not call.writes(f"array {index} of kernel `{launch.name}`", array).contiguous:
                    raise InvalidError(f"array {index} of kernel `{launch.name}` is not contiguous")
            call.awaits_peers()
            # Each devcomm takes its communicator's windows, and refuses those that none would take.
            own = [one._raw for one in windows if one._comm is comm or one._comm not in comms]
            ready = call.stream(library)
            devcomm._raw.admit(ready, launch[:3], launch[3:], own)
        yield ready
