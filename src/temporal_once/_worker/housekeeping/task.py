"""What a task of housekeeping is, and what it may use of the worker that has it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar, Self, TypeVar

from temporalio.client import Client
from temporalio.service import RPCError

from temporal_once._guard.guard import Guard
from temporal_once._guard.payloads import error_type
from temporal_once._rules.duties import Duty, TaskKind
from temporal_once._rules.operations.record import Record
from temporal_once._rules.text import storable
from temporal_once._store.db.database import LONG_TIMEOUT, Connection, Database
from temporal_once._store.maintenance import closed_runs
from temporal_once._store.operations import records
from temporal_once._store.store import SqlStore
from temporal_once._worker.connected_server import ConnectedServer
from temporal_once.errors import AuditRefused, ConfigurationError, StoreUnavailable

T = TypeVar("T")
# A task with much to do stops after about this many seconds, reports, and starts another round.
ROUND_SECONDS = 10.0
DAILY = 86_400.0
_SWEEPS_OF_GRACE = 3
_LONGEST_ERROR = 500
_RECORDS_PER_PAGE = 1_000


@dataclass(frozen=True)
class Site:
    """One worker, as its tasks see it. `every` is its `sweep_every`, in seconds."""

    guard: Guard
    store: SqlStore
    server: ConnectedServer
    task_queue: str
    every: float

    @property
    def client(self) -> Client:
        return self.server.client()

    @property
    def database(self) -> Database:
        return self.store.database

    @property
    def grace(self) -> float:
        """How long a run must have been closed before its effects count as left behind.

        A reset terminates the old run before the new one starts, and a person may be about to
        start the workflow again.
        """
        return _SWEEPS_OF_GRACE * self.every

    async def in_pages(self, ids: Sequence[str]) -> AsyncIterator[list[Record]]:
        """Read the records that exist. One statement for them all would hold up the worker."""
        for start in range(0, len(ids), _RECORDS_PER_PAGE):
            page = await self.database.read(records.read, ids[start : start + _RECORDS_PER_PAGE])
            yield [record for record in page if record]

    async def records_of(self, namespace: str, workflow_ids: Collection[str]) -> list[Record]:
        """Return the records that these workflows called, or were the last to send."""
        # A workflow may have any number of operations, so only the task's deadline limits this.
        found = await self.database.transact(
            lambda connection: closed_runs.operations_of(connection, namespace, set(workflow_ids)),
            writes=False,
            timeout=LONG_TIMEOUT,
        )
        ids = list(dict.fromkeys(chain(*found.values())))
        return [record async for page in self.in_pages(ids) for record in page]

    def pauses(self, longest: float) -> tuple[float, float]:
        """Return the shortest and the longest time for which a row is put off after a look."""
        # A row that was put off by a whole interval would just miss the next sweep.
        shortest = self.every / 2
        return shortest, max(longest, shortest)


class TaskFailed(Exception):
    """A round did not do all its work. The message is stored, so it must quote no payload."""


def describe(error: BaseException) -> str:
    """Word an error for the log and the store. A message that may quote a payload is left out."""
    if isinstance(error, RPCError):
        text = f"Temporal answered {error.status.name}: {error.message}"
    elif isinstance(error, StoreUnavailable):
        text = error.message
    elif isinstance(error, TaskFailed | AuditRefused | ConfigurationError):
        text = str(error)
    else:
        text = f"It raised {error_type(error)}."
    return storable(text)[:_LONGEST_ERROR]


async def each(
    work: Callable[[T], Awaitable[object]], items: Iterable[T], at_once: int = 8
) -> None:
    """Do the work for every item, even if it fails for some, and then raise the first failure."""
    slots = asyncio.Semaphore(at_once)

    async def in_turn(item: T) -> None:
        async with slots:
            await work(item)

    for ending in await asyncio.gather(*map(in_turn, items), return_exceptions=True):
        if ending:
            raise ending


class Task(ABC):
    """One job, for one duty. The `Housekeeper` runs it when the duty is due.

    A task must be safe to run in two processes at once, because a holder that has lost its lease
    does not know it. The lease only saves the cost of doing the work twice.
    """

    kind: ClassVar[TaskKind]
    # Someone waits for a prompt task, so it runs whenever it has work and not only once a sweep.
    # It leases its own rows, and so any number of workers can share its work.
    is_prompt: ClassVar[bool] = False
    deadline: ClassVar[float] = 30.0  # A round that takes longer is cancelled, and has failed.
    # This much longer than usual may pass between two successes before the task counts as late.
    patience: ClassVar[float] = 0.0
    # The work on which a round has failed may be put off for this long, beyond a few sweeps.
    retries_after: ClassVar[float] = 5.0

    def __init__(self, site: Site) -> None:
        self.site = site
        self.every = site.every

    @property
    def duty(self) -> Duty:
        """By default, one worker does the task for its whole namespace."""
        return Duty(self.kind, self.site.client.namespace, self.site.server.namespace_id)

    def has_work(self, connection: Connection) -> bool:
        """Say whether a round is worth running.

        All tasks answer in one shared transaction, which is why an idle fleet costs so few.
        """
        return True

    @classmethod
    def with_work(cls, connection: Connection, tasks: Sequence[Self]) -> Iterable[Self]:
        """As `has_work`. A task that exists for each task queue answers for all in one query."""
        return [task for task in tasks if task.has_work(connection)]

    @abstractmethod
    async def run(self) -> bool:
        """Do one round of work, and return whether another should follow at once."""


def end_of_round() -> float:
    """Return the time, on the monotonic clock, at which a round that starts now should stop."""
    return time.monotonic() + ROUND_SECONDS
