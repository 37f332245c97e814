"""The search index."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any
from zlib import crc32

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    FromClause,
    Integer,
    Select,
    case,
    cast,
    delete,
    select,
)

from temporal_once._rules.operations.callers import ABRIDGED
from temporal_once._rules.operations.origin import Origin
from temporal_once._store.db.driver_interface import Bulk, Columns, Driver, driver_of
from temporal_once._store.db.expressions import among, execute_many, insert_from, sql_literal
from temporal_once._store.schema.tables import operations, terms

# The search index. An operation's terms are its name, its key's values and its first workflow's id.
# The index holds only a short hash of each term, so it yields candidates, which a search must
# check. Each run of `PARTITION_SIZE` serials has its own partition, so that new entries go to a few
# pages that are in memory. In one large index, each would cost a random read and a page of log.
#
# A row of the index is two 32-bit integers, the least that a row of PostgreSQL can take:
#
#     bucket = the partition, and then 8 bits of the hash
#     entry  = 14 more bits of the hash, and then the serial's place in its partition
PARTITION_SIZE = 2**17
_BUCKETS = 2**8  # Each partition has this many.
_HASHES = 2**22
_WORKFLOW = Origin.__struct_fields__.index("workflow_id")
# The fields of a record that is indexed: its serial, name, key and first workflow's id.
Indexed = Sequence[Any]
_values_of = msgspec.json.Decoder(dict[str, str]).decode


def hash_of(term: str) -> int:
    return crc32(term.encode()) % _HASHES


def hashes_of(name: str, key: str, workflow_id: str | None) -> set[int]:
    terms = name, workflow_id, *_values_of(key).values()
    return set(map(hash_of, filter(None, terms)))


def _quotient(number: ColumnElement[int], divisor: ColumnElement[int]) -> ColumnElement[int]:
    return cast(number, BigInteger) // cast(divisor, BigInteger)


_SIZE, _WIDTH = sql_literal(PARTITION_SIZE), sql_literal(_BUCKETS)
TERM_SERIAL = _quotient(terms.c.bucket, _WIDTH) * _SIZE + terms.c.entry % _SIZE


def entry_for(serial: ColumnElement[int], hash: ColumnElement[int]) -> Columns:
    return {
        "bucket": cast(_quotient(serial, _SIZE) * _WIDTH + hash % _WIDTH, Integer),
        "entry": cast(_quotient(hash, _WIDTH) * _SIZE + serial % _SIZE, Integer),
    }


def candidates_for(term: str, serials: range) -> Select[int]:
    """Select the serials that may have the term, in these serials' partitions, newest first."""
    slot, bucket = divmod(hash_of(term), _BUCKETS)
    partitions = range(serials.start // PARTITION_SIZE, (serials.stop - 1) // PARTITION_SIZE + 1)
    query = select(TERM_SERIAL).where(
        terms.c.bucket.in_([partition * _BUCKETS + bucket for partition in partitions]),
        terms.c.entry.between(slot * PARTITION_SIZE, (slot + 1) * PARTITION_SIZE - 1),
    )
    return query.order_by(terms.c.bucket.desc(), terms.c.entry.desc())


def _insert_term(driver: Driver, new: Columns) -> Any:
    # The entry may exist already: a record that was deleted by hand leaves its terms behind, and
    # SQLite can give its serial to a new record.
    return insert_from(driver, terms, entry_for(**new)).on_conflict_do_nothing()


def _delete_term(_: object, old: Columns) -> Any:
    return delete(terms).where(*(terms.c[n] == value for n, value in entry_for(**old).items()))


_TERM_COLUMNS = {"serial": BigInteger(), "hash": Integer()}
ADD_TERMS = Bulk(_TERM_COLUMNS, _insert_term)
_REMOVE_TERMS = Bulk(_TERM_COLUMNS, _delete_term)


def add(connection: Connection, records: Iterable[Indexed]) -> None:
    execute_many(connection, ADD_TERMS, term_rows(records))


def remove_terms(connection: Connection, serials: Collection[int]) -> None:
    """Remove these records' terms.

    Call this before the records are changed or deleted, because the terms are computed from them.
    """
    query = _indexed(connection).where(among(connection, operations.c.serial, serials))
    execute_many(connection, _REMOVE_TERMS, term_rows(connection.execute(query)))


def term_rows(records: Iterable[Indexed]) -> list[tuple[int, int]]:
    return [(serial, hash) for serial, *fields in records for hash in hashes_of(*fields)]


def _indexed(connection: Connection) -> Select[int, str, str, str]:
    workflow = first_workflow(driver_of(connection), operations)
    return select(operations.c.serial, operations.c.name, operations.c.key, workflow)


def first_workflow(driver: Driver, rows: FromClause) -> ColumnElement[str]:
    """Return the SQL for the id of the workflow that first called an operation.

    The `workflow_id` column holds it until a second call, which copies it into the context.
    """
    in_context = driver.json_item(rows.c.context, _WORKFLOW)
    return case((rows.c.context.startswith(ABRIDGED), rows.c.workflow_id), else_=in_context)
