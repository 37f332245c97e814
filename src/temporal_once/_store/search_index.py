"""The terms that an operation can be found by: its name, its key's values and its first workflow.

Written with each claim, they would take a third of its time. A claim commits an entry in the index
queue instead, so no crash loses one, and a search reads the queued records themselves.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import accumulate

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Insert,
    Select,
    Text,
    case,
    cast,
    delete,
    func,
    insert,
    select,
    true,
    union,
)

from temporal_once._store.column_types import Bytewise
from temporal_once._store.driver import Bulk, Driver, driver_of
from temporal_once._store.expressions import Now, among, execute_many, sql_literal, types_of
from temporal_once._store.serialization import Origin
from temporal_once._store.tables import index_queue, operations, terms

LONGEST_TERM = 500  # in characters. PostgreSQL's index entries end near 2,700 bytes.
# The index has a partition for each run of this many serials, so new terms go to a few pages that
# are in memory. In one large index, each would cost a random read and a whole page of log.
PARTITION_SIZE = 2**17
_ENTRIES_AT_A_TIME = 2_000
_RECORDS_AT_A_TIME = 8_000  # on SQLite, claims wait for as long as these take
_WORKFLOW = Origin.__struct_fields__.index("workflow_id")


def partition_of(serial: ColumnElement[int]) -> ColumnElement[int]:
    return serial.op("/")(sql_literal(PARTITION_SIZE))


def partitions_among(serials: range) -> range:
    return range(serials.start // PARTITION_SIZE, (serials.stop - 1) // PARTITION_SIZE + 1)


def first_workflow(driver: Driver, rows: FromClause) -> ColumnElement[str]:
    # Only a later claim replaces the record's workflow, so most need no JSON read.
    never_replaced = (rows.c.generation == sql_literal(1)) & (rows.c.sends <= sql_literal(1))
    in_context = driver.json_item(rows.c.context, _WORKFLOW)
    return case((never_replaced, rows.c.workflow_id), else_=in_context)


def terms_of(driver: Driver, rows: FromClause) -> Select[int, str, int]:
    """The rows of the index for these records."""

    def listed(text: ColumnElement[str], source: FromClause) -> Select[str, int]:
        term = func.substr(text, sql_literal(1), sql_literal(LONGEST_TERM), type_=Text)
        return select(cast(term, Bytewise).label("term"), rows.c.serial).select_from(source)

    values = driver.json_values(rows.c.key)
    found = union(
        listed(rows.c.name, rows),
        listed(first_workflow(driver, rows), rows),
        listed(values.c.value, rows.join(values, true())),
    ).subquery()
    indexed = select(partition_of(found.c.serial), found.c.term, found.c.serial)
    return indexed.where(found.c.term != sql_literal("")).order_by(*found.c)


def insert_terms(driver: Driver, rows: FromClause) -> Insert:
    return insert(terms).from_select(list(terms.c), terms_of(driver, rows))


def records_among(connection: Connection, serials: Collection[int]) -> FromClause:
    columns = operations.c["serial", "name", "key", "workflow_id", "context", "generation", "sends"]
    return select(*columns).where(among(connection, operations.c.serial, serials)).cte("records")


_DELETE = Bulk(
    types_of(terms), lambda _, old: delete(terms).where(*(c == old[c.key] for c in terms.c))
)


def remove(connection: Connection, serials: Collection[int]) -> None:
    """Of records that are indexed, and not yet changed or deleted."""
    rows = connection.execute(terms_of(driver_of(connection), records_among(connection, serials)))
    execute_many(connection, _DELETE, list(map(tuple, rows)))


def enqueue(connection: Connection, serials: Sequence[int]) -> None:
    if serials:
        entry = {"first": min(serials), "serials": ",".join(map(str, serials))}
        connection.execute(insert(index_queue), entry)


def first_unindexed(connection: Connection) -> int | None:
    """The lowest serial that may have no terms yet."""
    lowest: int | None = connection.scalar(select(func.min(index_queue.c.first)))
    return lowest


def lag(connection: Connection) -> float:
    """For how many seconds the oldest record in the queue has waited."""
    oldest = operations.c.serial == first_unindexed(connection)
    return connection.scalar(select(Now() - operations.c.created_at).where(oldest)) or 0.0


def index_some(connection: Connection) -> bool:
    """Index the oldest queued records that nobody else has taken. True if there may be more."""
    oldest = select(index_queue).order_by(index_queue.c.first).limit(_ENTRIES_AT_A_TIME)
    entries = connection.execute(oldest.with_for_update(skip_locked=True)).all()
    if not entries:
        return False
    sizes = list(accumulate(serials.count(",") + 1 for _, serials in entries))
    firsts, listed = zip(*entries[: bisect_left(sizes, _RECORDS_AT_A_TIME) + 1], strict=True)
    serials = list(map(int, ",".join(listed).split(",")))
    driver = driver_of(connection)
    driver.plan_for_indexing(connection)
    connection.execute(insert_terms(driver, records_among(connection, serials)))
    connection.execute(delete(index_queue).where(among(connection, index_queue.c.first, firsts)))
    return len(firsts) < len(entries) or len(entries) == _ENTRIES_AT_A_TIME
