import dataclasses
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.contrib.pydantic import (
    PydanticPayloadConverter,
    ToJsonOptions,
    pydantic_data_converter,
)
from temporalio.converter import (
    DataConverter,
)

from temporal_once._converter import with_pydantic
from temporal_once._guard.serializers import INLINE_LIMIT, Serializers, json_payload
from temporal_once._rules.operations.origin import Origin
from tests.simulator.loop import at_once
from tests.support.codec import Cipher
from tests.support.sdk_features import needs_transfer_types


class Invoice(BaseModel):
    note: str = Field(serialization_alias="Note")
    rate: float = float("inf")
    amount: Decimal = Decimal("1.10")
    at: datetime = datetime(2027, 1, 2, tzinfo=UTC)


class WithoutDefaults(PydanticPayloadConverter):
    def __init__(self):
        super().__init__(ToJsonOptions(exclude_unset=True))


@dataclasses.dataclass
class Line:
    text: str
    at: datetime = datetime(2027, 1, 2, tzinfo=UTC)
    rate: float = 1e16
    tags: frozenset = frozenset([UUID(int=1)])


@dataclasses.dataclass(slots=True)
class Order:
    lines: tuple
    by_number: dict


def serializer_for(converter):
    return Serializers(converter).at(Origin("default", "1", "charge", "orders", "w", "Order"))


@settings(max_examples=20, deadline=None)
@given(st.text(), st.sampled_from([1, INLINE_LIMIT]))
@pytest.mark.parametrize("codec", [None, Cipher()])
@pytest.mark.parametrize(
    "converter", [pydantic_data_converter, DataConverter.default, with_pydantic(None)]
)
def test_the_shortcut_stores_the_payload_that_temporal_would(converter, codec, text, times):
    serializer = serializer_for(dataclasses.replace(converter, payload_codec=codec))
    line = Line(text[:3] * times)
    plain = (
        pydantic_data_converter if converter is pydantic_data_converter else DataConverter.default
    )
    cases = [
        (plain, value) for value in (Order((line,), {2: Line(text)}), text, {"b": 1, "a": [2]})
    ]
    if converter is not DataConverter.default:
        models = Invoice(note=text), RootModel(text), Order((Invoice(note=text),), {})
        cases += [(pydantic_data_converter, value) for value in models]
    for temporals, value in cases:
        json = serializer.json_of(value)
        stored = serializer.bare(json) or at_once(serializer.encode([json_payload(json)]))
        assert len(stored.inline) <= INLINE_LIMIT
        payloads = at_once(serializer.deserialize(stored.blob or stored.inline))
        assert list(payloads) == temporals.payload_converter.to_payloads([value])


@pytest.mark.parametrize(
    ("converter", "value"),
    [
        (pydantic_data_converter, b"not JSON"),
        (pydantic_data_converter, RawValue(Payload())),
        (DataConverter.default, Order((Invoice(note=""),), {})),
        (DataConverter(payload_converter_class=WithoutDefaults), Invoice(note="")),
    ],
)
def test_the_shortcut_never_bypasses_what_a_user_has_set_up(converter, value):
    assert serializer_for(converter).json_of(value) is None


@needs_transfer_types
def test_the_shortcut_never_bypasses_a_classs_own_conversion():
    from temporalio.converter import TransferTypeConverter, transfer_type_convertible

    class AsText(TransferTypeConverter):
        to_transfer_type = from_transfer_type = str

    @transfer_type_convertible(AsText)
    class Memo(BaseModel):
        note: str

    assert serializer_for(pydantic_data_converter).json_of(Memo(note="converted first")) is None


@pytest.mark.parametrize("converter", [pydantic_data_converter, with_pydantic(None)])
@pytest.mark.parametrize("text", ["plain", "größe"])
def test_a_payload_is_kept_as_it_arrived_only_if_it_holds_the_whole_value(converter, text):
    serializer = serializer_for(converter)
    for value in (Order((Line(text),), {}), Order((Invoice(note=text),), {}), Invoice(note=text)):
        [arrived] = converter.payload_converter.to_payloads([value])
        assert serializer.json_of(value, arrived) == arrived.data
    for other in (b'{"lines":[null]}', b'{"by_number":{},"lines":[null]}'):
        assert serializer.json_of(Order((Invoice(note=text),), {}), Payload(data=other)) is None
