"""The durable store, which sends each read and write to the SQL that suits it."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any

from temporal_once._rules.operations.record import Change, Definition, Record
from temporal_once._rules.operations.step_calls import StepCall
from temporal_once._rules.operations.trust import Caller, RestoreMarker, StoreStatus
from temporal_once._store.audit import findings
from temporal_once._store.db.batching import Batcher, Flush, drain
from temporal_once._store.db.database import Database, DatabaseLike
from temporal_once._store.db.driver_interface import FastPath
from temporal_once._store.maintenance import purging
from temporal_once._store.migrations import upgrade
from temporal_once._store.operations import definitions, integrity, lookups, records, step_call_rows
from temporal_once._store.operations.transaction import SharedTransaction
from temporal_once._store.schema.record_rows import WriteKind, kind_of
from temporal_once._store.store_interface import Written


class SqlStore:
    """Implements `Store`. Reads and writes that are waiting together go in one batch."""

    def __init__(self, database: DatabaseLike | Database) -> None:
        self.database = database = (
            database if isinstance(database, Database) else Database(database)
        )
        self.on_latency: Callable[[float], None] = lambda seconds: None
        self._batchers: list[Batcher[Any, Any]] = []
        fast = database.driver.fast_path(database) if database.owns_engine else FastPath()
        self._reads = self._batcher(fast.reads or self._read, alone=self._read)
        self._notes = self._batcher(lambda rows: database.write(records.add_notes, rows))
        self._call_reads = self._batcher(lambda calls: database.read(step_call_rows.read, calls))
        self._callers = self._batcher(self._add_callers, alone=self._add_caller)
        self._definition_reads: Batcher[None, dict[str, Definition]] = self._batcher(self._load)
        shared = cache(self._writer)
        flushes = {
            WriteKind.FIRST_CLAIM: fast.claims,
            WriteKind.PROMPT_SUCCESS: fast.successes,
            WriteKind.PLAIN_UPDATE: fast.updates,
            WriteKind.GENERAL: None,
        }
        # Each kind of write has its own queue, so that a lease's renewal never waits behind large
        # or slow writes. Kinds for which the driver gives the same function share a queue.
        self._writers = {
            kind: shared(flush) if flush else self._writer(self._write)
            for kind, flush in flushes.items()
        }

    async def open(self, *, create: bool = True) -> None:
        """Check the database, and give an empty one its tables unless `create` is false."""
        await upgrade.prepare(self.database, create=create)

    async def close(self) -> None:
        await drain(self._batchers, self.database.timeout)
        await self.database.close()

    def read(self, id: str) -> Awaitable[Record | None]:
        return self._reads.submit(id)

    def write(self, change: Change) -> Awaitable[Written]:
        # Only the general writer notes a reference. The record's own row may still be a lean one.
        kind = WriteKind.GENERAL if change.reference else kind_of(change)
        return self._writers[kind].submit(change)

    async def note(self, record: Record, event: str, detail: dict[str, Any]) -> None:
        await self._notes.submit(records.note_row(record, event, detail))

    async def blob(self, id: str, reference: bytes) -> bytes:
        return await self.database.read(records.read_blob, id, reference)

    async def sent_by(
        self, namespace: str, workflow_id: str | None, sender: str, only_unusual: bool
    ) -> list[str]:
        return await self.database.read(
            lookups.sent_by, namespace, workflow_id, sender, only_unusual
        )

    def read_call(self, call: str) -> Awaitable[StepCall]:
        return self._call_reads.submit(call)

    async def change_call(self, call: str, rule: Callable[[StepCall], StepCall]) -> StepCall:
        return await self.database.transact(
            lambda c: step_call_rows.change(c, call, rule), locks=call
        )

    async def declare(self, declared: Sequence[Definition]) -> dict[str, Definition]:
        if not declared:
            return await self._definition_reads.submit(None)
        await self.database.write(integrity.compare_clocks)
        return await self.database.write(definitions.declare, declared)

    @property
    def epoch(self) -> int:
        return self.database.epoch

    async def status(self) -> StoreStatus:
        return await self.database.read(integrity.status)

    async def settle_scope(self, proposal: str) -> str:
        return await self.database.write(integrity.settle_scope, proposal)

    async def add_restore_marker(self) -> RestoreMarker:
        return await self.database.write(integrity.add_restore_marker)

    async def lacks(self, marker: RestoreMarker) -> bool:
        return await self.database.read(integrity.lacks, marker)

    async def report_gap(self, committed_at: float, summary: str) -> None:
        await self.database.write(integrity.report_gap, committed_at, summary)

    async def report_clock_step(self, left_off_at: float) -> None:
        await self.database.write(integrity.compare_clocks, left_off_at)

    async def unrecorded_effects(self) -> frozenset[str]:
        return await self.database.read(findings.unrecorded_effects)

    async def add_caller(self, record: Record, caller: Caller) -> None:
        await self._callers.submit((record.id, caller))

    def transaction(
        self, *, sync: bool, deadline: float, is_cancelled: Callable[[], bool]
    ) -> SharedTransaction:
        return SharedTransaction(self.database, sync, deadline, is_cancelled)

    async def watch(self, record: Record, namespace: str, workflow_id: str) -> bool:
        """Have the workflow woken when the record settles.

        Returns False, and registers nothing, if the stored record has changed since it was read.
        """
        return await self.database.transact(
            lambda c: records.add_waiter(c, record, namespace, workflow_id), locks=record.id
        )

    def _batcher(self, flush: Flush[Any, Any], **options: Any) -> Batcher[Any, Any]:
        def timed(seconds: float) -> None:
            self.on_latency(seconds)

        self._batchers.append(Batcher(flush, overlap=self._should_split, timed=timed, **options))
        return self._batchers[-1]

    def _should_split(self) -> bool:
        """Split a batch only when no other batcher is working.

        Python then prepares one half while PostgreSQL commits the other. If another batcher is
        working, Python and the database are both busy already.
        """
        return self.database.driver.has_row_locks and sum(b.is_working for b in self._batchers) == 1

    def _writer(self, flush: Flush[Change, Written]) -> Batcher[Change, Written]:
        async def alone(changes: list[Change]) -> Sequence[bool]:
            return await self.database.transact(
                lambda connection: records.write(connection, changes), locks=changes[0].record.id
            )

        return self._batcher(flush, alone=alone, size=_size)

    async def _read(self, ids: list[str]) -> list[Record | None]:
        return await self.database.read(records.read, ids)

    async def _load(self, callers: list[None]) -> list[dict[str, Definition]]:
        return [await self.database.read(definitions.load)] * len(callers)

    async def _add_callers(self, added: list[tuple[str, Caller]]) -> list[None]:
        return await self.database.transact(
            lambda connection: purging.add_callers(connection, added), wait_for_locks=False
        )

    async def _add_caller(self, added: list[tuple[str, Caller]]) -> list[None]:
        [(id, _)] = added
        return await self.database.transact(lambda c: purging.add_callers(c, added), locks=id)

    async def _write(self, changes: list[Change]) -> list[bool]:
        return await self.database.transact(
            lambda connection: records.write(connection, changes), wait_for_locks=False
        )


def _size(change: Change) -> int:
    return change.payloads[0].size if change.payloads else change.record.result_size
