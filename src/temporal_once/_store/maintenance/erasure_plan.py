"""Works out what an erasure covers, and what it must leave because it is somebody else's too.

An erasure cannot be taken back. So only a link in the store makes a subject a customer's, never a
likeness of names, and a key that could mean two customers is refused.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, select

from temporal_once._rules.notifications import Decision
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.trust import ERASED_KEY, Caller
from temporal_once._store.db.expressions import among
from temporal_once._store.inbox import subject_queries
from temporal_once._store.inbox.subject_queries import SubjectKey
from temporal_once._store.maintenance import closed_runs, effect_subjects
from temporal_once._store.operations import definitions, records
from temporal_once._store.queries import related, search
from temporal_once._store.queries.operation_views import list_operations
from temporal_once._store.row_views import OperationView
from temporal_once._store.schema import tables
from temporal_once._store.schema.tables import deliveries, journal, operations, subjects, watchers
from temporal_once.errors import DecisionRefused

# A field with one of these names means nothing without its path: `customer.id` is not `order.id`.
_VAGUE_FIELDS = ("id", "pk", "uuid", "key", "number", "code", "name", "ref", "reference")


class Erasure(NamedTuple):
    """What an erasure covers: operations by their id, and subjects by their source and name."""

    operations: list[str]
    subjects: list[tuple[str, str]]
    shared: Sequence[tuple[str, str]] = ()
    """The subjects that stay, because other operations or workflows are linked to them too."""
    namesakes: int = 0
    """How many subjects are named like a value of the key, and stay because nothing links them."""
    unproven: Sequence[tuple[str, str]] = ()
    """The subjects that an operation's key or result names, and that may be somebody else's."""


class Selection(NamedTuple):
    """What a person has asked to erase."""

    key: Mapping[str, str]
    subject: str | None
    source: str | None
    # By operation, these are the texts in its result that could name a subject, and its own id.
    in_results: Mapping[str, Collection[str]] = {}
    effect_ids: Mapping[str, str] = {}


class WorkflowKey(NamedTuple):
    namespace: str
    id: str


class ErasurePlan(NamedTuple):
    erasure: Erasure
    callers: set[WorkflowKey]  # These workflows called any of the operations.
    own_workflows: set[WorkflowKey]  # These callers called no other operation.
    # For each shared subject, these are the numbers of the deliveries that named the operations.
    own_deliveries: dict[SubjectKey, list[int]]

    @property
    def sources(self) -> set[str]:
        return {source for source, _ in (*self.erasure.subjects, *self.erasure.shared)}


# For each subject, this holds the ids of its events that named certain operations.
_Named = defaultdict[SubjectKey, set[str]]


def plan(connection: Connection, selection: Selection) -> ErasurePlan:
    """Find the key's operations and their undos, and the subjects that go with them.

    Those are the subjects whose notifications named the operations, those that are named by the id
    of one of their effects, and the subjects of the workflows that called nothing else.
    """
    ids = operations_of(connection, selection.key)
    views = list_operations(connection, among(connection, operations.c.id, ids))
    shown = set[SubjectKey]().union(
        *related.subjects_of(connection, views, selection.in_results).values()
    )
    callers = _callers_of(connection, ids)
    erased = set(ids)
    own = {caller for caller in callers if not _calls_others(connection, caller, erased)}
    ours = _events_naming(connection, ids)
    by_effect = effect_subjects.among_shown(connection, shown, selection.effect_ids, ids)
    linked = ours.keys() | by_effect | _subjects_of(connection, own)
    theirs = _events_naming_others(connection, linked, ids)

    def is_shared(subject: SubjectKey) -> bool:
        mapped, watching = _workflows_of(connection, subject)
        if subject not in ours and subject not in by_effect:
            return subject in theirs or not (mapped | watching) <= own
        # A workflow that serves many customers may watch each one's payment. And a subject may be
        # mapped to a workflow that has called nothing, such as the caller's parent.
        is_anothers = any(_calls_others(connection, each, erased) for each in mapped - callers)
        return subject in theirs or is_anothers or not watching <= callers

    named = _named(connection, [selection.subject] if selection.subject else [], selection.source)
    shared = set(filter(is_shared, linked - named))
    values = [value for field, value in selection.key.items() if not _is_tenant(field)]
    namesakes = _named(connection, values, selection.source) - linked - named
    return ErasurePlan(
        Erasure(
            sorted(ids),
            _sorted(named | linked - shared),
            _sorted(shared),
            len(namesakes),
            _sorted(shown - linked - named),
        ),
        callers,
        own,
        {
            subject: _deliveries_of(connection, subject, events)
            for subject in shared
            if (events := ours.get(subject, set()) - theirs.get(subject, set()))
        },
    )


def operations_of(connection: Connection, key: Mapping[str, str]) -> set[str]:
    found = _matching(connection, key)
    return {each.id for each in found} | _stored_undos(connection, found)


def _sorted(keys: Collection[SubjectKey]) -> list[tuple[str, str]]:
    return [(source, subject) for source, subject in sorted(keys)]


def _is_tenant(field: str) -> bool:
    return field.rpartition(".")[2] in search.TENANT_FIELDS


def _matching(connection: Connection, key: Mapping[str, str]) -> list[OperationView]:
    """Return the operations that the key selects, or refuse a key that is ambiguous."""
    found = list(search.everything(connection, search.Filter(key=key))) if key else []
    fields = {field for each in found for field in each.key}
    fields |= {field for each in definitions.load(connection).values() for field in each.key_fields}
    for name in key.keys() & _VAGUE_FIELDS:
        paths = sorted(field for field in fields if field.rpartition(".")[2] == name)
        if name in paths:
            found = [each for each in found if _is_same(each.key.get(name, ""), key[name])]
        elif len(paths) > 1:
            raise DecisionRefused(
                f"The field {name!r} could be {' or '.join(paths)}. Nothing was erased. Give the "
                "whole path of the one that you mean."
            )
    tenants = {(f, value) for each in found for f, value in each.key.items() if _is_tenant(f)}
    if len(values := {value for _, value in tenants}) > 1:
        field, example = min(tenants)
        raise DecisionRefused(
            f"The key matches operations of {len(values)} tenants, who may each have a customer "
            f"with that id. Nothing was erased. Add the tenant, such as {field}={example}."
        )
    return found


def _is_same(stored: str, typed: str) -> bool:
    return len({unicodedata.normalize("NFC", text.strip()) for text in (stored, typed)}) == 1


def _stored_undos(connection: Connection, found: Sequence[OperationView]) -> set[str]:
    undos = among(connection, operations.c.id, [each.undo for each in found if each.undo])
    return set(connection.scalars(select(operations.c.id).where(undos)))


def _callers_of(connection: Connection, ids: Collection[str]) -> set[WorkflowKey]:
    found: set[tuple[str, str | None]] = set()
    for record in filter(None, records.read(connection, list(ids))):
        first = Origin.of(record)
        found |= {(record.namespace, record.workflow_id), (first.namespace, first.workflow_id)}
    later = select(tables.callers.c.caller).where(
        tables.callers.c.operation == operations.c.serial, among(connection, operations.c.id, ids)
    )
    for text in connection.scalars(later):
        caller = msgspec.json.decode(text, type=Caller)
        found.add((caller.namespace, caller.workflow_id))
    return {WorkflowKey(namespace, id) for namespace, id in found if id}


def _calls_others(connection: Connection, workflow: WorkflowKey, ids: Collection[str]) -> bool:
    """Whether the workflow has called any operation besides these, as a batch's workflow has."""
    # The search finds the operations that the workflow was first to call, and stops at the first
    # that counts. Only if there is none are its later calls read too.
    first = search.everything(connection, search.Filter(workflow=workflow.id))
    if any(each.id not in ids and each.namespace == workflow.namespace for each in first):
        return True
    later = closed_runs.operations_of(connection, workflow.namespace, [workflow.id])
    return any(id not in ids for id in later.get(workflow.id, ()))


