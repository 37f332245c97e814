"""Messages for workflows. Each commits with the change it announces, and is sent at least once."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Text,
    cast,
    delete,
    exists,
    insert,
    select,
    update,
)

from temporal_once._store.clock import Now
from temporal_once._store.inbox_bulk import insert_rows
from temporal_once._store.inbox_tables import outbox, watchers
from temporal_once._store.tables import waiters


class Message(NamedTuple):
    id: int
    workflow_id: str
    source: str | None  # None when the topic is an operation
    topic: str


class Told(NamedTuple):
    source: str
    subject: str
    namespace: str
    workflow_id: str
    told: int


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


def announce(
    connection: Connection, source: str, to: Iterable[tuple[str, str, str]], now: float
) -> None:
    """Queue word of a change for each subject, namespace and workflow."""
    columns = ("topic", "namespace", "workflow_id", "source", "bounced", "created_at", "due_at")
    insert_rows(connection, outbox, columns, [(*each, source, False, now, now) for each in to])


def to_send(namespace: str) -> ColumnElement[bool]:
    return (outbox.c.namespace == namespace) & ~outbox.c.bounced


def bounced_from(namespace: str, sources: Collection[str]) -> ColumnElement[bool]:
    """Messages that found no running workflow, once no other for it can still be on its way."""
    other = outbox.alias()
    in_flight = exists().where(
        other.c.workflow_id == outbox.c.workflow_id,
        other.c.namespace == outbox.c.namespace,
        other.c.topic == outbox.c.topic,
        other.c.bounced.is_not(True),
    )
    here = (outbox.c.namespace == namespace) & outbox.c.bounced
    return here & outbox.c.source.in_(sources) & ~in_flight


def has_due(connection: Connection, which: ColumnElement[bool]) -> bool:
    due = select(outbox.c.id).where(which, outbox.c.due_at <= Now())
    return connection.scalar(due.limit(1)) is not None


def take(
    connection: Connection, which: ColumnElement[bool], limit: int, retry_in: float
) -> list[Message]:
    """Due messages. They fall due again after `retry_in` seconds unless they are removed."""
    due = (
        select(outbox.c.id, outbox.c.workflow_id, outbox.c.source, outbox.c.topic)
        .where(which, outbox.c.due_at <= Now())
        .order_by(outbox.c.due_at)
        .limit(limit)
        .with_for_update(skip_locked=True, of=outbox)
    )
    messages = [Message(*row) for row in connection.execute(due)]
    if messages:
        connection.execute(update(outbox).where(_these(messages)).values(due_at=Now() + retry_in))
    return messages


def remove(connection: Connection, messages: Sequence[Message]) -> None:
    if messages:
        connection.execute(delete(outbox).where(_these(messages)))


def set_bounced(connection: Connection, messages: Sequence[Message], bounced: bool) -> None:
    if messages:
        change = update(outbox).values(bounced=bounced, due_at=Now())
        connection.execute(change.where(_these(messages)))


def note_told(connection: Connection, told: Iterable[Told]) -> None:
    """Subscribe workflows to subjects, and remember how much each of them knows."""
    insert_rows(
        connection,
        watchers,
        Told._fields,
        sorted(told),  # concurrent writers take their locks in one order
        "ON CONFLICT (source, subject, namespace, workflow_id) DO UPDATE SET told = excluded.told "
        f"WHERE excluded.told > {watchers.name}.told",
    )


def told(connection: Connection, namespace: str, message: Message) -> int | None:
    """The last sequence that the message's workflow got, if it is known to have existed."""
    query = select(watchers.c.told).where(
        watchers.c.source == message.source,
        watchers.c.subject == message.topic,
        watchers.c.namespace == namespace,
        watchers.c.workflow_id == message.workflow_id,
    )
    sequence: int | None = connection.scalar(query)
    return sequence


def _these(messages: Sequence[Message]) -> ColumnElement[bool]:
    return outbox.c.id.in_([message.id for message in messages])
