"""What the store needs of a database, and the pieces of SQL that work on every database.

The folders `postgres` and `sqlite` each implement `Driver`.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, Protocol

from sqlalchemy import URL, Column, ColumnElement, Connection, Engine, Select, SelectBase, Table
from sqlalchemy.sql.expression import UpdateBase

from temporal_once._rules.operations.record import Change, Record
from temporal_once._store.store_interface import Written

# The folder of `_store` that holds the driver for each URL scheme.
FOLDERS = {"postgresql": "postgres", "postgres": "postgres", "sqlite": "sqlite"}

Columns = Mapping[str, ColumnElement[Any]]
WriteBatch = Callable[[list[Change]], Awaitable[Sequence[Written]]]
ReadBatch = Callable[[list[str]], Awaitable[Sequence[Record | None]]]


class Fault(Enum):
    OUTAGE = auto()  # The connection or the server has failed.
    LOCKED = auto()  # Another transaction holds a lock, and nothing was written.
    REJECTED = auto()  # The database refused one row, but may accept it later.
    UNSTORABLE = auto()  # The database refused one row, and always will.
    DENIED = auto()  # The role lacks a grant.


@dataclass(frozen=True, eq=False)
class Bulk:
    """A statement that runs for many rows at once.

    `build` is given an SQL expression for each of the `columns`. It must not bind parameters of its
    own, because the driver supplies only the rows.
    """

    columns: Mapping[str, Any]  # This gives the name and SQL type of each value in a row.
    build: Callable[["Driver", Columns], UpdateBase]


class FastPath(NamedTuple):
    """A driver's functions that write or read a batch faster than a pooled transaction does.

    Where one is None, the store uses a pooled transaction. Kinds of write that are given the same
    function share their commits.
    """

    claims: WriteBatch | None = None
    successes: WriteBatch | None = None
    updates: WriteBatch | None = None
    reads: ReadBatch | None = None


class Host(Protocol):
    """The parts of `Database` that a fast path builds on."""

    timeout: float
    allow_standby: bool
    epoch: int
    on_discard: list[Callable[[], None]]

    def engine(self, *, sync: bool) -> Engine: ...
    def failure(self, error: BaseException) -> Exception: ...
    async def in_turn(self, attempt: Callable[[], Awaitable[Any]]) -> Any: ...


class Driver(ABC):
    """All that differs between databases. A driver holds no state.

    Its folder exports an instance as `DRIVER`, and registers the SQL for `Now`.
    """

    # This is false if one lock covers the whole database. Writers then queue in this process, and
    # the store ignores a user's engine, because durability depends on each connection's settings.
    has_row_locks: bool
    # An embedded database runs in this process, so its calls block and its clock is the machine's.
    is_embedded: bool

    @abstractmethod
    def checked_url(self, url: URL) -> URL:
        """Return the URL in its standard form, or raise `ConfigurationError` with the remedy."""

    @abstractmethod
    def create_engine(self, url: URL, *, sync: bool, **options: Any) -> Engine:
        """Create an engine. If `sync` is false, return the `sync_engine` of an `AsyncEngine`."""

    def adapt_engine(self, engine: Engine) -> Engine:
        """Make a user's engine fit for the store, without changing it for the user."""
        return engine

    @abstractmethod
    def check_before_connecting(self, engine: Engine, *, create: bool) -> None:
        """Raises `ConfigurationError` if this process cannot use the engine."""

    def check_server(self, connection: Connection, *, is_empty: bool) -> str | None:
        """Return what makes the database unfit for the store, with the remedy, or None."""
        return None

    @abstractmethod
    def begin(
        self, connection: Connection, *, writes: bool, standby: bool, timeout: float
    ) -> object:
        """Begin a transaction that waits only briefly for locks, and ends if abandoned.

        Returns the connection's fingerprint: a value that changes when the server restarts or the
        tables are replaced. A standby server is refused unless `standby` is true.
        """

    def commit(self, connection: Connection) -> None:
        """Commit, and raise if the commit is less durable than the database is set up for."""
        connection.commit()

    def numbers_are_behind(self, connection: Connection, table: Table) -> bool:
        """Whether the table's serial column would give out a number that a row has already."""
        return False

    def restart_numbers(self, connection: Connection, table: Table) -> None:  # noqa: B027
        """Make a serial column continue after rows that were inserted with explicit numbers."""

    def lift_limits(self, connection: Connection, seconds: float, timeout: float) -> None:  # noqa: B027
        """Give an activity's statements the session's own timeouts, in place of `begin`'s.

        The transaction may then also lie idle for up to `seconds`.
        """

    def claim_and_lift_limits(
        self, connection: Connection, change: Change, seconds: float, timeout: float
    ) -> bool:
        """Write a first claim, and say whether it won. If it did, the limits are lifted."""
        [won] = self.write_fast(connection, [change])
        self.lift_limits(connection, seconds, timeout)
        return bool(won)

    @abstractmethod
    def abort(self, connection: Any) -> None:
        """From another thread or task, make a call that hangs on the DBAPI connection fail."""

    @abstractmethod
    def classify(self, error: BaseException) -> Fault: ...

    def rewrite_files(self, connection: Connection) -> None:  # noqa: B027
        """Rewrite the files without the remains of deleted rows. This ends the transaction."""

    def empty_log(self, connection: Connection) -> bool:
        """Drop the log's old pages, and end the transaction. False if a reader still needs them."""
        return True

    def lock_schema(self, connection: Connection) -> None:  # noqa: B027
        """Keep other migrations out until the transaction ends."""

    @abstractmethod
    def insert(self, table: Table) -> Any:
        """SQLAlchemy's `insert` for the dialect, which has the `on_conflict_` methods."""

    @abstractmethod
    def execute_many(self, connection: Connection, rows: Mapping[Bulk, Sequence[Any]]) -> None:
        """Run each statement for its rows, in any order, so none may depend on another."""

    @abstractmethod
    def among(self, column: ColumnElement[Any], array: ColumnElement[str]) -> ColumnElement[bool]:
        """Return the condition `column IN array`, where `array` is one JSON array.

        One parameter for the array costs less than a parameter for each of thousands of values.
        """

    def among_rows(self, column: ColumnElement[Any], rows: SelectBase) -> ColumnElement[bool]:
        """Return the condition `column IN rows`, in a form that looks each row up in an index."""
        return column.in_(rows)

    def look_up(
        self, query: Select[Any], column: ColumnElement[Any], array: ColumnElement[str]
    ) -> Select[Any]:
        """Restrict `query` to the rows whose `column` is in the JSON `array`.

        Use this in place of `among` where `column` is the second part of a key, and `query` already
        fixes the first part.
        """
        return query.where(self.among(column, array))

    @abstractmethod
    def new_numbers(self, column: Column[Any], array: ColumnElement[str]) -> Select[Any]:
        """Select a fresh value of a serial column for each item of a JSON array.

        The values are for the current transaction to insert.
        """

    @abstractmethod
    def json_item(self, array: ColumnElement[str], position: int) -> ColumnElement[str]: ...

    @abstractmethod
    def write_fast(self, connection: Connection, changes: Sequence[Change]) -> Sequence[Written]:
        """Write a batch of first claims, or one of prompt successes, in the open transaction."""

    @abstractmethod
    def fast_path(self, host: Host) -> FastPath:
        """Return the driver's fast path. It is not used when the user supplied the engine."""


@cache
def driver_for(scheme: str) -> Driver:
    # The driver is imported by name, so that a process loads only the one that it uses.
    driver: Driver = importlib.import_module(f"temporal_once._store.{FOLDERS[scheme]}").DRIVER
    return driver


def driver_of(connection: Connection) -> Driver:
    return driver_for(connection.dialect.name)
