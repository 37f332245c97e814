"""The payload converter that takes the place of Temporal's default one: both it and pydantic's."""

import dataclasses
import typing
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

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
        if _is_pydantic(o):
            raise TypeError("Only pydantic serialises its own types faithfully.")
        return super().default(o)


class _Json(JSONPlainPayloadConverter):
    """Writes as the default converter does where it can: clients without the plugin read it."""

    def __init__(self) -> None:
        super().__init__(encoder=_Encoder)
        self._pydantic = PydanticJSONPlainPayloadConverter()

    def to_payload(self, value: Any) -> Payload | None:
        if not _is_pydantic(value):
            try:
                return super().to_payload(value)
            except TypeError:
                pass
        return self._pydantic.to_payload(value)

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
