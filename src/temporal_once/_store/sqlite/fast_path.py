"""Writes first claims and prompt successes directly on the DBAPI's cursor.

Going through SQLAlchemy would cost more than SQLite's own work does.
"""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sqlalchemy import Double, PoolProxiedConnection, literal_column, select
from sqlalchemy.dialects import sqlite
from sqlalchemy.engine.interfaces import DBAPICursor
from sqlalchemy.ext.compiler import compiles

from temporal_once._rules.operations.record import Change
from temporal_once._store.db.driver_interface import Columns, Host
from temporal_once._store.db.expressions import Now
from temporal_once._store.schema import record_rows, search_index
from temporal_once._store.schema.record_rows import RECORD_COLUMNS, to_record
from temporal_once._store.schema.tables import operations, terms
from temporal_once._store.store_interface import Written, lost_to

# A writer takes SQLite's write lock at the start. A transaction that began by reading would fail at
# once if that lock were busy, instead of waiting for it.
BEGIN_WRITING = "BEGIN IMMEDIATE"
# Under this key, a connection's `info` holds the path and inode of the file that it opened.
FILE = "once_file"


@compiles(Now, "sqlite")
def _now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


def fingerprint(cursor: DBAPICursor, info: Mapping[Any, Any]) -> object:
    """Return a value that changes when the database is replaced, or a backup is loaded into it.

    Raises `OSError` if this connection still has the replaced file open.
    """
    path, inode = info[FILE]
    if os.stat(path).st_ino != inode:
        raise OSError("its file has been replaced")
    cursor.execute("PRAGMA schema_version")
    return inode, cursor.fetchall()


def numbered(names: Iterable[str]) -> Columns:
    return {name: literal_column(f"?{n}", Double()) for n, name in enumerate(names, 1)}


def compiled(statement: Any) -> str:
    return str(statement.compile(dialect=sqlite.dialect()))


_new_claim = record_rows.claim_values(numbered(record_rows.CLAIM_COLUMNS), Now())
_CLAIM = compiled(sqlite.insert(operations).values(_new_claim).on_conflict_do_nothing(["id"]))
_new_success = numbered(record_rows.SUCCESS_COLUMNS)
_SUCCESS = compiled(record_rows.success(_new_success, operations.c.id == _new_success["id"]))
_READ = compiled(select(*RECORD_COLUMNS).where(operations.c.id == literal_column("?")))
_entry = search_index.entry_for(**numbered(search_index.ADD_TERMS.columns))
_INDEX = compiled(sqlite.insert(terms).values(_entry).inline().on_conflict_do_nothing())


def write(cursor: DBAPICursor, changes: Sequence[Change]) -> list[Written]:
    """Write any mix of first claims and prompt successes, in the cursor's transaction."""
    written: list[Written] = []
    added = []
    for change in changes:
        record = change.record
        if record.revision > 1:
            cursor.execute(_SUCCESS, record_rows.success_row(change))
            written.append(cursor.rowcount == 1)
            continue
        cursor.execute(_CLAIM, record_rows.claim_row(change))
        if cursor.rowcount:
            written.append(True)
            added.append((cursor.lastrowid, record.name, record.key, record.workflow_id))
        else:
            cursor.execute(_READ, (record.id,))
            written.append(lost_to(to_record(*cursor.fetchall())))
    if added:
        cursor.executemany(_INDEX, search_index.term_rows(added))
    return written


class Writer:
    """Commits batches on a connection and a thread of its own.

    Getting either of those for each batch would cost more than the write.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._thread = ThreadPoolExecutor(1, "temporal-once-writer")
        # Only the writer's thread uses this connection.
        self._connection: PoolProxiedConnection | None = None
        self._fingerprint: object = None
        host.on_discard.append(self._discard)

    async def write(self, changes: list[Change]) -> list[Written]:
        async def attempt() -> list[Written]:
            try:
                return await loop.run_in_executor(self._thread, self._commit, changes)
            except Exception as error:
                raise self._host.failure(error) from None

        loop = asyncio.get_running_loop()
        written: list[Written] = await self._host.in_turn(attempt)
        return written

    def _commit(self, changes: list[Change]) -> list[Written]:
        if self._connection is None:
            self._connection = self._host.engine(sync=True).raw_connection()
            self._connection.detach()
        try:
            cursor = self._connection.cursor()
            cursor.execute(BEGIN_WRITING)
            found = fingerprint(cursor, self._connection.info)
            self._host.epoch += found != self._fingerprint
            self._fingerprint = found
            written = write(cursor, changes)
            cursor.execute("COMMIT")
        except BaseException:
            self._close()
            raise
        return written

    def _discard(self) -> None:
        if self._connection:
            self._thread.submit(self._close)

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            # Without the rollback, the write lock would be held until the cursor was garbage
            # collected.
            connection.rollback()
            connection.close()
