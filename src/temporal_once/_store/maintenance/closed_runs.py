"""The runs that were terminated or timed out, and the effects and reviews of their workflows.

A run has a row from when the scan finds it. The row stays due until nothing more can become of the
run's effects. After that it only keeps a later scan from finding the run again.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, delete, func, select, text, update

from temporal_once._rules.operations import rechecks
from temporal_once._rules.operations.record import Policy, Record
from temporal_once._rules.review_kinds import ReviewKind
from temporal_once._store.db.expressions import (
    Now,
    among,
    as_json,
    bounded,
    insert_if_absent,
    lease_due_rows,
    read_clock,
)
from temporal_once._store.operations import integrity, records
from temporal_once._store.operations.lookups import serial_range
from temporal_once._store.reviews import lifecycle
from temporal_once._store.schema import search_index
from temporal_once._store.schema.tables import (
    HAD_FAULTS,
    callers,
    closed_runs,
    milestones,
    operations,
    reviews,
)

RUNS_PER_PAGE = 32
# Temporal's visibility store can lag. A run that it shows later than this is missed.
LONGEST_LAG = 30 * 86_400.0
_FORMAT_2_OVERLAP = 60.0
_IS_FORGETTABLE = closed_runs.c.due_at.is_(None) & (
    closed_runs.c.closed_at < Now() - 2 * LONGEST_LAG
)


class ClosedRun(NamedTuple):
    run_id: str
    workflow_id: str
    closed_at: float
    findings: str | None = None  # This is what earlier looks at the run found out, as JSON.

    def read_findings(self) -> "Findings":
        if self.findings is None:
            return Findings(self.run_id, [self.workflow_id])
        return msgspec.json.decode(self.findings, type=Findings)


class Findings(msgspec.Struct):
    """What is kept between looks at a run, since Temporal forgets the run in the end."""

    heir: str  # The last run known to carry this one on, or else this one.
    workflows: list[str]  # These sent or replayed the effects.
    effects: list[str] = []
    has_timed_out: bool = False
    # This is false before the first look, and while a child that outlived the run is still open.
    is_complete: bool = False
    is_normal: bool = False  # The workflow's type is declared to end in this way.


class ScanProgress(NamedTuple):
    earliest: float  # Runs that closed before this are none of the scan's business.
    reached: float
    now: float


class Abandoned(NamedTuple):
    """A review of abandoned effects."""

    id: int
    operation: str
    is_open: bool
    opened_at: float
    resolution: str | None
    # The operations that it is about. This is None in a review from format 2, which named only one.
    effects: list[str] | None


def operations_of(
    connection: Connection, namespace: str, workflow_ids: Collection[str]
) -> dict[str, list[str]]:
    """Return, for each of these workflows, the ids of all that it called or last sent."""
    if not (stored := serial_range(connection)):
        return {}
    serials = {
        serial
        for workflow_id in workflow_ids
        for serial in connection.scalars(search_index.candidates_for(workflow_id, stored))
    }
    # The search index knows only the first workflow to call an operation.
    theirs = among(connection, operations.c.workflow_id, workflow_ids)
    serials.update(connection.scalars(select(operations.c.serial).where(text(HAD_FAULTS), theirs)))
    ids_by_text = {as_json([namespace, id, None]): id for id in workflow_ids}
    is_theirs = among(connection, callers.c.caller, ids_by_text)
    noted = select(*callers.c["operation", "caller"]).where(is_theirs)
    later_callers = defaultdict(set)
    for serial, who in connection.execute(noted):
        later_callers[serial].add(ids_by_text[who])
    wanted = among(connection, operations.c.serial, serials | later_callers.keys())
    query = select(*operations.c["serial", "id", "namespace", "workflow_id"]).where(wanted)
    found = defaultdict(list)
    for row in connection.execute(query.order_by(operations.c.serial)):
        workflows = later_callers.get(row.serial, set())
        if row.namespace == namespace and row.workflow_id in workflow_ids:
            workflows.add(row.workflow_id)
        for workflow_id in workflows:
            found[workflow_id].append(row.id)
    return found


def unknown(connection: Connection, runs: Sequence[ClosedRun]) -> list[ClosedRun]:
    """Return those of these runs that have no row."""
    ids = among(connection, closed_runs.c.run_id, [run.run_id for run in runs])
    known = set(connection.scalars(select(closed_runs.c.run_id).where(ids)))
    return [run for run in runs if run.run_id not in known]


def note(
    connection: Connection,
    namespace: str,
    namespace_id: str,
    families: Mapping[ClosedRun, set[str]],
    grace: float,
) -> None:
    """Give a row to each run whose family has sent anything.

    A run's family is the id of its own workflow and those of its descendants.
    """
    senders = operations_of(connection, namespace, set().union(*families.values())).keys()
    place = {"namespace": namespace, "namespace_id": namespace_id}
    if rows := [
        {**run._asdict(), **place, "due_at": run.closed_at + grace}
        for run, family in families.items()
        if family & senders
    ]:
        connection.execute(insert_if_absent(connection, closed_runs), rows)


def scan_progress(connection: Connection, namespace: str, namespace_id: str) -> ScanProgress:
    """Return how far the scan for closed runs has got in this namespace."""
    earliest, reached = (
        integrity.progress_cursor(connection, name) for name in _cursors(namespace, namespace_id)
    )
    if earliest is None:
        # Format 2 had a cursor for each task queue. What its sweepers have judged is left alone.
        theirs = milestones.c.name.startswith(f"closures/{namespace}/", autoescape=True)
        earliest = connection.scalar(select(func.max(milestones.c.at)).where(theirs))
        earliest = max((earliest or 0) - _FORMAT_2_OVERLAP, integrity.upgraded_at(connection))
    return ScanProgress(earliest, reached or earliest, read_clock(connection))


def scanned_span(
    connection: Connection, namespace: str, namespace_id: str
) -> tuple[float, float] | None:
    """Return from when and until when closed runs have been looked for, if they ever have."""
    earliest, reached = (
        integrity.progress_cursor(connection, name) for name in _cursors(namespace, namespace_id)
    )
    return None if earliest is None or reached is None else (earliest, reached)


def advance_scan(
    connection: Connection, namespace: str, namespace_id: str, earliest: float, reached: float
) -> None:
    for name, at in zip(_cursors(namespace, namespace_id), (earliest, reached), strict=True):
        integrity.advance_cursor(connection, name, at)


def _cursors(namespace: str, namespace_id: str) -> list[str]:
    return [f"closed runs {end}/{namespace}/{namespace_id}" for end in ("from", "until")]


def any_due(connection: Connection, namespace: str, namespace_id: str) -> bool:
    due = select(closed_runs.c.run_id).where(closed_runs.c.due_at <= Now())
    ours = due.filter_by(namespace=namespace, namespace_id=namespace_id)
    return connection.scalar(ours.limit(1)) is not None


def take(
    connection: Connection, namespace: str, namespace_id: str, pauses: tuple[float, float]
) -> list[ClosedRun]:
    """Lease a page of due runs. The longer ago a run closed, the later it falls due again."""
    due = select(*closed_runs.c[ClosedRun._fields]).where(closed_runs.c.due_at <= Now())
    ours = due.filter_by(namespace=namespace, namespace_id=namespace_id)
    until = Now() + bounded((Now() - closed_runs.c.closed_at) * 0.25, *pauses)
    rows = lease_due_rows(connection, ours, closed_runs.c.due_at, until=until, limit=RUNS_PER_PAGE)
    return list(map(ClosedRun._make, rows))


def watched_workflows(connection: Connection) -> set[tuple[str, str]]:
    """Return the namespace and id of each workflow whose effects are being judged or reviewed."""
    query = select(closed_runs.c.namespace, *closed_runs.c[ClosedRun._fields])
    found = set()
    for namespace, *row in connection.execute(query.where(closed_runs.c.due_at.is_not(None))):
        run = ClosedRun._make(row)
        found |= {(namespace, id) for id in (run.workflow_id, *run.read_findings().workflows)}
    return found


def keep_findings(connection: Connection, run_id: str, findings: Findings) -> None:
    stored = msgspec.json.encode(findings).decode()
    connection.execute(update(closed_runs).filter_by(run_id=run_id).values(findings=stored))


def finish(connection: Connection, run_id: str) -> None:
    """Stop looking at the run. Its workflow's id goes, because that may identify a customer."""
    nothing = dict.fromkeys(("due_at", "workflow_id", "findings"))
    connection.execute(update(closed_runs).filter_by(run_id=run_id).values(nothing))


