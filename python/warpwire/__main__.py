"""The `warpwire` command."""

import signal
import sys
from pathlib import Path

from . import _native, nccl
from ._foreign import PREFIX


def main() -> int:
    """Runs the `warpwire` command with this process's arguments, and returns its exit status."""
    # Python's handler would only set a flag that the command never reads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = sys.argv[1:]
    if arguments[:1] == ["nccl"]:
        arguments[1:1] = ["--library", nccl.library_path()]
    if arguments[:1] == ["deep-ep"]:
        arguments[1:1] = ["--package", str(Path(__file__).parent)]
    if arguments[:1] == ["config"]:
        arguments[1:1] = ["--prefix", str(PREFIX), "--library", nccl.library_path()]
    return _native.main(["warpwire", *arguments])


if __name__ == "__main__":
    sys.exit(main())
