"""A connection to PostgreSQL that is kept for a statement or two, run over and over.

Each run is a transaction of its own, and takes one round trip. It talks to libpq directly: a pool
checkout, or even a cursor, would cost a lone caller more than the statement does.
"""

import asyncio
import contextvars
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult

from temporal_once._store.database import Database

# A plan made while the table was small would scan it, and a prepared statement keeps its plan.
_PLANNING = (
    "SET plan_cache_mode = force_generic_plan; SET jit = off; SET enable_seqscan = off; "
    "SET enable_bitmapscan = off; SET enable_mergejoin = off"
)
_BINARY = int(pq.Format.BINARY)
_FAILED = int(pq.ExecStatus.FATAL_ERROR)


class Line:
    """One run at a time. `planning` is more settings, for the best plans of its statements."""

    def __init__(self, database: Database, planning: str = "") -> None:
        engine = database.engine(sync=False)
        self._database = database
        self._settings: dict[str, Any] = dict(engine.dialect.create_connect_args(engine.url)[1])
        self._settings.pop("context", None)
        self._settings["client_encoding"] = "utf8"
        self._planning = f"{_PLANNING}; {planning}"
        self._link: _Link | None = None

    async def run(self, sql: str, parameters: Sequence[bytes | None]) -> PGresult:
        """The parameters are in binary format. Read the result with `rows`."""
        try:
            if self._link and self._link.is_open:
                try:
                    return await self._link.run(sql, parameters)
                except psycopg.Error:
                    # The server may have dropped it while idle. Repeating the statement is safe:
                    # a compare-and-swap does not apply twice.
                    if self._link.is_open:
                        raise
            self._link = await self._connect()
            return await self._link.run(sql, parameters)
        except (psycopg.Error, OSError) as error:
            raise self._database.unavailable(error) from None

    def rows(self, result: PGresult) -> list[tuple[Any, ...]]:
        """All the statements of a line must return the same columns."""
        assert self._link
        loader = self._link.loader
        loader.set_pgresult(result, set_loaders=loader.pgresult is None)
        return loader.load_rows(0, result.ntuples, tuple)

    async def _connect(self) -> "_Link":
        connection = await psycopg.AsyncConnection.connect(
            autocommit=True, prepare_threshold=None, **self._settings
        )
        try:
            cursor = await connection.execute("SELECT pg_backend_pid()")
            # A pooler makes up the process id that it reports. Only a direct session keeps state.
            is_direct = await cursor.fetchone() == (connection.info.backend_pid,)
            if is_direct:
                await connection.execute(self._planning.encode())
        except BaseException:
            await connection.close()
            raise
        return _Link(connection, is_direct)

    async def close(self) -> None:
        if self._link:
            self._link.close()


class _Link:
    """An open connection, which the event loop watches until it is closed or breaks."""

    def __init__(self, connection: psycopg.AsyncConnection[Any], prepares: bool) -> None:
        self.is_open = True
        self.loader = Transformer(connection)
        self._libpq = connection.pgconn
        self._socket = connection.pgconn.socket
        self._prepares = prepares
        self._prepared: dict[str, bytes] = {}
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[PGresult] | None = None
        self._result: PGresult | None = None
        contextvars.Context().run(self._loop.add_reader, self._socket, self._receive)

    async def run(self, sql: str, values: Sequence[bytes | None]) -> PGresult:
        libpq, formats, name = self._libpq, [_BINARY] * len(values), self._prepared.get(sql)
        try:
            if name:
                libpq.send_query_prepared(name, values, formats, _BINARY)
            elif self._prepares:
                name = b"once_%d" % len(self._prepared)
                libpq.send_prepare(name, sql.encode())
            else:
                libpq.send_query_params(sql.encode(), values, None, formats, _BINARY)
            if libpq.flush():
                self._loop.add_writer(self._socket, self._send_the_rest)
            self._reply = self._loop.create_future()
            result = await self._reply
        except BaseException:
            self.close()  # or this run's answer could be taken for the next one's
            raise
        if result.status == _FAILED:
            raise psycopg.errors.error_from_result(result)
        if name and sql not in self._prepared:
            self._prepared[sql] = name
            return await self.run(sql, values)
        return result

    def _send_the_rest(self) -> None:
        try:
            if not self._libpq.flush():
                self._loop.remove_writer(self._socket)
        except psycopg.Error as error:
            self._fail(error)

    def _receive(self) -> None:
        libpq, reply = self._libpq, self._reply
        try:
            libpq.consume_input()
            # The commit comes after the rows, and may still fail: the last result is what counts.
            while not libpq.is_busy() and reply and not reply.done():
                if (result := libpq.get_result()) is not None:
                    self._result = result
                elif self._result is not None and libpq.status == pq.ConnStatus.OK:
                    reply.set_result(self._result)
                    self._result = None
                else:
                    raise psycopg.OperationalError("the connection was lost")
        except psycopg.Error as error:
            self._fail(error)

    def _fail(self, error: psycopg.Error) -> None:
        self.close()
        if self._reply and not self._reply.done():
            self._reply.set_exception(error)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._libpq.finish()
