"""How an operation is stored: its record's row, its journal entries and its search terms.

Every statement that writes a record is built from these pieces, on every database.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum, auto
from operator import attrgetter
from typing import Any

import msgspec
from sqlalchemy import (
    ColumnElement,
    CompoundSelect,
    Double,
    Text,
    Update,
    case,
    cast,
    func,
    null,
    select,
    union_all,
    update,
)

from temporal_once._rules.operations.record import SAME_MOMENT, Change, Record
from temporal_once._rules.operations.trust import ERASED_KEY
from temporal_once._rules.states import State
from temporal_once._store.db.driver_interface import Columns
from temporal_once._store.db.expressions import Now, sql_literal, types_of
from temporal_once._store.schema.tables import journal, operations

_STATES = {state.value: state for state in State}
_to_json = msgspec.json.Encoder().encode

# These are the conditions of two partial indexes. SQLite uses such an index only if the query has
# the same literals. "Unusual" states are those that a call without faults never enters.
IS_UNSETTLED = operations.c.check_at.is_not(None)
IS_UNUSUAL = operations.c.state.not_in([sql_literal(State.RUNNING), sql_literal(State.SUCCEEDED)])
# Whatever could name a person, such as a caller or a subject, is added only where this holds.
IS_NOT_ERASED = operations.c.key != sql_literal(ERASED_KEY)

# These columns are written when a record is inserted, and an update leaves them alone.
FIXED = ("id", "name", "key", "request", "request_size")
_FROM_THE_CLOCK = ("created_at", "updated_at", "claimed_at", "stops_at", "read_at")
_CHANGING = [name for name in Record.__struct_fields__ if name not in (*FIXED, *_FROM_THE_CLOCK)]
CHANGE_COLUMNS = {
    **types_of(operations, ["id", "created_at", *_CHANGING]),
    "owner_before": operations.c.owner.type,
    **dict.fromkeys(("updated_before", "stops_in", "check_in", "purge_in", "recheck_in"), Double()),
}
ENTRY_COLUMNS = types_of(journal, ("event", "detail", "evidence"))
RECORD_COLUMNS: list[ColumnElement[Any]] = [
    cast(operations.c.id, Text).label("id"),
    *(operations.c[name] for name in Record.__struct_fields__[1:-1]),
    Now().label("read_at"),
]


def getter(names: Iterable[str]) -> Callable[[Change], tuple[Any, ...]]:
    """Return a function that reads these fields from a change's record, or else from the change."""
    paths = (f"record.{name}" if name in Record.__struct_fields__ else name for name in names)
    return attrgetter(*(f"{path}.value" if path == "record.state" else path for path in paths))


change_row = getter(CHANGE_COLUMNS)


def entry_row(change: Change) -> tuple[Any, ...]:
    detail = to_text(change.detail) if change.detail else None
    return change.event, detail, change.evidence.inline if change.evidence else None


def to_text(detail: Mapping[str, Any]) -> str:
    """Encode a journal entry's detail as JSON in ASCII.

    Otherwise a database whose encoding is not UTF-8 could refuse to store an outcome.
    """
    text = _to_json(detail).decode()
    return text if text.isascii() else json.dumps(detail)


def to_record(row: Any) -> Record:
    """Build a record from a row of `RECORD_COLUMNS`."""
    record = Record(*row)
    msgspec.structs.force_setattr(record, "state", _STATES[record.state])
    return record


def in_order(ids: Sequence[str], rows: Iterable[Any]) -> list[Record | None]:
    found = {row[0]: to_record(row) for row in rows}
    return [found.get(id) for id in ids]


def changed_values(new: Columns, old: Any, now: ColumnElement[float]) -> dict[str, Any]:
    is_sent = new["sends"] > sql_literal(0)
    return {
        **{name: new[name] for name in _CHANGING},
        "updated_at": now,
        "claimed_at": case((is_sent, func.coalesce(old["claimed_at"], now))),
        "stops_at": func.coalesce(now + new["stops_in"], old["stops_at"]),
        "check_at": now + new["check_in"],
        "purge_at": now + new["purge_in"],
        "recheck_at": now + new["recheck_in"],
    }


