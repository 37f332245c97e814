"""Creates, checks and migrates the schema."""

from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, func, inspect, select, text

from temporal_once._store.database import Database
from temporal_once._store.tables import metadata
from temporal_once.errors import ConfigurationError, StoreUnavailable

if TYPE_CHECKING:
    from alembic.script import ScriptDirectory

HEAD = "0001"
VERSION_TABLE = "once_schema_version"  # users' own Alembic may own `alembic_version`
_MIGRATION_LOCK = int.from_bytes(b"t-once")


async def prepare(database: Database, *, create: bool) -> None:
    """Make sure that this release can use the database. `create` fills an empty one."""
    if not create and database.is_missing_file():
        raise ConfigurationError(f"There is no database at {database}. Check the path.")
    try:
        found = await database.read(version)
        if found != HEAD and create and (found is None or database.is_sqlite):
            found = await database.write(_upgrade)
        missing = await database.read(_missing_columns)
        durable = database.is_sqlite or await database.read(_commits_durably)
    except StoreUnavailable as error:
        raise ConfigurationError(
            f"{error.message}. Check the URL, and that the database is up."
        ) from None
    if found is None:
        raise ConfigurationError(
            f"{database} holds no temporal-once tables. Check the URL, or run "
            "`temporal-once migrate` to create them."
        )
    if found != HEAD:
        _refuse_if_newer(found)
        raise ConfigurationError(
            f"{database} has schema {found}, and this release needs {HEAD}. Run "
            "`temporal-once migrate`."
        )
    if missing:
        raise ConfigurationError(
            f"{database} lacks {', '.join(missing[:5])}. Follow the upgrade steps in the changelog."
        )
    if not durable:
        raise ConfigurationError(
            f"{database} has synchronous_commit=off, so a crash can forget a claim and repeat its "
            "effect. Run: ALTER ROLE <the worker's role> SET synchronous_commit = on."
        )


async def migrate(database: Database) -> tuple[str | None, str | None]:
    """Bring the schema up to date, and return its versions before and after."""
    return await database.read(version), await database.write(_upgrade)


def version(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    found: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return found


def _missing_columns(connection: Connection) -> list[str]:
    found = inspect(connection).get_multi_columns(filter_names=list(metadata.tables))
    present = {(table, c["name"]) for (_, table), columns in found.items() for c in columns}
    declared = (column for table in metadata.tables.values() for column in table.c)
    return [str(column) for column in declared if (column.table.name, column.name) not in present]


def _commits_durably(connection: Connection) -> bool:
    return bool(connection.scalar(select(func.current_setting("synchronous_commit"))) != "off")


def _upgrade(connection: Connection) -> str | None:
    # Alembic is slow to import, and a current database never needs it.
    from alembic.migration import MigrationContext
    from alembic.operations import Operations

    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    found = version(connection)
    if found is not None:
        _refuse_if_newer(found)
    # Not `alembic.command.upgrade`: its `op` is a global, which two workers in a process share.
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    scripts = _scripts()
    for script in reversed(list(scripts.iterate_revisions(HEAD, found or "base"))):
        script.module.upgrade(Operations(context))
    context.stamp(scripts, HEAD)
    return version(connection)


def _scripts() -> "ScriptDirectory":
    from alembic.script import ScriptDirectory

    return ScriptDirectory(Path(__file__).with_name("migrations"))


def _refuse_if_newer(found: str) -> None:
    if found not in {script.revision for script in _scripts().walk_revisions()}:
        raise ConfigurationError(
            f"The database has schema {found}, which is newer than this release's {HEAD}. "
            "Upgrade temporal-once."
        )
