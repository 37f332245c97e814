"""Asks the provider before acting on a record that a restore may have lost or rolled back.

An operation's id comes from its key, so the provider can be asked even if the record is gone.
"""

import asyncio
import math
from datetime import timedelta
from functools import partial

from msgspec.structs import replace

from temporal_once._guard import outcomes, undo
from temporal_once._guard.attempt import Attempt
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.payloads import Request
from temporal_once._guard.runtime import Runtime
from temporal_once._guard.status_queries.look_up import CANNOT_ASK, LookUp
from temporal_once._guard.status_queries.reconcile import ask
from temporal_once._rules.operations import closing, decisions, lost_commits
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.proof import ABSENT, Answer, AnswerKind
from temporal_once._rules.operations.record import Change, Policy, Record, Serialized
from temporal_once._rules.operations.trust import is_suspect
from temporal_once._rules.states import REFUSED, UNANSWERED, State
from temporal_once._store.store_interface import reread, update

# The most seconds between two queries within one attempt.
_LONGEST_PAUSE = 5.0
# The longest retry delay that an attempt asks Temporal for, as when it waits for a review.
_PAUSE_UNDER_REVIEW = 30.0


async def ask_once(runtime: Runtime, request: Request) -> Record:
    """Ask the provider once for a retry that has no record, although no commits are known lost.

    Only a sign of an effect is stored: `Applied`, `Pending` or `NeedsReview`. After any other
    answer, or an error, the unsaved record is returned and the retry may send.
    """
    guarded, blank = request.guarded, request.blank
    answer = await ask(runtime, guarded, blank, args=request.args)
    payloads = request.payloads_for(blank)
    if answer.kind is AnswerKind.APPLIED and answer.outcome:
        await runtime.store.write(
            lost_commits.found(blank, guarded.policy, answer.outcome, payloads)
        )
    elif answer.kind in (AnswerKind.PENDING, AnswerKind.NEEDS_REVIEW):
        signs = replace(blank, witnessed=True)
        await runtime.store.write(lost_commits.suspected(signs, guarded.policy, payloads))
    else:
        return blank
    return await reread(runtime.store, blank)


async def find_lost_undo(runtime: Runtime, guarded: GuardedActivity, record: Record) -> None:
    """Ask about the undo of an `undoing` operation, if the lost commits may have held all of it.

    Its workflow may have had the undo's result, and would then never call it again.
    """
    status, undos = runtime.restore_detector.status, runtime.activities.values()
    if not (status.gap_is_open and record.undo) or await runtime.store.read(record.undo):
        return
    origin = Origin.of(record)
    request = await runtime.payloads.stored_request(guarded, origin, record)
    look_up = LookUp(runtime, request, Attempt.for_status(origin, (), may_send=False))
    for each in undos if request.is_readable else ():
        if each.original and each.id_of(request.key) == record.undo:
            for candidate in _with_a_reopening(undo.blank_original(request, each)):
                answer = await look_up.ask(each, candidate)
                if answer.kind is AnswerKind.APPLIED and answer.outcome:
                    found = lost_commits.found(candidate, each.policy, answer.outcome, ())
                    await runtime.store.write(found)
                    return


