"""Turns values into stored bytes and back, through the user's payload converter and codec."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any

import msgspec
from google.protobuf.message import Message
from pydantic import BaseModel
from pydantic_core import to_json
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.common import RawValue
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import (
    DataConverter,
    DefaultPayloadConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
)

from temporal_once import _converter
from temporal_once._guard.plain_types import plain_decoder
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.record import Record, Serialized
from temporal_once._sdk import has_own_conversion
from temporal_once._store.store_interface import Store

# A payload of more bytes than this is stored as a blob, and the record holds only its hash.
INLINE_LIMIT = 256 * 1024
# For each stock converter, a function that writes the same JSON without building a payload.
_JSON_WRITERS: dict[type, Callable[[Any], bytes]] = {
    PydanticPayloadConverter: to_json,
    DefaultPayloadConverter: _converter.to_plain_json,
    _converter.PayloadConverter: _converter.to_json,
}
# This encoder's output is used only once it has proved to match a payload, or to decode to the
# value. For an object that it cannot encode it writes the object's `id()`, which does neither.
_quick_json = msgspec.json.Encoder(order="sorted", enc_hook=id).encode
_FIELD_TAG = b"\n"  # The protocol buffer tag of the field `Payloads.payloads`.
_JSON_HEADER = Payload(metadata={"encoding": b"json/plain"}).SerializeToString()
# A stored value's first byte tells its form, because no protocol buffer begins with either of
# these. `_REFERENCE` is followed by a blob's hash. `_BARE_JSON` is followed by one payload's JSON,
# without the 30 bytes of metadata that a `Payloads` message would add.
_REFERENCE = b"\0"
_BARE_JSON = b"\1"


class Copy(msgspec.Struct, frozen=True):
    """A value's JSON, and the equal value that is read from it."""

    json: bytes
    value: Any


class Serializer:
    """The user's converter and codec, bound to one serialisation context."""

    def __init__(
        self,
        converter: PayloadConverter,
        codec: PayloadCodec | None,
        write_json: Callable[[Any], bytes] | None = None,
    ) -> None:
        """`write_json` is a faster way to get a stock converter's JSON, or None for any other."""
        self.converter = converter
        self.codec = codec
        self._write_json = write_json
        self._is_default = write_json is _converter.to_plain_json

    @classmethod
    def in_context(
        cls, data_converter: DataConverter, context: SerializationContext
    ) -> "Serializer":
        bound = data_converter.with_context(context)
        write_json = _JSON_WRITERS.get(data_converter.payload_converter_class)
        return cls(bound.payload_converter, bound.payload_codec, write_json)

    def json_of(self, value: Any, arrived: Payload | None = None) -> bytes | None:
        """Return the value's JSON without the cost of the converter, or None if that is needed.

        `arrived` is the payload that the value was decoded from. Its JSON is returned if encoding
        the value gives the same bytes, and None if it does not.
        """
        kind: type = type(value)
        if not (self._write_json and _travels_as_json(kind)):
            return None
        try:
            if arrived is None:
                copy = self._is_default and _plain_copy(value, kind)
                return copy.json if copy else self._write_json(value)
            json = arrived.data
            # If either encoder reproduces the payload, then no field was left to its default. Try
            # the faster one first, unless it cannot write the value.
            is_whole = BaseModel not in kind.__mro__ and _quick_json(value) == json
            return json if is_whole or self._write_json(value) == json else None
        except Exception:
            # The converter may still be able to write the value, or else raises a better error.
            return None

    def copy_of(self, value: Any, hint: Any) -> Copy | None:
        """Write and read a value as JSON. Return None if it needs the converter, or has changed."""
        kind: type = type(value)
        if not (self._write_json and _travels_as_json(kind)):
            return None
        try:
            if copy := self._is_default and _plain_copy(value, hint):
                return copy
            json = self._write_json(value)
            decoded = self.decode(json_payload(json), hint)
            return Copy(json, decoded) if decoded == value else None
        except Exception:
            return None

    def to_payloads(self, values: Sequence[Any]) -> list[Payload]:
        """Return what the converter would, by way of `json_of` where that can write the values."""
        json = self.json_of(values[0]) if len(values) == 1 else None
        return [json_payload(json)] if json else self.converter.to_payloads(values)

    def bare(self, json: bytes | None) -> Serialized | None:
        """Return one payload's JSON in its short stored form, or None if it needs `encode`."""
        if json and self.codec is None and len(json) < INLINE_LIMIT:
            return Serialized(_BARE_JSON + json, len(json) + 1)
        return None

    async def serialize(self, values: Sequence[Any]) -> Serialized:
        return await self.encode(self.converter.to_payloads(values))

    async def encode(
        self, payloads: Sequence[Payload], inline_limit: int = INLINE_LIMIT
    ) -> Serialized:
        data = await self.to_bytes(payloads)
        return Serialized(data, len(data)) if len(data) <= inline_limit else _by_reference(data)

    async def to_bytes(self, payloads: Sequence[Payload]) -> bytes:
        """Apply the codec, and write Temporal's `Payloads` message. `deserialize` reverses this."""
        if self.codec and payloads:
            payloads = await self.codec.encode(payloads)
        # The message is written field by field, because building it would copy each payload.
        data = b""
        for payload in payloads:
            field = payload.SerializeToString(deterministic=True)
            data += _FIELD_TAG + _varint(len(field)) + field
        return data

    async def deserialize(self, data: bytes) -> Sequence[Payload]:
        if data.startswith(_BARE_JSON):
            return [json_payload(data[1:])]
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


