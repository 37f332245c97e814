"""Format 2."""

import time
import uuid

import sqlalchemy as sa
from alembic.operations import Operations

from temporal_once._store import search_index

revision = "0002"
down_revision = "0001"


def upgrade(op: Operations) -> None:
    store = op.create_table(
        "once_store",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("identity", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text()),
        sa.Column("upgraded_at", sa.Double(), nullable=False),
        sa.Column("gap_ended_at", sa.Double()),
        sa.Column("restored_at", sa.Double()),
        sa.Column("clock_stepped_at", sa.Double()),
        sa.Column("clock_turned_back_from", sa.Double()),
        sa.Column("clock_offset", sa.Double()),
        sa.Column("moved_to", sa.Text()),
        sa.Column("copy_progress", sa.Text()),
    )
    # Providers know the references of a store that has been used, so those stay unscoped.
    was_used = op.get_bind().scalar(sa.text("SELECT count(*) FROM once_definitions"))
    row = {"id": 1, "identity": str(uuid.uuid4()), "upgraded_at": time.time()}
    op.bulk_insert(store, [row | {"scope": "" if was_used else None}])
    op.create_table(
        "once_witnesses",
        sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
    )
    op.create_table(
        "once_milestones",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
    )
    op.create_table(
        "once_callers",
        sa.Column("operation", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("caller", sa.Text(), primary_key=True),
    )
    for name in ("rechecking_since", "verified_at", "recheck_at"):
        op.add_column("once_operations", sa.Column(name, sa.Double()))
    op.add_column("once_operations", sa.Column("uncollected", sa.Text()))
    # Format 1 left an acknowledged review's kind on its record, which kept any other from opening.
    op.execute(
        "UPDATE once_operations SET review = 'acknowledged' "
        "WHERE check_at IS NOT NULL AND review IS NOT NULL AND NOT EXISTS ("
        "SELECT 1 FROM once_reviews r WHERE r.operation = once_operations.id AND closed_at IS NULL)"
    )
    op.add_column("once_definitions", sa.Column("result_type", sa.Text()))
    op.add_column("once_reviews", sa.Column("announce_at", sa.Double()))
    op.execute("UPDATE once_reviews SET announce_at = opened_at WHERE closed_at IS NULL")
    _index(op, "once_reviews", "announce", ["announce_at"], "announce_at IS NOT NULL")
    for table in ("once_deliveries", "once_findings"):
        _index(op, table, "data", ["source", "at"], "length(data) > 1")
    place_and_time = ["task_queue", "name", "recheck_at"]
    _index(op, "once_operations", "recheck", place_and_time, "recheck_at IS NOT NULL")
    _index(op, "once_subjects", "workflow", ["workflow_id"], "workflow_id IS NOT NULL")
    op.create_index("once_watchers_workflow", "once_watchers", ["workflow_id"])
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER TABLE once_operations SET (autovacuum_vacuum_scale_factor = 0.05)")
    _rebuild_search_index(op)


def _index(op: Operations, table: str, name: str, columns: list[str], where: str) -> None:
    rows = sa.text(where)
    op.create_index(f"{table}_{name}", table, columns, postgresql_where=rows, sqlite_where=rows)


def _rebuild_search_index(op: Operations) -> None:
    op.drop_table("once_unfiled")
    op.drop_table("once_terms")
    op.create_table(
        "once_terms",
        sa.Column("bucket", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("entry", sa.Integer(), primary_key=True, autoincrement=False),
        sqlite_with_rowid=False,
    )
    search_index.add_all(op.get_bind())
