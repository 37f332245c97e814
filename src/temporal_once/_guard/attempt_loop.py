"""The one loop that takes an operation from its stored record to an answer.

It serves three purposes. A send runs the activity's body if that is safe. A status request tells a
workflow what became of its call. A sweep settles a record that no caller is looking after, and is
also how an operator's "ask again" runs. Only a send ever performs an effect.

Nothing here reads Temporal's activity context. A loop knows only the `Attempt` or the record that
it is given, so any task can run one, and many can run at once.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from datetime import timedelta
from functools import partial
from typing import Any

from msgspec import Struct
from temporalio.exceptions import ApplicationError

from temporal_once import errors
from temporal_once._guard import outcomes, undo
from temporal_once._guard.admission import Admission
from temporal_once._guard.attempt import TIME_TO_REPORT, Attempt
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.payloads import Replay, Request, Unreadable
from temporal_once._guard.runtime import Runtime
from temporal_once._guard.senders.sender import Sender, Sent
from temporal_once._guard.senders.transactional import transact
from temporal_once._guard.status_queries import after_restore
from temporal_once._guard.status_queries.reconcile import ReconcileResult, Turn, reconcile
from temporal_once._rules.operations import callers, closing, flags, lost_commits, proof, sending
from temporal_once._rules.operations.proof import AnswerKind
from temporal_once._rules.operations.record import Record
from temporal_once._rules.states import APPLIED, REFUSED, UNANSWERED, State
from temporal_once._store.store_interface import reread, update

_MAY_BE_SENT = UNANSWERED | {State.OPEN}


class _Again(Struct):
    """A step's result when the record has changed. The loop restarts from its first step."""

    record: Record


class _Done(Struct):
    """A step's result that ends the loop, which then returns `value`."""

    value: Any


_Step = Record | _Again | _Done  # A step that returns a record passes it on to the next step.


class AttemptLoop(ABC):
    """Fixes the order of the steps. A subclass says what each step does for its purpose."""

    async def _loop(self, record: Record) -> Any:
        while True:
            step = record if self._is_in_order(record) else await self._examine(record)
            if isinstance(step, Record):
                if step.state not in _MAY_BE_SENT:
                    return await self._conclude(step)
                step = await self._act(step)
            if isinstance(step, _Done):
                return step.value
            record = step.record

    def _is_in_order(self, record: Record) -> bool:
        """Whether no step of `_examine` would have anything to do, as in a call without faults."""
        return False

    async def _examine(self, record: Record) -> _Step:
        step = await self._admit(record)
        if isinstance(step, Record) and step.state in UNANSWERED:
            step = await self._ask(step)
        return await self._verify(step) if isinstance(step, Record) else step

    @abstractmethod
    async def _admit(self, record: Record) -> _Step:
        """Check that this attempt may work on the record at all."""

    @abstractmethod
    async def _ask(self, record: Record) -> _Step:
        """Ask the provider about a send whose outcome is unknown."""

    async def _verify(self, record: Record) -> _Step:
        """Make sure that a restore of the database has not left the record out of date."""
        return record

    @abstractmethod
    async def _act(self, record: Record) -> _Again | _Done:
        """Deal with an operation that was not applied, or that is safe to send again."""

    @abstractmethod
    async def _conclude(self, record: Record) -> Any:
        """Deal with an operation that has its outcome. The loop returns what this returns."""


