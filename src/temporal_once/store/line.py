"""A connection to PostgreSQL that is kept for one statement, run over and over.

Each run is a transaction of its own, and takes one round trip. A pool checkout with BEGIN and
COMMIT would cost a lone caller more than the statement does.
"""

from typing import Any

import psycopg
from sqlalchemy.sql import ClauseElement

from temporal_once.store.database import Database

# A plan made while the table was small would scan it, and a prepared statement keeps its plan.
_ALWAYS_BY_INDEX = "SET enable_seqscan = off; SET jit = off"
_ONE_ROW_AT_A_TIME = "SET enable_hashjoin = off; SET enable_mergejoin = off"


class Line:
    def __init__(self, database: Database, statement: ClauseElement) -> None:
        engine = database.engine(sync=False)
        self._database = database
        self._settings: dict[str, Any] = dict(engine.dialect.create_connect_args(engine.url)[1])
        self._settings.pop("context", None)
        self._sql = str(statement.compile(dialect=engine.dialect)).replace("%(batch)s", "$1")
        self._searches = "UPDATE" in self._sql
        self._cursor: psycopg.AsyncCursor[Any] | None = None

    async def run(self, batch: str) -> list[Any]:
        with self._database.translating_errors(psycopg.Error):
            if self._cursor is not None:
                try:
                    return await self._execute(self._cursor, batch)
                except psycopg.Error:
                    # The server may have dropped it while idle. Repeating the statement is safe:
                    # a compare-and-swap does not apply twice.
                    if not self._cursor.connection.closed:
                        raise
                    self._cursor = None
            self._cursor = await self._connect()
            return await self._execute(self._cursor, batch)

    async def _execute(self, cursor: psycopg.AsyncCursor[Any], batch: str) -> list[Any]:
        await cursor.execute(self._sql, (batch,))
        return await cursor.fetchall()

    async def _connect(self) -> psycopg.AsyncCursor[Any]:
        connection = await psycopg.AsyncConnection.connect(
            autocommit=True, prepare_threshold=None, **self._settings
        )
        cursor = psycopg.AsyncRawCursor(connection)
        cursor.format = psycopg.pq.Format.BINARY
        await cursor.execute("SELECT pg_backend_pid()")
        # A pooler makes up the process id that it reports. Only a direct session can keep state.
        if await cursor.fetchone() == (connection.info.backend_pid,):
            await connection.execute(_ALWAYS_BY_INDEX)
            if self._searches:
                await connection.execute(_ONE_ROW_AT_A_TIME)
            connection.prepare_threshold = 0
        return cursor

    async def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor is not None:
            await cursor.connection.close()
