"""The schema of what comes in from providers and goes out to workflows."""

from sqlalchemy import Column, Double, Index, Table, Text

from temporal_once.store.tables import Serial, metadata

outbox = Table(
    "once_outbox",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("namespace", Text, nullable=False),
    Column("workflow_id", Text, nullable=False),
    Column("topic", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
    Index("once_outbox_due", "namespace", "due_at"),
    sqlite_autoincrement=True,
)