class CallLoop(AttemptLoop):
    """Runs one send or one status request, on behalf of a call.

    The two share every step, so that a check cannot be added to one and forgotten in the other.
    Each place where they differ tests `_is_send`.
    """

    # For an undo's status request: the record of the original, which it has closed to senders.
    _closed_original: Record | None = None
    # For an undo's send: the store's `gap_ended_at` just before the undo closed its original. If
    # that changes, more commits have been lost, and the closing may be among them.
    _known_gap: float | None = None

    def __init__(
        self, runtime: Runtime, admission: Admission, request: Request, attempt: Attempt
    ) -> None:
        self._runtime, self._admission = runtime, admission
        self._request, self._attempt = request, attempt
        self._is_send = not attempt.is_status_request
        step = attempt.step
        self._is_retry = step.may_lack_record if step else attempt.number > 1 or attempt.is_retry
        self._may_send = attempt.may_send
        self._stop_by = math.inf  # When a resend must have stopped, on the event loop's clock.

    # The entry points.

    def send(self) -> Awaitable[Any]:
        """Send if that is safe. Return the body's result, or a `Replay` of the stored one."""
        step = self._attempt.step
        if self._is_retry or self._attempt.given_up.calls or (step and step.must_read):
            return self._read_and_send()
        # A first attempt assumes that there is no record, which saves a read. If there is one, its
        # claim loses, and the loop goes round again with the stored record.
        return self._loop(self._request.blank)

    async def _read_and_send(self) -> Any:
        if self._is_retry:
            return await self._loop(await self._read_for_retry(self._request.blank))
        # Before it claims, a send flags the keys that its workflow gave up on. A replay may not
        # have to flag them, so read first to learn which of the two this attempt is.
        return await self._loop(await reread(self._runtime.store, self._request.blank))

    async def send_undo(self, original: GuardedActivity) -> Any:
        """Like `send`, for an undo. It first settles the original, and finally marks it undone."""
        runtime, request, policy = self._runtime, self._request, original.policy
        record = await self._close_original(original, request.blank)
        if record.state in UNANSWERED:
            record = (await self._await_answer(original, record, may_send=False)).record
        record = await self._admission.admit_undo(request, original, record, self._attempt)
        try:
            result = await self.send()
        except ApplicationError as error:
            if isinstance(error.__cause__, Unreadable):
                summary = "Its undo needs its request, which is lost or cannot be read."
                record = await reread(runtime.store, record)
                await undo.call_a_person(runtime, policy, record, summary)
            if error.non_retryable:
                await undo.follow(runtime, policy, record)
            raise
        # Commits that were lost while the undo ran may have included the closing of the original.
        if runtime.restore_detector.has_gap_since(self._known_gap):
            record = await reread(runtime.store, record)
            record = await undo.close_original(runtime, request, policy, record)
        await undo.follow(runtime, policy, record)
        return result

    async def check(self, record: Record) -> Replay | ReconcileResult:
        """Answer a status request. It does not wait, as its workflow waits between requests."""
        runtime, request, attempt = self._runtime, self._request, self._attempt
        # A transactional send that fails is rolled back, and its count of sends with it.
        has_sends_left = not request.guarded.declaration.transactional and (
            callers.sends_by(record, attempt.call_id) < attempt.max_sends
        )
        self._may_send = attempt.may_send or has_sends_left
        original = request.guarded.original if request.is_readable else None
        if original and (self._may_send or attempt.voids or record.sends):
            self._closed_original = closed = await self._close_original(original, record)
            found = await reconcile(runtime, original, closed, may_send=False)
            if found.must_wait:
                return found
            await self._admission.admit_undo(request, original, found.record, attempt)
        answer: Replay | ReconcileResult = await self._loop(await self._read_for_retry(record))
        return answer

    async def hold(self) -> ReconcileResult:
        """Answer a status request whose call is held back by a review or another operation.

        The operation is given a record if it has none. The workflow can then ask again by the
        operation's id, without copying the request into its history each time.
        """
        request = self._request
        record = await self._read_for_retry(request.blank)
        enter = partial(flags.enter, policy=request.guarded.policy, payloads=(request.serialized,))
        return ReconcileResult(await update(self._runtime.store, record, enter), is_held=True)

    async def _read_for_retry(self, record: Record) -> Record:
        """Read the record for a retry, which cannot take a missing record as "never sent".

        If the call is older than the guard, an earlier attempt may have run unguarded, so the
        operation is put in doubt. Otherwise the record may have been lost in a restore that nobody
        has noticed yet, so the provider is asked once.
        """
        runtime, request = self._runtime, self._request
        policy, record = request.guarded.policy, await reread(runtime.store, record)
        # Compare two ages, each measured on one clock. Otherwise skew between Temporal and the
        # database could hide that the call is older than the guard.
        guarded_for = runtime.loop.time() - runtime.guarded_since[record.name]
        if not record.revision and self._attempt.age > guarded_for:
            payloads = request.payloads_for(record)
            record = await update(
                runtime.store,
                record,
                lambda now: None if now.revision else sending.adopt(now, policy, payloads),
            )
        if record.revision or not (policy.has_query and request.is_readable):
            return record
        return await after_restore.ask_once(runtime, request)

    async def _close_original(self, original: GuardedActivity, own_record: Record) -> Record:
        request, attempt = self._request, self._attempt
        # A key that the workflow gave up on may hold this undo back for a review. Check that first,
        # because once the original is closed, not even a person can open it again.
        if attempt.given_up.calls and own_record.state is State.OPEN:
            await self._admission.follow_given_up(request, attempt)
        self._known_gap = self._runtime.restore_detector.status.gap_ended_at
        return await self._admission.close_original(request, original, attempt)

    # The steps of the loop.

    def _is_in_order(self, record: Record) -> bool:
        return (
            self._is_send
            and self._stop_by == math.inf
            and record.state not in UNANSWERED
            and (not record.revision or self._request.is_stored_in(record))
            and not self._runtime.restore_detector.is_wary()
        )

    async def _admit(self, record: Record) -> _Step:
        request, attempt = self._request, self._attempt
        self._stop_by = math.inf
        if record.revision and not request.is_stored_in(record):
            # An activity's retry gets the same arguments again. A step's are made anew each time.
            is_retry = self._is_retry and not attempt.step
            request = await self._admission.match(request, record, attempt, is_retry=is_retry)
            self._request = request
        if self._is_send:
            return record
        # A status request verifies the record here and not in `_verify`. It may write a fence next,
        # and that must not be based on a record that a restore has left out of date.
        record = await self._admission.verify(request, record, attempt)
        if self._may_send or attempt.voids:
            return record
        # The call has ended, so fence it, which bars its attempts from sending. Otherwise a delayed
        # attempt could send after the workflow has been told "not applied".
        payloads = request.payloads_for(record)
        if fence := callers.fence(record, request.guarded.policy, attempt.call_id, payloads):
            await self._runtime.store.write(fence)
            return _Again(await reread(self._runtime.store, record))
        return record

    async def _ask(self, record: Record) -> _Step:
        request = self._request
        if self._is_send:
            self._require_sends_left(record)
            may_send, step = request.is_readable, self._attempt.step
            if step:
                may_send = step.may_send and callers.may_resend_step(record, step.most_sends)
            found = await self._await_answer(request.guarded, record, may_send=may_send)
            self._stop_by = found.resend_until or math.inf
            return found.record
        found = await reconcile(self._runtime, request.guarded, record, may_send=self._may_send)
        return _Done(found) if found.record.state in UNANSWERED else _Again(found.record)

    async def _verify(self, record: Record) -> _Step:
        if not (self._is_send and self._runtime.restore_detector.is_wary()):
            return record
        verified = await self._admission.verify(self._request, record, self._attempt)
        return record if verified.revision == record.revision else _Again(verified)

    async def _act(self, record: Record) -> _Again | _Done:
        runtime, admission = self._runtime, self._admission
        request, attempt = self._request, self._attempt
        guarded = request.guarded
        if not self._is_send:
            if not self._may_send:
                return await self._give_up(record)
        elif record.revision or not request.is_readable or attempt.step:
            if guarded.policy.retention and record.revision:
                await admission.remember_caller(record, guarded.policy, attempt)
            self._require_permission(record)
        if record.revision:
            await admission.flagging.require_own_key_free(record, guarded.policy, attempt)
        if attempt.given_up.calls:
            await admission.follow_given_up(request, attempt)
        if not self._is_send:
            return _Done(ReconcileResult(record))  # The workflow will send in a new activity.
        if guarded.original and runtime.restore_detector.has_gap_since(self._known_gap):
            await admission.close_original(request, guarded.original, attempt)
        if guarded.declaration.transactional:
            sent = await transact(runtime, request, attempt, record)
        else:
            sent = await Sender(runtime, request, attempt, self._stop_by).send(record)
        if not isinstance(sent, Sent):  # Another writer changed the record before the claim.
            return _Again(sent)
        record = sent.record
        if attempt.max_sends:
            attempt.sends = callers.sends_by(record, attempt.call_id)
        if record.uncollected:
            await outcomes.collect(runtime, guarded, record, attempt)
        if sent.stored and runtime.payloads.has_result(record):
            if runtime.metrics.is_on:
                runtime.metrics.result(record.name, record.result_size)
            return _Done(sent.result)
        return _Done(await self._respond(sent))

    async def _conclude(self, record: Record) -> Replay:
        runtime, attempt, guarded = self._runtime, self._attempt, self._request.guarded
        if guarded.original and self._closed_original:
            await undo.follow(runtime, guarded.original.policy, self._closed_original)
        is_anothers = attempt.origin.workflow_id != record.workflow_id
        # If this caller loses the result too, it is the one that must leave the effect uncollected.
        takes_over = is_anothers and record.uncollected is not None
        is_undoable = guarded.name in runtime.undoable
        if guarded.policy.retention or takes_over or (is_anothers and is_undoable):
            await self._admission.remember_caller(record, guarded.policy, attempt)
        # `collect` records that a caller has now been told of the effect. A send does that before
        # it updates the flags on given-up keys, and a status request does it afterwards.
        if record.uncollected and self._is_send:
            await outcomes.collect(runtime, guarded, record, attempt)
        if attempt.given_up.calls:
            await self._admission.flagging.before_replay(record, guarded.policy, attempt)
        if record.uncollected and not self._is_send:
            await outcomes.collect(runtime, guarded, record, attempt)
        if takes_over and not attempt.step:  # A step's call does this just before its result.
            read = partial(callers.add_reader, policy=guarded.policy, call=attempt.call_id)
            await update(runtime.store, await reread(runtime.store, record), read)
        return await outcomes.replay(runtime, guarded, record)

    # What only a status request does.

    async def _give_up(self, record: Record) -> _Again | _Done:
        """End a call that was not applied and may not send. For `execute`, also void the key."""
        if not self._attempt.voids:
            return _Done(ReconcileResult(record, is_given_up=True))
        store, request = self._runtime.store, self._request
        payloads = request.payloads_for(record)
        void = closing.void(record, request.guarded.policy, "out of attempts", payloads)
        if void and await store.write(void):
            return _Again(void.record)
        return _Again(await reread(store, record))

    # What only a send does.

    def _require_sends_left(self, record: Record) -> None:
        """Raise `OutcomeUnknown` if the call has no sends left, so that its workflow takes over."""
        attempt = self._attempt
        if attempt.max_sends:
            attempt.sends = callers.sends_by(record, attempt.call_id)
            if attempt.sends >= attempt.max_sends:
                raise outcomes.unknown(record)

    def _require_permission(self, record: Record) -> None:
        self._require_sends_left(record)
        if (step := self._attempt.step) and record.state is State.OPEN:
            has_sent = record.revision and callers.was_sent_by(record, self._attempt.call_id, None)
            is_behind = record.revision and flags.is_behind(
                record, self._attempt.call_id, step.begun
            )
            if not step.may_send or is_behind or (has_sent and not step.may_repeat):
                raise errors.NotSent(f"{record.name} {record.id} was not applied.")
            step.may_repeat = True
        if record.revision and callers.is_fenced(record, self._attempt.call_id):
            raise outcomes.not_sent(record, "its call has ended", final=True)
        if not self._request.is_readable:
            # The error is retryable, because a later deploy may mend the types. But a call with
            # `max_sends` has unlimited attempts and could retry for ever, so its error is final.
            because = "today's types cannot read its request"
            raise outcomes.not_sent(record, because, final=bool(self._attempt.max_sends))

    async def _await_answer(
        self, guarded: GuardedActivity, record: Record, *, may_send: bool
    ) -> ReconcileResult:
        """Ask until the outcome is known or a resend is safe, for as long as the timeout allows.

        The wait is inside the attempt. Failing it in order to wait would use up the call's retries.
        """
        runtime, attempt = self._runtime, self._attempt
        clock, stop_at = runtime.loop.time, attempt.deadline - TIME_TO_REPORT
        step, pauses = attempt.step, runtime.pauses()
        found = ReconcileResult(record, answer_kind=step.last_answer if step else None)
        pauses_after_errors = runtime.pauses(first=0.5)
        while True:
            found = await reconcile(
                runtime,
                guarded,
                found.record,
                may_send=may_send,
                timeout=max(stop_at - clock(), TIME_TO_REPORT),
                last_answer=found.answer_kind,
            )
            record = found.record
            if not found.must_wait:
                return found
            if step:
                step.last_answer = found.answer_kind
                step.pause = proof.pause_before_asking(record, guarded.policy)
                step.next_turn_in = proof.next_turn_in(record, guarded.policy)
                if record.id == self._request.blank.id:
                    await self._join_senders(record)
            left, needs_a_person = stop_at - clock(), proof.needs_a_person(record, guarded.policy)
            if step or left <= 0 or needs_a_person or attempt.is_cancelled():
                raise outcomes.unknown(record)
            if runtime.temporal.skips_time and record.state is State.IN_DOUBT:
                # The test server skips no time while an activity runs, so wait between attempts.
                pause = max(proof.pause_before_asking(record, guarded.policy), TIME_TO_REPORT)
                raise outcomes.unknown(record, retry_in=timedelta(seconds=pause))
            pause = next(pauses)
            if found.answer_kind is AnswerKind.ERROR:
                pause = max(pause, next(pauses_after_errors))
            await asyncio.sleep(min(pause, left, proof.next_turn_in(record, guarded.policy)))

    async def _join_senders(self, record: Record) -> None:
        """Count a step that another caller has sent among this call's, since it waits for it.

        A call is settled through the records that name it. If this one ended while it waited, its
        workflow would otherwise hear of a failure, and fall back, although the effect may stand.
        """
        attempt, policy = self._attempt, self._request.guarded.policy
        call = callers.call_of_step(attempt.call_id)
        if not callers.has_sender(record, callers.step_attempts_of(call)):
            await self._admission.remember_caller(record, policy, attempt)
            # Attempts are numbered from one, so no attempt takes this entry for a send of its own.
            join = partial(callers.add_reader, policy=policy, call=callers.step_attempt(call, 0))
            await update(self._runtime.store, record, join)

    async def _respond(self, sent: Sent) -> Replay:
        """Answer a send whose body raised, or whose result is not the one that the record holds."""
        record, error = sent.record, sent.error
        if record.state is State.OPEN and sent.harmless:
            if isinstance(error, errors.NotSent):
                raise error
            raise errors.NotSent(f"{record.name} {record.id} has not been applied.") from error
        if record.state in APPLIED or (record.state in REFUSED and sent.harmless):
            return await outcomes.replay(self._runtime, self._request.guarded, record)
        # This send's refusal says nothing of an earlier send that is in doubt, so it must not end
        # the call. The next attempt asks the provider.
        raise outcomes.unknown(
            record, None if sent.harmless else error, self._attempt.non_retryable_types
        ) from error


