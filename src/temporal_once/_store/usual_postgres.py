"""The usual writes on PostgreSQL: for a batch as arrays, and for a lone call as plain values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sqlalchemy import (
    CTE,
    ClauseElement,
    Connection,
    Grouping,
    Insert,
    Select,
    Text,
    Update,
    any_,
    bindparam,
    cast,
    func,
    insert,
    literal_column,
    select,
)
from sqlalchemy.dialects import postgresql

from temporal_once._rules.record import Change
from temporal_once._store import usual, wire
from temporal_once._store.clock import Now
from temporal_once._store.statements import Run, Write, for_postgres
from temporal_once._store.tables import operations, unfiled
from temporal_once._store.usual import CLAIM_COLUMNS, SUCCESS_COLUMNS

_Columns = Mapping[str, wire.Kind]
_Builder = Callable[[Mapping[str, Any]], ClauseElement]


def _parameters(columns: _Columns, *, arrays: bool) -> dict[str, Any]:
    return {
        name: cast(literal_column(f"${n}"), postgresql.ARRAY(kind.sql) if arrays else kind.sql)
        for n, (name, kind) in enumerate(columns.items(), 1)
    }


def _claimed(statement: postgresql.Insert) -> CTE:
    absent: Insert = statement.on_conflict_do_nothing(index_elements=["id"])
    return absent.returning(operations.c.id, operations.c.serial).cte("written")


def _noted(written: CTE, note: Select[Any, Any]) -> Select[Any]:
    noting = insert(unfiled).from_select(["first", "serials"], note).cte("noted")
    return select(written.c.id).add_cte(noting)


def _claim_one(new: Mapping[str, Any]) -> Select[Any]:
    values = usual.claim_values(new, Now())
    written = _claimed(postgresql.insert(operations).values(values).inline())
    return _noted(written, select(written.c.serial, cast(written.c.serial, Text).label("listed")))


def _claim_many(arrays: Mapping[str, Any]) -> Select[Any]:
    unnested = (func.unnest(array).label(name) for name, array in arrays.items())
    batch = select(*unnested, Now().label("now")).subquery()
    values = usual.claim_values(dict(batch.c.items()), batch.c.now)
    rows = select(*values.values())
    written = _claimed(postgresql.insert(operations).from_select(list(values), rows))
    first = func.min(written.c.serial)
    listed = func.string_agg(cast(written.c.serial, Text), literal_column("','"))
    return _noted(written, select(first, listed).having(first.is_not(None)))


def _succeed_one(new: Mapping[str, Any]) -> Update:
    return usual.success(new, operations.c.id == new["id"]).returning(operations.c.id)


def _succeed_many(arrays: Mapping[str, Any]) -> Update:
    # No join: planned while the table is empty, it could put the table in the outer loop.
    position = func.array_position(arrays["id"], operations.c.id)
    new = {name: Grouping(array)[position] for name, array in arrays.items()}
    return usual.success(new, operations.c.id == any_(arrays["id"])).returning(operations.c.id)


def _write(
    columns: _Columns, row_of: Callable[[Change], Any], for_one: _Builder, for_many: _Builder
) -> Write:
    kinds = list(columns.values())
    one = for_postgres(for_one(_parameters(columns, arrays=False)))
    many = for_postgres(for_many(_parameters(columns, arrays=True)))

    def run(changes: Sequence[Change]) -> Run:
        if len(changes) == 1:
            pairs = zip(kinds, row_of(changes[0]), strict=True)
            return one, [None if value is None else kind.encode(value) for kind, value in pairs]
        return many, list(map(wire.Kind.array, kinds, zip(*map(row_of, changes), strict=True)))

    return Write(run)


CLAIMS = _write(CLAIM_COLUMNS, usual.claim_row, _claim_one, _claim_many)
SUCCESSES = _write(SUCCESS_COLUMNS, usual.success_row, _succeed_one, _succeed_many)


def _bound(columns: _Columns) -> dict[str, Any]:
    return {name: bindparam(f"new_{name}", type_=kind.sql) for name, kind in columns.items()}


_BOUND_CLAIM = _claim_one(_bound(CLAIM_COLUMNS))
_BOUND_SUCCESS = _succeed_one(_bound(SUCCESS_COLUMNS))


def write_one(connection: Connection, change: Change) -> bool:
    """On a connection from a pool, in its transaction."""
    statement, columns, row = (
        (_BOUND_CLAIM, CLAIM_COLUMNS, usual.claim_row(change))
        if change.record.revision == 1
        else (_BOUND_SUCCESS, SUCCESS_COLUMNS, usual.success_row(change))
    )
    parameters = {f"new_{name}": value for name, value in zip(columns, row, strict=True)}
    return connection.scalar(statement, parameters) is not None
