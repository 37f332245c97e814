"""The statements that read and write records, built once and compiled once."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import msgspec
from sqlalchemy import (
    ColumnElement,
    Double,
    Executable,
    LargeBinary,
    Select,
    Text,
    any_,
    bindparam,
    case,
    cast,
    column,
    func,
    insert,
    literal_column,
    null,
    select,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.sql import ClauseElement

from temporal_once._rules.record import Change, Record
from temporal_once._rules.states import State
from temporal_once._store.clock import Now
from temporal_once._store.tables import journal, operations
from temporal_once._store.terms import SOURCE_COLUMNS, insert_terms

_ZERO: ColumnElement[int] = literal_column("0")
_to_json = msgspec.json.Encoder().encode
_STATES = {state.value: state for state in State}


class Row(msgspec.Struct, gc=False, omit_defaults=True):
    """A change, flattened into the parameters of a statement."""

    id: str
    namespace: str
    task_queue: str
    state: str
    revision: int
    generation: int
    sends: int
    doubt: bool
    witnessed: bool
    may_resend: bool
    result_size: int
    workflow_id: str | None = None
    owner: int | None = None
    review: str | None = None
    undo: str | None = None
    result: bytes | None = None
    checkpoints: bytes | None = None
    stops_in: float | None = None
    check_in: float | None = None
    purge_in: float | None = None
    event: str | None = None
    detail: str | None = None
    evidence: bytes | None = None
    # Only an insert has these.
    name: str | None = None
    key: str | None = None
    context: str | None = None
    request: bytes | None = None
    request_size: int | None = None
    serial: int | None = None  # PostgreSQL finds it out for itself


_FIXED = ("id", "name", "key", "context", "request", "request_size")
_JOURNALLED = ("revision", "event", "state", "detail", "evidence")
_CHANGING = [f for f in Row.__struct_fields__ if f in operations.c and f not in (*_FIXED, "serial")]
_TYPES: dict[str, Any] = {
    **{c.name: c.type for c in (*journal.c, *operations.c)},
    **dict.fromkeys(("stops_in", "check_in", "purge_in"), Double()),
}


def to_text(detail: dict[str, Any]) -> str:
    return _to_json(detail).decode()


def flatten(change: Change) -> Row:
    record = change.record
    row = Row(
        record.id,
        record.namespace,
        record.task_queue,
        record.state.value,
        record.revision,
        record.generation,
        record.sends,
        record.doubt,
        record.witnessed,
        record.may_resend,
        record.result_size,
        record.workflow_id,
        record.owner,
        record.review,
        record.undo,
        record.result,
        record.checkpoints,
        change.stops_in,
        change.check_in,
        change.purge_in,
        change.event,
        to_text(change.detail) if change.detail else None,
        change.evidence.inline if change.evidence else None,
    )
    if record.revision == 1:
        row.name, row.key, row.context = record.name, record.key, record.context
        row.request, row.request_size = record.request, record.request_size
    return row


RECORD_COLUMNS: list[ColumnElement[Any]] = [
    cast(operations.c.id, Text).label("id"),
    *(operations.c[name] for name in Record.__struct_fields__[1:-1]),
    Now().label("read_at"),
]


def to_record(row: Any) -> Record:
    """From a row of `RECORD_COLUMNS`."""
    record = Record(*row)
    msgspec.structs.force_setattr(record, "state", _STATES[record.state])
    return record


class Source(Protocol):
    """Where a statement takes a row's fields from: a table's columns, or parameters."""

    def __getitem__(self, name: str, /) -> ColumnElement[Any]: ...


def changed_values(
    new: Source, old: Source, now: ColumnElement[float]
) -> dict[str, ColumnElement[Any]]:
    return {
        **{name: new[name] for name in _CHANGING},
        "updated_at": now,
        "claimed_at": case((new["sends"] > _ZERO, func.coalesce(old["claimed_at"], now))),
        "stops_at": func.coalesce(now + new["stops_in"], old["stops_at"]),
        "check_at": now + new["check_in"],
        "purge_at": now + new["purge_in"],
    }


def inserted_values(new: Source, now: ColumnElement[float]) -> dict[str, ColumnElement[Any]]:
    changed = changed_values(new, {"claimed_at": null(), "stops_at": null()}, now)
    return {**{name: new[name] for name in _FIXED}, "created_at": now, **changed}


def _update(new: Source, same_record: ColumnElement[bool]) -> Any:
    old = {name: operations.c[name] for name in ("claimed_at", "stops_at")}
    current = operations.c.revision == new["revision"] - literal_column("1")
    return update(operations).where(same_record, current).values(changed_values(new, old, Now()))


def _journal(new: Source, serial: ColumnElement[Any], *matching: ColumnElement[bool]) -> Any:
    values = {
        "operation": serial,
        "note": _ZERO,
        "at": Now(),
        **{name: new[name] for name in _JOURNALLED},
    }
    rows = select(*values.values()).where(new["event"].is_not(None), *matching)
    return insert(journal).from_select(list(values), rows)


Run = tuple[str, list[bytes | None]]  # SQL for PostgreSQL, and its parameters in binary format


class Write(NamedTuple):
    """A way to write a batch to PostgreSQL in one statement, which returns the ids written."""

    run: Callable[[Sequence[Change]], Run]
    planning: str = ""  # settings that keep its plan good for any size of table and batch


def as_json(changes: Sequence[Change]) -> bytes:
    return _to_json([flatten(change) for change in changes])


def _json_batch() -> Any:
    """A whole batch as a table. As one JSON parameter, it costs Python next to nothing per row."""
    binary = {name for name, kind in _TYPES.items() if isinstance(kind, LargeBinary)}
    columns = [column(f, Text() if f in binary else _TYPES[f]) for f in Row.__struct_fields__]
    rows = (
        func.json_to_recordset(cast(cast(bindparam("batch"), Text), postgresql.JSON))
        .table_valued(*columns)
        .render_derived(with_types=True)
    )
    base64: ColumnElement[str] = literal_column("'base64'")
    return select(
        *(func.decode(c, base64).label(c.name) if c.name in binary else c for c in rows.c)
    )


def _postgres_insert() -> Executable:
    batch = _json_batch().cte("batch")
    values = inserted_values(batch.c, Now())
    written = (
        postgresql.insert(operations)
        .from_select(list(values), select(*values.values()))
        .on_conflict_do_nothing(index_elements=["id"])
        .returning(operations.c.id, *SOURCE_COLUMNS)
        .cte("written")
    )
    joined = written.c.id == batch.c.id
    return select(cast(written.c.id, Text)).add_cte(
        _journal(batch.c, written.c.serial, joined).cte("journalled"),
        insert_terms("postgresql", written).cte("indexed"),
    )


def _postgres_update() -> Select[Any]:
    batch = _json_batch().subquery("batch")
    journalled = (batch.c[name] for name in _JOURNALLED)
    written = (
        _update(batch.c, operations.c.id == batch.c.id)
        .returning(operations.c.id, operations.c.serial, *journalled)
        .cte("written")
    )
    return select(cast(written.c.id, Text)).add_cte(
        _journal(written.c, written.c.serial).cte("journalled")
    )


POSTGRES_INSERT = _postgres_insert()
POSTGRES_UPDATE = _postgres_update()
POSTGRES_READ = select(*RECORD_COLUMNS).where(
    operations.c.id == any_(cast(bindparam("ids"), postgresql.ARRAY(postgresql.UUID(False))))
)


def for_postgres(statement: ClauseElement) -> str:
    dialect = PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
    return str(statement.compile(dialect=dialect))


_UPDATE_SQL = for_postgres(POSTGRES_UPDATE)
POSTGRES_UPDATES = Write(lambda batch: (_UPDATE_SQL, [as_json(batch)]), "SET enable_hashjoin = off")
POSTGRES_READ_SQL = for_postgres(POSTGRES_READ)


def for_sqlite(statement: ClauseElement) -> str:
    return str(statement.compile(dialect=sqlite.dialect()))


def _for_each_row(statement: ClauseElement) -> tuple[str, Callable[[Row], Any]]:
    """The SQL, and a function from a row to its parameters."""
    compiled: Any = statement.compile(dialect=sqlite.dialect())
    return str(compiled), attrgetter(*(name.removeprefix("new_") for name in compiled.positiontup))


_BOUND: Source = {name: bindparam(f"new_{name}") for name in Row.__struct_fields__}
SQLITE_INSERT = _for_each_row(
    insert(operations).values(serial=_BOUND["serial"], **inserted_values(_BOUND, Now())).inline()
)
SQLITE_UPDATE = _for_each_row(_update(_BOUND, operations.c.serial == _BOUND["serial"]))
SQLITE_JOURNAL = _for_each_row(_journal(_BOUND, _BOUND["serial"]))
SQLITE_TERMS_AFTER = for_sqlite(
    insert_terms(
        "sqlite", select(*SOURCE_COLUMNS).where(operations.c.serial > bindparam("last")).cte()
    )
)
_listed = operations.c.id.in_(select(column("value")).select_from(func.json_each(bindparam("ids"))))
SQLITE_READ = for_sqlite(select(*RECORD_COLUMNS).where(_listed))
SQLITE_REVISIONS = for_sqlite(
    select(operations.c.id, operations.c.serial, operations.c.revision).where(_listed)
)
SQLITE_LAST_SERIAL = for_sqlite(select(func.coalesce(func.max(operations.c.serial), _ZERO)))
