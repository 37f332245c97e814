"""Requests, results, refusals and checkpoints, to and from their stored form."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

from temporal_once.errors import Declined, InvalidRequest, RequestMismatch
from temporal_once.guard.call import Replay, Request
from temporal_once.guard.current import NO_CHECKPOINTS, Original
from temporal_once.guard.operation import Operation
from temporal_once.rules import sending
from temporal_once.rules.keys import generation_id
from temporal_once.rules.meaning import canonical
from temporal_once.rules.record import Record, Sealed
from temporal_once.rules.sending import Ended, Ending
from temporal_once.store.protocol import Store
from temporal_once.store.sealing import Origin, Sealer, Sealers

TEMPORAL_PAYLOAD_LIMIT = 2 * 1024 * 1024
# A codec may call a key service. A result is worth a few more tries before it is given up.
_CODEC_PAUSES = (0.2, 1.0, 3.0)
_to_json = msgspec.json.Encoder().encode


class Payloads:
    def __init__(self, store: Store, converter: DataConverter, max_result_bytes: int) -> None:
        self._store = store
        self.sealers = Sealers(converter)
        self.max_result_bytes = sys.maxsize if converter.external_storage else max_result_bytes

    async def request(
        self, operation: Operation, origin: Origin, args: Sequence[Any], *, typed: bool = True
    ) -> Request:
        """Fix the operation's identity, before anything can have an effect."""
        try:
            sealer = self.sealers.at(origin)
            # Temporal drops all type hints when an argument is left to its default.
            if not typed or len(args) != len(operation.parameters.names):
                args = _arguments(operation, sealer, sealer.converter.to_payloads(args))
            key = operation.key(args)
            id, shown = operation.id_of(key), key.as_json()
            sealed = sealer.seal_model(args[0]) if len(args) == 1 else None
            payloads = () if sealed else sealer.converter.to_payloads(args)
        except InvalidRequest:
            raise
        except Exception as error:
            raise InvalidRequest(
                f"The arguments of {operation.name!r} do not fit its signature, or cannot be "
                f"serialised ({type(error).__name__})."
            ) from error
        sealed = sealed or await sealer.seal_payloads(payloads)
        blank = Record(
            id,
            operation.name,
            shown,
            origin.namespace,
            origin.activity_task_queue or "",
            origin.workflow_id,
            _to_json(origin).decode(),
            sealed.inline,
            sealed.size,
        )
        return Request(operation, args, key, blank, sealed)

    async def arguments(self, operation: Operation, record: Record) -> tuple[Any, ...]:
        """The stored request, decoded with today's types."""
        sealer = self.sealers.of(record)
        return _arguments(operation, sealer, await self._load(record, record.request or b""))

    async def require_same_meaning(self, request: Request, record: Record) -> None:
        if record.request is None or record.request == request.sealed.inline:
            return
        operation, ours, theirs = (
            request.operation,
            self.sealers.of(request.blank),
            self.sealers.of(record),
        )
        stored = await self._load(record, record.request)
        new = ours.converter.to_payloads(request.args)
        if list(stored) == new:
            return
        try:
            fields = operation.differing_fields(
                _arguments(operation, theirs, stored), _arguments(operation, ours, new)
            )
            problem = fields and f"that differs in {', '.join(fields[:20])}"
        except Exception as error:
            problem = f"that today's types cannot decode ({type(error).__name__})"
        if problem:
            raise RequestMismatch(
                f"{record.name} {record.id} is {record.state} under this key, for a request "
                f"{problem}. That request may have had its effect. Use a new key for a new "
                "operation, or list fields with no business meaning in `ignore`."
            )

    async def success(self, record: Record, result: Any) -> Ending:
        """A result that cannot be stored or delivered is a success all the same."""
        sealer = self.sealers.of(record)
        try:
            sealed = sealer.seal_model(result) or await _patiently(
                sealer, sealer.converter.to_payloads([result])
            )
        except Exception as error:
            why = f"The result cannot be serialised ({type(error).__name__})."
            return Ending(Ended.SUCCEEDED, undeliverable=why)
        if sealed.size > self.max_result_bytes:
            why = (
                f"The result takes {sealed.size} bytes, over the limit of {self.max_result_bytes}."
            )
            return Ending(Ended.SUCCEEDED, sealed, undeliverable=why)
        return Ending(Ended.SUCCEEDED, sealed)

    async def refusal(self, record: Record, error: BaseException) -> Ending:
        sealer = self.sealers.of(record)
        message = error.message if isinstance(error, ApplicationError) else str(error)
        heading = sealer.converter.to_payloads([{"type": error_type(error), "message": message}])
        try:
            details = sealer.converter.to_payloads(getattr(error, "details", ()))
        except Exception:
            details = []  # the refusal matters more than its details
        sealed = await _patiently(sealer, heading + details)
        return Ending(Ended.DECLINED, sealed, {"error": error_type(error)})

    async def stored_refusal(self, record: Record) -> ApplicationError:
        sealer = self.sealers.of(record)
        first, *rest = await self._load(record, record.result or b"")
        heading = sealer.decode(first)
        details = [sealer.decode(p) if _is_json(p) else RawValue(p) for p in rest]
        if heading["type"] == Declined.__name__:
            return Declined(heading["message"], *details)
        return ApplicationError(
            heading["message"], *details, type=heading["type"], non_retryable=True
        )

    async def stored_result(self, operation: Operation, record: Record) -> Replay:
        sealer = self.sealers.of(record)
        payloads = await sealer.load(self._store, record, record.result or b"")
        return Replay(payloads[0], sealer, operation.parameters.result_hint)

    async def holds_result(self, operation: Operation, record: Record, result: Any) -> bool:
        if record.result is None:
            return False
        stored = await self.stored_result(operation, record)
        try:
            return canonical(stored.value()) == canonical(result)
        except Exception:
            return False

    async def checkpoints(self, record: Record) -> Mapping[str, Any]:
        if record.checkpoints is None:
            return NO_CHECKPOINTS
        sealer = self.sealers.of(record)
        return {
            name: sealer.decode((await self._load(record, inline))[0])
            for name, inline in sending.checkpoints(record).items()
        }

    async def original(self, operation: Operation, record: Record) -> Original:
        result = (
            ()
            if record.result is None
            else ((await self.stored_result(operation, record)).value(),)
        )
        return Original(
            generation_id(record.id, record.generation),
            await self.arguments(operation, record),
            await self.checkpoints(record),
            result,
        )

    async def _load(self, record: Record, inline: bytes) -> Sequence[Payload]:
        return await self.sealers.of(record).load(self._store, record, inline)


def error_type(error: BaseException) -> str:
    """The name that Temporal would give this error."""
    return (error.type if isinstance(error, ApplicationError) else None) or type(error).__name__


def _arguments(
    operation: Operation, sealer: Sealer, payloads: Sequence[Payload]
) -> tuple[Any, ...]:
    hints = (*operation.parameters.hints, *[None] * len(payloads))
    return operation.parameters.with_defaults(list(map(sealer.decode, payloads, hints)))


def _is_json(payload: Payload) -> bool:
    return payload.metadata.get("encoding") == b"json/plain"


async def _patiently(sealer: Sealer, payloads: Sequence[Payload]) -> Sealed:
    for pause in _CODEC_PAUSES:
        try:
            return await sealer.seal_payloads(payloads)
        except Exception:
            await asyncio.sleep(pause)
    return await sealer.seal_payloads(payloads)
