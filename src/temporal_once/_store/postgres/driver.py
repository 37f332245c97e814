"""PostgreSQL, through psycopg or whichever DBAPI a user's engine has."""

import asyncio
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from sqlalchemy import (
    JSON,
    URL,
    Column,
    ColumnElement,
    Connection,
    Engine,
    Select,
    SelectBase,
    Table,
    Text,
    any_,
    cast,
    create_engine,
    func,
    literal_column,
    select,
    text,
    true,
    type_coerce,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.asyncio import create_async_engine

from temporal_once._extras import requiring
from temporal_once._rules.operations.record import Change
from temporal_once._store.db.driver_interface import Bulk, Driver, FastPath, Fault, Host
from temporal_once._store.db.expressions import as_json, sql_literal
from temporal_once._store.postgres import fast_path
from temporal_once._store.postgres.settings import LIMITS, REPLICATION_WAIT, STANDBY, UNREPLICATED
from temporal_once.errors import ConfigurationError

_MIGRATION_LOCK = int.from_bytes(b"t-once")
_LONGEST_SETTING = 86_400.0
_OWN = "once_own_engine"
# A connection prepares its writes once it has made this many transactions of them in a second.
_WRITES_WORTH_PREPARING = 5
# A server that vanishes must become an error, not a wait for TCP's own timeout of many minutes.
_DEFAULTS = {"connect_timeout": "10", "keepalives_idle": "15", "tcp_user_timeout": "30000"}
# With several hosts, one that is down must leave time to try the next, and standbys are skipped.
_SEVERAL_HOSTS = {"connect_timeout": "2", "target_session_attrs": "read-write"}
# These settings are local to the transaction. Behind a pooler, a session's settings would leak to
# other clients. Compiling one of our queries takes the server far longer than running it does.
_BEGIN = text(
    "SELECT pg_is_in_recovery(), current_setting('lock_timeout'), "
    "current_setting('statement_timeout'), "
    "concat(pg_postmaster_start_time(), CAST(to_regclass('once_operations') AS oid)), "
    "pg_backend_pid(), current_setting('jit'), "
    "set_config('jit', 'off', true) || "
    f"{LIMITS.format(local='true')} || "
    "set_config('statement_timeout', :limit, true) || "
    "set_config('idle_in_transaction_session_timeout', :limit, true)"
)
# An activity may leave its transaction idle for as long as its attempt lasts. So the server needs
# TCP keepalives to notice a worker that has vanished, and to release its locks.
_LIFTED = type_coerce(
    text(
        "set_config('lock_timeout', :lock, true) || set_config('statement_timeout', :run, true) || "
        "set_config('idle_in_transaction_session_timeout', :idle, true) || "
        "set_config('tcp_keepalives_idle', :probe, true) || "
        "set_config('tcp_keepalives_interval', '1', true) || set_config('jit', :jit, true)"
    ),
    Text,
).label("lifted")
_LIFT_LIMITS = select(_LIFTED)
# The limits are lifted for the row that the claim returns, and so only once it has been written.
_CLAIM_AND_LIFT_LIMITS = fast_path.CLAIMS.for_one.add_columns(_LIFTED)
_RIGHTS = text(
    "SELECT quote_ident(current_user), quote_ident(current_schema()), "
    "has_schema_privilege(current_schema(), 'CREATE')"
)
# Errors are classified by their SQLSTATE, or else by its first two characters. Any other error
# counts as an outage.
_FAULTS = {
    **dict.fromkeys(("55P03", "40001", "40P01"), Fault.LOCKED),
    **dict.fromkeys(("22", "54", "23502"), Fault.UNSTORABLE),
    **dict.fromkeys(("23", "P0", "XX"), Fault.REJECTED),
    "42501": Fault.DENIED,
}


class Postgres(Driver):
    has_row_locks = True
    is_embedded = False

    def checked_url(self, url: URL) -> URL:
        if "@" in f"{url.host}{url.database}":
            raise ConfigurationError(
                "The database URL has a second '@'. In a password, write it as %40."
            )
        return url.set(drivername="postgresql")

    def create_engine(self, url: URL, *, sync: bool, **options: Any) -> Engine:
        hosts = ",".join(url.normalized_query.get("host", [url.host or ""]))
        defaults = _DEFAULTS | (_SEVERAL_HOSTS if "," in hosts else {})
        query = {**defaults, **url.query, "client_encoding": "utf8"}
        url = url.set(drivername="postgresql+psycopg", query=query)
        options |= {
            "connect_args": {"prepare_threshold": None},
            "execution_options": {_OWN: True},
            "isolation_level": "READ COMMITTED",
        }
        with requiring("postgres", ConfigurationError):
            if sync:
                return create_engine(url, **options)
            return create_async_engine(url, **options).sync_engine

    def adapt_engine(self, engine: Engine) -> Engine:
        return engine.execution_options(isolation_level="READ COMMITTED")

    def check_before_connecting(self, engine: Engine, *, create: bool) -> None:
        proactor = getattr(asyncio, "ProactorEventLoop", ())
        needs_selector = engine.dialect.is_async and engine.dialect.driver == "psycopg"
        if needs_selector and isinstance(asyncio.get_running_loop(), proactor):
            raise ConfigurationError(
                "psycopg cannot run on Windows' default event loop. Start the program with "
                "asyncio.Runner(loop_factory=asyncio.SelectorEventLoop), or pass a sync Engine."
            )

    def check_server(self, connection: Connection, *, is_empty: bool) -> str | None:
        encoding = connection.scalar(select(func.current_setting("server_encoding")))
        if is_empty and encoding != "UTF8":
            return (
                f"has the encoding {encoding}, which cannot hold every key. Use one made with: "
                "CREATE DATABASE <name> ENCODING 'UTF8' TEMPLATE template0."
            )
        role, schema, may_create = connection.execute(_RIGHTS).one()
        if is_empty and schema is None:
            return (
                f"has no schema on its search path that the role {role} may use. Run "
                f"`GRANT USAGE ON SCHEMA <name> TO {role}`, and grant CREATE too if this role is "
                "to create the tables."
            )
        if is_empty and not may_create:
            return (
                f"has no temporal-once tables, and the role {role} may not create them. Run "
                f"`GRANT CREATE ON SCHEMA {schema} TO {role}`, or run `temporal-once migrate` as a "
                "role that may."
            )
        return None

    def begin(
        self, connection: Connection, *, writes: bool, standby: bool, timeout: float
    ) -> object:
        found = connection.execute(_BEGIN, {"limit": _milliseconds(timeout)}).one()
        is_standby, lock, run, fingerprint, process, jit = found[:6]
        if is_standby and not standby:
            raise OSError(STANDBY)
        connection.info["once_limits"] = {"lock": lock, "run": run, "jit": jit}
        if connection.get_execution_options().get(_OWN):
            _prepare_writes(connection, writes, process)
        return fingerprint

    def commit(self, connection: Connection) -> None:
        # PostgreSQL reports only by a warning that a commit did not reach the synchronous standby.
        # A failover could lose such a commit, so the warning is turned into an error.
        dbapi: Any = connection.connection.driver_connection
        sources: list[str | None] = []
        with ExitStack() as listening:
            if hasattr(dbapi, "add_notice_handler"):  # The DBAPI is psycopg.
                dbapi.add_notice_handler(
                    hear := lambda notice: sources.append(notice.source_function)
                )
                listening.callback(dbapi.remove_notice_handler, hear)
            elif hasattr(dbapi, "add_log_listener"):  # The DBAPI is asyncpg.
                dbapi.add_log_listener(
                    log := lambda _, notice: sources.append(notice.server_source_function)
                )
                listening.callback(dbapi.remove_log_listener, log)
            connection.commit()
        if REPLICATION_WAIT in sources:
            raise OSError(UNREPLICATED)

    def numbers_are_behind(self, connection: Connection, table: Table) -> bool:
        column = table.autoincrement_column
        return column is not None and bool(connection.scalar(select(_is_behind(column))))

    def restart_numbers(self, connection: Connection, table: Table) -> None:
        if (column := table.autoincrement_column) is not None:
            # The sequence must never go back, as it would if another worker had restarted it first.
            restart = func.setval(_sequence_of(column), select(func.max(column)).scalar_subquery())
            connection.execute(select(restart).where(_is_behind(column)))

    def lift_limits(self, connection: Connection, seconds: float, timeout: float) -> None:
        connection.execute(_LIFT_LIMITS, _lifted(connection, seconds, timeout))

    def claim_and_lift_limits(
        self, connection: Connection, change: Change, seconds: float, timeout: float
    ) -> bool:
        _, values = fast_path.CLAIMS.for_sqlalchemy([change])
        values |= _lifted(connection, seconds, timeout)
        return connection.scalar(_CLAIM_AND_LIFT_LIMITS, values) is not None

    def abort(self, connection: Any) -> None:
        if hasattr(connection, "terminate"):  # The DBAPI is asyncpg.
            return connection.terminate()  # type: ignore[no-any-return]
        with socket.socket(fileno=socket.dup(connection.fileno())) as duplicate:
            return duplicate.shutdown(socket.SHUT_RDWR)

    def classify(self, error: BaseException) -> Fault:
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
        # An error without a SQLSTATE comes from the DBAPI, which refused the value before sending
        # it.
        if not state and type(error).__name__ == "DataError":
            return Fault.UNSTORABLE
        return _FAULTS.get(state) or _FAULTS.get(state[:2], Fault.OUTAGE)

    def lock_schema(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(sql_literal(_MIGRATION_LOCK))))

    def insert(self, table: Table) -> Any:
        return postgresql.insert(table)

    def execute_many(self, connection: Connection, rows: Mapping[Bulk, Sequence[Any]]) -> None:
        batches = {f"rows_{n}": as_json(each) for n, each in enumerate(rows.values())}
        connection.execute(_built(self, *rows), batches)

    def among(self, column: ColumnElement[Any], array: ColumnElement[str]) -> ColumnElement[bool]:
        return self.among_rows(column, _items(array, column))

    def among_rows(self, column: ColumnElement[Any], rows: SelectBase) -> ColumnElement[bool]:
        # This compares with an array. With a join, a planner that has no statistics yet, or that
        # overrates another condition, would scan the whole table.
        return column == any_(func.array(rows.scalar_subquery()))

    def look_up(
        self, query: Select[Any], column: ColumnElement[Any], array: ColumnElement[str]
    ) -> Select[Any]:
        # OFFSET 0 forces one index probe for each item. Otherwise a planner whose statistics lack
        # the key's first part would expect one row with that value, and read all the rows that have
        # it.
        items = _items(array, column).subquery()
        found = query.where(column == items.c.item).offset(sql_literal(0)).lateral()
        return select(found).select_from(items.join(found, true()))

    def new_numbers(self, column: Column[Any], array: ColumnElement[str]) -> Select[Any]:
        sequence = select(func.pg_get_serial_sequence(column.table.name, column.name))
        numbers = select(func.nextval(cast(sequence.scalar_subquery(), postgresql.REGCLASS)))
        return numbers.select_from(func.json_array_elements(cast(cast(array, Text), JSON)))

    def json_item(self, array: ColumnElement[str], position: int) -> ColumnElement[str]:
        # PostgreSQL refuses JSON that has an escaped NUL anywhere, as an activity's id may, so
        # those are replaced. Escaped backslashes go first, so that none is taken for the start of a
        # NUL.
        for escape, harmless in ((r"E'\\\\'", r"E'\\u005c'"), (r"E'\\u0000'", "'?'")):
            array = func.replace(array, literal_column(escape), literal_column(harmless))
        return type_coerce(cast(array, JSON).op("->>")(sql_literal(position)), Text)

    def write_fast(self, connection: Connection, changes: Sequence[Change]) -> Sequence[bool]:
        write = fast_path.CLAIMS if changes[0].record.revision == 1 else fast_path.SUCCESSES
        written = set(map(str, connection.scalars(*write.for_sqlalchemy(changes))))
        return [change.record.id in written for change in changes]

    def fast_path(self, host: Host) -> FastPath:
        with requiring("postgres", ConfigurationError):
            from temporal_once._store.postgres.libpq import DedicatedConnections
        return fast_path.on_libpq(DedicatedConnections(host))


