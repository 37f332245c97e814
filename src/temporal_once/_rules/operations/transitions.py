"""The state table of an operation, and `move_to`, which every change of a record goes through.

The diagram and the table in docs/design.md are generated from `TRANSITIONS`. After you change it,
run `python -m tests.rules.state_table`.
"""

from typing import Any, NamedTuple, TypedDict, Unpack

from msgspec.structs import replace

from temporal_once._rules.operations.record import (
    ACKNOWLEDGED,
    REPORTED,
    WAITING,
    Change,
    Policy,
    Record,
    Serialized,
)
from temporal_once._rules.review_kinds import WAITING_REVIEWS, ReviewKind, ReviewRequest
from temporal_once._rules.states import SETTLED, UNANSWERED, State

OPEN, RUNNING, IN_DOUBT = State.OPEN, State.RUNNING, State.IN_DOUBT
SUCCEEDED, DECLINED, VOIDED = State.SUCCEEDED, State.DECLINED, State.VOIDED
UNDOING, UNDONE = State.UNDOING, State.UNDONE


class Transition(NamedTuple):
    """One way in which an operation's state may change."""

    sources: tuple[State, ...]
    target: State
    event: str  # This is the cause, as the journal names it.
    proof: str  # The rule must have established this before it makes the transition.
    # This state replaces `target` once an undo has closed the record. It is None if a closed record
    # goes to `target` like any other, or cannot make the transition at all.
    if_closed: State | None = None


