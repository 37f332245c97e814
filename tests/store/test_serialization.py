import dataclasses
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel
from temporalio.contrib.pydantic import (
    PydanticPayloadConverter,
    ToJsonOptions,
    pydantic_data_converter,
)
from temporalio.converter import (
    DataConverter,
    PayloadCodec,
    TransferTypeConverter,
    transfer_type_convertible,
)

from temporal_once._store.serialization import INLINE_LIMIT, Origin, Serializers
from tests.simulator.loop import at_once


class Invoice(BaseModel):
    note: str = Field(serialization_alias="Note")
    rate: float = float("inf")
    amount: Decimal = Decimal("1.10")
    at: datetime = datetime(2027, 1, 2, tzinfo=UTC)


class AsText(TransferTypeConverter):
    def to_transfer_type(self, value):
        return value.note

    def from_transfer_type(self, value, type_hint):
        return type_hint(note=value)


@transfer_type_convertible(AsText)
class Memo(BaseModel):
    note: str


class WithoutDefaults(PydanticPayloadConverter):
    def __init__(self):
        super().__init__(ToJsonOptions(exclude_unset=True))


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return payloads[::-1]

    decode = encode


def serializer_for(converter):
    return Serializers(converter).at(Origin("default", "1", "charge", "orders", "w", "Order"))


@given(st.text(), st.sampled_from([1, 100, 20_000, INLINE_LIMIT]))
def test_the_shortcut_gives_the_bytes_that_temporal_would(text, times):
    serializer = serializer_for(pydantic_data_converter)
    for value in (Invoice(note=text[:3] * times), RootModel(text)):
        assert serializer.serialize_model(value) == at_once(serializer.serialize([value]))


@pytest.mark.parametrize(
    ("converter", "value"),
    [
        (pydantic_data_converter, Memo(note="converted first")),
        (pydantic_data_converter, b"not JSON"),
        (DataConverter(payload_converter_class=WithoutDefaults), Invoice(note="")),
        (dataclasses.replace(pydantic_data_converter, payload_codec=Reversing()), Invoice(note="")),
    ],
)
def test_the_shortcut_never_bypasses_what_a_user_has_set_up(converter, value):
    assert serializer_for(converter).serialize_model(value) is None