def _subjects_of(connection: Connection, workflows: Collection[WorkflowKey]) -> set[SubjectKey]:
    return {
        SubjectKey._make(row)
        for namespace, id in workflows
        for row in connection.execute(subject_queries.of_workflows(connection, [id], namespace))
    }


def _workflows_of(
    connection: Connection, subject: SubjectKey
) -> tuple[set[WorkflowKey], set[WorkflowKey]]:
    """Return the workflow that the subject is mapped to, if any, and those that watch it."""
    mapped, watching = (
        connection.execute(
            select(table.c.namespace, table.c.workflow_id).filter_by(**subject._asdict())
        ).all()
        for table in (subjects, watchers)
    )
    return (
        {WorkflowKey._make(row) for row in mapped if row.workflow_id},
        set(map(WorkflowKey._make, watching)),
    )


def _named(connection: Connection, names: Collection[str], source: str | None) -> set[SubjectKey]:
    found = (each for name in names for each in subject_queries.named(connection, name, None))
    return {each for each in found if not source or each.source == source}


# A journal has a note for each delivery that named its operation. The note has the delivery's
# number.
_NOTES = select(journal.c.detail).where(
    journal.c.operation == operations.c.serial,
    journal.c.event == "notified",
    journal.c.detail.is_not(None),
)


def _events_naming(connection: Connection, ids: Collection[str]) -> _Named:
    notes = _NOTES.where(among(connection, operations.c.id, ids))
    return _by_subject(connection.scalars(notes).all())


def _events_naming_others(
    connection: Connection, about: Collection[SubjectKey], ids: Collection[str]
) -> _Named:
    if not about:
        return defaultdict(set)
    names = among(connection, deliveries.c.subject, {each.subject for each in about})
    notes = _NOTES.where(
        journal.c.note.in_(select(deliveries.c.number).where(names)),
        ~among(connection, operations.c.id, ids),
        operations.c.key != ERASED_KEY,
    )
    return _by_subject(connection.scalars(notes).all())


def _by_subject(notes: Sequence[str]) -> _Named:
    found: _Named = defaultdict(set)
    for note in map(msgspec.json.decode, notes):
        found[SubjectKey(note["source"], note["subject"])].add(note["id"])
    return found


def _deliveries_of(connection: Connection, subject: SubjectKey, events: set[str]) -> list[int]:
    """Return the numbers of these events' deliveries, and of their duplicates under other ids."""
    columns = deliveries.c["number", "id", "version", "decision"]
    rows = connection.execute(select(*columns).filter_by(**subject._asdict())).all()
    versions = {row.version for row in rows if row.id in events} - {None}
    return [
        row.number
        for row in rows
        if row.id in events or (row.decision == Decision.DUPLICATE and row.version in versions)
    ]
