"""What a sender may write: its claim, renewals, checkpoints and how its attempt ended."""

from enum import StrEnum
from typing import Any

from msgspec import Struct, msgpack
from msgspec.structs import replace

from temporal_once._rules.operations import callers
from temporal_once._rules.operations.callers import AsyncCompletion
from temporal_once._rules.operations.effect_ids import Comparison
from temporal_once._rules.operations.evidence import has_evidence
from temporal_once._rules.operations.record import WAITING, Change, Policy, Record, Serialized
from temporal_once._rules.operations.transitions import RecordFields, move, move_to
from temporal_once._rules.review_kinds import ReviewKind, ReviewRequest
from temporal_once._rules.states import REFUSED, State
from temporal_once._rules.text import is_storable
from temporal_once.errors import InvalidRequest, OutcomeUnknown

MAX_CHECKPOINTS = 100
ASSUMED = "assumed"  # This is the journal's event for a doubt that is counted as applied.
# No resend is made in this last share of a provider's dedupe window, so that a request in transit
# still arrives inside the window.
_WINDOW_MARGIN = 0.1


class OutcomeKind(StrEnum):
    """The ways in which an activity's body can end. The values are also the journal's events."""

    SUCCEEDED = "succeeded"
    DECLINED = "declined"
    NOT_SENT = "not_sent"
    UNKNOWN = "unknown"


class Outcome(Struct, frozen=True, gc=False):
    """How a send ended. `payload` is its serialised result or refusal."""

    kind: OutcomeKind
    payload: Serialized | None = None
    detail: dict[str, Any] | None = None
    undeliverable: str | None = None  # If the result cannot reach the caller, this says why.
    # This says how the result compares with one that the record already holds.
    comparison: Comparison = Comparison()
    untold: bool = False  # This is true if no caller is known to be there to receive the result.
    # This is true if the body outlived its lease, or the time that its resend was allowed.
    overran: bool = False
    # For an async completion, these are the attempt and the seconds left until it times out.
    handoff: AsyncCompletion | None = None
    runs_for: float = 0.0
    form: str | None = None  # A status query found the effect under a reference in this form.


def window_left(record: Record, policy: Policy) -> float:
    """Return for how many seconds after the snapshot a request can leave and still be deduped."""
    if policy.dedupes_for is None or record.claimed_at is None:
        return 0
    margin = max(policy.absent_after or 0, policy.dedupes_for * _WINDOW_MARGIN)
    return max(record.claimed_at + policy.dedupes_for - margin - record.read_at, 0)


def claim(
    record: Record,
    policy: Policy,
    token: int,
    caller: Record,
    detail: dict[str, Any],
    payloads: tuple[Serialized, ...],
    call: str = "",
    batch: str = "",
) -> Change:
    """Take the lease on an `open` record, or on one in doubt that may be sent again.

    `token` identifies the lease's holder. `caller` is the call's unsaved record, which supplies the
    namespace, task queue and workflow id. `batch` is the reference of the batch that will send it.
    """
    # Once a reference has been sent, it keeps its form whatever is declared later.
    is_new_reference = not record.sends and bool(policy.reference_form)
    if is_new_reference:
        record = callers.with_form(record, policy.reference_form)
    if batch:
        record = callers.in_batch(record, batch)
    # The earlier request may reach the provider too late to be deduped, so the sweeper will look
    # for a second effect.
    must_recheck = record.doubt and policy.has_query
    after = replace(
        record,
        state=State.RUNNING,
        owner=token,
        sends=record.sends + 1,
        namespace=caller.namespace,
        task_queue=caller.task_queue,
        workflow_id=caller.workflow_id,
        context=callers.count_send(record, call) if record.revision else record.context,
        rechecking_since=record.read_at if must_recheck else record.rechecking_since,
    )
    event = "resent" if record.doubt else "claimed"
    change = move_to(record, after, policy, event, detail, policy.lease, payloads)
    return _noting_reference(change) if is_new_reference else change


def _noting_reference(change: Change) -> Change:
    return replace(change, reference=callers.reference_of(change.record))


def adopt(unsaved: Record, policy: Policy, payloads: tuple[Serialized, ...]) -> Change:
    """Put in doubt a retry whose earlier attempts ran before the activity was guarded.

    Those attempts did not give the provider the operation's id. So the provider would not dedupe a
    resend, and the status query's "not found" proves nothing.
    """
    review = ReviewRequest(
        ReviewKind.ADOPTION,
        "This is a retry of an activity scheduled before it was guarded. An earlier attempt may "
        "have had its effect under another reference.",
    )
    return move(
        unsaved,
        policy,
        "adopted",
        State.IN_DOUBT,
        sends=1,
        doubt=True,
        witnessed=True,
        may_resend=False,
        stops_in=0,
        payloads=payloads,
        opens=(review,),
    )


