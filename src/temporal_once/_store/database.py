"""Runs plain SQLAlchemy Core functions from asyncio, on a sync or an async engine."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, PoolProxiedConnection, literal, select
from sqlalchemy.engine.interfaces import DBAPICursor
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from temporal_once._store import engines
from temporal_once.errors import ConfigurationError, StoreUnavailable

T = TypeVar("T")
DatabaseLike = str | URL | Engine | AsyncEngine


class Database:
    """Nothing connects before the first call. Use it from one event loop at a time."""

    def __init__(self, given: DatabaseLike) -> None:
        is_engine = isinstance(given, Engine | AsyncEngine)
        self.url = engines.parse(given.url if isinstance(given, Engine | AsyncEngine) else given)
        self.is_sqlite = self.url.drivername == "sqlite"
        # Durability on SQLite rests on settings of each connection, so those engines are ours.
        self.owns_engine = self.is_sqlite or not is_engine
        self._engines: dict[bool, Engine | AsyncEngine] = {}
        if isinstance(given, Engine | AsyncEngine) and not self.owns_engine:
            self._sync = isinstance(given, Engine)
            self._engines[self._sync] = given.execution_options(isolation_level="READ COMMITTED")
        else:
            self._sync = self.is_sqlite
        self._threads = ThreadPoolExecutor(8, "temporal-once")
        self._write_lock = asyncio.Lock()
        self._writer = ThreadPoolExecutor(1, "temporal-once-writer")
        self._held: PoolProxiedConnection | None = None  # only the writer's thread touches it

    def __str__(self) -> str:
        return engines.describe(self.url)

    def is_missing_file(self) -> bool:
        return self.is_sqlite and not Path(self.url.database or "").exists()

    def engine(self, *, sync: bool) -> Engine | AsyncEngine:
        if sync not in self._engines:
            if not self.owns_engine:
                raise ConfigurationError(
                    "A transactional activity needs an engine of its own kind: an Engine if it is "
                    "sync, an AsyncEngine if it is async. Pass that kind, or a URL for both."
                )
            self._engines[sync] = engines.create(self.url, sync=sync)
        return self._engines[sync]

    async def read(self, work: Callable[[Connection], T]) -> T:
        """Run `work` without SQLite's write lock."""
        return await self._run(work, {engines.READ_ONLY: True})

    async def write(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in one transaction, and commit it."""
        async with self._turn_to_write():
            return await self._run(work, {})

    async def write_to_sqlite(self, work: Callable[[DBAPICursor], T]) -> T:
        """As `write`, on the driver's own cursor: a checkout costs more than SQLite's work does."""
        loop = asyncio.get_running_loop()
        async with self._write_lock:
            return await loop.run_in_executor(self._writer, self._on_held_connection, work)

    def _on_held_connection(self, work: Callable[[DBAPICursor], T]) -> T:
        with self.translating_errors():
            if self._held is None:
                engine = self.engine(sync=True)
                assert isinstance(engine, Engine)
                self._held = engine.raw_connection()
            try:
                cursor = self._held.cursor()
                cursor.execute(engines.BEGIN_WRITING)
                result = work(cursor)
                cursor.execute("COMMIT")
            except BaseException:
                self._release_held_connection()  # which rolls it back
                raise
            return result

    def _release_held_connection(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held.close()

    async def is_down(self) -> bool:
        """Whether even an empty write fails, so that no particular row is to blame."""
        try:
            await self.write(lambda connection: connection.scalar(select(literal(1))))
        except StoreUnavailable:
            return True
        return False

    async def _run(self, work: Callable[[Connection], T], options: dict[str, Any]) -> T:
        engine = self.engine(sync=self._sync)

        def transact(connection: Connection) -> T:
            with connection.execution_options(**options).begin():
                return work(connection)

        def connect_and_transact(engine: Engine) -> T:
            with engine.connect() as connection:
                return transact(connection)

        with self.translating_errors():
            if isinstance(engine, Engine):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, connect_and_transact, engine)
            async with engine.connect() as connection:
                return await connection.run_sync(transact)

    def _turn_to_write(self) -> AbstractAsyncContextManager[Any]:
        # SQLite's own wait for its lock is a sleep, so writers in one process queue here instead.
        return self._write_lock if self.is_sqlite else nullcontext()

    @asynccontextmanager
    async def session(self, *, sync: bool) -> AsyncIterator["Session"]:
        """A connection to share with user code. What is not committed is rolled back."""
        engine = self.engine(sync=sync)
        async with self._turn_to_write():
            session = Session(self)
            try:
                await session.connect(engine)
                yield session
            finally:
                await asyncio.shield(session.close())

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, sqlite3.Error, OSError) as error:
            raise self.unavailable(error) from None

    def unavailable(self, error: Exception) -> StoreUnavailable:
        """Only the first line. Raise it with no cause: drivers quote statements and settings."""
        cause = error.orig if isinstance(error, DBAPIError) else error
        reason = str(cause).partition("\n")[0] or type(cause).__name__
        for secret in (self.url.password, self.url.query.get("password")):
            reason = reason.replace(str(secret), "***") if secret else reason
        return StoreUnavailable(f"The database {self} cannot be used: {reason}")

    async def close(self) -> None:
        """Release the connections. A later call opens new ones."""
        self._write_lock = asyncio.Lock()
        if self._held is not None:
            await asyncio.wrap_future(self._writer.submit(self._release_held_connection))
        while self.owns_engine and self._engines:
            _, engine = self._engines.popitem()
            if isinstance(engine, Engine):
                engine.dispose()
            else:
                await engine.dispose()


class Session:
    """One connection, held across calls."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.connection: Connection | AsyncConnection | None = None
        # Its own thread: in a shared pool, sessions that wait for its locks could take them all.
        self._thread = ThreadPoolExecutor(1, "temporal-once-session")

    async def connect(self, engine: Engine | AsyncEngine) -> None:
        with self._database.translating_errors():
            if isinstance(engine, AsyncEngine):
                self.connection = await engine.connect()
            else:
                await self._in_thread(lambda: setattr(self, "connection", engine.connect()))

    async def run(self, work: Callable[[Connection], T]) -> T:
        connection = self.connection
        assert connection is not None
        with self._database.translating_errors():
            if isinstance(connection, AsyncConnection):
                return await connection.run_sync(work)
            return await self._in_thread(lambda: work(connection))

    async def close(self) -> None:
        with self._database.translating_errors():
            if isinstance(self.connection, AsyncConnection):
                await self.connection.close()
            else:
                await self._in_thread(lambda: self.connection and self.connection.close())
        self._thread.shutdown(wait=False)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))