# fmt: off
TRANSITIONS = (
    # A sender claims the operation, and reports how its body ended.
    Transition((OPEN,), RUNNING, "claimed",
               "The call is neither fenced nor held back by a flag"),
    Transition((IN_DOUBT,), RUNNING, "resent",
               "The last sender has stopped, and the provider still dedupes or `resend_blind` "
               "is declared"),
    Transition((RUNNING,), SUCCEEDED, "succeeded",
               "The body of the lease's holder returned", if_closed=UNDOING),
    Transition((RUNNING,), DECLINED, "declined",
               "The body was refused, and no earlier send is in doubt"),
    Transition((RUNNING,), OPEN, "not_sent",
               "The body sent nothing, and no earlier send is in doubt", if_closed=VOIDED),

    # The outcome becomes unknown. Doubt is the safe state, so it needs no proof.
    Transition((RUNNING,), IN_DOUBT, "unknown",
               "None: the body raised any other error, or was cancelled"),
    Transition((RUNNING,), IN_DOUBT, "declined",
               "None: the body was refused, but an earlier send is in doubt"),
    Transition((RUNNING,), IN_DOUBT, "not_sent",
               "None: the body sent nothing, but an earlier send is in doubt"),
    Transition((RUNNING,), IN_DOUBT, "handed_off",
               "None: the activity completes asynchronously"),
    Transition((RUNNING,), IN_DOUBT, "lease_expired",
               "None: the lease ended with no report from its holder"),
    Transition((OPEN,), IN_DOUBT, "late_unknown",
               "None: a superseded attempt reports an unknown outcome"),
    Transition((OPEN,), IN_DOUBT, "adopted",
               "None: a retry has no record, and was scheduled before the activity was guarded"),
    Transition((OPEN,), IN_DOUBT, "suspected",
               "None: the record of a send may have been lost"),
    Transition((OPEN,), IN_DOUBT, "effect_shown",
               "None: a notification or an audit shows the effect"),

    # The provider, Temporal or a superseded attempt tells the outcome.
    Transition((OPEN, RUNNING, IN_DOUBT), SUCCEEDED, "found_applied",
               "The status query answered `Applied`", if_closed=UNDOING),
    Transition((VOIDED,), UNDOING, "found_applied",
               "An undo found no record of its original, and the status query answered `Applied`"),
    Transition((IN_DOUBT,), OPEN, "found_absent",
               "`NotFound` from a query that began `absent_after` after the last sender stopped. "
               "The record is unchanged since, and no sign of an effect was seen",
               if_closed=VOIDED),
    Transition((IN_DOUBT,), DECLINED, "found_declined",
               "`Declined` from a query that began `absent_after` after the last sender stopped. "
               "The record is unchanged since, and no notification or audit shows the effect"),
    Transition((OPEN, IN_DOUBT), SUCCEEDED, "late_succeeded",
               "The body of a superseded attempt of this generation returned", if_closed=UNDOING),
    Transition((IN_DOUBT,), SUCCEEDED, "completed",
               "Temporal has the result of the async completion", if_closed=UNDOING),
    Transition((IN_DOUBT,), DECLINED, "completed",
               "The async completion of the only send was `Declined`, and no notification or "
               "audit shows the effect"),
    Transition((IN_DOUBT,), SUCCEEDED, "assumed",
               "None: `if_unknown` is declared, the store recorded the send, its sender has "
               "stopped, and nothing can settle it"),

    # A caller gives the operation up, or undoes it.
    Transition((OPEN,), VOIDED, "voided",
               "`execute` ran out of attempts, or a person stopped the call"),
    Transition((OPEN,), VOIDED, "closed_by_undo",
               "Its undo was called"),
    Transition((SUCCEEDED,), UNDOING, "closed_by_undo",
               "Its undo was called, and it has no other undo"),
    Transition((UNDOING,), UNDONE, "undone",
               "The record of its undo is `succeeded`"),

    # A person decides.
    Transition((OPEN, RUNNING, IN_DOUBT, DECLINED, VOIDED), SUCCEEDED, "resolved_applied",
               "A person's decision. From `declined` or `voided`, the review must be of a kind "
               "that questions that state", if_closed=UNDOING),
    Transition((RUNNING, IN_DOUBT), OPEN, "resolved_not_applied",
               "A person's decision, at least `absent_after` after the last sender stopped",
               if_closed=VOIDED),
    Transition((SUCCEEDED, UNDOING), UNDONE, "resolved_undone",
               "A person's decision that the effect was reversed"),
    Transition((OPEN,), VOIDED, "resolved_void",
               "A person's decision that a call which was held back must not be sent"),
    Transition((OPEN, VOIDED), SUCCEEDED, "imported",
               "A person gives the request and the result", if_closed=UNDOING),
    Transition((DECLINED, VOIDED), OPEN, "reopened",
               "A person's decision, or the provider shows that a lost commit held one. No undo "
               "has closed the record. The provider gets a new id"),
    Transition((OPEN, SUCCEEDED, UNDOING, VOIDED), IN_DOUBT, "taken_back",
               'A person takes back "applied", "not applied" or an import. No undo has been sent'),
    Transition((OPEN, SUCCEEDED), VOIDED, "taken_back",
               'A person takes back a reopening, or "applied" on a key that had been closed'),
    Transition((UNDONE,), SUCCEEDED, "taken_back",
               'A person takes back "undone". Its undo has not succeeded', if_closed=UNDOING),
    Transition((UNDONE,), UNDOING, "undo_taken_back",
               'A person takes back "applied" on its undo, or the import of that'),
    Transition((VOIDED,), OPEN, "taken_back",
               'A person takes back "void". Every call of it is held back again'),
    # Erasure rewrites many rows in one SQL statement, so it alone does not call `move`.
    Transition((OPEN,), VOIDED, "erased",
               "A person erases the request, without which it cannot be sent"),
)
# fmt: on


class Edge(NamedTuple):
    """A single allowed change of state, and the event that causes it."""

    source: State
    target: State
    event: str


def edges(transition: Transition) -> list[Edge]:
    """List every change of state that one row of the table allows."""
    sources, target, event, _, if_closed = transition
    found = [Edge(source, target, event) for source in sources]
    if if_closed:  # An undo voids an open record as it closes it, so no closed record is open.
        found += [Edge(source, if_closed, event) for source in sources if source is not OPEN]
    return found


_ALLOWED = frozenset(edge for transition in TRANSITIONS for edge in edges(transition))


class IllegalTransition(RuntimeError):
    """A rule tried to change a state in a way that `TRANSITIONS` does not list. It is a bug."""


# An open record waits for a call, so the sweeper has nothing to do for it either.
_AT_REST = SETTLED | {OPEN}


