"""The schema. Times are seconds since the epoch on the database's clock."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects import postgresql

metadata = MetaData()

OperationId = String(36).with_variant(postgresql.UUID(as_uuid=False), "postgresql")
# SQLite numbers rows only for a primary key whose type is exactly INTEGER.
Serial = BigInteger().with_variant(Integer(), "sqlite")
# Bytewise order: it is the cheapest to index, and the same on both databases.
Bytewise = Text().with_variant(Text(collation="C"), "postgresql")


def where(condition: str) -> dict[str, Any]:
    """The options that make an index partial on both databases."""
    return {"postgresql_where": text(condition), "sqlite_where": text(condition)}


definitions = Table(
    "once_definitions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("key_fields", Text, nullable=False),
    Column("policy", Text, nullable=False),
    Column("first_guarded_at", Double, nullable=False),
)

operations = Table(
    "once_operations",
    metadata,
    # Other tables point at the serial, not the random id, so that their indexes grow at one end.
    Column("serial", Serial, primary_key=True),
    Column("id", OperationId, nullable=False),
    Column("name", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("task_queue", Text, nullable=False),
    Column("workflow_id", Text),
    Column("context", Text, nullable=False),
    Column("request", LargeBinary),
    Column("request_size", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("generation", Integer, nullable=False),
    Column("sends", Integer, nullable=False),
    Column("owner", BigInteger),
    Column("doubt", Boolean, nullable=False),
    Column("witnessed", Boolean, nullable=False),
    Column("may_resend", Boolean, nullable=False),
    Column("review", Text),
    Column("undo", Text),
    Column("result", LargeBinary),
    Column("result_size", Integer, nullable=False),
    Column("checkpoints", LargeBinary),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("claimed_at", Double),
    Column("stops_at", Double),
    Column("check_at", Double),  # set exactly while the operation is unsettled
    Column("purge_at", Double),
    # The journal of a call that met no fault: the detail of revision 1, and the time of revision 2.
    Column("first_claim", Text),
    Column("succeeded_at", Double),
    Index("once_operations_id", "id", unique=True),
    Index(
        "once_operations_check", "task_queue", "name", "check_at", **where("check_at IS NOT NULL")
    ),
    Index("once_operations_purge", "purge_at", **where("purge_at IS NOT NULL")),
    # Leaves out the two states that every call passes through, so a call without faults skips it.
    Index(
        "once_operations_state", "state", "serial", **where("state NOT IN ('running', 'succeeded')")
    ),
)

# Every change that enters or can leave `in_doubt`. A call without faults makes none of them.
DOUBT_EVENTS = (
    "note = 0 AND (state = 'in_doubt' OR event IN ('resent', 'found_applied', 'found_declined', "
    "'found_absent', 'resolved_applied', 'resolved_not_applied', 'late_succeeded'))"
)

journal = Table(
    "once_journal",
    metadata,
    Column("operation", BigInteger, primary_key=True, autoincrement=False),
    Column("revision", Integer, primary_key=True, autoincrement=False),
    # 0 for the change that made the revision; random for a note that changed nothing.
    Column("note", BigInteger, primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
    Column("event", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("detail", Text),
    Column("evidence", LargeBinary),
    Index("once_journal_doubts", "at", **where(DOUBT_EVENTS)),
    sqlite_with_rowid=False,
)

# What an operation can be found by: its name, key values and first workflow.
terms = Table(
    "once_terms",
    metadata,
    Column("era", Integer, primary_key=True, autoincrement=False),
    Column("term", Bytewise, primary_key=True),
    Column("operation", BigInteger, primary_key=True, autoincrement=False),
    sqlite_with_rowid=False,
)

# The ids that the later generations of a reopened operation gave the provider.
later_ids = Table(
    "once_later_ids",
    metadata,
    Column("id", Text, primary_key=True),
    Column("operation", BigInteger, primary_key=True, autoincrement=False),
    sqlite_with_rowid=False,
)

# Claims whose terms are still to be written. A row lists those of one commit.
unfiled = Table(
    "once_unfiled",
    metadata,
    Column("first", Serial, primary_key=True, autoincrement=False),
    Column("serials", Text, nullable=False),  # with commas between
)

blobs = Table(
    "once_blobs",
    metadata,
    Column("operation", OperationId, primary_key=True),
    Column("reference", LargeBinary, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# A review points at an operation, or at a source's subject.
reviews = Table(
    "once_reviews",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("operation", OperationId),
    Column("source", Text),
    Column("subject", Text),
    Column("summary", Text, nullable=False),
    Column("opened_at", Double, nullable=False),
    Column("evidence_at", Double, nullable=False),
    Column("closed_at", Double),
    Column("resolution", Text),
    Column("closed_by", Text),
    Column("reason", Text),
    Index("once_reviews_operation", "operation", **where("operation IS NOT NULL")),
    Index("once_reviews_subject", "source", "subject", **where("subject IS NOT NULL")),
    Index("once_reviews_open", "id", **where("closed_at IS NULL")),
    sqlite_autoincrement=True,  # people quote review numbers, so a purged one is not used again
)

review_history = Table(
    "once_review_history",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("review", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
    Column("event", Text, nullable=False),  # opened, evidence or closed
    Column("detail", Text, nullable=False),
    Index("once_review_history_review", "review"),
)

# Workflows that wait in `execute`. Only they are signalled: others have no handler for it.
waiters = Table(
    "once_waiters",
    metadata,
    Column("operation", OperationId, primary_key=True),
    Column("namespace", Text, primary_key=True),
    Column("workflow_id", Text, primary_key=True),
)
