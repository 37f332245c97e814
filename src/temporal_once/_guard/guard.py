"""The guard's entry point. It turns an attempt's arguments into a request, and starts a loop."""

import asyncio
import random
import sys
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any, NoReturn

from msgspec.structs import replace
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

from temporal_once import errors
from temporal_once._guard import outcomes
from temporal_once._guard.admission import Admission
from temporal_once._guard.attempt import Attempt
from temporal_once._guard.attempt_loop import CallLoop, SweepLoop
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.metrics import Metrics
from temporal_once._guard.payloads import (
    TEMPORAL_PAYLOAD_LIMIT,
    Payloads,
    Replay,
    Request,
)
from temporal_once._guard.restore_detector import RestoreDetector
from temporal_once._guard.runtime import NoServer, Runtime, TemporalServer
from temporal_once._guard.status_queries.reconcile import NO_WAIT, ReconcileResult, Turn, reconcile
from temporal_once._rules.operations import callers
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.record import Record
from temporal_once._rules.states import UNANSWERED
from temporal_once._store.store_interface import Store, reread

DEFAULT_LEASE = timedelta(seconds=30)
_TRACING = "opentelemetry.trace"


class RecordMissing(Exception):
    """A status request came without its call's arguments, and no record holds them.

    The status activity then tells the workflow to ask again with the arguments.
    """


