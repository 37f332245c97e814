"""Runs each fast statement on a libpq connection of its own."""

from collections.abc import Callable, Sequence

from temporal_once._rules.record import Change, Record
from temporal_once._store import records
from temporal_once._store.driver import FastPath, Host, WriteBatch
from temporal_once._store.postgres import statements
from temporal_once._store.postgres.libpq import DedicatedConnection
from temporal_once._store.postgres.statements import Query
from temporal_once._store.protocol import Lost, Written


def on_libpq(host: Host) -> FastPath:
    reader, claimer = DedicatedConnection(host), DedicatedConnection(host)

    async def claim(changes: list[Change]) -> Sequence[Written]:
        tried = records.first_for_each_record(changes)
        result = await claimer.run(*statements.CLAIMS.for_libpq(tried))
        if not result.ntuples and len(tried) == len(changes):
            return [True] * len(changes)
        rows = claimer.rows(result)
        lost = {row[0]: row[1] is not None and Lost(records.to_record(row)) for row in rows}
        was_tried = set(map(id, tried))
        return [lost.get(change.record.id, id(change) in was_tried) for change in changes]

    async def read(ids: list[str]) -> list[Record | None]:
        result = await reader.run(*statements.reads(ids))
        return records.in_order(ids, reader.rows(result))

    return FastPath(
        claim,
        _writer(DedicatedConnection(host), statements.SUCCESSES.for_libpq),
        _writer(DedicatedConnection(host), statements.updates),
        read,
    )


def _writer(
    connection: DedicatedConnection, query_for: Callable[[Sequence[Change]], Query]
) -> WriteBatch:
    async def write(changes: list[Change]) -> list[bool]:
        tried = records.first_for_each_record(changes)
        result = await connection.run(*query_for(tried))
        if result.ntuples == len(changes):
            return [True] * len(changes)
        return records.which_won(changes, tried, {str(id) for (id,) in connection.rows(result)})

    return write
