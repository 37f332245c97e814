"""Converts requests, results, refusals and checkpoints to and from their stored form."""

import asyncio
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

from temporal_once._guard.body import Original
from temporal_once._guard.declarations.guarded_activity import GuardedActivity, Key
from temporal_once._guard.serializers import Serializer, Serializers, json_payload
from temporal_once._protocol import FailureMetadata
from temporal_once._rules.keys import canonical
from temporal_once._rules.operations import effect_ids, sending
from temporal_once._rules.operations.callers import Callers, first_context, is_assumed, reference_of
from temporal_once._rules.operations.effect_ids import Comparison
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.record import Record, Serialized
from temporal_once._rules.operations.sending import Outcome, OutcomeKind
from temporal_once._rules.states import State
from temporal_once._rules.text import storable
from temporal_once._store.store_interface import Store
from temporal_once.errors import (
    Declined,
    InvalidRequest,
    OutcomeUnknown,
    RequestMismatch,
    StoreUnavailable,
)

TEMPORAL_PAYLOAD_LIMIT = 2 * 1024 * 1024
# Each change rewrites the whole record, so a checkpoint larger than this is stored as a blob.
_INLINE_CHECKPOINT_BYTES = 256
# The seconds to pause after each failed try at encoding an outcome.
_CODEC_PAUSES = (0.2, 1.0, 3.0, 0.0)


class Unreadable(Exception):
    """The current code's types cannot decode a stored request."""


class Request(Struct):
    """What a caller asks for. `blank` is the unsaved record that its first claim would store."""

    guarded: GuardedActivity
    args: Sequence[Any]
    key: Key
    blank: Record
    serialized: Serialized
    original: Original[Any] | None = None
    # False if the current code cannot decode the request. It then has no `args`, and its operation
    # can be settled but not sent.
    is_readable: bool = True
    # The arguments before the codec. This is empty if `Serializer.json_of` wrote them, or if the
    # request came from a record or is unreadable.
    payloads: Sequence[Payload] = ()
    json: bytes | None = None  # This is what `Serializer.json_of` wrote, if it did.

    def is_stored_in(self, record: Record) -> bool:
        """Whether the record holds these exact bytes, so that meanings need not be compared."""
        return record.request == self.blank.request and record.namespace == self.blank.namespace

    def payloads_for(self, record: Record) -> tuple[Serialized, ...]:
        """Return the payloads to store with a change: the request, if `record` is still unsaved."""
        return () if record.revision else (self.serialized,)


class Replay(Struct):
    """A stored result that the codec has decoded, but the converter has not."""

    payload: Payload
    serializer: Serializer
    hint: Any
    is_assumed: bool = False

    def value(self) -> Any:
        return self.serializer.decode(self.payload, self.hint)


