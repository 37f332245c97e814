"""The initial schema."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import postgresql

revision = "0001"
down_revision = None

OperationId = sa.String(36).with_variant(postgresql.UUID(as_uuid=False), "postgresql")
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Bytewise = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def where(condition: str) -> dict[str, Any]:
    return {"postgresql_where": sa.text(condition), "sqlite_where": sa.text(condition)}


def upgrade(op: Operations) -> None:
    op.create_table(
        "once_blobs",
        sa.Column("operation", OperationId, nullable=False),
        sa.Column("reference", sa.LargeBinary(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("operation", "reference"),
    )
    op.create_table(
        "once_definitions",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("key_fields", sa.Text(), nullable=False),
        sa.Column("policy", sa.Text(), nullable=False),
        sa.Column("first_guarded_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "once_deliveries",
        sa.Column("number", Serial, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("source", Bytewise, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("subject", Bytewise, nullable=False),
        sa.Column("version", sa.Text(), nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("decision", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("number"),
    )
    op.create_index("once_deliveries_subject", "once_deliveries", ["subject", "source", "number"])
    op.create_table(
        "once_digest_key",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("sealed", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "once_findings",
        sa.Column("number", Serial, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("source", Bytewise, nullable=False),
        sa.Column("subject", Bytewise, nullable=False),
        sa.Column("version", sa.Text(), nullable=True),
        sa.Column("state", sa.Text(), nullable=True),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("began_at", sa.Double(), nullable=True),
        sa.Column("decided_by", sa.Text(), nullable=True),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("number"),
    )
    op.create_index("once_findings_subject", "once_findings", ["source", "subject", "number"])
    op.create_table(
        "once_journal",
        sa.Column("operation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("revision", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("note", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=True),
        sa.Column("evidence", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("operation", "revision", "note"),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "once_journal_doubts",
        "once_journal",
        ["at"],
        **where(
            "note = 0 AND (state = 'in_doubt' OR event IN ('resent', 'found_applied', "
            "'found_declined', 'found_absent', 'resolved_applied', 'resolved_not_applied', "
            "'late_succeeded'))"
        ),
    )
    op.create_table(
        "once_later_ids",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("operation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("id", "operation"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "once_marks",
        sa.Column("source", Bytewise, nullable=False),
        sa.Column("name", Bytewise, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("delivery", sa.BigInteger(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("source", "name"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "once_operations",
        sa.Column("serial", Serial, nullable=False),
        sa.Column("id", OperationId, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("task_queue", sa.Text(), nullable=False),
        sa.Column("workflow_id", sa.Text(), nullable=True),
        sa.Column("context", sa.Text(), nullable=False),
        sa.Column("request", sa.LargeBinary(), nullable=True),
        sa.Column("request_size", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("sends", sa.Integer(), nullable=False),
        sa.Column("owner", sa.BigInteger(), nullable=True),
        sa.Column("doubt", sa.Boolean(), nullable=False),
        sa.Column("witnessed", sa.Boolean(), nullable=False),
        sa.Column("may_resend", sa.Boolean(), nullable=False),
        sa.Column("review", sa.Text(), nullable=True),
        sa.Column("undo", sa.Text(), nullable=True),
        sa.Column("result", sa.LargeBinary(), nullable=True),
        sa.Column("result_size", sa.Integer(), nullable=False),
        sa.Column("checkpoints", sa.LargeBinary(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("claimed_at", sa.Double(), nullable=True),
        sa.Column("stops_at", sa.Double(), nullable=True),
        sa.Column("check_at", sa.Double(), nullable=True),
        sa.Column("purge_at", sa.Double(), nullable=True),
        sa.Column("first_claim", sa.Text(), nullable=True),
        sa.Column("succeeded_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("serial"),
    )
    op.create_index(
        "once_operations_check",
        "once_operations",
        ["task_queue", "name", "check_at"],
        **where("check_at IS NOT NULL"),
    )
    op.create_index("once_operations_id", "once_operations", ["id"], unique=True)
    op.create_index(
        "once_operations_purge", "once_operations", ["purge_at"], **where("purge_at IS NOT NULL")
    )
    op.create_index(
        "once_operations_state",
        "once_operations",
        ["state", "serial"],
        **where("state NOT IN ('running', 'succeeded')"),
    )
    op.create_table(
        "once_outbox",
        sa.Column("id", Serial, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("workflow_id", Bytewise, nullable=False),
        sa.Column("topic", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=True),
        sa.Column("bounced", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("once_outbox_due", "once_outbox", ["namespace", "bounced", "due_at"])
    op.create_index("once_outbox_workflow", "once_outbox", ["workflow_id"])
    op.create_table(
        "once_review_history",
        sa.Column("id", Serial, nullable=False),
        sa.Column("review", sa.BigInteger(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("once_review_history_review", "once_review_history", ["review"])
    op.create_table(
        "once_reviews",
        sa.Column("id", Serial, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("operation", OperationId, nullable=True),
        sa.Column("source", sa.Text(), nullable=True),
        sa.Column("subject", sa.Text(), nullable=True),
        sa.Column("summary", sa.Text(), nullable=False),
        sa.Column("opened_at", sa.Double(), nullable=False),
        sa.Column("evidence_at", sa.Double(), nullable=False),
        sa.Column("closed_at", sa.Double(), nullable=True),
        sa.Column("resolution", sa.Text(), nullable=True),
        sa.Column("closed_by", sa.Text(), nullable=True),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("once_reviews_open", "once_reviews", ["id"], **where("closed_at IS NULL"))
    op.create_index(
        "once_reviews_operation", "once_reviews", ["operation"], **where("operation IS NOT NULL")
    )
    op.create_index(
        "once_reviews_subject",
        "once_reviews",
        ["source", "subject"],
        **where("subject IS NOT NULL"),
    )
    op.create_table(
        "once_sources",
        sa.Column("name", Bytewise, nullable=False),
        sa.Column("rules", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "once_subjects",
        sa.Column("source", Bytewise, nullable=False),
        sa.Column("subject", Bytewise, nullable=False),
        sa.Column("head", sa.Text(), nullable=False),
        sa.Column("awaiting", sa.Boolean(), nullable=False),
        sa.Column("ask_at", sa.Double(), nullable=True),
        sa.Column("namespace", sa.Text(), nullable=True),
        sa.Column("workflow_id", sa.Text(), nullable=True),
        sa.Column("data", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("source", "subject"),
    )
    op.create_index(
        "once_subjects_ask", "once_subjects", ["source", "ask_at"], **where("ask_at IS NOT NULL")
    )
    op.create_table(
        "once_terms",
        sa.Column("era", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("term", Bytewise, nullable=False),
        sa.Column("operation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("era", "term", "operation"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "once_unfiled",
        sa.Column("first", Serial, autoincrement=False, nullable=False),
        sa.Column("serials", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("first"),
    )
    op.create_table(
        "once_waiters",
        sa.Column("operation", OperationId, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("workflow_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("operation", "namespace", "workflow_id"),
    )
    op.create_table(
        "once_watchers",
        sa.Column("source", Bytewise, nullable=False),
        sa.Column("subject", Bytewise, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("workflow_id", sa.Text(), nullable=False),
        sa.Column("told", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("source", "subject", "namespace", "workflow_id"),
    )