class _Wait(Exception):
    """The record cannot be verified yet. Asking again in `seconds` may help."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Verification:
    """Checks with the provider that lost commits have not left a record out of date.

    The record is the request's own, or with `of_original` that of the operation which it undoes.
    Like `_look`, each method that examines the record returns True if it can be acted on as it is,
    and False if it must be read again.
    """

    def __init__(
        self,
        runtime: Runtime,
        request: Request,
        attempt: Attempt,
        *,
        of_original: bool = False,
    ) -> None:
        self._runtime = runtime
        self._request = request
        self._attempt = attempt
        self._look_up = LookUp(runtime, request, attempt)
        self._of_original = of_original
        self._guarded = (of_original and request.guarded.original) or request.guarded
        self._policy = self._guarded.policy

    async def run(self, record: Record) -> Record:
        """Return a snapshot that is safe to act on, or raise `OutcomeUnknown` if that must wait."""
        runtime, attempt = self._runtime, self._attempt
        while True:
            record = await reread(runtime.store, record)
            try:
                if not await self._is_suspect(record) or await self._look(record):
                    return record
            except _Wait as wait:
                pause = min(wait.seconds, _LONGEST_PAUSE)
                can_wait = not (
                    attempt.is_status_request or record.review or attempt.is_cancelled()
                )
                if not can_wait or pause + 1 > self._look_up.time_left():
                    retry_in = timedelta(seconds=min(wait.seconds, _PAUSE_UNDER_REVIEW))
                    raise outcomes.unknown(record, retry_in=retry_in) from None
                await asyncio.sleep(pause)

    async def _is_suspect(self, record: Record) -> bool:
        """Whether the record must be checked with the provider.

        Checks stop when the review of the lost commits is closed. The exception is an undo that
        finds no original, in a workflow old enough to have sent that original before the loss was
        noticed.
        """
        status = self._runtime.restore_detector.status
        if status.gap_ended_at is None or not is_suspect(record, status.gap_ended_at):
            return False
        self._gap_ended_at = status.gap_ended_at
        is_lost_original = self._of_original and not record.revision
        return status.gap_is_open or (is_lost_original and await self._is_caller_old())

    async def _is_caller_old(self) -> bool:
        """Whether the calling workflow began before the lost commits were noticed."""
        age = await self._look_up.caller_age()
        return age >= self._runtime.restore_detector.now() - self._gap_ended_at

    async def _look(self, record: Record) -> bool:
        """Look for whatever the lost commits could have done to a record in this state."""
        if record.state is State.SUCCEEDED:
            return self._of_original or await self._look_for_undo(record)
        if self._guarded.declaration.transactional:
            # A transactional effect is in the same database, so it was lost with its record.
            return True
        if record.state is State.OPEN:
            return await self._look_for_send(record)
        if record.state in REFUSED and not record.undo and record.request is not None:
            return await self._look_for_reopening(record)
        if record.state in UNANSWERED and not record.undo and self._policy.absent_after is not None:
            return await self._look_past_doubt(record)
        return True

    async def _look_for_send(self, record: Record) -> bool:
        """Look for a lost send of an operation that is `open`, or has no record."""
        policy = self._policy
        payloads: tuple[Serialized, ...] = ()
        if not (record.revision or self._of_original):
            payloads = self._request.payloads_for(record)
        for candidate in _with_a_reopening(record):
            began = self._runtime.restore_detector.now()
            answer = await self._look_up.ask(self._guarded, candidate)
            if answer.kind is AnswerKind.APPLIED and answer.outcome:
                asked = await self._look_up.as_request_of(self._guarded, self._attempt.origin)
                if asked and not record.revision:
                    candidate = replace(asked.blank, generation=candidate.generation)
                    payloads = asked.payloads_for(candidate)
                return await self._write(
                    lost_commits.found(candidate, policy, answer.outcome, payloads)
                )
            is_clear = answer.kind is AnswerKind.NOT_FOUND or (
                answer.kind is AnswerKind.DECLINED
                and (self._of_original or candidate is not record)
            )
            if not (is_clear and self._is_proved(policy, began)):
                break
        else:
            return await self._accept(record)
        # Absence cannot be proved without a status query and `absent_after`. A workflow that began
        # after the loss was noticed may still send, since none of its own sends can have been lost.
        is_unprovable = not policy.has_query or (is_clear and policy.absent_after is None)
        if is_unprovable and not self._of_original and not await self._is_caller_old():
            return await self._accept(record)
        # With no stored request, the status query cannot run once the record is in doubt, and a
        # review opens at once. So first give a failing or pending query time to answer.
        if record.request is None:
            self._wait_out_trouble(answer, policy)
        return await self._write(lost_commits.suspected(record, policy, payloads))

    async def _look_for_reopening(self, record: Record) -> bool:
        """Look for an effect from a lost reopening of a declined or voided operation."""
        reopening, began = (
            decisions.reopened(record, self._policy),
            self._runtime.restore_detector.now(),
        )
        answer = await self._look_up.ask(self._guarded, reopening.record)
        if answer.kind is AnswerKind.APPLIED and answer.outcome:
            # This makes the record `open`, so the next pass finds the effect and stores it.
            return await self._write(reopening)
        return await self._rule_out(record, answer, self._policy, began)

    async def _look_past_doubt(self, record: Record) -> bool:
        """Look for an effect from a lost reopening of an operation that is running or in doubt.

        The lost commits may have declined and reopened it. This must be checked before an undo
        closes the record, because the old generation's refusal would then be final.
        """
        later = _next_generation(record)
        began, answer = (
            self._runtime.restore_detector.now(),
            await self._look_up.ask(self._guarded, later),
        )
        if answer.kind is AnswerKind.APPLIED and answer.outcome:
            return await self._write(lost_commits.found(later, self._policy, answer.outcome, ()))
        if answer.unreadable or (answer.kind in ABSENT and self._is_proved(self._policy, began)):
            return True
        raise _Wait(_LONGEST_PAUSE)

    async def _look_for_undo(self, record: Record) -> bool:
        """Look for a lost undo of a succeeded operation, whose result must then not be replayed."""
        runtime, name = self._runtime, self._guarded.name
        for declared in (await runtime.store.declare([])).values():
            if declared.policy.undoes != name or declared.policy.transactional:
                continue
            guarded = runtime.activities.get(declared.name)
            if not (guarded and self._request.is_readable):
                return await self._rule_out(record, CANNOT_ASK, declared.policy, math.inf)
            blank = undo.blank_original(self._request, guarded)
            for candidate in _with_a_reopening(blank):
                began, answer = (
                    runtime.restore_detector.now(),
                    await self._look_up.ask(guarded, candidate),
                )
                if answer.kind is AnswerKind.APPLIED and answer.outcome:
                    await self._write(
                        lost_commits.found(candidate, guarded.policy, answer.outcome, ())
                    )
                    close = partial(closing.close_for_undo, policy=self._policy, undo=blank.id)
                    record = await update(runtime.store, record, close)
                    await undo.follow(runtime, self._policy, record)
                    return False
                if not (answer.kind in ABSENT and self._is_proved(declared.policy, began)):
                    return await self._rule_out(record, answer, declared.policy, began)
        return await self._accept(record)

    async def _rule_out(self, record: Record, answer: Answer, policy: Policy, began: float) -> bool:
        """Accept the record if the answer proves absence. Otherwise wait, or open a review."""
        if answer.kind in ABSENT and self._is_proved(policy, began):
            return await self._accept(record)
        if not record.review:
            self._wait_out_trouble(answer, policy)
        if change := lost_commits.unverified(record, self._policy):
            return await self._write(change)
        raise _Wait(math.inf)

    def _wait_out_trouble(self, answer: Answer, policy: Policy) -> None:
        """Raise `_Wait` if the query failed or is pending, so that no review opens too early.

        A later answer may settle the matter. This stops once `review_after` has passed since the
        loss was noticed.
        """
        may_pass = answer.kind in (AnswerKind.ERROR, AnswerKind.PENDING) and not answer.unreadable
        if (
            may_pass
            and self._runtime.restore_detector.now() < self._gap_ended_at + policy.review_after
        ):
            raise _Wait(_LONGEST_PAUSE)

    def _is_proved(self, policy: Policy, began: float) -> bool:
        """Whether "not found" is proof, from a query that started at the database time `began`.

        Raises `_Wait` if it is too early, but a later query's answer would be proof.
        """
        wait = lost_commits.proof_in(policy, self._gap_ended_at, began)
        if wait is not None and wait > 0:
            raise _Wait(wait)
        return wait is not None

    async def _accept(self, record: Record) -> bool:
        """Mark a stored record as verified, so that later calls need not ask the provider again."""
        if not record.revision:
            return True
        now = max(record.read_at, self._gap_ended_at)
        return await self._write(lost_commits.verified(record, self._policy, now))

    async def _write(self, change: Change) -> bool:
        await self._runtime.store.write(change)
        return False


def _next_generation(record: Record) -> Record:
    return replace(record, generation=record.generation + 1, checkpoints=None)


def _with_a_reopening(record: Record) -> tuple[Record, Record]:
    """Return the record and its next generation, which are both to be asked about.

    If lost commits declined and reopened the operation, the provider knows its effect by the next
    generation's id.
    """
    return record, _next_generation(record)
