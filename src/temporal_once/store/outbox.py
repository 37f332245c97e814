"""Wake-ups for workflows. Each commits with the change that it announces, and is sent at least once."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, Text, cast, delete, insert, select, update

from temporal_once.store.clock import Now
from temporal_once.store.inbox_tables import outbox
from temporal_once.store.tables import waiters


class Message(NamedTuple):
    id: int
    workflow_id: str
    topic: str


def wake(connection: Connection, operations: Sequence[str]) -> None:
    """Queue a wake-up for each workflow that waits on one of these operations."""
    if not operations:
        return
    waiting = waiters.c.operation.in_(operations)
    topic = cast(waiters.c.operation, Text)
    rows = select(waiters.c.namespace, waiters.c.workflow_id, topic, Now(), Now()).where(waiting)
    columns = ["namespace", "workflow_id", "topic", "created_at", "due_at"]
    connection.execute(insert(outbox).from_select(columns, rows))
    connection.execute(delete(waiters).where(waiting))


def has_due(connection: Connection, namespace: str) -> bool:
    due = select(outbox.c.id).where(outbox.c.namespace == namespace, outbox.c.due_at <= Now())
    return connection.scalar(due.limit(1)) is not None


def take(connection: Connection, namespace: str, limit: int, retry_in: float) -> list[Message]:
    """Due messages. They fall due again after `retry_in` seconds unless they are `delivered`."""
    due = (
        select(outbox.c.id)
        .where(outbox.c.namespace == namespace, outbox.c.due_at <= Now())
        .order_by(outbox.c.due_at)
        .limit(limit)
        .with_for_update(skip_locked=True)
    )
    postpone = update(outbox).where(outbox.c.id.in_(due)).values(due_at=Now() + retry_in)
    rows = connection.execute(postpone.returning(outbox.c.id, outbox.c.workflow_id, outbox.c.topic))
    return [Message(*row) for row in rows]


def delivered(connection: Connection, ids: Sequence[int]) -> None:
    connection.execute(delete(outbox).where(outbox.c.id.in_(ids)))