def _lifted(connection: Connection, seconds: float, timeout: float) -> dict[str, str]:
    own = connection.info["once_limits"]
    return {**own, "idle": _milliseconds(seconds), "probe": str(int(timeout))}


def _sequence_of(column: Column[Any]) -> ColumnElement[Any]:
    return cast(func.pg_get_serial_sequence(column.table.name, column.name), postgresql.REGCLASS)


def _is_behind(column: Column[Any]) -> ColumnElement[bool]:
    # The rows are those of the statement's snapshot, and the sequence is read after that is taken.
    # So a concurrent insert cannot make the sequence look behind.
    given = func.coalesce(func.pg_sequence_last_value(_sequence_of(column)), 0)
    return select(func.max(column)).scalar_subquery() > given


def _items(array: ColumnElement[str], like: ColumnElement[Any]) -> Select[Any]:
    text = func.json_array_elements_text(cast(cast(array, Text), JSON))
    return select(cast(text, like.type).label("item"))


def _prepare_writes(connection: Connection, writes: bool, process: int) -> None:
    """Switch on prepared statements for a transaction that writes, if the connection is busy.

    Reads stay unprepared, because the best plan for a search depends on what it looks for.
    """
    dbapi: Any = connection.connection.driver_connection
    # A pooler reports a made-up process id, so a mismatch reveals one. Behind a pooler, the next
    # transaction may run in a server process that lacks the prepared statements.
    if not writes or process != dbapi.pgconn.backend_pid:
        dbapi.prepare_threshold = None
        return
    # Plans are discarded every second. Otherwise a plan that was made while a table was small would
    # go on scanning the table after it had grown.
    second, (last, count) = int(time.monotonic()), connection.info.get("once_writes", (0, 0))
    count = count + 1 if second == last else 1
    connection.info["once_writes"] = second, count
    dbapi.prepare_threshold = 1 if count >= _WRITES_WORTH_PREPARING else None
    if count == _WRITES_WORTH_PREPARING:
        connection.exec_driver_sql("DISCARD PLANS")


@cache
def _built(driver: Driver, *bulks: Bulk) -> Any:
    first, *others = (
        bulk.build(driver, fast_path.json_rows(bulk.columns, f"rows_{n}"))
        for n, bulk in enumerate(bulks)
    )
    return first.add_cte(*(other.cte() for other in others))


def _milliseconds(seconds: float) -> str:
    return str(int(1000 * min(seconds, _LONGEST_SETTING)))
