"""The schema of what comes in from providers and goes out to workflows."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
)

from temporal_once._store.tables import Bytewise, Serial, metadata, where

# One row: the key of the content digests, serialized like any data.
digest_key = Table(
    "once_digest_key",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("sealed", LargeBinary, nullable=False),
)

# Whoever changes a source's subjects, marks or reviews holds the lock on its row.
sources = Table(
    "once_sources",
    metadata,
    Column("name", Bytewise, primary_key=True),
    Column("rules", Text, nullable=False),
)

deliveries = Table(
    "once_deliveries",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("at", Double, nullable=False),
    Column("source", Bytewise, nullable=False),
    Column("id", Text, nullable=False),
    Column("subject", Bytewise, nullable=False),
    Column("version", Text),  # decimal digits: no integer type is wide enough
    Column("state", Text, nullable=False),
    Column("decision", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("once_deliveries_subject", "subject", "source", "number"),
)

marks = Table(
    "once_marks",
    metadata,
    Column("source", Bytewise, primary_key=True),
    Column("name", Bytewise, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("delivery", BigInteger, nullable=False),
    Column("subject", Text, nullable=False),
    sqlite_with_rowid=False,
)

subjects = Table(
    "once_subjects",
    metadata,
    Column("source", Bytewise, primary_key=True),
    Column("subject", Bytewise, primary_key=True),
    Column("head", Text, nullable=False),
    Column("awaiting", Boolean, nullable=False),
    Column("ask_at", Double),
    Column("namespace", Text),
    Column("workflow_id", Text),
    Column("data", LargeBinary),
    Index("once_subjects_ask", "source", "ask_at", **where("ask_at IS NOT NULL")),
)

# What status queries and people found. They are not deliveries, so they are not in that log.
findings = Table(
    "once_findings",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("at", Double, nullable=False),
    Column("source", Bytewise, nullable=False),
    Column("subject", Bytewise, nullable=False),
    Column("version", Text),
    Column("state", Text),
    Column("outcome", Text, nullable=False),
    Column("began_at", Double),
    Column("decided_by", Text),
    Column("reason", Text),
    Column("data", LargeBinary, nullable=False),
    Index("once_findings_subject", "source", "subject", "number"),
)

# Workflows that have read a subject or been told of it, and the last sequence that each got.
watchers = Table(
    "once_watchers",
    metadata,
    Column("source", Bytewise, primary_key=True),
    Column("subject", Bytewise, primary_key=True),
    Column("namespace", Text, primary_key=True),
    Column("workflow_id", Text, primary_key=True),
    Column("told", BigInteger, nullable=False),
)

# The topic is an operation's id, or with a source, a subject.
outbox = Table(
    "once_outbox",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("namespace", Text, nullable=False),
    Column("workflow_id", Bytewise, nullable=False),
    Column("topic", Text, nullable=False),
    Column("source", Text),
    Column("bounced", Boolean, nullable=False, default=False),
    Column("created_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
    Index("once_outbox_due", "namespace", "bounced", "due_at"),
    Index("once_outbox_workflow", "workflow_id"),
    sqlite_autoincrement=True,
)
