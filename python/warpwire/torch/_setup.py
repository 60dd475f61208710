"""Creating a group's engine, so that no rank waits for one that has failed or is gone."""

import time
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any, cast

from .._communicator import Communicator, abort_peers_on_error
from .._deadlines import Timeout
from .._errors import Error, InvalidError, PeerFailedError
from .._settings import Options, resolve
from .._watch import watching
from ._engine import Engine
from ._operations import Place

#: A store can die with the rank that serves it. This long is allowed for learning which rank died.
FAILURE_NOTICE_SECONDS = 1.0
TIMEOUT = (
    "the `timeout` of init_process_group or new_group, as that timeout overrides "
    "WARPWIRE_TIMEOUT_MS"
)
#: The `pg_options` that go to the collectives. The rest are the communicator's.
TUNING = "sms", "staging_bytes", "algorithm"


def create_engine(
    store: Any,
    me: Place,
    timeout: timedelta,
    given: object,
    devices: Collection[str],
    check: Callable[[], None],
) -> Engine:
    """Connects a new group for `devices`, with the `pg_options` in `given`.

    `check` raises if a member is gone.
    """

    def watch() -> None:
        try:
            check()
        except PeerFailedError as error:
            raise PeerFailedError(f"the process group cannot be made: {error}") from None

    seconds = Timeout.set_by(TIMEOUT, timeout.total_seconds())
    with watching(watch):
        with abort_peers_on_error(
            lambda: Communicator.from_store(store, *me, device="cpu", timeout=seconds)
        ):
            options, tuning = options_of(given, seconds)
        try:
            return Engine(store, me, devices, options, tuning)
        except Error:
            raise
        except Exception:
            deadline = time.monotonic() + FAILURE_NOTICE_SECONDS
            while time.monotonic() < deadline:
                watch()
                time.sleep(FAILURE_NOTICE_SECONDS / 20)
            raise


def options_of(given: object, timeout: float) -> tuple[Options, dict[str, Any]]:
    """Returns the options of the communicators, and those of their collectives."""
    if given is not None and not isinstance(given, dict):
        raise InvalidError(f"pg_options is a {type(given).__name__}, and should be a dict")
    deadline: Options = {"timeout": timeout}
    rest = dict(given or {})
    tuning = {name: rest.pop(name) for name in TUNING if name in rest}
    options = deadline | cast(Options, rest)
    resolve(options | {"device": "cpu"})
    return options, tuning
