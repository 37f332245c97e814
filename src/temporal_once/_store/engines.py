"""From a URL as people type it to engines that commit durably."""

import sqlite3
import time
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from temporal_once.errors import ConfigurationError

READ_ONLY = "once_read_only"
# A writer takes SQLite's lock first: upgrading a read to a write fails at once instead of waiting.
BEGIN_WRITING = "BEGIN IMMEDIATE"
_LOCK_WAIT_SECONDS = 30
# A server that vanishes must become an error, not a wait for TCP's own timeout of many minutes.
_POSTGRES_DEFAULTS = {"connect_timeout": "10", "keepalives_idle": "15", "tcp_user_timeout": "30000"}
_EXAMPLES = "Use sqlite:///once.db or postgresql://user:password@host/database."


def parse(given: str | URL) -> URL:
    try:
        url = make_url(given.strip() if isinstance(given, str) else given)
    except (ArgumentError, ValueError):
        # The text is not repeated: it may hold a password.
        raise ConfigurationError(f"The database URL cannot be read. {_EXAMPLES}") from None
    backend = url.get_backend_name()
    if backend == "sqlite":
        if url.host or url.database in (None, "", ":memory:") or url.query.get("mode") == "memory":
            raise ConfigurationError(
                "The SQLite URL names no file, and records must outlive the process. Use "
                "sqlite:///once.db, or sqlite:////var/lib/once.db for an absolute path."
            )
        return url.set(drivername="sqlite")
    if backend not in ("postgresql", "postgres"):
        raise ConfigurationError(f"The database {backend!r} is not supported. {_EXAMPLES}")
    if "@" in f"{url.host}{url.database}":
        raise ConfigurationError(
            "The database URL has a second '@'. In a password, write it as %40."
        )
    return url.set(drivername="postgresql")


def describe(url: URL) -> str:
    """The URL without secrets, which its query can hold too."""
    return url.set(query={}).render_as_string(hide_password=True)


def create(url: URL, *, sync: bool) -> Engine | AsyncEngine:
    options: dict[str, Any] = {
        "hide_parameters": True,
        "pool_size": 8,
        "max_overflow": 8,
        "pool_use_lifo": True,
    }
    make = create_engine if sync else create_async_engine
    if url.drivername == "sqlite":
        url = url if sync else url.set(drivername="sqlite+aiosqlite")
        engine = make(url, connect_args={"timeout": _LOCK_WAIT_SECONDS}, **options)
        target = engine if isinstance(engine, Engine) else engine.sync_engine
        event.listen(target, "connect", _prepare_sqlite)
        event.listen(target, "begin", _begin_sqlite)
        return engine
    url = url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query})
    try:
        return make(
            url,
            # Behind a transaction-mode pooler, a prepared statement is on some other connection.
            connect_args={"prepare_threshold": None},
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            **options,
        )
    except ImportError:
        raise ConfigurationError(
            "PostgreSQL needs a driver. Install temporal-once with its 'postgres' extra."
        ) from None


def _prepare_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # `_begin_sqlite` starts transactions instead
    cursor = connection.cursor()
    give_up = time.monotonic() + _LOCK_WAIT_SECONDS
    while True:
        try:
            cursor.execute("PRAGMA journal_mode=WAL")
            break
        except sqlite3.OperationalError as error:
            # Entering WAL mode skips the busy timeout when several processes try at once.
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.01)
    cursor.execute("PRAGMA synchronous=FULL")
    cursor.execute("PRAGMA fullfsync=ON")  # on macOS, a plain fsync stops at the drive's cache
    # Random ids touch index pages all over the file. Keep them, and copy them back less often.
    cursor.execute("PRAGMA cache_size=-32000")
    cursor.execute("PRAGMA wal_autocheckpoint=10000")
    cursor.close()


def _begin_sqlite(connection: Connection) -> None:
    reading = connection.get_execution_options().get(READ_ONLY)
    connection.connection.cursor().execute("BEGIN" if reading else BEGIN_WRITING)