def inserted_values(new: Columns, now: ColumnElement[float]) -> dict[str, Any]:
    changed = changed_values(new, {"claimed_at": null(), "stops_at": null()}, now)
    return {**{name: new[name] for name in FIXED}, "created_at": now, **changed}


def compare_and_swap(new: Columns) -> Update:
    """Return the update that applies a change. Its condition is `Change.follows` in SQL."""
    old, zero = operations.c, sql_literal(0)
    times = (new["created_at"], old.created_at), (new["updated_before"], old.updated_at)
    follows = (
        old.revision == new["revision"] - sql_literal(1),
        old.owner.is_not_distinct_from(new["owner_before"]),
        *(
            (known == zero) | (func.abs(known - stored) < sql_literal(SAME_MOMENT))
            for known, stored in times
        ),
    )
    values = changed_values(new, old, Now())
    return update(operations).where(old.id == new["id"], *follows).values(values)


def journal_values(new: Columns) -> dict[str, Any]:
    entry = {name: new[name] for name in ("revision", "state", *ENTRY_COLUMNS)}
    return {"operation": new["serial"], "note": sql_literal(0), "at": Now(), **entry}


def first_for_each_record(changes: Sequence[Change]) -> list[Change]:
    """Return the first change of each record, since one statement can change a row only once.

    The changes are sorted by id. Otherwise two batches could lock rows in opposite orders, and
    deadlock.
    """
    if len(changes) == 1:
        return [changes[0]]
    first = {change.record.id: change for change in reversed(changes)}
    return [first[id] for id in sorted(first)]


def which_won(changes: Sequence[Change], tried: Iterable[Change], written: set[str]) -> list[bool]:
    """Say for each change whether it was among those `tried`, and its record's id was `written`."""
    winners = {id(change) for change in tried if change.record.id in written}
    return [id(change) in winners for change in changes]


# The fast writes. Nearly all writes are the two of a call that meets no fault: its first claim, and
# the "prompt success" that directly follows it. Each has a lean statement, in which the values
# below are literals. Their journal entries are kept in two columns of the record, `first_claim` and
# `succeeded_at`, which saves two rows of the journal.
_WITHOUT_FAULTS = {
    "generation": 1,
    "sends": 1,
    "doubt": False,
    "witnessed": False,
    "may_resend": True,
    "review": None,
    "undo": None,
    "checkpoints": None,
    "uncollected": None,
    "rechecking_since": None,
    "verified_at": None,
    "recheck_in": None,
}
_CLAIM = {
    **_WITHOUT_FAULTS,
    "event": "claimed",
    "state": State.RUNNING,
    "revision": 1,
    "result": None,
    "result_size": 0,
    "purge_in": None,
}
_SUCCESS = {
    **_WITHOUT_FAULTS,
    "event": "succeeded",
    "state": State.SUCCEEDED,
    "revision": 2,
    "detail": None,
    "stops_in": None,
    "check_in": None,
}
# Only the sender that holds the claim writes a prompt success, so these columns keep the values
# that the claim gave them.
_KEPT = ("context", "namespace", "task_queue", "workflow_id", "owner")

# These values differ from call to call. They are in the order of `claim_row` and `success_row`.
CLAIM_COLUMNS = (*FIXED, *_KEPT, "stops_in", "check_in", "detail")
SUCCESS_COLUMNS = ("id", "result", "owner", "result_size", "purge_in")


class WriteKind(StrEnum):
    """Which statement can write a change without dropping any part of it."""

    FIRST_CLAIM = auto()
    PROMPT_SUCCESS = auto()
    # A plain update changes a record and adds its journal entry, and does nothing more.
    PLAIN_UPDATE = auto()
    GENERAL = auto()