def holds(record: Record, token: int | None) -> bool:
    """Whether the sender with this token still holds the record's lease."""
    return record.state is State.RUNNING and record.owner == token


def renew(record: Record, policy: Policy, claimed: Record) -> Change | None:
    """Extend the lease of the sender whose claim wrote `claimed`.

    A sender that has lost its lease, such as a thread that cannot be stopped, also renews while the
    record is in doubt. Its request may yet land, so "not found" must not count as proof.
    """
    lingering = record.state is State.IN_DOUBT and record.generation == claimed.generation
    if holds(record, claimed.owner) or lingering:
        return extend_lease(record, policy)
    return None


def extend_lease(record: Record, policy: Policy) -> Change:
    """Start the lease afresh. This is not journalled, but it does raise the revision."""
    return move(record, policy, None, record.state, stops_in=policy.lease)


def checkpoints(record: Record) -> dict[str, bytes]:
    return msgpack.decode(record.checkpoints, type=dict[str, bytes]) if record.checkpoints else {}


def checkpoint(
    record: Record, policy: Policy, claimed: Record, name: str, value: Serialized
) -> Change | None:
    """Store a checkpoint, unless this generation has one of that name. The first write wins.

    This also renews the lease. Otherwise a body that writes checkpoints in quick succession could
    make every renewal lose its compare-and-swap.
    """
    if not holds(record, claimed.owner):
        raise OutcomeUnknown(f"This attempt has lost its lease on {record.name} {record.id}.")
    if not is_storable(name):
        raise InvalidRequest("A checkpoint's name must be valid Unicode with no NUL. Rename it.")
    stored = checkpoints(record)
    if name in stored:
        return None
    if len(stored) >= MAX_CHECKPOINTS:
        raise InvalidRequest(
            f"An operation has at most {MAX_CHECKPOINTS} checkpoints. Split {record.name} into "
            "several operations."
        )
    detail = {"name": name}
    return move(
        record,
        policy,
        "checkpoint",
        record.state,
        checkpoints=msgpack.encode(stored | {name: value.inline}),
        detail=detail,
        stops_in=policy.lease,
        payloads=(value,),
    )


def conclude(
    record: Record,
    policy: Policy,
    event: str,
    outcome: Outcome,
    owner: int | None = None,
    opens: tuple[ReviewRequest, ...] = (),
) -> Change:
    """Store a success or a refusal, whether it came from a sender, a status query or a person."""
    payload = outcome.payload
    if outcome.undeliverable:
        opens += (ReviewRequest(ReviewKind.UNDELIVERABLE, outcome.undeliverable),)
    is_untold = outcome.untold or bool(callers.unheard_by(record))
    if outcome.form is not None:
        record = callers.with_form(record, outcome.form)
    if policy.assumes_applied:
        record = callers.with_assumption(record, event == ASSUMED)
    after = replace(
        record,
        state=State.SUCCEEDED if outcome.kind is OutcomeKind.SUCCEEDED else State.DECLINED,
        owner=owner,
        doubt=False,
        result=payload.inline if payload else None,
        result_size=payload.size if payload else 0,
        uncollected=(record.uncollected or WAITING) if is_untold else None,
    )
    payloads = (payload,) if payload else ()
    change = move_to(record, after, policy, event, outcome.detail, None, payloads, None, opens)
    return _noting_reference(change) if outcome.form else change


def confirm(record: Record, policy: Policy, event: str, outcome: Outcome) -> Change:
    """Replace an assumed result with the real one."""
    known = replace(callers.with_assumption(record, False), rechecking_since=None)
    return conclude(known, policy, event, replace(outcome, untold=bool(record.uncollected)))


def finish(record: Record, policy: Policy, claimed: Record, outcome: Outcome) -> Change | None:
    """Record how the attempt whose claim wrote `claimed` ended, unless that is recorded already."""
    owner, kind = claimed.owner, outcome.kind
    if record.owner != owner:
        return _finish_late(record, policy, claimed, outcome)
    if record.state is not State.RUNNING:
        return None
    opens: tuple[ReviewRequest, ...] = ()
    resent_late = outcome.overran and claimed.doubt and policy.dedupes_for is not None
    if (
        resent_late
        and kind in (OutcomeKind.SUCCEEDED, OutcomeKind.UNKNOWN)
        and not window_left(record, policy)
    ):
        summary = "A resend ran on until the provider may no longer have deduped it."
        opens = (ReviewRequest(ReviewKind.SECOND_EFFECT, summary),)
    # A refusal or `NotSent` shows only that this attempt had no effect. If an earlier send is in
    # doubt, the operation stays in doubt.
    if kind is OutcomeKind.SUCCEEDED or (kind is OutcomeKind.DECLINED and not record.doubt):
        return conclude(record, policy, str(kind), outcome, owner, opens)
    if kind is OutcomeKind.NOT_SENT and not (record.doubt or record.witnessed):
        return move(record, policy, kind.value, State.OPEN, detail=outcome.detail, stops_in=0)
    # After a refusal, a resend would only be refused again, and would restart the wait for proof.
    may_resend = record.may_resend and kind is not OutcomeKind.DECLINED
    context = record.context
    if outcome.handoff:
        context = callers.with_async_completion(record, outcome.handoff)
    return move(
        record,
        policy,
        "handed_off" if outcome.handoff else kind.value,
        State.IN_DOUBT,
        doubt=True,
        may_resend=may_resend,
        context=context,
        detail=outcome.detail,
        stops_in=outcome.runs_for,
        evidence=outcome.payload,
        opens=opens,
    )


