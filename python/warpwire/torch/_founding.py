"""Making a group's engine, so that no rank waits for one that has failed or is gone."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

from .._communicator import Communicator, telling_peers
from .._deadlines import Timeout
from .._errors import Error, InvalidError, PeerFailedError
from .._settings import Options, resolve
from .._watch import watching
from ._engine import Engine

#: A store can die with the rank that serves it. The news of that rank gets this long to come.
NEWS_SECONDS = 1.0
TIMEOUT = "the `timeout` of init_process_group or new_group, which overrides WARPWIRE_TIMEOUT_MS"


def found(
    store: Any, rank: int, size: int, timeout: timedelta, given: object, check: Callable[[], None]
) -> Engine:
    """`check` raises if a member is known to be gone."""

    def watch() -> None:
        try:
            check()
        except PeerFailedError as error:
            raise PeerFailedError(f"the process group cannot be made: {error}") from None

    seconds = Timeout.set_by(TIMEOUT, timeout.total_seconds())
    with watching(watch):
        with telling_peers(
            lambda: Communicator.from_store(store, rank, size, device="cpu", timeout=seconds)
        ):
            options = options_of(given, seconds)
        try:
            return Engine(store, rank, size, options)
        except Error:
            raise
        except Exception:
            deadline = time.monotonic() + NEWS_SECONDS
            while time.monotonic() < deadline:
                watch()
                time.sleep(NEWS_SECONDS / 20)
            raise


def options_of(given: object, timeout: float) -> Options:
    if given is not None and not isinstance(given, dict):
        raise InvalidError(f"pg_options is a {type(given).__name__}, and should be a dict")
    deadline: Options = {"timeout": timeout}
    options = deadline | cast(Options, given or {})
    resolve(options | {"device": "cpu"})
    return options
