"""The guard: decides, for each attempt, whether to send, wait or replay."""

import asyncio
import math
import random
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

from temporal_once import errors
from temporal_once._guard import gaps, outcomes, undo
from temporal_once._guard.activity import GuardedActivity
from temporal_once._guard.call import Call, Inquiry, Replay, Request
from temporal_once._guard.metrics import Metrics, describe_span
from temporal_once._guard.payloads import TEMPORAL_PAYLOAD_LIMIT, Payloads
from temporal_once._guard.reconcile import Standing, reconcile
from temporal_once._guard.runtime import Runtime
from temporal_once._guard.sender import Sender, Sent
from temporal_once._guard.transactional import transact
from temporal_once._rules import callers, closing, proof, rechecks, sending
from temporal_once._rules.proof import AnswerKind
from temporal_once._rules.record import Record
from temporal_once._rules.states import APPLIED, REFUSED, UNANSWERED, State
from temporal_once._rules.trust import ERASED_KEY
from temporal_once._store.protocol import Store, reread, update
from temporal_once._store.serialization import Origin

DEFAULT_LEASE = timedelta(seconds=30)
# An attempt that stops waiting this much early can still tell Temporal why.
_TIME_TO_REPORT = 0.25
# After this many repeats in a row, as when a batch is run again, the next call is likely one too.
REPEATS_TO_READ_FIRST = 16
_MAY_BE_SENT = UNANSWERED | {State.OPEN}


class RecordMissing(Exception):
    """An inquiry came without its arguments, and there is no record to take them from."""