def end_async_completion(
    record: Record, policy: Policy, handoff: AsyncCompletion, outcome: Outcome | None
) -> Change | None:
    """Record how an async completion ended, according to Temporal.

    `outcome` is None if it ended with neither a result nor a refusal. The operation then stays in
    doubt, and the sender counts as stopped from now.
    """
    if record.state is not State.IN_DOUBT or callers.Callers.of(record).handoff != handoff:
        return None
    # A refusal settles the operation only if there was no other send, and no evidence of an effect.
    refusal_settles = record.sends == 1 and not has_evidence(record)
    if outcome and (outcome.kind is OutcomeKind.SUCCEEDED or refusal_settles):
        return conclude(record, policy, "completed", outcome)
    context = callers.with_async_completion(record, None)
    return move(record, policy, "handoff_ended", record.state, context=context, stops_in=0)


def _finish_late(record: Record, policy: Policy, claimed: Record, outcome: Outcome) -> Change:
    """Record the report of a superseded attempt, which is one that has lost its lease.

    Its success settles a record of the same generation that is open or in doubt. It never
    overwrites a stored outcome, but is kept in the journal and may open a review.
    """
    event, state = f"late_{outcome.kind}", record.state
    fields: RecordFields = {}
    stops_in: float | None = None
    opens: tuple[ReviewRequest, ...] = ()
    if outcome.kind in (OutcomeKind.SUCCEEDED, OutcomeKind.UNKNOWN):
        succeeded = outcome.kind is OutcomeKind.SUCCEEDED
        is_only_send = (record.generation, record.sends) == (claimed.generation, 1)
        if succeeded and is_only_send and callers.has_assumed_result(record.context):
            return confirm(record, policy, event, outcome)
        opens = _late_reviews(record, policy, claimed, outcome)
        if not succeeded and outcome.overran and policy.has_query:
            # The request may land later still. The sweeper keeps asking the provider, and opens a
            # review of a late effect only if it finds one.
            record = replace(record, rechecking_since=record.read_at)
            opens = tuple(review for review in opens if review.kind is not ReviewKind.LATE_EFFECT)
        if record.generation == claimed.generation:
            if state in (State.OPEN, State.IN_DOUBT):
                if succeeded:
                    return conclude(
                        record, policy, event, replace(outcome, untold=True), claimed.owner, opens
                    )
                state, fields, stops_in = State.IN_DOUBT, {"doubt": True}, 0
            elif state is State.RUNNING:
                fields = {"doubt": True, "witnessed": record.witnessed or succeeded}
    return move(
        record,
        policy,
        event,
        state,
        detail=outcome.detail,
        stops_in=stops_in,
        evidence=outcome.payload,
        opens=opens,
        **fields,
    )


def _late_reviews(
    record: Record, policy: Policy, claimed: Record, outcome: Outcome
) -> tuple[ReviewRequest, ...]:
    """Return the review to open if a superseded attempt may have had a late or a second effect."""
    succeeded = outcome.kind is OutcomeKind.SUCCEEDED
    if not (succeeded or outcome.overran):
        # The body stopped within its lease, and only its report is late. Any proof of absence since
        # then has already waited for this request.
        return ()
    did = "had its effect" if succeeded else "may have had its effect"
    if record.generation != claimed.generation or record.state in REFUSED:
        summary = f"An attempt {did} after the operation was closed as not applied."
        return (ReviewRequest(ReviewKind.LATE_EFFECT, summary),)
    # Normally only later sends count, because earlier ones were cleared before this one began. But
    # if this sender overran its lease, earlier senders may have too, so every other send counts.
    others = record.sends > (1 if outcome.overran else claimed.sends)
    sent_again = others and record.state is not State.OPEN and not window_left(record, policy)
    summary = f"A superseded attempt {did}, and another attempt was sent as well."
    second_effect = ReviewRequest(ReviewKind.SECOND_EFFECT, summary)
    # If the provider gave the same id to two senders, it deduped them. That does not follow if a
    # status query stored the result (`owner` is None): it may have found this sender's own effect,
    # and missed the other's.
    was_deduped = outcome.comparison.shares_id_field and record.owner is not None
    if sent_again and not was_deduped:
        return (second_effect,)
    review = outcome.comparison.review(second_effect) if record.sends > 1 else None
    return (review,) if review else ()
