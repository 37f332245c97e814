"""Runs each fast statement on a libpq connection of its own."""

from collections.abc import Callable, Sequence

from temporal_once._rules.record import Change, Record
from temporal_once._store import records
from temporal_once._store.driver import FastPath, Host, WriteBatch
from temporal_once._store.postgres import statements
from temporal_once._store.postgres.libpq import DedicatedConnection
from temporal_once._store.postgres.statements import Query


def on_libpq(host: Host) -> FastPath:
    reader = DedicatedConnection(host)

    async def read(ids: list[str]) -> list[Record | None]:
        result = await reader.run(*statements.reads(ids))
        return records.in_order(ids, reader.rows(result))

    return FastPath(
        _writer(DedicatedConnection(host), statements.CLAIMS.for_libpq),
        _writer(DedicatedConnection(host), statements.SUCCESSES.for_libpq),
        _writer(DedicatedConnection(host, "SET enable_hashjoin = off"), statements.updates),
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