def _matcher(constants: Mapping[str, Any]) -> Callable[[Change], bool]:
    """Return a test of whether a change, with its record, has exactly these values."""
    in_record = {name: v for name, v in constants.items() if name in Record.__struct_fields__}
    in_change = {name: v for name, v in constants.items() if name not in in_record}
    of_record, of_change = attrgetter(*in_record), attrgetter(*in_change)
    expected = tuple(in_record.values()), tuple(in_change.values())
    return lambda change: (of_record(change.record), of_change(change)) == expected


_is_first_claim, _is_prompt_success = _matcher(_CLAIM), _matcher(_SUCCESS)
success_row = getter(SUCCESS_COLUMNS)
_before_detail = getter(CLAIM_COLUMNS[:-1])


def kind_of(change: Change) -> WriteKind:
    """Choose the leanest statement that stores all that the change carries.

    A sender cannot just declare that its change is a first claim or a prompt success. Other rules
    amend records and changes, as after a restore, and a fast statement's literals would overwrite
    what they added. So each literal is compared with the change's own value.
    """
    if change.opens or change.closes or change.wakes or change.evidence or change.adds_request:
        return WriteKind.GENERAL
    for payload in change.payloads:
        if payload.blob:
            return WriteKind.GENERAL
    if change.record.revision == 1:
        return WriteKind.FIRST_CLAIM if _is_first_claim(change) else WriteKind.GENERAL
    return WriteKind.PROMPT_SUCCESS if _is_prompt_success(change) else WriteKind.PLAIN_UPDATE


def claim_row(change: Change) -> tuple[Any, ...]:
    """Return the values of `CLAIM_COLUMNS` for a first claim.

    For a first attempt, the journal's detail is shortened to the run's id. `journal_of` rebuilds
    the rest from the record.
    """
    detail = change.detail or {}
    run_id = detail.get("run_id")
    is_usual = detail == first_attempt(change.record.workflow_id, run_id)
    return (*_before_detail(change), run_id if is_usual and run_id else to_text(detail))


def first_attempt(workflow_id: str | None, run_id: str | None) -> dict[str, Any]:
    """Return the journal's detail for a claim that an activity's first attempt made."""
    return {"workflow_id": workflow_id, "run_id": run_id, "attempt": 1}


def _literals(constants: Mapping[str, Any]) -> dict[str, ColumnElement[Any]]:
    return {name: sql_literal(value) for name, value in constants.items()}


def claim_values(new: Columns, now: ColumnElement[float]) -> dict[str, Any]:
    return {**inserted_values({**new, **_literals(_CLAIM)}, now), "first_claim": new["detail"]}


def success(new: Columns, same_record: ColumnElement[bool]) -> Update:
    """Return the statement that writes a prompt success."""
    kept = {name: operations.c[name] for name in _KEPT}
    values = changed_values({**new, **kept, **_literals(_SUCCESS)}, operations.c, Now())
    changed = {name: value for name, value in values.items() if name not in kept}
    # The owner is compared too. After a failover that lost our claim, the record at revision 1
    # could be another sender's claim.
    ours = operations.c.revision == sql_literal(1), operations.c.owner == new["owner"]
    return update(operations).where(same_record, *ours).values(**changed, succeeded_at=Now())


def whole_journal(serial: int) -> CompoundSelect[Any]:
    """Select an operation's journal rows, with the two entries that its record may hold."""

    def held(constants: Mapping[str, Any], at: Any, detail: Any, marker: Any) -> Any:
        values = {
            **_literals({**constants, "note": 0, "evidence": None}),
            "operation": operations.c.serial,
            "at": at,
            "detail": detail,
        }
        entry = select(*(cast(values[c.name], c.type).label(c.name) for c in journal.c))
        return entry.where(operations.c.serial == serial, marker.is_not(None))

    record = operations.c
    return union_all(
        select(journal).where(journal.c.operation == serial),
        held(_CLAIM, record.created_at, record.first_claim, record.first_claim),
        held(_SUCCESS, record.succeeded_at, null(), record.succeeded_at),
    )
