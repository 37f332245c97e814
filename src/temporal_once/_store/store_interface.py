"""What the guard needs of a store, and the compare-and-swap loop that is built on it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from msgspec import Struct
from temporalio.exceptions import ApplicationError

from temporal_once._rules.operations.record import Change, Definition, Record
from temporal_once._rules.operations.step_calls import StepCall
from temporal_once._rules.operations.trust import Caller, RestoreMarker, StoreStatus
from temporal_once._rules.states import UNANSWERED
from temporal_once.errors import StoreUnavailable


class Transaction(Protocol):
    """A transaction that an operation's record shares with its activity's own statements."""

    @property
    def connection(self) -> Any:
        """SQLAlchemy's connection, once `claim` has returned."""

    async def claim(self, change: Change) -> bool:
        """Roll back any earlier work, begin a new transaction and write the claim in it.

        Returns False if another writer changed the record first.
        """

    async def commit(self, change: Change) -> bool:
        """Write the outcome and commit.

        Returns False, with nothing committed, if the record no longer holds this claim.
        """

    async def close(self) -> None:
        """Roll back whatever is not committed, and release the connection."""


class Lost(Struct, frozen=True, gc=False):
    """The result of an insert that found `record` stored already.

    It is falsy, like the result of any other write that did not go through.
    """

    record: Record

    def __bool__(self) -> bool:
        return False


Written = bool | Lost


def lost_to(record: Record) -> Written:
    """Return the result of an insert that met this record.

    A record that waits for an outcome is held back, so that the caller reads it again. Its times
    must be corrected for steps of the clock, which takes the time at which its query began.
    """
    return False if record.state in UNANSWERED else Lost(record)


class Records(Protocol):
    """Reads and writes records.

    Each call may raise `StoreUnavailable`, and a write that raised may still have committed.
    """

    def read(self, id: str) -> Awaitable[Record | None]:
        """Return the record as it was at some moment after this call began, or None."""

    def write(self, change: Change) -> Awaitable[Written]:
        """Commit the change durably, if the stored record is the one that it was made from.

        A change at revision 1 is an insert. False means "read the record again". It does not prove
        that another writer won: the store repeats a write whose acknowledgement went missing, and
        the repeat fails if the first try committed. `Lost` carries the stored record, which saves
        that read.
        """


class Store(Records, Protocol):
    async def note(self, record: Record, event: str, detail: dict[str, Any]) -> None:
        """Add an entry to the record's journal, without changing the record."""

    async def blob(self, id: str, reference: bytes) -> bytes:
        """Return a large payload that the operation's record or journal refers to."""

    async def sent_by(
        self, namespace: str, workflow_id: str | None, sender: str, only_unusual: bool
    ) -> list[str]:
        """Return, oldest first, the ids of the workflow's records that may have such a sender.

        That is a caller whose id begins with `sender`. `only_unusual` may leave out those that
        succeeded without a fault, and so does a `workflow_id` of None.
        """

    def read_call(self, call: str) -> Awaitable[StepCall]:
        """Return what is known of a call with steps, as of some moment after this call began."""

    async def change_call(self, call: str, rule: Callable[[StepCall], StepCall]) -> StepCall:
        """Apply the rule atomically and durably. It may be applied twice."""

    async def declare(self, declared: Sequence[Definition]) -> dict[str, Definition]:
        """Store the current policies, and return the definitions of all known activities.

        Each definition keeps the key fields that it was first declared with.
        """

    @property
    def epoch(self) -> int:
        """A counter that grows whenever the database may have been restored or replaced.

        A new connection is one such moment. The restore detector then checks the store again.
        """

    async def status(self) -> StoreStatus:
        """Return the store's identity and time, and what it knows of restores and clock steps."""

    async def settle_scope(self, proposal: str) -> str:
        """Store `proposal` as the scope, unless one is stored already. Return the stored scope.

        The scope is hashed into operation ids, so that two deployments never share a reference.
        """

    async def add_restore_marker(self) -> RestoreMarker:
        """Commit a new restore marker, for the caller to remember outside the database."""

    async def lacks(self, marker: RestoreMarker) -> bool:
        """Whether a marker that was once committed is missing, which proves lost commits."""

    async def report_gap(self, committed_at: float, summary: str) -> None:
        """Record that a commit which was made at `committed_at` has been lost.

        This opens a review, unless a loss that was reported after that time covers the commit.
        """

    async def report_clock_step(self, left_off_at: float) -> None:
        """Record that the database's clock jumped, and showed about `left_off_at` just before."""

    async def unrecorded_effects(self) -> frozenset[str]:
        """Return the `stand_in_id` of each reference that an audit found standing with no record.

        A person's acknowledgement does not take one off the list. Only the books can.
        """

    async def add_caller(self, record: Record, caller: Caller) -> None:
        """Keep the record from being purged while this workflow or activity is still open."""

    def transaction(
        self, *, sync: bool, deadline: float, is_cancelled: Callable[[], bool]
    ) -> Transaction:
        """Return a transaction for an attempt that must end by `deadline`, on the loop's clock.

        The transaction does not connect before its `claim`. Raises `ConfigurationError` if the user
        gave the store a sync engine and `sync` is false, or the other way round.
        """


class Denied(StoreUnavailable):
    """The database's role lacks a grant."""


class Rejected(StoreUnavailable):
    """The database refused one write, but is otherwise usable.

    If `permanent` is true, trying the same write again cannot help.
    """

    def __init__(self, message: str, *, permanent: bool = False) -> None:
        kind = StoreUnavailable.__name__
        ApplicationError.__init__(self, message, type=kind, non_retryable=permanent)


class Locked(Rejected):
    """Another transaction holds a lock that this one needs. Nothing was written."""


class Vanished(Rejected):
    """The database answers, and lacks a record that it had."""


def is_unstorable(error: BaseException) -> bool:
    """Whether the database refused the data itself, so that trying again cannot help."""
    return isinstance(error, StoreUnavailable) and error.non_retryable


async def update(store: Records, record: Record, rule: Callable[[Record], Change | None]) -> Record:
    """Write the change that `rule` makes of the record, and return the resulting record.

    If another writer came first, the rule is applied again to a fresh snapshot. A rule returns None
    when it has nothing to change.
    """
    while (change := rule(record)) is not None:
        if await store.write(change):
            return change.record
        record = await reread(store, record)
    return record


async def reread(store: Records, record: Record) -> Record:
    """Return a fresh snapshot of the record, or the record itself if it was never saved."""
    found = await store.read(record.id)
    if found is None and record.revision:
        raise Vanished(
            f"The record of {record.name} {record.id} vanished while in use. Its retention is too "
            "short, or the database was restored from a backup."
        )
    return found or record