class Payloads:
    """Encodes what the guard stores for an operation, and decodes it again."""

    def __init__(
        self,
        store: Store,
        converter: DataConverter,
        max_result_bytes: int,
        namespace_id: Callable[[], str] = str,
    ) -> None:
        self._store = store
        self._namespace_id = namespace_id
        self.serializers = Serializers(converter)
        self.max_result_bytes = sys.maxsize if converter.external_storage else max_result_bytes

    async def request(
        self,
        guarded: GuardedActivity,
        origin: Origin,
        args: Sequence[Any],
        *,
        typed: bool = True,
        sent: Sequence[Payload] | None = None,
        call: str = "",
        json: bytes | None = None,
    ) -> Request:
        """Work out the operation's key and id, and serialise its request, before the body runs.

        `sent` holds the payloads that `args` were decoded from. Pass `typed=False` if `args` have
        not been decoded with this activity's annotations. `json` is a lone argument's, if known.
        """
        if "\0" in f"{origin.workflow_id}{origin.activity_task_queue}":
            raise InvalidRequest(
                "The workflow id or task queue holds a NUL character, which cannot be stored. "
                "Start the workflow under another."
            )
        try:
            serializer = self.serializers.at(origin)
            # Temporal ignores all the type hints if the caller leaves an argument to its default,
            # so the arguments must then be decoded again.
            if not typed or len(args) != len(guarded.parameters.names):
                sent = serializer.to_payloads(args)
                args = decode_arguments(guarded, serializer, sent)
            key = guarded.key(args, origin.workflow_id)
            id, shown = guarded.id_of(key), key.as_json()
            if json is None and len(args) == 1:
                json = serializer.json_of(args[0], sent[0] if sent else None)
            payloads = () if json else _faithful(guarded, serializer, args, sent or ())
        except InvalidRequest:
            raise
        except Exception as error:
            raise unfit_arguments(guarded, error) from error
        serialized = serializer.bare(json) or await serializer.encode(
            [json_payload(json)] if json else payloads
        )
        # Only a purge needs the namespace's id, so other records do not spend the bytes on it.
        namespace_id = self._namespace_id() if guarded.policy.retention else ""
        blank = unsaved_record(id, guarded.name, shown, origin, call, serialized, namespace_id)
        return Request(guarded, args, key, blank, serialized, payloads=payloads, json=json)

    async def unreadable_request(
        self, guarded: GuardedActivity, origin: Origin, args: Sequence[Any], call: str
    ) -> Request:
        """Build a request from arguments that the current code's types cannot decode.

        Code from before a deploy may have read and sent them. So the key alone is read from their
        plain JSON, which is enough to find the record.
        """
        serializer = self.serializers.at(origin)
        payloads = serializer.converter.to_payloads(args)
        try:
            key = guarded.key_within(list(map(serializer.decode, payloads)), origin.workflow_id)
            id = guarded.id_of(key)
        except Exception as error:
            cause = error.message if isinstance(error, InvalidRequest) else _cause(error)
            raise OutcomeUnknown(
                f"Today's code finds no key in the arguments of {guarded.name!r} ({cause}), and an "
                "earlier attempt may have sent them. Deploy code that can read them, as by giving "
                "a new key field a default that is not empty."
            ) from None
        serialized = await serializer.encode(payloads)
        blank = unsaved_record(id, guarded.name, key.as_json(), origin, call, serialized)
        return Request(guarded, (), key, blank, serialized, is_readable=False)

    async def stored_request(
        self, guarded: GuardedActivity, origin: Origin, record: Record
    ) -> Request:
        """Return the request that the record holds, which a deploy cannot have altered.

        It is marked unreadable if the current code cannot decode it, or derives another id from it.
        """
        serialized = Serialized(record.request or b"", record.request_size)
        blank = unsaved_record(record.id, guarded.name, record.key, origin, "", serialized)
        try:
            args = await self.arguments(guarded, record)
            key = guarded.key(args, Origin.of(record).workflow_id)
            if guarded.id_of(key) == record.id:
                return Request(guarded, args, key, blank, serialized)
        except (Unreadable, InvalidRequest):
            pass
        return Request(guarded, (), Key((), ()), blank, serialized, is_readable=False)

    async def arguments(self, guarded: GuardedActivity, record: Record) -> tuple[Any, ...]:
        """Decode the stored request with the current code's types."""
        return self._decoded(guarded, record, await self._load(record, record.request or b""))

    def _decoded(
        self, guarded: GuardedActivity, record: Record, payloads: Sequence[Payload]
    ) -> tuple[Any, ...]:
        try:
            return decode_arguments(guarded, self.serializers.of(record), payloads)
        except Exception as error:
            raise Unreadable(
                f"Today's types cannot read the request of {record.name} {record.id} "
                f"({_cause(error)}). Deploy types that can."
            ) from None

    async def require_same_meaning(self, request: Request, record: Record) -> None:
        """Raise `RequestMismatch` if the stored request differs in more than form or `ignore`."""
        if record.request is None or record.request == request.serialized.inline:
            return
        guarded, ours, theirs = (
            request.guarded,
            self.serializers.of(request.blank),
            self.serializers.of(record),
        )
        stored = await self._load(record, record.request)
        # A codec may write other bytes each time, so a plain repeat shows only once it is decoded.
        if request.json and list(stored) == [json_payload(request.json)]:
            return
        new = request.payloads
        # A record of format 1 always holds the arguments as serialised again, and never the
        # payloads as they arrived, so compare it with that form.
        if not new or Callers.of(record).sends is None:
            new = ours.converter.to_payloads(request.args)
        if list(stored) == list(new):
            return
        try:
            fields = guarded.differing_fields(
                decode_arguments(guarded, theirs, stored),
                decode_arguments(guarded, ours, request.payloads or new),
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

    async def success(self, record: Record, result: Any) -> Outcome:
        """Build the outcome for a result. It is a success even if the result cannot be stored.

        A result that is too large or cannot be serialised is marked undeliverable, which opens a
        review. Treating it as a failure could run the effect again.
        """
        serializer = self.serializers.of(record)
        try:
            json = serializer.json_of(result)
            serialized = serializer.bare(json) or await _encode_outcome(
                serializer,
                [json_payload(json)] if json else serializer.converter.to_payloads([result]),
            )
        except StoreUnavailable:
            raise
        except Exception as error:
            why = f"The result cannot be serialised ({_cause(error)})."
            return Outcome(OutcomeKind.SUCCEEDED, undeliverable=why)
        if serialized.size > self.max_result_bytes:
            why = (
                f"The result takes {serialized.size} bytes, "
                f"over the limit of {self.max_result_bytes}."
            )
            return Outcome(OutcomeKind.SUCCEEDED, serialized, undeliverable=why)
        return Outcome(OutcomeKind.SUCCEEDED, serialized)

    async def refusal(self, record: Record, error: BaseException) -> Outcome:
        serializer = self.serializers.of(record)
        message = storable(error.message if isinstance(error, ApplicationError) else str(error))
        to_payloads = serializer.converter.to_payloads
        heading = {"type": error_type(error), "message": message}
        try:
            details = getattr(error, "details", ())
            serialized = await _encode_outcome(serializer, to_payloads([heading, *details]))
        except StoreUnavailable:
            raise
        except Exception:
            # The details cannot be stored. Keep the refusal without them, rather than lose it.
            heading["message"] = message[:1000]
            serialized = await _encode_outcome(serializer, to_payloads([heading]))
        return Outcome(OutcomeKind.DECLINED, serialized, {"error": error_type(error)})

    async def stored_refusal(self, guarded: GuardedActivity, record: Record) -> Declined:
        """Rebuild a stored refusal as a non-retryable error with its original type and details.

        The failure metadata goes on the error's cause, so that the details stay as the user gave
        them.
        """
        serializer = self.serializers.of(record)
        first, *rest = await self._load(record, record.result or b"")
        heading = serializer.decode(first)
        details = [serializer.decode(p) if _is_json(p) else RawValue(p) for p in rest]
        message, kind = heading["message"], heading["type"]
        refusal = Declined.of_type(kind, message, *details)
        metadata = FailureMetadata(guarded.activity_name, record.id, refused=True)
        refusal.__cause__ = Declined(message, metadata.as_detail())
        return refusal

    def has_result(self, record: Record) -> bool:
        """Whether the record holds a result that still stands, and that Temporal can deliver."""
        return (
            record.state is State.SUCCEEDED
            and record.result is not None
            and record.result_size <= self.max_result_bytes
        )

    async def stored_result(self, guarded: GuardedActivity, record: Record) -> Replay:
        serializer = self.serializers.of(record)
        payloads = await serializer.load(self._store, record, record.result or b"")
        hint = guarded.parameters.result_hint
        return Replay(payloads[0], serializer, hint, is_assumed(record.context))

    async def compare_with_stored(
        self, guarded: GuardedActivity, record: Record, success: Outcome
    ) -> Comparison:
        """Compare a newly found result with the stored one, to tell whether it is another effect.

        Both are decoded from their stored form, so that they have the same types.
        """
        if success.payload is None or record.result is None:
            return Comparison()
        with_found = replace(record, result=success.payload.blob or success.payload.inline)
        try:
            stored = await self.stored_result(guarded, record)
            found = await self.stored_result(guarded, with_found)
            return effect_ids.compare(
                record, stored.value(), found.value(), guarded.declaration.effect_id
            )
        except StoreUnavailable:
            raise
        except Exception:
            return effect_ids.UNREADABLE

    async def checkpoint(self, record: Record, value: Any) -> Serialized:
        serializer = self.serializers.of(record)
        payloads = serializer.converter.to_payloads([value])
        return await serializer.encode(payloads, _INLINE_CHECKPOINT_BYTES)

    async def checkpoints(self, record: Record) -> Mapping[str, Any]:
        stored = sending.checkpoints(record)
        return {name: await self.value(record, inline) for name, inline in stored.items()}

    async def value(self, record: Record, inline: bytes) -> Any:
        return self.serializers.of(record).decode((await self._load(record, inline))[0])

    async def original(self, guarded: GuardedActivity, record: Record) -> Original[Any]:
        request = await self._load(record, record.request or b"")
        result = None if record.result is None else await self.stored_result(guarded, record)
        return Original(
            reference_of(record),
            await self.checkpoints(record),
            guarded.activity_name,
            lambda: self._decoded(guarded, record, request),
            result.value if result else None,
        )

    async def _load(self, record: Record, inline: bytes) -> Sequence[Payload]:
        return await self.serializers.of(record).load(self._store, record, inline)


def error_type(error: BaseException) -> str:
    """Return the name that Temporal would give this error's type."""
    declared = error.type if isinstance(error, ApplicationError) else None
    return storable(declared) if declared else type(error).__name__


def unfit_arguments(guarded: GuardedActivity, error: Exception) -> InvalidRequest:
    return InvalidRequest(
        f"The arguments of {guarded.name!r} do not fit its signature, or cannot be serialised "
        f"({_cause(error)})."
    )


def _cause(error: Exception) -> str:
    """Describe an error without its message, which may quote the payload."""
    return "it holds half of a surrogate pair" if "surrogate" in str(error) else error_type(error)


def unsaved_record(
    id: str,
    name: str,
    key: str,
    origin: Origin,
    call: str,
    request: Serialized,
    namespace_id: str = "",
) -> Record:
    """Build the record that a first call would create. Its revision is 0 until it is stored."""
    return Record(
        id,
        name,
        key,
        origin.namespace,
        origin.activity_task_queue or "",
        origin.workflow_id,
        first_context(astuple(origin), call, namespace_id),
        request.inline,
        request.size,
    )


def _faithful(
    guarded: GuardedActivity, serializer: Serializer, args: Sequence[Any], sent: Sequence[Payload]
) -> list[Payload]:
    """Return payloads that decode to exactly these arguments.

    Serialising the arguments again writes out their defaults, so a later deploy cannot change
    those. But it can lose an aliased field or mask a secret, and then the payload that arrived is
    kept instead.
    """
    payloads = serializer.converter.to_payloads(args)
    for position, (arrived, hint) in enumerate(zip(sent, guarded.parameters.hints, strict=False)):
        if payloads[position] != arrived:
            try:
                again = serializer.decode(payloads[position], hint)
                is_same = canonical(again) == canonical(args[position])
            except Exception:
                is_same = False
            payloads[position] = payloads[position] if is_same else arrived
    return payloads


def decode_arguments(
    guarded: GuardedActivity, serializer: Serializer, payloads: Sequence[Payload]
) -> tuple[Any, ...]:
    hints = (*guarded.parameters.hints, *[None] * len(payloads))
    return guarded.parameters.with_defaults(list(map(serializer.decode, payloads, hints)))


def _is_json(payload: Payload) -> bool:
    return payload.metadata.get("encoding") == b"json/plain"


async def _encode_outcome(serializer: Serializer, outcome: list[Payload]) -> Serialized:
    """Encode an outcome's payloads, and retry a few times if the codec fails.

    After each failure, a trivial value is encoded as a probe. If that fails too, the codec is down,
    and this raises `StoreUnavailable`. If only the outcome keeps failing, the codec's error is
    raised.
    """
    for pause in _CODEC_PAUSES:
        try:
            return await serializer.encode(outcome)
        except Exception as error:
            refusal = error
        try:
            await serializer.serialize([{}])
        except Exception as error:
            raise StoreUnavailable(f"The payload codec is failing ({error_type(error)}).") from None
        await asyncio.sleep(pause)
    raise refusal
