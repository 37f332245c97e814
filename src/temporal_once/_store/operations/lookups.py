"""Finds operations by the reference that a provider was given, their sender, or their age."""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Row,
    Text,
    case,
    cast,
    func,
    select,
    text,
    union,
)

from temporal_once._rules.keys import generation_id
from temporal_once._rules.operations.callers import Callers
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.references import in_form
from temporal_once._rules.text import is_stored_id, spellings
from temporal_once._store.db.driver_interface import driver_of
from temporal_once._store.db.expressions import among, as_json
from temporal_once._store.operations import definitions
from temporal_once._store.schema import search_index
from temporal_once._store.schema.tables import HAD_FAULTS, callers, later_ids, operations

# This is a position in a record's context.
_EVIDENCE_ITEM = len(Origin.__struct_fields__) + Callers.__struct_fields__.index("evidence_of")


def by_reference(
    connection: Connection, references: Collection[str], columns: Iterable[ColumnElement[Any]]
) -> dict[str, Row[*tuple[Any, ...]]]:
    """Return, for each reference that has an operation, a row that begins with `columns`.

    A reference is an operation's id, the new id that it got when it was reopened, or one of those
    in a declared form. One of the columns must be the operation's `id`.
    """
    query = select(*columns)
    # PostgreSQL would refuse to compare the column of ids with a text that is no UUID.
    first = query.where(among(connection, operations.c.id, list(filter(is_stored_id, references))))
    found = {row.id: row for row in connection.execute(first).all()}
    if rest := [reference for reference in references if reference not in found]:
        reopened = query.add_columns(later_ids.c.id.label("later_id")).where(
            operations.c.serial == later_ids.c.operation, among(connection, later_ids.c.id, rest)
        )
        found |= {row.later_id: row for row in connection.execute(reopened)}
    return found


def by_any_spelling(
    connection: Connection, texts: Collection[str], columns: Collection[ColumnElement[Any]]
) -> dict[str, tuple[str, Row[*tuple[Any, ...]]]]:
    """As `by_reference`, for texts from outside. Each gives the reference as sent, and its row."""
    spelt = {text: spellings(text) for text in texts}
    rows = by_reference(connection, {each[0] for each in spelt.values() if each}, columns)
    if rest := {other for each in spelt.values() for other in each[1:] if each[0] not in rows}:
        rows |= by_reference(connection, rest, columns)
    return {text: (s, rows[s]) for text, each in spelt.items() for s in each if s in rows}


def serial_of(connection: Connection, reference: str) -> int | None:
    found = by_any_spelling(connection, [reference], list(operations.c["id", "serial"]))
    return next((row.serial for _, row in found.values()), None)


def ids_of(connection: Connection, references: Collection[str]) -> dict[str, str]:
    """Map each of these ids or references that has an operation to the operation's id."""
    found = by_any_spelling(connection, references, [operations.c.id])
    return {text: row.id for text, (_, row) in found.items()}


def references_ever(connection: Connection, rows: Iterable[Any]) -> list[str]:
    """Return every reference that these operations can have had, in any form ever declared.

    Each row has an operation's `id`, `name` and `generation`.
    """
    forms = {name: d.policy.forms for name, d in definitions.load(connection).items()}
    return [
        in_form(form, generation_id(row.id, n + 1))
        for row in rows
        for n in range(row.generation)
        for form in {"", *forms.get(row.name, ())}
    ]


def sent_by(
    connection: Connection, namespace: str, workflow_id: str | None, sender: str, only_unusual: bool
) -> list[str]:
    """Implements `Store.sent_by`."""
    theirs = is_sent_by(connection, namespace, workflow_id, sender, only_unusual)
    query = select(operations.c.id).where(theirs).order_by(operations.c.serial)
    return list(connection.scalars(query))


def is_sent_by(
    connection: Connection, namespace: str, workflow_id: str | None, sender: str, only_unusual: bool
) -> ColumnElement[bool]:
    """Return the condition for `sent_by`. Each part of the union has an index of its own."""
    rows = operations.c
    theirs = select(rows.serial).where(rows.workflow_id == workflow_id)
    unsettled = select(rows.serial).where(rows.check_at.is_not(None))
    # A step that succeeded at once has had no faults, and its call may still leave it uncollected.
    uncollected = select(rows.serial).where(rows.recheck_at.is_not(None))
    parts = [theirs.where(text(HAD_FAULTS)), unsettled, uncollected]
    if workflow_id and not only_unusual:
        parts.append(
            search_index.candidates_for(workflow_id, serial_range(connection)).order_by(None)
        )
        # The search index knows only the first workflow to call an operation.
        is_theirs = callers.c.caller == as_json([namespace, workflow_id, None])
        parts.append(select(callers.c.operation).where(is_theirs))
    has_sender = rows.context.contains(as_json([sender])[1:-2], autoescape=True)
    return driver_of(connection).among_rows(rows.serial, union(*parts)) & has_sender


def serial_range(connection: Connection) -> range:
    """Return a range that holds the serial of every operation."""
    first, last = (connection.scalar(select(f(operations.c.serial))) for f in (func.min, func.max))
    return range(first or 0, (last or 0) + 1)


def first_since(connection: Connection, moment: float, serials: range) -> int:
    """Return the first of these serials that was created at `moment` or later, or else their end.

    Serials follow the order of creation, so a binary search of the primary key needs no index on
    the time.
    """

    def created_at(serial: int) -> float:
        at_or_after = select(operations.c.created_at).where(operations.c.serial >= serial)
        return connection.scalar(at_or_after.order_by(operations.c.serial).limit(1)) or moment

    return serials.start + bisect_left(serials, moment, key=created_at)


def is_assumed(connection: Connection, rows: FromClause = operations) -> ColumnElement[bool]:
    """Return `callers.is_assumed` in SQL. The assumption is the context's last item."""
    evidence = driver_of(connection).json_item(rows.c.context, _EVIDENCE_ITEM)
    return case((rows.c.context.endswith("],true]"), cast(evidence, Text) == "0"), else_=False)
