"""The payload converter that takes the place of Temporal's default one: both it and pydantic's."""

import dataclasses
import typing
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import pydantic_core
from pydantic import BaseModel
from temporalio.api.common.v1 import Payload
from temporalio.contrib.pydantic import PydanticJSONPlainPayloadConverter
from temporalio.converter import (
    AdvancedJSONEncoder,
    CompositePayloadConverter,
    DataConverter,
    DefaultPayloadConverter,
    JSONPlainPayloadConverter,
)


class _Encoder(AdvancedJSONEncoder):
    def default(self, o: Any) -> Any:
        kind: type = type(o)
        if (names := _field_names(kind)) is not None:  # `asdict` would copy every value
            return {name: getattr(o, name) for name in names}
        if _is_pydantic(o):
            raise TypeError("Only pydantic serialises its own types faithfully.")
        return super().default(o)


_encode = _Encoder(separators=(",", ":"), sort_keys=True).encode


def to_plain_json(value: Any) -> bytes:
    """As the default converter writes it. Raises `TypeError` for what needs pydantic."""
    return _encode(value).encode()


def to_json(value: Any) -> bytes:
    if not _is_pydantic(value):
        try:
            return to_plain_json(value)
        except TypeError:
            pass
    return pydantic_core.to_json(value)


@lru_cache(maxsize=1024)
def _field_names(kind: Any) -> tuple[str, ...] | None:
    if not dataclasses.is_dataclass(kind) or hasattr(kind, "__pydantic_serializer__"):
        return None
    return tuple(field.name for field in dataclasses.fields(kind))


class _Json(JSONPlainPayloadConverter):
    """Writes as the default converter does where it can: clients without the plugin read it."""

    def __init__(self) -> None:
        super().__init__()
        self._pydantic = PydanticJSONPlainPayloadConverter()

    def to_payload(self, value: Any) -> Payload | None:
        return Payload(metadata={"encoding": self.encoding.encode()}, data=to_json(value))

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        first, second = self._pydantic.from_payload, super().from_payload
        if _pydantic_misreads(type_hint):
            first, second = second, first
        try:
            return first(payload, type_hint)
        except Exception as error:
            try:
                return second(payload, type_hint)
            except Exception:
                raise error from None


class PayloadConverter(CompositePayloadConverter):
    def __init__(self) -> None:
        super().__init__(
            *(
                _Json() if isinstance(converter, JSONPlainPayloadConverter) else converter
                for converter in DefaultPayloadConverter.default_encoding_payload_converters
            )
        )


def with_pydantic(converter: DataConverter | None) -> DataConverter:
    """Only Temporal's default payload converter is replaced. A codec always stays."""
    converter = converter or DataConverter.default
    if converter.payload_converter_class is not DefaultPayloadConverter:
        return converter
    return dataclasses.replace(converter, payload_converter_class=PayloadConverter)


def _is_pydantic(value: Any) -> bool:
    return isinstance(value, BaseModel) or hasattr(value, "__pydantic_serializer__")


def _pydantic_misreads(hint: Any) -> bool:
    try:
        return _cached_misreads(hint)
    except (TypeError, NameError):  # it is unhashable, or names a type that cannot be found
        return False


@lru_cache(maxsize=1024)
def _cached_misreads(hint: Any) -> bool:
    """Whether pydantic would, with no error, give another value than the default converter."""
    pending, seen = [hint], []
    while pending:
        hint = pending.pop()
        if hint in seen or hasattr(hint, "__pydantic_serializer__"):
            continue
        seen.append(hint)
        # It drops a TypedDict's other keys, and makes an iterable that can be read only once.
        if typing.is_typeddict(hint) or (typing.get_origin(hint) or hint) is Iterable:
            return True
        if dataclasses.is_dataclass(hint):
            if not all(field.init for field in dataclasses.fields(hint)):
                return True
            pending += typing.get_type_hints(hint).values()
        pending += typing.get_args(hint)
    return False
