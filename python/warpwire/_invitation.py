"""How new ranks find a running communicator."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from . import _native
from ._resource import Resource

if TYPE_CHECKING:
    from ._communicator import Communicator


@dataclass(frozen=True)
class Job:
    """One rank's place in a job: the id, rank and size that `ncclCommInitRank` takes.

    It can be pickled, and sent to the process that calls `Communicator.join` with it.
    """

    rank: int
    size: int
    #: The `host:port` at which rank 0 listens.
    root: str
    #: Only ranks that have it can join. Empty stands for the user's secret.
    key: str = field(default="", repr=False)

    def variables(self) -> dict[str, str]:
        """Returns the environment in which `Communicator.from_env` joins as this rank.

        It includes the key.
        """
        return dict(_native.job_variables(self._parts()))

    def _parts(self) -> tuple[int, int, str, str]:
        return self.rank, self.size, self.root, self.key


class Invitation(Resource[_native.Invitation]):
    """An offer for new ranks to join, good for one `Communicator.grow`. Closing withdraws it."""

    #: The place of each new rank.
    jobs: list[Job]

    def __init__(self, comm: Communicator, native: _native.Invitation) -> None:
        super().__init__(comm, native)
        self.jobs = [Job(*parts) for parts in native.jobs()]