class SweepLoop(AttemptLoop):
    """Makes one pass over an unsettled record, with no caller waiting for the outcome.

    It never goes round twice: a write that loses its compare-and-swap is left for the next sweep.
    It skips `_verify`, because it reports no outcome that a caller could act on.
    """

    def __init__(self, runtime: Runtime, guarded: GuardedActivity, turn: Turn) -> None:
        self._runtime, self._guarded, self._policy = runtime, guarded, guarded.policy
        self._turn = turn

    async def sweep(self, record: Record) -> None:
        """`record` must be a fresh snapshot, because the rules take its `read_at` to be now."""
        await self._loop(record)

    async def _admit(self, record: Record) -> _Step:
        if record.state is State.RUNNING and proof.stopped_for(record) < 0:
            # Its sender still holds the lease, and will report the outcome itself.
            overdue = partial(proof.flag_overdue, policy=self._policy)
            await update(self._runtime.store, record, overdue)
            return _Done(None)
        return record

    async def _ask(self, record: Record) -> _Step:
        # A workflow may be between two retries. `may_send` keeps a review from opening while that
        # workflow could still resend inside the provider's dedupe window.
        found = await reconcile(
            self._runtime, self._guarded, record, may_send=True, turn=self._turn
        )
        return _Done(None) if found.record.state in _MAY_BE_SENT else found.record

    async def _act(self, record: Record) -> _Done:
        """Put an open record in doubt if lost commits may hide a send, or else stop sweeping it."""
        restore_detector = self._runtime.restore_detector
        await restore_detector.catch_up()
        if lost_commits.may_have_been_sent(record, restore_detector.status):
            await self._runtime.store.write(lost_commits.suspected(record, self._policy, ()))
        else:
            await self._runtime.store.write(closing.rest(record, self._policy))
        return _Done(None)

    async def _conclude(self, record: Record) -> None:
        if record.state is State.UNDOING:
            await after_restore.find_lost_undo(self._runtime, self._guarded, record)
            await undo.follow(self._runtime, self._policy, record)
