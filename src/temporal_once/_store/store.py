"""The durable store, on SQLite or PostgreSQL."""

import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, bindparam, insert, select

from temporal_once._rules.record import Change, Definition, Record
from temporal_once._store import (
    definitions,
    schema,
    statements,
    usual,
    usual_postgres,
    usual_sqlite,
    wire,
    writing,
)
from temporal_once._store.batching import Batcher
from temporal_once._store.clock import Now
from temporal_once._store.database import Database, DatabaseLike
from temporal_once._store.filing import Filer
from temporal_once._store.statements import Write
from temporal_once._store.tables import blobs, journal, operations, waiters
from temporal_once._store.transaction import SharedTransaction

if TYPE_CHECKING:
    from temporal_once._store.line import Line

_FILING_PATIENCE = 3.0  # a backlog must not hold up a worker's shutdown


class SqlStore:
    """Implements `Store`. Every read and write joins the calls that are waiting anyway."""

    def __init__(self, database: DatabaseLike) -> None:
        self.database = Database(database)
        self.on_latency: Callable[[float], None] = lambda seconds: None
        self.filer = Filer(self.database)
        self._lines: list[Line] = []
        self._batchers: list[Batcher[Any, Any]] = []
        self._reads = self._batcher(self._read_batch)
        self._notes = self._batcher(self._note_batch)
        self._transactions = self._batcher(self._write_batch)
        self._claims = self._successes = self._updates = self._transactions
        if self.database.is_sqlite:
            self._claims = self._successes = self._batcher(self._write_usual_to_sqlite)
        elif self.database.owns_engine:
            self._reads = self._batcher(partial(_read_on, self._line()))
            self._claims = self._batcher(partial(self._claim_on, self._line()))
            self._successes = self._writer(usual_postgres.SUCCESSES)
            self._updates = self._writer(statements.POSTGRES_UPDATES)

    async def open(self, *, create: bool = True) -> None:
        """Check the database, and give an empty one its tables unless `create` is false."""
        await schema.prepare(self.database, create=create)

    async def close(self) -> None:
        for batcher in self._batchers:
            await batcher.drain()
        await self.filer.drain(_FILING_PATIENCE)
        for line in self._lines:
            await line.close()
        await self.database.close()

    def read(self, id: str) -> Awaitable[Record | None]:
        return self._reads.submit(id)

    def write(self, change: Change) -> Awaitable[bool]:
        if not writing.is_plain(change):
            batcher = self._transactions
        elif change.record.revision == 1:
            batcher = self._claims if usual.is_first_claim(change) else self._transactions
        else:
            batcher = self._successes if usual.is_prompt_success(change) else self._updates
        return batcher.submit(change)

    async def note(self, record: Record, event: str, detail: dict[str, Any]) -> None:
        await self._notes.submit(
            {
                "of": record.id,
                "at_revision": record.revision,
                "note": secrets.randbits(62) + 1,
                "event": event,
                "in_state": record.state.value,
                "detail": statements.to_text(detail) if detail else None,
            }
        )

    async def blob(self, id: str, reference: bytes) -> bytes:
        query = select(blobs.c.data).where(blobs.c.operation == id, blobs.c.reference == reference)
        data: bytes = await self.database.read(lambda c: c.execute(query).scalar_one())
        return data

    async def declare(self, declared: Sequence[Definition]) -> dict[str, Definition]:
        return await self.database.write(lambda c: definitions.declare(c, declared))

    def transaction(
        self, *, sync: bool, deadline: float, is_cancelled: Callable[[], bool]
    ) -> SharedTransaction:
        return SharedTransaction(self.database, sync)

    async def watch(self, record: Record, namespace: str, workflow_id: str) -> bool:
        """Have the workflow woken when the record settles. False if it has changed already."""

        def register(connection: Connection) -> bool:
            # The lock orders this against a change, which would otherwise miss the new waiter.
            revision = select(operations.c.revision).where(operations.c.id == record.id)
            if connection.scalar(revision.with_for_update()) != record.revision:
                return False
            row = {"operation": record.id, "namespace": namespace, "workflow_id": workflow_id}
            connection.execute(writing.insert_if_absent(connection, waiters), row)
            return True

        return await self.database.write(register)

    def _batcher(self, flush: Callable[[list[Any]], Awaitable[Sequence[Any]]]) -> Batcher[Any, Any]:
        async def timed(items: list[Any]) -> Sequence[Any]:
            began = time.perf_counter()
            results = await flush(items)
            self.on_latency(time.perf_counter() - began)
            return results

        self._batchers.append(
            Batcher(timed, self.database.is_down, overlap=not self.database.is_sqlite)
        )
        return self._batchers[-1]

    def _writer(self, write: Write) -> Batcher[Change, bool]:
        return self._batcher(partial(_write_on, self._line(write.planning), write))

    def _line(self, planning: str = "") -> "Line":
        self.database.engine(sync=False)  # explains a missing driver before the import fails
        from temporal_once._store.line import Line

        self._lines.append(Line(self.database, planning))
        return self._lines[-1]

    async def _read_batch(self, ids: list[str]) -> list[Record | None]:
        return await self.database.read(lambda c: writing.read_records(c, ids))

    async def _write_batch(self, changes: list[Change]) -> list[bool]:
        written = await self.database.write(lambda c: writing.write_changes(c, changes))
        self.filer.file_soon()
        return written

    async def _write_usual_to_sqlite(self, changes: list[Change]) -> list[bool]:
        written = await self.database.write_to_sqlite(lambda c: usual_sqlite.write(c, changes))
        self.filer.file_soon()
        return written

    async def _claim_on(self, line: "Line", changes: list[Change]) -> list[bool]:
        written = await _write_on(line, usual_postgres.CLAIMS, changes)
        self.filer.file_soon()
        return written

    async def _note_batch(self, notes: list[dict[str, Any]]) -> list[None]:
        await self.database.write(lambda connection: connection.execute(_NOTE, notes))
        return [None] * len(notes)


_NOTE = insert(journal).values(
    operation=select(operations.c.serial)
    .where(operations.c.id == bindparam("of"))
    .scalar_subquery(),
    revision=bindparam("at_revision"),
    state=bindparam("in_state"),
    at=Now(),
)


async def _read_on(line: "Line", ids: list[str]) -> list[Record | None]:
    result = await line.run(statements.POSTGRES_READ_SQL, [wire.UUID.array(ids)])
    return writing.in_order(ids, line.rows(result))


async def _write_on(line: "Line", write: Write, changes: list[Change]) -> list[bool]:
    tried = writing.one_for_each_record(changes)
    result = await line.run(*write.run(tried))
    if result.ntuples == len(changes):
        return [True] * len(changes)
    return writing.outcomes(changes, tried, {str(id) for (id,) in line.rows(result)})
