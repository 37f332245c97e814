from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from temporal_once import InvalidRequest
from temporal_once._rules.keys import generation_id, operation_id


def id_of(*values, name="charge"):
    return operation_id(name, [f"field{n}" for n in range(len(values))], values)


def test_ids_in_users_databases_never_change():
    mixed = ("é", -120, Decimal("10.50"), True, b"\x01", date(2027, 1, 2), timedelta(seconds=1))
    nested = (datetime(2027, 1, 2, tzinfo=UTC), ["a", None], {"b": 1}, {2, 1})
    assert id_of("acme", "1042", 1) == "b3278f23-8a12-8632-ae87-7d6aa2f0605e"
    assert id_of(*mixed) == "a0ad2d00-3887-82ac-ae48-e6a9e270943f"
    assert id_of(*nested) == "c6ce2343-aba0-8bdb-a218-7c765af1936c"
    assert generation_id(id_of("acme", "1042", 1), 2) == "fc20119a-077a-89ac-adc4-647b2d38b585"


def test_an_id_is_a_uuid():
    id = id_of("acme")
    assert (str(UUID(id)), UUID(id).version) == (id, 8)


class Tenant(Enum):
    ACME = "acme"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (10, Decimal("10.00")),
        (Decimal("0.10"), 0.1),
        (0, Decimal("-0.0")),
        ("caf\u00e9", "cafe\u0301"),
        (Tenant.ACME, "acme"),
        (UUID(int=7), str(UUID(int=7))),
        (
            datetime(2027, 1, 2, 12, tzinfo=UTC),
            datetime(2027, 1, 2, 15, tzinfo=timezone(timedelta(hours=3))),
        ),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
    ],
)
def test_form_does_not_change_the_id(one, other):
    assert id_of(one) == id_of(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (("ab", "c"), ("a", "bc")),
        (("a:b",), ("a", "b")),
        (("Acme",), ("acme",)),
        (("acme ",), ("acme",)),
        (("1",), (1,)),
        ((True,), (1,)),
        ((10**40,), (10**40 + 1,)),
        ((Decimal(10**40),), (Decimal(10**40 + 1),)),
    ],
)
def test_other_values_are_another_operation(one, other):
    assert id_of(*one) != id_of(*other)


parts = st.lists(
    st.text("s1:a", min_size=1, max_size=4) | st.integers(-20, 20), min_size=1, max_size=3
)


@given(parts, parts)
def test_keys_are_unambiguous(one, other):
    assert (id_of(*one) == id_of(*other)) == (one == other)


def test_the_name_is_part_of_the_key():
    assert id_of("1042", name="charge") != id_of("1042", name="refund")


@pytest.mark.parametrize("value", [None, "", b"", [], {}])
def test_a_missing_field_is_named(value):
    with pytest.raises(InvalidRequest, match="'field1' of 'charge' is missing"):
        id_of("acme", value)


@pytest.mark.parametrize("value", ["x" * 3000, "a\0b"])
def test_a_key_that_no_index_can_hold_is_refused(value):
    with pytest.raises(InvalidRequest, match="on ids, not on content"):
        id_of(value)
