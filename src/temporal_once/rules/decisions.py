"""What a person may decide about an operation. A decision binds to the revision that they saw."""

import math

from msgspec.structs import replace

from temporal_once.errors import DecisionRefused
from temporal_once.rules.keys import generation_id
from temporal_once.rules.proof import release, stopped_for
from temporal_once.rules.record import (
    REFUSED,
    UNANSWERED,
    WAITING_REVIEWS,
    Change,
    Policy,
    Record,
    ReviewKind,
    Signature,
    State,
    move,
)
from temporal_once.rules.sending import Ending, conclude

MAX_SIGNATURE_CHARACTERS = 2_000


def sign(by: str, reason: str) -> Signature:
    if not by.strip() or not reason.strip():
        raise DecisionRefused("A decision needs the name of who made it, and a reason.")
    if len(by + reason) > MAX_SIGNATURE_CHARACTERS or "\0" in by + reason:
        raise DecisionRefused(
            f"A name and reason must be text of at most {MAX_SIGNATURE_CHARACTERS} characters."
        )
    return Signature(by.strip(), reason.strip())


def signed(change: Change, signature: Signature) -> Change:
    detail = {**(change.detail or {}), "by": signature.by, "reason": signature.reason}
    return replace(change, detail=detail, signature=signature, wakes=True)


def stale(record: Record) -> DecisionRefused:
    return DecisionRefused(
        f"{record.name} {record.id} has changed since you looked at it. Look again, then decide."
    )


def applied(record: Record, policy: Policy, kind: ReviewKind, ending: Ending) -> Change:
    """The effect happened, with this result. For a review of a stuck undo: the undo happened."""
    if record.state is State.UNDOING and kind in WAITING_REVIEWS:
        return move(record, policy, "resolved_undone", State.UNDONE)
    replaces_result = kind is ReviewKind.UNDELIVERABLE and record.state is State.SUCCEEDED
    corrects_refusal = kind is ReviewKind.LATE_EFFECT and record.state in REFUSED
    if not (record.state in (State.OPEN, *UNANSWERED) or replaces_result or corrects_refusal):
        raise _only_acknowledge(record)
    if ending.undeliverable:
        raise DecisionRefused(f"{ending.undeliverable} Give another result.")
    change = conclude(record, policy, "resolved_applied", ending)
    return replace(change, closes=(*change.closes, kind))


def not_applied(record: Record, policy: Policy, kind: ReviewKind) -> Change:
    """Nothing happened, so the operation may be sent again."""
    if record.state not in UNANSWERED:
        raise _only_acknowledge(record)
    wait = (policy.absent_after or 0) - stopped_for(record)
    if wait > 0:
        raise DecisionRefused(
            f"A request for {record.name} {record.id} may still be on its way to the provider. "
            f"Check the provider again in {math.ceil(wait)} s, then decide."
        )
    change = release(record, policy, "resolved_not_applied")
    return replace(change, closes=(*change.closes, kind))


def acknowledged(record: Record, policy: Policy, kind: ReviewKind) -> Change:
    """A person has seen the review and dealt with it outside the store."""
    if record.state in UNANSWERED and kind in WAITING_REVIEWS:
        raise DecisionRefused(
            f"{record.name} {record.id} is {record.state}, and would wait unseen without this "
            "review. Resolve it as applied or as not applied."
        )
    change = move(record, policy, "acknowledged", record.state, detail={"kind": kind.value})
    return replace(change, closes=(kind,))


def reopened(record: Record, policy: Policy) -> Change:
    """Start a new generation, with a new id, of an operation that was refused or voided."""
    if record.undo:
        raise DecisionRefused(f"An undo has closed {record.name} {record.id}. Use a new key.")
    if record.state not in REFUSED:
        raise DecisionRefused(
            f"{record.name} {record.id} is {record.state}. Only a declined or voided operation "
            "can be reopened."
        )
    generation = record.generation + 1
    fields = {
        "generation": generation,
        "sends": 0,
        "owner": None,
        "witnessed": False,
        "may_resend": True,
        "result": None,
        "result_size": 0,
        "checkpoints": None,
    }
    detail = {"generation": generation, "id": generation_id(record.id, generation)}
    return move(record, policy, "reopened", State.OPEN, fields, detail=detail)


def _only_acknowledge(record: Record) -> DecisionRefused:
    return DecisionRefused(
        f"{record.name} {record.id} is {record.state}, which this decision would not change. "
        "Put things right at the provider, then acknowledge the review."
    )