def _plain_copy(value: Any, hint: Any) -> Copy | None:
    """Do what Temporal's default converter would, if msgspec can, and the copy is equal."""
    if not (decode := plain_decoder(hint)):
        return None
    try:
        json = _quick_json(value)
        # A replayed result must have the size and the text that the first one had. The converter
        # escapes what is not ASCII, and ends a time in UTC with "+00:00" where msgspec writes "Z".
        if not json.isascii() or b'Z"' in json:
            json = _converter.to_plain_json(value)
        decoded = decode(json)
    except Exception:
        return None
    return Copy(json, decoded) if decoded == value else None


@lru_cache(maxsize=4096)
def _varint(number: int) -> bytes:
    more, low = divmod(number, 128)
    return bytes([128 + low]) + _varint(more) if more else bytes([low])


def json_payload(json: bytes) -> Payload:
    payload = Payload.FromString(_JSON_HEADER)  # This is faster than filling in the metadata.
    payload.data = json
    return payload


def _by_reference(data: bytes) -> Serialized:
    return Serialized(_REFERENCE + sha256(data).digest(), len(data), data)


@lru_cache(maxsize=1024)
def _travels_as_json(kind: type) -> bool:
    """Whether the stock converters write values of this type as plain JSON."""
    is_plain = issubclass(kind, BaseModel) or is_dataclass(kind) or kind in (str, int, dict, list)
    return is_plain and not issubclass(kind, RawValue | Message) and not has_own_conversion(kind)


class Serializers:
    """Finds the `Serializer` for a record's serialisation context.

    If neither the converter nor the codec depends on the context, all records share one.
    """

    def __init__(self, data_converter: DataConverter) -> None:
        self._data_converter = data_converter
        converter, codec = data_converter.payload_converter, data_converter.payload_codec
        context = Origin("", "", "", "", "", "").context()
        probe = data_converter.with_context(context)
        self.converter_reads_context = probe.payload_converter is not converter
        varies = self.converter_reads_context or isinstance(codec, WithSerializationContext)
        self._shared = None if varies else Serializer.in_context(data_converter, context)

    def of(self, record: Record) -> Serializer:
        return self._shared or self.at(Origin.of(record))

    def at(self, origin: Origin) -> Serializer:
        return self._shared or Serializer.in_context(self._data_converter, origin.context())