def finish_for_erasure(connection: Connection, workflow_ids: Collection[str]) -> None:
    """Stop looking at the runs that name one of these workflows, unless a record still does."""
    watched = select(closed_runs).where(closed_runs.c.due_at.is_not(None))
    for run in connection.execute(watched).all():
        findings = run.findings or ""
        named = [
            id for id in workflow_ids if id == run.workflow_id or as_json([id])[1:-1] in findings
        ]
        if named and not operations_of(connection, run.namespace, named):
            finish(connection, run.run_id)


def any_forgettable(connection: Connection) -> bool:
    return (
        connection.scalar(select(closed_runs.c.run_id).where(_IS_FORGETTABLE).limit(1)) is not None
    )


def forget(connection: Connection) -> None:
    connection.execute(delete(closed_runs).where(_IS_FORGETTABLE))


def reviews_of(connection: Connection, ids: Collection[str]) -> list[Abandoned]:
    """Return the reviews of abandoned effects that point at these operations, open or closed."""
    theirs = among(connection, reviews.c.operation, ids)
    columns = (
        *reviews.c["id", "operation"],
        lifecycle.IS_OPEN,
        *reviews.c["opened_at", "resolution"],
    )
    query = select(*columns).where(theirs, reviews.c.kind == ReviewKind.ABANDONED.value)
    rows = connection.execute(query).all()
    steps = lifecycle.histories(connection, [row.id for row in rows])
    found = []
    for row in rows:
        effects = [id for step in steps[row.id] for id in (step.detail or {}).get("operations", ())]
        found.append(Abandoned._make((*row, effects or None)))
    return found


def open_review(
    connection: Connection, effects: Sequence[Record], policy: Policy, summary: str, run: ClosedRun
) -> None:
    """Open one review of all these effects, which points at the last. `policy` is that one's.

    Nothing is written if that record has changed since it was read. The run is still due, so its
    next look tries again.
    """
    change = rechecks.abandoned(effects[-1], policy, summary)
    if records.write(connection, [change]) == [True]:
        [review] = (each for each in reviews_of(connection, [change.record.id]) if each.is_open)
        ids = [effect.id for effect in effects]
        detail = {"workflow_id": run.workflow_id, "run_id": run.run_id, "operations": ids}
        lifecycle.add_history(connection, review.id, "evidence", detail)
