"""The two writes of a call that meets no fault: its first claim, and its success straight after.

Nearly all writes are these, so each has a lean statement. What is the same for all of them is
spelled in the SQL, and their journal entries are two columns of the record instead of two rows.
"""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

from sqlalchemy import (
    ColumnElement,
    CompoundSelect,
    Update,
    cast,
    null,
    select,
    union_all,
    update,
)

from temporal_once._rules.record import Change, Record
from temporal_once._rules.states import State
from temporal_once._store import wire
from temporal_once._store.clock import Now
from temporal_once._store.literals import spelled
from temporal_once._store.statements import changed_values, inserted_values, to_text
from temporal_once._store.tables import journal, operations

_UNTROUBLED = {
    "generation": 1,
    "sends": 1,
    "doubt": False,
    "witnessed": False,
    "may_resend": True,
    "review": None,
    "undo": None,
    "checkpoints": None,
}
_CLAIM = {
    **_UNTROUBLED,
    "event": "claimed",
    "state": State.RUNNING,
    "revision": 1,
    "result": None,
    "result_size": 0,
    "purge_in": None,
}
_SUCCESS = {
    **_UNTROUBLED,
    "event": "succeeded",
    "state": State.SUCCEEDED,
    "revision": 2,
    "detail": None,
    "stops_in": None,
    "check_in": None,
}
# Only the sender that holds the claim writes "succeeded", so these stay as they are.
_KEPT = ("namespace", "task_queue", "workflow_id", "owner")

# What differs from call to call, in the order of the statements' parameters.
CLAIM_COLUMNS = {
    "id": wire.UUID,
    "name": wire.NAME,
    "key": wire.TEXT,
    "namespace": wire.NAME,
    "task_queue": wire.NAME,
    "workflow_id": wire.TEXT,
    "context": wire.TEXT,
    "request": wire.BYTES,
    "request_size": wire.NUMBER,
    "owner": wire.NUMBER,
    "stops_in": wire.DURATION,
    "check_in": wire.DURATION,
    "detail": wire.TEXT,
}
SUCCESS_COLUMNS = {
    "id": wire.UUID,
    "result": wire.BYTES,
    "owner": wire.NUMBER,
    "result_size": wire.NUMBER,
    "purge_in": wire.DURATION,
}


def _getter(fields: Iterable[str]) -> Callable[[Change], tuple[Any, ...]]:
    return attrgetter(*(f"record.{f}" if f in Record.__struct_fields__ else f for f in fields))


def _matcher(constants: Mapping[str, Any]) -> Callable[[Change], bool]:
    in_record = {name: v for name, v in constants.items() if name in Record.__struct_fields__}
    in_change = {name: v for name, v in constants.items() if name not in in_record}
    of_record, of_change = attrgetter(*in_record), attrgetter(*in_change)
    expected = tuple(in_record.values()), tuple(in_change.values())
    return lambda change: (of_record(change.record), of_change(change)) == expected


is_first_claim = _matcher(_CLAIM)
is_prompt_success = _matcher(_SUCCESS)
success_row = _getter(SUCCESS_COLUMNS)
_before_detail = _getter(list(CLAIM_COLUMNS)[:-1])


def claim_row(change: Change) -> tuple[Any, ...]:
    return *_before_detail(change), to_text(change.detail or {})


def _spelled(constants: Mapping[str, Any]) -> dict[str, ColumnElement[Any]]:
    return {name: spelled(value) for name, value in constants.items()}


def claim_values(new: Mapping[str, Any], now: ColumnElement[float]) -> dict[str, Any]:
    return {**inserted_values({**new, **_spelled(_CLAIM)}, now), "first_claim": new["detail"]}


def success(new: Mapping[str, Any], same_record: ColumnElement[bool]) -> Update:
    kept = {name: operations.c[name] for name in _KEPT}
    values = changed_values({**new, **kept, **_spelled(_SUCCESS)}, operations.c, Now())
    changed = {name: value for name, value in values.items() if name not in kept}
    claimed = operations.c.revision == _spelled(_CLAIM)["revision"]
    # After a failover that lost the claim, the record at that revision can be someone else's.
    ours = same_record, claimed, operations.c.owner == new["owner"]
    return update(operations).where(*ours).values(**changed, succeeded_at=Now())


def whole_journal(serial: int) -> CompoundSelect[Any]:
    """An operation's journal rows, and in the same form the entries that its record holds."""

    def held(constants: Mapping[str, Any], at: Any, detail: Any, marker: Any) -> Any:
        values = {
            **_spelled({**constants, "note": 0, "evidence": None}),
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