class Guard:
    """Runs the sends, status requests and sweeps of one worker's guarded activities."""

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
        temporal: TemporalServer | None = None,
        restore_detector: RestoreDetector | None = None,
    ) -> None:
        server = temporal or NoServer()
        self._payloads = Payloads(store, converter, max_result_bytes, lambda: server.namespace_id)
        self._metrics = metrics or Metrics()
        # The guard has its own random generator. If it used the global one, user code that seeds
        # that would make lease tokens repeat.
        self.runtime = Runtime(
            store,
            self._payloads,
            self._metrics,
            lease.total_seconds(),
            chance or random.Random(),
            server,
            restore_detector or RestoreDetector(store),
        )
        self._store, self._restore_detector = self.runtime.store, self.runtime.restore_detector
        self._admission = Admission(self.runtime, shares_with)
        self.flagging = self._admission.flagging

    async def declare(self, guarded_activities: Sequence[GuardedActivity]) -> None:
        """Register the activities in the store, and refuse any whose key has changed.

        Call this before `run`, on the event loop that the guard will use.
        """
        for guarded in guarded_activities:
            if guarded.declaration.transactional:
                # This opens no connection. It only raises if the store's engine is async and the
                # activity is sync, or the other way round.
                self._store.transaction(sync=guarded.in_thread, deadline=0, is_cancelled=bool)
        # `store.declare` finds any step of the database's clock since the last worker started, and
        # the restore detector finds any after its own first check. That check must come first, or a
        # step between the two would be missed.
        await self._restore_detector.check_afresh()
        known = await self._store.declare([guarded.definition for guarded in guarded_activities])
        self.runtime.undoable = {definition.policy.undoes for definition in known.values()}
        self.runtime.loop = asyncio.get_running_loop()
        now = self.runtime.loop.time()
        await self._restore_detector.check_afresh()
        for guarded in guarded_activities:
            first = known[guarded.name]
            guarded.require_same_key(first)
            self.runtime.guarded_since[guarded.name] = now - first.guarded_for
            self.runtime.activities[guarded.name] = guarded
            self._require_assumable(guarded)
            for each in filter(None, (guarded, guarded.original)):
                if stored := known.get(each.name):
                    forms = each.policy.following(stored.policy).earlier_forms
                    each.policy = replace(each.policy, earlier_forms=forms)
        self._is_scoped = False
        if (scope := self._restore_detector.status.scope) is not None:
            self._use_scope(scope)

    def _require_assumable(self, guarded: GuardedActivity) -> None:
        """Refuse an `if_unknown` result that no caller could decode."""
        if assumed := guarded.declaration.if_unknown:
            serializer, hint = (
                self._payloads.serializers.at(Origin("")),
                guarded.parameters.result_hint,
            )
            try:
                serializer.decode(serializer.converter.to_payloads([assumed.result])[0], hint)
            except Exception as error:
                raise errors.ConfigurationError(
                    f"The `if_unknown` of {guarded.name} does not fit its return annotation."
                ) from error

    def _use_scope(self, scope: str) -> None:
        self._is_scoped = True
        for guarded in self.runtime.activities.values():
            guarded.scope = scope
            if guarded.original:
                guarded.original.scope = scope

    async def require_scope(self, origin: Origin) -> None:
        """Make sure that the store's scope is known, without which no id can be derived."""
        if not self._is_scoped:
            await self.catch_up(origin)

    async def catch_up(self, origin: Origin) -> None:
        """Make sure that the store's scope is known, and that any restore has been noticed."""
        # A worker sets the scope when it starts, so only a new store in a test lacks one.
        if not self._is_scoped:
            self._use_scope(await self._store.settle_scope(origin.namespace))
        await self._restore_detector.catch_up()

    async def close(self) -> None:
        await self.runtime.close()

    async def run(
        self, guarded: GuardedActivity, attempt: Attempt, request: Request | None = None
    ) -> Any:
        """Run one attempt. Return the body's result, or a `Replay` of the stored one.

        A step passes its `request`, which it builds once for all its tries.
        """
        id = attempt.operation
        try:
            request = request or await self._request_of(guarded, attempt)
            id, loop = request.blank.id, CallLoop(self.runtime, self._admission, request, attempt)
            if guarded.original and request.is_readable:
                result = await loop.send_undo(guarded.original)
            else:
                result = await loop.send()
        except outcomes.Held as held:
            self._fail(guarded, id, held.as_error())
        except BaseException as error:
            self._fail(guarded, id, error)
        if self._metrics.is_on or _TRACING in sys.modules:
            outcome = "succeeded"
            if isinstance(result, Replay):
                outcome = "assumed" if result.is_assumed else "replayed"
            self._report(guarded, id, outcome)
        return result

    def _fail(self, guarded: GuardedActivity, id: str, error: BaseException) -> NoReturn:
        self._report(guarded, id, outcomes.label_of(error))
        outcomes.raise_about(id, error)

    async def check(self, guarded: GuardedActivity, attempt: Attempt) -> Replay | ReconcileResult:
        """Answer a workflow's status request, without waiting for the outcome.

        Returns a `Replay` of the result, raises a definite failure, or else returns where the
        operation stands. If the call may not send again, it is barred from sending, or with
        `attempt.voids` an operation that was not applied is voided.
        """
        await self.catch_up(attempt.origin)
        record = await self._store.read(attempt.operation) if attempt.operation else None
        if record and guarded.original and record.name != guarded.name:
            if record.name == guarded.original.name:
                # This undo is waiting for its original's outcome, so the id that the workflow has
                # given is the original's.
                return await reconcile(self.runtime, guarded.original, record, may_send=False)
            record = None  # Another activity's operation says nothing about this call.
        if record and attempt.args and not callers.was_sent_by(record, attempt.call_id, None):
            record = None  # The record may hold another call's request, so go by the arguments.
        if record and record.request is None and record.state in UNANSWERED:
            # The request was lost in a restore. The status query cannot run without it, so a person
            # must settle the operation.
            return ReconcileResult(record)
        if record is None or record.request is None:
            request = await self._request_asked_about(guarded, attempt)
            record = await reread(self._store, request.blank)
        else:
            request = await self._payloads.stored_request(guarded, attempt.origin, record)
        try:
            found = await CallLoop(self.runtime, self._admission, request, attempt).check(record)
        except outcomes.Held:
            found = await CallLoop(self.runtime, self._admission, request, attempt).hold()
        except ApplicationError as error:
            _describe_span(record.id, outcomes.label_of(error))
            outcomes.raise_about(record.id, error)
        _describe_span(record.id, "succeeded" if isinstance(found, Replay) else found.record.state)
        return found

    async def sweep(self, guarded: GuardedActivity, record: Record, turn: Turn = NO_WAIT) -> None:
        """Look once at an unsettled record, for the sweeper or for an operator who asks again."""
        await SweepLoop(self.runtime, guarded, turn).sweep(record)

    def _report(self, guarded: GuardedActivity, id: str, outcome: str) -> None:
        if self._metrics.is_on:
            self._metrics.call(guarded.name, outcome)
        _describe_span(id, outcome)

    async def _request_of(self, guarded: GuardedActivity, attempt: Attempt) -> Request:
        """Return the request that a send should work with.

        That is normally the one in its arguments. But a deploy may have made them unreadable, or
        changed the id that they give, after an earlier attempt has sent them. The stored request is
        then used, or else one that holds just enough to find the record.
        """
        if not self._is_scoped:
            await self.catch_up(attempt.origin)
        payloads = self._payloads
        try:
            if attempt.is_decoded:
                request = await payloads.request(
                    guarded,
                    attempt.origin,
                    attempt.args,
                    sent=attempt.payloads,
                    call=attempt.call_id,
                )
                if attempt.operation in ("", request.blank.id):
                    return request
        except errors.InvalidRequest:
            if not (attempt.call_id and attempt.number > 1):
                raise
        if attempt.operation and (record := await self._store.read(attempt.operation)):
            return await payloads.stored_request(guarded, attempt.origin, record)
        return await payloads.unreadable_request(
            guarded, attempt.origin, attempt.args, attempt.call_id
        )

    async def _request_asked_about(self, guarded: GuardedActivity, attempt: Attempt) -> Request:
        """Build a status request's `Request` from the raw arguments that its workflow passed."""
        if attempt.operation and not attempt.args:
            raise RecordMissing
        try:
            return await self._payloads.request(
                guarded, attempt.origin, attempt.args, typed=False, call=attempt.call_id
            )
        except errors.InvalidRequest:
            return await self._payloads.unreadable_request(
                guarded, attempt.origin, attempt.args, attempt.call_id
            )


def _describe_span(operation: str, outcome: str) -> None:
    """Add the operation's id and outcome to the current span, if OpenTelemetry is in use."""
    if (trace := sys.modules.get(_TRACING)) and operation:
        span = trace.get_current_span()
        if span.is_recording():
            span.set_attribute("temporal_once.operation_id", operation)
            span.set_attribute("temporal_once.outcome", outcome)
