"""The quick way to write and read a value gives what Temporal's default converter would."""

from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from typing import Any, Literal, NewType
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from temporalio.converter import DataConverter

from temporal_once._guard.plain_types import plain_decoder
from temporal_once._guard.serializers import Serializers, json_payload
from temporal_once._rules.operations.origin import Origin

DEFAULT = DataConverter.default.payload_converter
SERIALIZER = Serializers(DataConverter.default).at(Origin("default"))
Rail = StrEnum("Rail", ["CARD", "BANK"])
Urgency = IntEnum("Urgency", ["LOW", "HIGH"])
Colour = Enum("Colour", ["RED"])
Sku = NewType("Sku", str)


@dataclass(frozen=True)
class Line:
    sku: Sku
    price: float = 1.0
    _tag: str = ""


@dataclass(slots=True)
class Bundle:
    parts: list["Bundle"]
    _note: str = ""


ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=45, seconds=7))])
ANYTHING = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([10**30, 1e16, -0.0, "\ud800", Colour.RED, Rail.CARD, {1: 2}, (1,), {1}]),
    st.floats(),
    st.text(),
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.datetimes(timezones=ZONES),
    st.builds(Line, st.text(), st.floats() | st.integers()),
)
FITTING = {
    str: st.text(),
    int: st.integers(),
    float: st.floats() | st.integers(),
    bool: st.booleans(),
    datetime: st.datetimes(timezones=ZONES),
    UUID: st.uuids(),
    Rail: st.sampled_from(Rail),
    Urgency: st.sampled_from(Urgency),
    Literal["a", 1]: st.sampled_from(["a", 1, True]),
    Line | None: st.none() | st.builds(Line, st.text(), st.floats()),
    Bundle: st.builds(Bundle, st.lists(st.builds(Bundle, st.just([]), st.text())), st.text()),
    list[int]: st.lists(st.integers()),
    list: st.lists(ANYTHING, max_size=2),
    dict[str, Any]: st.dictionaries(st.text(), ANYTHING, max_size=2),
    Any: ANYTHING,
}
HOLDERS = {hint: make_dataclass("Holder", [("value", hint)]) for hint in FITTING}


def by_the_converter(payloads, hint):
    try:
        return repr(DEFAULT.from_payloads(payloads(), [hint])[0])
    except Exception:
        return None


@pytest.mark.parametrize("hint", FITTING, ids=str)
@given(data=st.data())
def test_a_value_is_stored_and_copied_as_the_converter_would(hint, data):
    kind = HOLDERS[hint]
    value = kind(data.draw(FITTING[hint] | ANYTHING))
    expected = by_the_converter(lambda: DEFAULT.to_payloads([value]), kind)
    assert plain_decoder(kind)

    if json := SERIALIZER.json_of(value):
        # A workflow that calls by name reads a replayed result with no type to go by.
        untyped = by_the_converter(lambda: DEFAULT.to_payloads([value]), None)
        assert by_the_converter(lambda: [json_payload(json)], None) == untyped
    if copy := SERIALIZER.copy_of(value, kind):
        assert by_the_converter(lambda: [json_payload(copy.json)], kind) == expected
        assert copy.value == DEFAULT.from_payloads([json_payload(copy.json)], [kind])[0]
        assert copy.value is not value


def test_a_plain_dataclass_is_copied_without_the_converter(monkeypatch):
    monkeypatch.setattr(SERIALIZER, "converter", None)
    bundle = Bundle([Bundle([], "Zoë")])
    assert SERIALIZER.copy_of(bundle, Bundle).value == bundle


@dataclass
class Scaled:
    cents: int

    def __init__(self, cents):
        self.cents = 100 * cents


@dataclass
class Lowered:
    name: str

    def __setattr__(self, name, value):
        super().__setattr__(name, value.lower())


@dataclass
class EqualById:
    id: str

    def __eq__(self, other):
        return self.id == other.id


@pytest.mark.parametrize(
    "hint",
    [
        Scaled,
        Lowered,
        EqualById,
        list[Scaled],
        int | float,
        dict[int, str],
        bytes,
        Decimal,
        Colour,
        make_dataclass("Uncompared", [("image", Any, field(compare=False))]),
        make_dataclass("Derived", [("tax", int, field(init=False))]),
        make_dataclass("Seeded", [("seed", InitVar[int])]),
        make_dataclass("Unresolved", [("part", "Missing")]),
    ],
    ids=str,
)
def test_a_type_that_could_be_read_differently_is_left_to_the_converter(hint):
    assert plain_decoder(hint) is None


@pytest.mark.parametrize(
    "result", [Line(Sku("Zoë")), HOLDERS[datetime](datetime(2027, 1, 4, tzinfo=UTC))]
)
def test_a_result_is_stored_in_the_form_that_temporal_gets(result):
    assert SERIALIZER.json_of(result) == DEFAULT.to_payloads([result])[0].data