class RecordFields(TypedDict, total=False):
    """The fields of a `Record` that a rule may set through `move`."""

    namespace: str
    task_queue: str
    workflow_id: str | None
    context: str
    generation: int
    sends: int
    owner: int | None
    doubt: bool
    witnessed: bool
    may_resend: bool
    review: str | None
    undo: str | None
    result: bytes | None
    result_size: int
    checkpoints: bytes | None
    uncollected: str | None
    rechecking_since: float | None
    verified_at: float | None


def move(
    record: Record,
    policy: Policy,
    event: str | None,
    state: State,
    /,
    *,
    detail: dict[str, Any] | None = None,
    stops_in: float | None = None,
    payloads: tuple[Serialized, ...] = (),
    evidence: Serialized | None = None,
    opens: tuple[ReviewRequest, ...] = (),
    **fields: Unpack[RecordFields],
) -> Change:
    """Propose the record's next revision, in `state` and with `fields` set. See `move_to`."""
    after = replace(record, state=state, **fields)
    return move_to(record, after, policy, event, detail, stops_in, payloads, evidence, opens)


def move_to(
    record: Record,
    after: Record,
    policy: Policy,
    event: str | None,
    detail: dict[str, Any] | None,
    stops_in: float | None,
    payloads: tuple[Serialized, ...],
    evidence: Serialized | None = None,
    opens: tuple[ReviewRequest, ...] = (),
) -> Change:
    """Propose `after` as the record's next revision.

    It adds what every change entails: closing the reviews that an outcome answers, waking waiting
    workflows, and scheduling the sweeper. A change that keeps the state, such as a renewed lease,
    needs no row in the table. A claim and an outcome come here directly, since every call makes
    them and `move`'s keywords are slow to pass.

    Raises:
        IllegalTransition: If the state changes, and `TRANSITIONS` does not list that change.
    """
    state = after.state
    after = replace(after, revision=record.revision + 1, updated_at=record.read_at)
    if after.undo and state in (OPEN, SUCCEEDED):
        # An undo has closed the record. If it became `open`, a sender could claim it before the
        # undo's next commit. If it became `succeeded`, a caller could replay its result.
        state = VOIDED if state is OPEN else UNDOING
        after = replace(after, state=state)
    if state is not record.state and (record.state, state, event) not in _ALLOWED:
        raise IllegalTransition(
            f"{record.name} {record.id} cannot go from {record.state} to {state} on {event!r}."
        )
    check_in, purge_in = (None, policy.retention) if state in _AT_REST else (policy.lease, None)
    change = Change(
        after,
        event,
        detail,
        stops_in,
        check_in,
        purge_in,
        payloads,
        evidence,
        opens,
        record.owner,
        0.0 if record.updated_at == record.read_at else record.updated_at,
    )
    is_followed_up = after.uncollected or after.rechecking_since is not None
    if opens or is_followed_up or record.doubt or record.review or record.uncollected:
        return _with_follow_ups(change, record, policy)
    return change


def _with_follow_ups(change: Change, before: Record, policy: Policy) -> Change:
    """Add what a change means for the record's reviews, its waiting workflows and its rechecks."""
    after = change.record
    changes_state = after.state is not before.state
    answered = changes_state and after.state not in UNANSWERED
    closes: tuple[ReviewKind, ...] = ()
    if answered and before.review:
        closes, after = WAITING_REVIEWS, replace(after, review=None)
    elif changes_state and before.review == ACKNOWLEDGED:
        after = replace(after, review=None)
    if after.uncollected and after.state is not SUCCEEDED:
        # The effect is no longer left behind, because an undo is dealing with it.
        after = replace(after, uncollected=None)
    if before.uncollected == REPORTED and not after.uncollected:
        closes += (ReviewKind.UNCOLLECTED,)
    recheck_in = None
    if after.uncollected == WAITING:
        recheck_in = 0.0
    elif after.rechecking_since is not None:
        recheck_in = policy.absent_after or 0.0
    for review in change.opens:
        if review.kind.handling.awaits_outcome:
            after = replace(after, review=review.kind.value)
    wakes = answered and (before.doubt or bool(closes))
    return replace(change, record=after, closes=closes, wakes=wakes, recheck_in=recheck_in)
