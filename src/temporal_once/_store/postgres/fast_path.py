"""The statements that nearly all calls use. Each writes or reads a whole batch in one round trip.

This module does not import psycopg, because a user's engine may run these statements on asyncpg.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from struct import Struct
from typing import TYPE_CHECKING, Any

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Double,
    Grouping,
    Integer,
    LargeBinary,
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
    text,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.types import TypeEngine

from temporal_once._rules.operations.record import Change, Record
from temporal_once._store.db.driver_interface import Columns, FastPath
from temporal_once._store.db.expressions import Now, sql_literal
from temporal_once._store.postgres.settings import SETS_LIMITS
from temporal_once._store.schema import record_rows, search_index
from temporal_once._store.schema.tables import journal, operations, terms
from temporal_once._store.store_interface import Written, lost_to

if TYPE_CHECKING:
    from temporal_once._store.postgres.libpq import DedicatedConnections

# A query is its SQL, and its parameters in binary format.
Query = tuple[str, list[bytes | None]]
_Writing = Select[Any] | Update
_to_json = msgspec.json.Encoder().encode


def on_libpq(connections: "DedicatedConnections") -> FastPath:
    async def claim(changes: list[Change]) -> Sequence[Written]:
        tried = record_rows.first_for_each_record(changes)
        result = await connections.run(*CLAIMS.for_libpq(tried))
        # A lone claim returns a row if it won. A batch returns a row for each claim that lost.
        if len(tried) == 1:
            return [result.ntuples == 1 and change is tried[0] for change in changes]
        if not result.ntuples and len(tried) == len(changes):
            return [True] * len(changes)
        rows = connections.rows(result)
        lost = {row[0]: row[1] is not None and lost_to(record_rows.to_record(row)) for row in rows}
        was_tried = set(map(id, tried))
        return [lost.get(change.record.id, id(change) in was_tried) for change in changes]

    async def write(
        query_for: Callable[[list[Change]], Query], changes: list[Change]
    ) -> list[bool]:
        tried = record_rows.first_for_each_record(changes)
        result = await connections.run(*query_for(tried))
        if result.ntuples == len(changes):
            return [True] * len(changes)
        return record_rows.which_won(
            changes, tried, {str(id) for (id,) in connections.rows(result)}
        )

    async def read(ids: list[str]) -> list[Record | None]:
        result = await connections.run(_READS, [_UUID.array(ids)])
        return record_rows.in_order(ids, connections.rows(result))

    return FastPath(claim, partial(write, SUCCESSES.for_libpq), partial(write, _updates), read)


# An array's header has its dimensions, whether it may hold nulls, its items' type, its length and
# its first index.
_header = Struct("!iiiii").pack
_size = Struct("!i").pack
_NULL = _size(-1)


class _BinaryType:
    """Encodes one value, or a batch's column as an array, in PostgreSQL's binary format.

    The server reads arrays much faster than JSON, but psycopg's adapter for lists costs more than
    that saves.
    """

    def __init__(self, sql: TypeEngine[Any], oid: int, encode: Callable[[Any], bytes]) -> None:
        self.sql = sql
        self.encode = encode
        self._oid = oid

    def array(self, values: Sequence[Any]) -> bytes:
        count, first = len(values), values[0]
        # Many columns, such as the task queue, usually have one value throughout a batch.
        is_constant = first == values[-1] and values.count(first) == count
        items = self._item(first) * count if is_constant else self._items(values)
        return _header(1, 1, self._oid, count, 1) + items

    def _items(self, values: Sequence[Any]) -> bytes:
        if not all(values):  # One of them may be None.
            return b"".join(map(self._item, values))
        # This gives the same bytes as `_item` would, without running Python code for each item.
        encoded = list(map(self.encode, values))
        parts = encoded * 2
        parts[::2], parts[1::2] = map(_size, map(len, encoded)), encoded
        return b"".join(parts)

    def _item(self, value: Any) -> bytes:
        if value is None:
            return _NULL
        encoded = self.encode(value)
        return _size(len(encoded)) + encoded


def _from_hex(text: str) -> bytes:
    return bytes.fromhex(text.replace("-", ""))


class _Uuids(_BinaryType):
    def _items(self, values: Sequence[str]) -> bytes:
        return _from_hex(_size(16).hex().join(["", *values]))


_UUID = _Uuids(postgresql.UUID(as_uuid=False), 2950, _from_hex)
_BYTES = _BinaryType(LargeBinary(), 17, bytes)
_TEXT = _BinaryType(Text(), 25, str.encode)
_NUMBER = _BinaryType(BigInteger(), 20, Struct("!q").pack)
_DURATION = _BinaryType(Double(), 701, Struct("!d").pack)
_BINARY_TYPES = {
    "id": _UUID,
    **dict.fromkeys(("request", "result"), _BYTES),
    **dict.fromkeys(("key", "workflow_id", "context", "detail", "hashes"), _TEXT),
    **dict.fromkeys(("name", "namespace", "task_queue"), _TEXT),
    **dict.fromkeys(("request_size", "result_size", "owner"), _NUMBER),
    **dict.fromkeys(("stops_in", "check_in", "purge_in"), _DURATION),
}


@compiles(Now, "postgresql")
def _now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


def json_rows(columns: Mapping[str, Any], parameter: str = "rows") -> Columns:
    """Return the columns of a batch of rows that is passed as one JSON parameter.

    One JSON value is much cheaper for Python to build than a parameter for each field.
    """
    batch = cast(cast(bindparam(parameter), Text), postgresql.JSONB)
    row = func.jsonb_array_elements(batch).table_valued("value").c.value

    def field(position: int, kind: Any) -> ColumnElement[Any]:
        value = row.op("->>")(sql_literal(position))
        is_binary = isinstance(kind, LargeBinary)
        return func.decode(value, sql_literal("base64")) if is_binary else cast(value, kind)

    fields = (field(n, kind).label(name) for n, (name, kind) in enumerate(columns.items()))
    return dict(select(*fields).subquery(f"batch_of_{parameter}").c.items())


def _compiled(statement: Any) -> str:
    dialect = PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
    return str(statement.compile(dialect=dialect))


def _for_libpq(statement: _Writing) -> str:
    return _compiled(statement.where(text(SETS_LIMITS)))


class FastWrite:
    """A write in two forms: with plain values for a lone change, and with arrays for a batch.

    Both forms return the ids that were written. On libpq, `answer` can make a batch return
    something else. It is given the batch's statement, and the array of the ids that were tried.
    """

    def __init__(
        self,
        names: Sequence[str],
        row_of: Callable[[Change], Sequence[Any]],
        for_one: Callable[[Columns], _Writing],
        for_many: Callable[[Columns], _Writing],
        answer: Callable[[Any, ColumnElement[Any]], _Writing] = lambda written, _: written,
    ) -> None:
        self._row_of = row_of
        self._keys = [f"new_{name}" for name in names]
        self._kinds = [_BINARY_TYPES[name] for name in names]
        self._sql, self._statements = [], []
        for build, shape in ((for_one, lambda kind: kind), (for_many, postgresql.ARRAY)):
            types = {name: shape(_BINARY_TYPES[name].sql) for name in names}
            numbered = {n: cast(literal_column(f"${names.index(n) + 1}"), types[n]) for n in names}
            bound = {n: cast(bindparam(f"new_{n}", type_=types[n]), types[n]) for n in names}
            sql = for_one(numbered) if build is for_one else answer(build(numbered), numbered["id"])
            self._sql.append(_for_libpq(sql))
            self._statements.append(build(bound))
        self.for_one: Any = self._statements[0]

    def for_libpq(self, changes: Sequence[Change]) -> Query:
        if len(changes) == 1:
            pairs = zip(self._kinds, self._row_of(changes[0]), strict=True)
            return self._sql[0], [None if v is None else kind.encode(v) for kind, v in pairs]
        columns = zip(*map(self._row_of, changes), strict=True)
        return self._sql[1], list(map(_BinaryType.array, self._kinds, columns))

    def for_sqlalchemy(self, changes: Sequence[Change]) -> tuple[_Writing, dict[str, Any]]:
        rows, is_batch = list(map(self._row_of, changes)), len(changes) > 1
        values = map(list, zip(*rows, strict=True)) if is_batch else rows[0]
        return self._statements[is_batch], dict(zip(self._keys, values, strict=True))


def _claim_row(change: Change) -> tuple[Any, ...]:
    record = change.record
    hashes = search_index.hashes_of(record.name, record.key, record.workflow_id)
    # PostgreSQL's syntax for an array of integers is JSON's, with braces in place of brackets.
    return (*record_rows.claim_row(change), f"{{{_to_json(hashes).decode()[1:-1]}}}")


def _claim(statement: postgresql.Insert, hashes: ColumnElement[str]) -> Select[Any]:
    """Return one statement that inserts the records that are absent, and their search terms."""
    absent = statement.on_conflict_do_nothing(index_elements=["id"])
    returned = operations.c.id, operations.c.serial, hashes.label("hashes")
    written = absent.returning(*returned).cte("written")
    hash = func.unnest(cast(written.c.hashes, postgresql.ARRAY(Integer))).label("hash")
    entry = search_index.entry_for(*select(written.c.serial, hash).subquery().c)
    indexed = insert(terms).from_select(list(entry), select(*entry.values()))
    return select(written.c.id).add_cte(indexed.cte("indexed"))


def _claim_one(new: Columns) -> Select[Any]:
    values = record_rows.claim_values(new, Now())
    return _claim(postgresql.insert(operations).values(values).inline(), new["hashes"])


def _claim_many(arrays: Columns) -> Select[Any]:
    unnested = (func.unnest(arrays[name]).label(name) for name in record_rows.CLAIM_COLUMNS)
    batch = select(*unnested, Now().label("now")).subquery()
    values = record_rows.claim_values(dict(batch.c.items()), batch.c.now)
    rows = postgresql.insert(operations).from_select(list(values), select(*values.values()))
    return _claim(rows, _own(arrays)["hashes"])


def _losers(written: Select[Any], ids: ColumnElement[Any]) -> Select[Any]:
    """Select each id that was not written, with the stored record that was in its way.

    The record's columns are null if it was committed after this statement took its snapshot.
    """
    tried = select(func.unnest(ids).label("id")).subquery("tried")
    met = tried.outerjoin(operations, operations.c.id == tried.c.id)
    found = select(cast(tried.c.id, Text), *record_rows.RECORD_COLUMNS[1:]).select_from(met)
    return found.where(tried.c.id.not_in(written))


def _own(arrays: Columns) -> Columns:
    """Pick from each array the item that belongs to the current row of `operations`.

    A join would do the same, but if planned on an empty table it could scan the table for each
    item.
    """
    position = func.array_position(arrays["id"], operations.c.id)
    return {name: Grouping(array)[position] for name, array in arrays.items()}


def _succeed_one(new: Columns) -> Update:
    return record_rows.success(new, operations.c.id == new["id"]).returning(operations.c.id)


def _succeed_many(arrays: Columns) -> Update:
    listed = operations.c.id == any_(arrays["id"])
    return record_rows.success(_own(arrays), listed).returning(operations.c.id)


def _update_many() -> Select[Any]:
    new = json_rows(record_rows.CHANGE_COLUMNS | record_rows.ENTRY_COLUMNS)
    entry = (new[name] for name in record_rows.ENTRY_COLUMNS)
    changed = operations.c["id", "serial", "revision", "state"]
    written = record_rows.compare_and_swap(new).returning(*changed, *entry).cte("written")
    values = record_rows.journal_values(dict(written.c.items()))
    entries = select(*values.values()).where(written.c.event.is_not(None))
    return select(written.c.id).add_cte(insert(journal).from_select(list(values), entries).cte())


CLAIMS = FastWrite(
    (*record_rows.CLAIM_COLUMNS, "hashes"), _claim_row, _claim_one, _claim_many, _losers
)
SUCCESSES = FastWrite(
    record_rows.SUCCESS_COLUMNS, record_rows.success_row, _succeed_one, _succeed_many
)
_UPDATES = _for_libpq(_update_many())
_IDS = cast(bindparam("ids"), postgresql.ARRAY(_UUID.sql))
_READS = _compiled(select(*record_rows.RECORD_COLUMNS).where(operations.c.id == any_(_IDS)))


def _updates(changes: Sequence[Change]) -> Query:
    rows = [record_rows.change_row(change) + record_rows.entry_row(change) for change in changes]
    return _UPDATES, [_to_json(rows)]