class Guard:
    def __init__(
        self,
        store: Store,
        converter: DataConverter,
        *,
        lease: timedelta = DEFAULT_LEASE,
        shares_with: Collection[str] = (),
        max_result_bytes: int = TEMPORAL_PAYLOAD_LIMIT,
        metrics: Metrics | None = None,
        chance: random.Random | None = None,
    ) -> None:
        self._store = store
        self._payloads = Payloads(store, converter, max_result_bytes)
        self._metrics = metrics or Metrics()
        # A generator of its own: user code that seeds the global one would repeat lease tokens.
        self.runtime = Runtime(
            store, self._payloads, self._metrics, lease.total_seconds(), chance or random.Random()
        )
        self._monitor = self.runtime.monitor
        self._shares_with = frozenset(shares_with)
        self._guarded_since: dict[str, float] = {}
        self._repeats_in_a_row = 0

    async def declare(self, guarded_activities: Sequence[GuardedActivity]) -> None:
        """Check the operations against the store's memory of them. Call it before `run`."""
        for guarded in guarded_activities:
            if guarded.declaration.transactional:
                # Connects to nothing, but refuses a store that could not serve the activity.
                self._store.transaction(sync=guarded.in_thread, deadline=0, is_cancelled=bool)
        known = await self._store.declare([guarded.definition for guarded in guarded_activities])
        self.runtime.loop = asyncio.get_running_loop()
        now = self.runtime.loop.time()
        await self._monitor.check()
        for guarded in guarded_activities:
            first = known[guarded.name]
            guarded.require_same_key(first)
            self._guarded_since[guarded.name] = now - first.guarded_for
            self.runtime.activities[guarded.name] = guarded
        self._is_scoped = False
        if (scope := self._monitor.status.scope) is not None:
            self._use_scope(scope)

    def _use_scope(self, scope: str) -> None:
        self._is_scoped = True
        for guarded in self.runtime.activities.values():
            guarded.scope = scope
            if guarded.original:
                guarded.original.scope = scope

    async def catch_up(self, origin: Origin) -> None:
        if not self._is_scoped:  # a worker's store has one. This is a new store in a test.
            self._use_scope(await self._store.settle_scope(origin.namespace))
        await self._monitor.catch_up()

    async def close(self) -> None:
        await self.runtime.close()

    async def run(self, guarded: GuardedActivity, call: Call) -> Any:
        """Run one attempt. Returns what the body returned, or a `Replay` of the stored result."""
        id = call.operation
        try:
            if not self._is_scoped:
                await self.catch_up(call.origin)
            request = await self._request_of(guarded, call)
            id = request.blank.id
            if guarded.original and request.is_readable:
                result = await self._run_undo(request, guarded.original, call)
            else:
                result = await self._run(request, call)
        except BaseException as error:
            self._report(guarded, id, outcomes.label_of(error))
            _name_operation(error, id)
            raise
        self._report(guarded, id, "replayed" if type(result) is Replay else "succeeded")
        return result

    def _report(self, guarded: GuardedActivity, id: str, outcome: str) -> None:
        self._metrics.call(guarded.name, outcome)
        describe_span(id, outcome)

    async def _request_of(self, guarded: GuardedActivity, call: Call) -> Request:
        payloads = self._payloads
        try:
            if call.is_decoded:
                request = await payloads.request(
                    guarded, call.origin, call.args, sent=call.payloads, call=call.id
                )
                if call.operation in ("", request.blank.id):
                    return request
        except errors.InvalidRequest:
            if not (call.id and call.attempt > 1):
                raise
        if call.operation and (record := await self._store.read(call.operation)):
            return await payloads.stored_request(guarded, call.origin, record)
        return await payloads.unreadable_request(guarded, call.origin, call.args, call.id)

    async def _run(self, request: Request, call: Call) -> Any:
        guarded = request.guarded
        record = request.blank  # a first call bets that there is no record, and so needs no read
        is_retry = call.attempt > 1 or call.is_retry
        if is_retry:
            record = await self._read_for_retry(request, record, call)
        elif self._repeats_in_a_row >= REPEATS_TO_READ_FIRST:
            record = await self._store.read(record.id) or record
            if not record.revision:
                self._repeats_in_a_row = 0
        while True:
            stop_by = math.inf
            if record.revision and not _is_identical(request, record):
                request = await self._match(request, record, call, is_retry=is_retry)
            if record.state in UNANSWERED:
                self._require_sends_left(record, call)
                standing = await self._await_answer(
                    guarded, record, call, may_send=request.is_readable
                )
                record, stop_by = standing.record, standing.resend_until or math.inf
            if self._monitor.is_wary():
                verified = await self._verify(request, record, call)
                if verified.revision != record.revision:
                    record = verified
                    continue
            if guarded.policy.retention and record.revision:
                await self._remember_caller(record, call)
            if record.state not in _MAY_BE_SENT:
                self._repeats_in_a_row += 1
                if record.uncollected:
                    await self._collect(guarded, record, call)
                return await self._replay(guarded, record)
            if record.revision or not request.is_readable:
                self._require_permission(request, record, call)
            if guarded.declaration.transactional:
                sent = await transact(self.runtime, request, call, record)
            else:
                sent = await Sender(self.runtime, request, call, stop_by).send(record)
            if isinstance(sent, Sent):
                self._repeats_in_a_row = 0
                record = sent.record
                if call.max_sends:
                    call.sends = callers.sends_by(record, call.id)
                if record.uncollected:
                    await self._collect(guarded, record, call)
                if sent.stored and self._has_result(record):
                    self._metrics.result(record.name, record.result_size)
                    return sent.result
                return await self._respond(guarded, call, sent)
            record = sent

    async def _verify(self, request: Request, record: Record, call: Call | Inquiry) -> Record:
        await self._monitor.catch_up()
        if not self._monitor.status.gap_is_open or record.state in UNANSWERED:
            return record
        return await gaps.Verification(self.runtime, request, call).run(record)

    async def _remember_caller(self, record: Record, call: Call | Inquiry) -> None:
        caller = call.origin.caller()
        if caller != Origin.of(record).caller():
            await self._store.add_caller(record, caller)

    async def _collect(
        self, guarded: GuardedActivity, record: Record, call: Call | Inquiry
    ) -> None:
        """The caller is about to be told of the effect, unless Temporal has given up on it."""
        if isinstance(call, Inquiry) or not (
            call.is_cancelled() or self.runtime.loop.time() >= call.deadline
        ):
            await update(self._store, record, lambda r: rechecks.collected(r, guarded.policy))

    def _require_sends_left(self, record: Record, call: Call) -> None:
        if call.max_sends:
            call.sends = callers.sends_by(record, call.id)
            if call.sends >= call.max_sends:
                raise outcomes.unknown(record)

    def _require_permission(self, request: Request, record: Record, call: Call) -> None:
        self._require_sends_left(record, call)
        if callers.is_fenced(record, call.id):
            raise outcomes.not_sent(record, "its call has ended", final=True)
        if not request.is_readable:
            # A deploy may mend this, and Temporal's own count of attempts limits the wait for it.
            because = "today's types cannot read its request"
            raise outcomes.not_sent(record, because, final=bool(call.max_sends))

    async def _run_undo(self, request: Request, original: GuardedActivity, call: Call) -> Any:
        record = await self._close_original(request, original, call)
        if record.state in UNANSWERED:
            record = (await self._await_answer(original, record, call, may_send=False)).record
        await self._admit_undo(request, original, record)
        try:
            result = await self._run(request, call)
        except ApplicationError as error:
            if error.non_retryable:
                await undo.follow(self.runtime, original.policy, record)
            raise
        if self._monitor.status.gap_ended_at is not None:  # the gap may have taken the closing
            record = await reread(self._store, record)
            record = await undo.close_original(self.runtime, request, original.policy, record)
        await undo.follow(self.runtime, original.policy, record)
        return result

    async def check(self, guarded: GuardedActivity, call: Inquiry) -> Replay | Standing:
        """Ask once, for a caller that waits between asks itself.

        Returns the result, raises a definite failure, or says where things stand. A call that may
        not send is fenced, or else voids an operation that was not applied.
        """
        await self.catch_up(call.origin)
        record = await self._store.read(call.operation) if call.operation else None
        if record and guarded.original and record.name != guarded.name:
            return await reconcile(self.runtime, guarded.original, record, may_send=False)
        if record and call.args and not callers.was_sent_by(record, call.id, None):
            record = None  # it may be another request's
        if record and record.request is None and record.state in UNANSWERED:
            return Standing(record)  # its request was lost in a gap, and a person must settle it
        if record is None or record.request is None:
            request = await self._request_asked_about(guarded, call)
            record = await reread(self._store, request.blank)
        else:
            request = await self._payloads.stored_request(guarded, call.origin, record)
        try:
            found = await self._check(request, record, call)
        except ApplicationError as error:
            describe_span(record.id, outcomes.label_of(error))
            _name_operation(error, record.id)
            raise
        describe_span(record.id, "succeeded" if isinstance(found, Replay) else found.record.state)
        return found

    async def _request_asked_about(self, guarded: GuardedActivity, call: Inquiry) -> Request:
        if call.args is None:
            raise RecordMissing
        try:
            return await self._payloads.request(
                guarded, call.origin, call.args, typed=False, call=call.id
            )
        except errors.InvalidRequest:
            return await self._payloads.unreadable_request(guarded, call.origin, call.args, call.id)

    async def _check(self, request: Request, record: Record, call: Inquiry) -> Replay | Standing:
        guarded, policy = request.guarded, request.guarded.policy
        # A transactional send that fails is rolled back, and its count with it.
        has_sends_left = not guarded.declaration.transactional and (
            callers.sends_by(record, call.id) < call.max_sends
        )
        may_send = call.may_send or has_sends_left
        original, undone = guarded.original if request.is_readable else None, None
        if original and (may_send or call.voids or record.sends):
            undone = await self._close_original(request, original, call)
            standing = await reconcile(self.runtime, original, undone, may_send=False)
            if standing.must_wait:
                return standing
            await self._admit_undo(request, original, standing.record)
        record = await self._read_for_retry(request, record, call)
        while True:
            if record.revision and not _is_identical(request, record):
                request = await self._match(request, record, call, is_retry=True)
            record = await self._verify(request, record, call)
            payloads = request.payloads_for(record)
            if not (may_send or call.voids) and (
                fence := callers.fence(record, policy, call.id, payloads=payloads)
            ):
                await self._store.write(fence)
                record = await reread(self._store, record)
                continue
            if record.state in UNANSWERED:
                standing = await reconcile(self.runtime, guarded, record, may_send=may_send)
                record = standing.record
                if record.state in UNANSWERED:
                    return standing
                continue
            if record.state is not State.OPEN:
                break
            if may_send or not call.voids:
                return Standing(record, is_given_up=not may_send)
            void = closing.void(record, policy, "out of attempts", payloads)
            record = (
                void.record
                if void and await self._store.write(void)
                else await reread(self._store, record)
            )
        if original and undone:
            await undo.follow(self.runtime, original.policy, undone)
        if policy.retention:
            await self._remember_caller(record, call)
        await self._collect(guarded, record, call)
        return await self._replay(guarded, record)

    async def _close_original(
        self, request: Request, original: GuardedActivity, call: Call | Inquiry
    ) -> Record:
        record = await reread(self._store, undo.blank_original(request, original))
        self._require_scope(request, record)
        await self._monitor.catch_up()
        if self._monitor.status.gap_ended_at is not None:
            verification = gaps.Verification(self.runtime, request, call, of_original=True)
            record = await verification.run(record)
        record = await undo.close_original(self.runtime, request, original.policy, record)
        if original.policy.retention:
            await self._remember_caller(record, call)
        return record

    async def _admit_undo(
        self, request: Request, original: GuardedActivity, record: Record
    ) -> None:
        undo.require_effect(record)
        if record.state is State.UNDONE:
            own = await self._store.read(request.blank.id)
            if own is None or own.state is not State.SUCCEEDED:  # purged, or done by a person
                raise errors.Undone(f"{record.name} {record.id} has been undone already.")
        if record.key == ERASED_KEY:
            await undo.refuse_erased(self.runtime, original.policy, record)
        request.original = await self._payloads.original(original, record)

    async def _read_for_retry(
        self, request: Request, record: Record, call: Call | Inquiry
    ) -> Record:
        record = await self._adopt(request, await reread(self._store, record), call.age)
        if record.revision or not (request.guarded.policy.has_query and request.is_readable):
            return record
        return await gaps.ask_once(self.runtime, request)

    async def _adopt(self, request: Request, record: Record, age: float) -> Record:
        # Two ages, each on one clock, so that skew between Temporal and the database cannot matter.
        guarded_for = self.runtime.loop.time() - self._guarded_since[record.name]
        if record.revision or age <= guarded_for:
            return record
        policy, payloads = request.guarded.policy, request.payloads_for(record)
        return await update(
            self._store,
            record,
            lambda r: None if r.revision else sending.adopt(r, policy, payloads),
        )

    async def _match(
        self, request: Request, record: Record, call: Call | Inquiry, *, is_retry: bool
    ) -> Request:
        """The request to go on with. A call is never in conflict with its own earlier send."""
        try:
            self._require_scope(request, record)
            await self._payloads.require_same_meaning(request, record)
        except (errors.OperationConflict, errors.RequestMismatch):
            if not (is_retry and callers.was_sent_by(record, call.id, call.origin.workflow_id)):
                raise
            stored = await self._payloads.stored_request(request.guarded, call.origin, record)
            stored.original = request.original
            return stored
        return request

    def _require_scope(self, request: Request, record: Record) -> None:
        if (
            record.namespace != request.blank.namespace
            and record.namespace not in self._shares_with
        ):
            raise errors.OperationConflict(
                f"{record.name} {record.id} is {record.state} in the Temporal namespace "
                f"{record.namespace!r}. If that is the same business operation, pass "
                f"shares_with=[{record.namespace!r}] to OncePlugin; if not, use another database."
            )

    async def _await_answer(
        self, guarded: GuardedActivity, record: Record, call: Call, *, may_send: bool
    ) -> Standing:
        """Wait inside the attempt: failing it to wait would use up the caller's attempts."""
        clock = self.runtime.loop.time
        standing, pauses = Standing(record), self.runtime.pauses()
        pauses_after_errors = self.runtime.pauses(first=0.5)
        while True:
            standing = await reconcile(
                self.runtime,
                guarded,
                standing.record,
                may_send=may_send,
                timeout=max(call.deadline - _TIME_TO_REPORT - clock(), _TIME_TO_REPORT),
                last_answer=standing.answer_kind,
            )
            record = standing.record
            if not standing.must_wait:
                return standing
            left = call.deadline - _TIME_TO_REPORT - clock()
            needs_a_person = record.state is State.IN_DOUBT and not guarded.policy.has_query
            if left <= 0 or needs_a_person or call.is_cancelled():
                raise outcomes.unknown(record)
            if self.runtime.add_skipped_time and record.state is State.IN_DOUBT:
                # The test server skips no time while an activity runs.
                pause = max(proof.pause_before_asking(record, guarded.policy), _TIME_TO_REPORT)
                raise outcomes.unknown(record, retry_in=timedelta(seconds=pause))
            pause = next(pauses)
            if standing.answer_kind is AnswerKind.ERROR:
                pause = max(pause, next(pauses_after_errors))
            await asyncio.sleep(min(pause, left, proof.next_turn_in(record, guarded.policy)))

    async def _respond(self, guarded: GuardedActivity, call: Call, sent: Sent) -> Any:
        """For an attempt whose own result is not the one stored."""
        record, error = sent.record, sent.error
        if record.state is State.OPEN and sent.harmless:
            if isinstance(error, errors.NotSent):
                raise error
            raise errors.NotSent(f"{record.name} {record.id} has not been applied.") from error
        if record.state in APPLIED or (record.state in REFUSED and sent.harmless):
            return await self._replay(guarded, record)
        # A refusal that met an earlier doubt ends nothing: the next attempt has to ask.
        raise outcomes.unknown(
            record, None if sent.harmless else error, call.non_retryable_types
        ) from error

    def _has_result(self, record: Record) -> bool:
        """One that stands, and that Temporal can deliver."""
        return (
            record.state is State.SUCCEEDED
            and record.result is not None
            and record.result_size <= self._payloads.max_result_bytes
        )

    async def _replay(self, guarded: GuardedActivity, record: Record) -> Replay:
        if self._has_result(record):
            return await self._payloads.stored_result(guarded, record)
        if record.state is State.DECLINED and record.key != ERASED_KEY:
            raise await self._payloads.stored_refusal(guarded, record)
        raise outcomes.closed(record)


def _is_identical(request: Request, record: Record) -> bool:
    return record.request == request.blank.request and record.namespace == request.blank.namespace


def _name_operation(error: BaseException, id: str) -> None:
    if isinstance(error, errors.CallError) and not isinstance(error, errors.NothingToUndo):
        error.operation = id
