"""Prepares a guarded activity's attempt, before the user's own interceptors see it."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
)

from temporal_once._store.serialization import Origin, Serializer, Serializers
from temporal_once.errors import InvalidRequest
from temporal_once.workflow.protocol import Terms, pack, unpack

_UNREAD = "temporal_once.unread_attempts"
_NO_TERMS = Terms()


class Received(NamedTuple):
    """What the workflow sent."""

    terms: Terms = _NO_TERMS
    payloads: Sequence[Payload] | None = None
    is_decoded: bool = True


received: ContextVar[Received] = ContextVar("temporal_once.received", default=Received())  # noqa: B039


class AttemptInterceptor(Interceptor):
    """Decodes the arguments and keeps their payloads, and carries on from a call's last send."""

    def __init__(self, hints: Mapping[str, list[type] | None], serializers: Serializers) -> None:
        """`hints` has the argument types of each guarded activity."""
        self.hints = hints
        self.serializers = serializers

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Inbound(next, self) if activity.info().activity_type in self.hints else next


class _Inbound(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, owner: AttemptInterceptor) -> None:
        self.next = next
        self._owner = owner

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._outbound = _Outbound(outbound)
        self.next.init(self._outbound)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        terms = Terms.within(input.headers) or _NO_TERMS
        info = self._outbound.info()
        # Heartbeat details are all that one attempt can tell the next without the store.
        is_unread = not terms.attempts and info.attempt == 1
        if info.heartbeat_details or terms.attempts:
            is_unread |= info.heartbeat_details == [{_UNREAD: info.attempt - 1}]
            self._outbound.resumed = await self._resumed(info, terms)
        hints, payloads = self._owner.hints[info.activity_type], None
        if hints and len(hints) == len(input.args):
            payloads = [argument.payload for argument in input.args]
            try:
                input.args = activity.payload_converter().from_payloads(payloads, hints)
            except Exception as error:
                if is_unread:
                    self._outbound.heartbeat({_UNREAD: info.attempt})
                    kind = InvalidRequest.__name__  # retryable, since a deploy may be under way
                    raise ApplicationError("Failed decoding arguments", type=kind) from error
                received.set(Received(terms, payloads, is_decoded=False))
                return await self.next.execute_activity(input)
        received.set(Received(terms, payloads))
        return await self.next.execute_activity(input)

    async def _resumed(self, info: activity.Info, terms: Terms) -> activity.Info:
        details = [d for d in info.heartbeat_details if not (type(d) is dict and _UNREAD in d)]
        if terms.progress and not details:
            serializer = _for_progress(self._owner.serializers, info, info.activity_type)
            payloads = await serializer.deserialize(unpack(terms.progress)[0].data)
            details = activity.payload_converter().from_payloads(payloads)
        attempt = terms.attempts + info.attempt
        return dataclasses.replace(info, attempt=attempt, heartbeat_details=details)


class _Outbound(ActivityOutboundInterceptor):
    resumed: activity.Info | None = None

    def info(self) -> activity.Info:
        return self.resumed or self.next.info()


async def encode_progress(
    serializers: Serializers, info: activity.Info, activity_name: str, progress: str
) -> str:
    """Packed heartbeat details, made fit for a header."""
    if not progress:
        return ""
    serializer = _for_progress(serializers, info, activity_name)
    return pack([Payload(data=(await serializer.encode(unpack(progress), sys.maxsize)).inline)])


def _for_progress(serializers: Serializers, info: activity.Info, activity_name: str) -> Serializer:
    """In a context that the status activity and the next send have in common."""
    return serializers.at(
        Origin(
            info.namespace,
            None,
            activity_name,
            info.task_queue,
            info.workflow_id,
            info.workflow_type,
            info.is_local,
        )
    )
