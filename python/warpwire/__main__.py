"""The `warpwire` command."""

import signal
import sys

from . import _native


def main() -> int:
    """Runs the `warpwire` command with this process's arguments, and returns its exit status."""
    # Python's handler would only set a flag that the command never reads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["warpwire", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
