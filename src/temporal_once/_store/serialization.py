"""Payloads on their way into the database and out again, through the user's converter and codec."""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any

import msgspec
from pydantic import BaseModel
from pydantic_core import to_json
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
)

from temporal_once import _converter
from temporal_once._rules.record import Record, Serialized
from temporal_once._rules.trust import Caller
from temporal_once._sdk import has_own_conversion
from temporal_once._store.protocol import Store

INLINE_LIMIT = 256 * 1024
_STOCK_CONVERTERS = (PydanticPayloadConverter, _converter.PayloadConverter)
_REFERENCE = b"\0"  # no protocol buffer begins with this byte


class Origin(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The activity that made a record. All the record's payloads are serialized in its context."""

    namespace: str
    activity_id: str | None = None
    activity_type: str | None = None
    activity_task_queue: str | None = None
    workflow_id: str | None = None
    workflow_type: str | None = None
    is_local: bool = False

    @classmethod
    def of(cls, record: Record) -> "Origin":
        return msgspec.json.decode(record.context, type=cls)

    def caller(self) -> Caller:
        standalone = None if self.workflow_id else self.activity_id
        return Caller(self.namespace, self.workflow_id, standalone)

    def context(self) -> ActivitySerializationContext:
        return ActivitySerializationContext(**msgspec.structs.asdict(self))


class Serializer:
    """The user's converter and codec, in one context."""

    def __init__(
        self, converter: PayloadConverter, codec: PayloadCodec | None, *, is_stock: bool = False
    ) -> None:
        """`is_stock` says that the converter writes a pydantic model as Temporal's own does."""
        self.converter = converter
        self.codec = codec
        self._has_shortcut = is_stock and codec is None

    @classmethod
    def in_context(
        cls, data_converter: DataConverter, context: SerializationContext
    ) -> "Serializer":
        bound = data_converter.with_context(context)
        return cls(bound.payload_converter, bound.payload_codec)

    def serialize_model(self, value: Any) -> Serialized | None:
        """What `serialize([value])` gives, at a quarter of the cost.

        None unless the value is a pydantic model, the converter a stock one, and there is no codec.
        """
        kind: type = type(value)
        if self._has_shortcut and _travels_as_json(kind):
            json = to_json(value)
            data = _envelope(len(json)) + json
            return Serialized(data, len(data)) if len(data) <= INLINE_LIMIT else _by_reference(data)
        return None

    async def serialize(self, values: Sequence[Any]) -> Serialized:
        return await self.encode(self.converter.to_payloads(values))

    async def encode(
        self, payloads: Sequence[Payload], inline_limit: int = INLINE_LIMIT
    ) -> Serialized:
        data = await self.to_bytes(payloads)
        return Serialized(data, len(data)) if len(data) <= inline_limit else _by_reference(data)

    async def to_bytes(self, payloads: Sequence[Payload]) -> bytes:
        """Temporal's `Payloads` message after the codec. `deserialize` reverses it."""
        if self.codec and payloads:
            payloads = await self.codec.encode(payloads)
        return Payloads(payloads=payloads).SerializeToString(deterministic=True)

    async def deserialize(self, data: bytes) -> Sequence[Payload]:
        payloads = Payloads.FromString(data).payloads
        return await self.codec.decode(payloads) if self.codec and payloads else payloads

    async def load(self, store: Store, record: Record, inline: bytes) -> Sequence[Payload]:
        """Deserialize a field of the record, or the blob that the field refers to."""
        is_reference = inline.startswith(_REFERENCE)
        return await self.deserialize(
            await store.blob(record.id, inline) if is_reference else inline
        )

    def decode(self, payload: Payload, hint: Any = None) -> Any:
        return self.converter.from_payloads([payload], None if hint is None else [hint])[0]


def _by_reference(data: bytes) -> Serialized:
    return Serialized(_REFERENCE + sha256(data).digest(), len(data), data)


@lru_cache(maxsize=1024)
def _travels_as_json(kind: type) -> bool:
    return issubclass(kind, BaseModel) and not has_own_conversion(kind)


@lru_cache(maxsize=4096)
def _envelope(size: int) -> bytes:
    """What precedes JSON of this size in its serialized form."""
    payload = Payload(metadata={"encoding": b"json/plain"}, data=bytes(size))
    return Payloads(payloads=[payload]).SerializeToString()[:-size]


class Serializers:
    """Finds the `Serializer` for a record."""

    def __init__(self, data_converter: DataConverter) -> None:
        self._data_converter = data_converter
        converter, codec = data_converter.payload_converter, data_converter.payload_codec
        probe = data_converter.with_context(Origin("", "", "", "", "", "").context())
        self.converter_reads_context = probe.payload_converter is not converter
        varies = self.converter_reads_context or isinstance(codec, WithSerializationContext)
        is_stock = data_converter.payload_converter_class in _STOCK_CONVERTERS
        self._shared = None if varies else Serializer(converter, codec, is_stock=is_stock)

    def of(self, record: Record) -> Serializer:
        return self._shared or self.at(Origin.of(record))

    def at(self, origin: Origin) -> Serializer:
        return self._shared or Serializer.in_context(self._data_converter, origin.context())
