"""The library that stands in for NCCL. `warpwire nccl -- COMMAND` runs a program on it."""

from pathlib import Path

__all__ = ["library_path"]


def library_path() -> str:
    """Returns the path of warpwire's `libnccl.so.2`, for `LD_PRELOAD` or `ctypes.CDLL`."""
    return str(Path(__file__).with_name("lib") / "libnccl.so.2")
