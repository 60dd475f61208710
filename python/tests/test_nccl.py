"""The wheel's libnccl.so.2. tests/c has its calls."""

import subprocess
import sys

from warpwire.nccl import library_path

SCRIPT = """
import ctypes, torch
for name in "ncclAllReduce", "ncclCommInitRankConfig":
    found = ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value
    ours = ctypes.cast(getattr(ctypes.CDLL(%r), name), ctypes.c_void_p).value
    assert found == ours, name
"""


def test_the_command_puts_it_before_pytorchs_own():
    command = [sys.executable, "-m", "warpwire", "nccl", "--", sys.executable, "-c"]
    subprocess.run([*command, SCRIPT % library_path()], check=True)
