"""Finds the subjects and the reviews that bear on operations, for a whole page of them at once."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import msgspec
from sqlalchemy import Connection, select

from temporal_once._rules.review_groups import ACKNOWLEDGE
from temporal_once._rules.review_kinds import WAITING_REVIEWS, ReviewKind
from temporal_once._rules.states import APPLIED
from temporal_once._store.db.expressions import among
from temporal_once._store.inbox.subject_queries import SubjectKey, exactly_named
from temporal_once._store.queries import search
from temporal_once._store.reviews import lifecycle
from temporal_once._store.reviews.lifecycle import IS_OPEN
from temporal_once._store.row_views import OperationView
from temporal_once._store.schema.tables import journal, reviews, subjects, watchers

SubjectsById = Mapping[str, Collection[SubjectKey]]
# A review of these kinds could concern any of a workflow's effects, and only the provider knows
# which. So it is shown with each of the workflow's operations.
_OF_ANY_EFFECT = (ReviewKind.REVERSAL.value, ReviewKind.CLOSED_WORKFLOW.value)
# A review of these kinds points at one operation, and its history names the others that it covers.
_OF_SEVERAL = [
    kind.value
    for kind in ReviewKind
    if kind.handling.one_per_workflow or kind is ReviewKind.ABANDONED
]
_DISPUTING = [k.value for k in ReviewKind if k.handling.warning and k not in WAITING_REVIEWS]


def own_values(operation: OperationView) -> list[str]:
    """Return the values of the operation's key, except the tenant."""
    return [
        value
        for field, value in operation.key.items()
        if field.rpartition(".")[2] not in search.TENANT_FIELDS
    ]


def any_of_a_subject(connection: Connection) -> bool:
    found = select(reviews.c.id).where(reviews.c.subject.is_not(None))
    return connection.scalar(found.limit(1)) is not None


def subjects_of(
    connection: Connection, views: Sequence[OperationView], in_result: Mapping[str, Collection[str]]
) -> dict[str, set[SubjectKey]]:
    """Return each operation's subjects, by its id.

    Those are the subjects whose notifications named it, and those that its key or result names.
    """
    names = {}
    for view in views:
        # The key names a subject only if it has a single value. One of several values, such as a
        # parcel's number, could be the name of an unrelated subject.
        own = own_values(view)
        names[view.id] = {*in_result.get(view.id, ()), *(own if len(own) == 1 else ())}
    named = defaultdict(list)
    for key in exactly_named(connection, set().union(*names.values())):
        named[key.subject].append(key)
    found = {id: {key for name in theirs for key in named[name]} for id, theirs in names.items()}
    ids = {view.serial: view.id for view in views}
    notes = select(*journal.c["operation", "detail"]).where(
        among(connection, journal.c.operation, list(ids)),
        journal.c.event == "notified",
        journal.c.detail.is_not(None),  # Erasing an operation removes its details.
    )
    for serial, text in connection.execute(notes):
        note = msgspec.json.decode(text)
        found[ids[serial]].add(SubjectKey(note["source"], note["subject"]))
    return found


def covering_reviews(connection: Connection, ids: Collection[str]) -> dict[str, set[int]]:
    """Return for each operation the open reviews that point at another, and name it too."""
    covering: dict[str, set[int]] = {id: set() for id in ids}
    opened = select(*reviews.c["id", "operation"]).where(IS_OPEN, reviews.c.kind.in_(_OF_SEVERAL))
    of_several = connection.execute(opened).all()
    steps = lifecycle.histories(connection, [row.id for row in of_several]) if of_several else {}
    for row in of_several:
        for detail in (step.detail or {} for step in steps[row.id]):
            for id in covering.keys() & {detail.get("operation"), *detail.get("operations", ())}:
                if id != row.operation:
                    covering[id].add(row.id)
    return covering


def open_reviews_around(
    connection: Connection,
    views: Sequence[OperationView],
    linked: SubjectsById,
    covering: Mapping[str, set[int]],
) -> dict[str, list[int]]:
    """Return the ids of the open reviews that bear on each operation, and do not point at it."""
    of_subject: defaultdict[SubjectKey, set[int]] = defaultdict(set)
    of_undo: defaultdict[str | None, set[int]] = defaultdict(set)
    of_workflow: defaultdict[tuple[str, str | None], set[int]] = defaultdict(set)
    opened = select(*reviews.c["id", "operation", "source", "subject"]).where(IS_OPEN)
    names = [key.subject for keys in linked.values() for key in keys]
    undos = [view.undo for view in views if view.undo]
    if names:
        for row in connection.execute(opened.where(among(connection, reviews.c.subject, names))):
            of_subject[SubjectKey(row.source, row.subject)].add(row.id)
    if undos:
        for row in connection.execute(opened.where(among(connection, reviews.c.operation, undos))):
            of_undo[row.operation].add(row.id)
    workflows = [view.workflow_id for view in views if view.workflow_id]
    for table in (subjects, watchers) if workflows else ():
        theirs = opened.add_columns(*table.c["namespace", "workflow_id"]).where(
            reviews.c.kind.in_(_OF_ANY_EFFECT),
            table.c.source == reviews.c.source,
            table.c.subject == reviews.c.subject,
            among(connection, table.c.workflow_id, workflows),
        )
        for row in connection.execute(theirs):
            of_workflow[row.namespace, row.workflow_id].add(row.id)

    def around(view: OperationView) -> list[int]:
        found = (
            covering[view.id] | of_undo[view.undo] | of_workflow[view.namespace, view.workflow_id]
        )
        return sorted(found.union(*(of_subject[key] for key in linked.get(view.id, ()))))

    return {view.id: around(view) for view in views}


def disputed(
    connection: Connection, views: Sequence[OperationView], linked: SubjectsById
) -> set[str]:
    """Return the operations whose state a review contradicted, and a person then left as it was."""
    acknowledged = select(reviews.c.operation).where(
        among(connection, reviews.c.operation, [view.id for view in views]),
        reviews.c.kind.in_(_DISPUTING),
        reviews.c.resolution == ACKNOWLEDGE.resolution,
    )
    kept = select(*reviews.c["source", "subject"]).where(
        among(connection, reviews.c.subject, [k.subject for keys in linked.values() for k in keys]),
        reviews.c.kind == ReviewKind.REVERSAL.value,
        reviews.c.closed_by.is_not(None),
    )
    taken = set(map(SubjectKey._make, connection.execute(kept)))
    return set(connection.scalars(acknowledged)) | {
        view.id
        for view in views
        if view.state in APPLIED and taken.intersection(linked.get(view.id, ()))
    }
