from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel
from temporalio import activity

from temporal_once import (
    Declined,
    NeedsReview,
    OutcomeUnknown,
    RequestMismatch,
    ResultUnavailable,
    current_operation,
    guarded,
)
from tests.guard.rig import Charge, Provider, raises
from tests.support.codec import encrypting, everything_in

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


@dataclass
class Line:
    price: Decimal = Decimal("10.0")
    trace: str = ""


@dataclass
class Order:
    id: str = "1"
    name: str = "Zo\u00eb"
    at: datetime = NOON
    tags: set[str] = field(default_factory=lambda: {"a", "b", "c"})
    notes: dict[str, int] = field(default_factory=lambda: {"x": 1, "y": 2})
    lines: list[Line] = field(default_factory=lambda: [Line()])


@guarded(key="id", ignore="lines.trace")
@activity.defn
async def place(order: Order) -> str:
    return current_operation().id


async def test_form_is_not_meaning(rig):
    node = await rig.node(place)
    same = Order(
        name="Zoe\u0308",
        at=NOON.astimezone(timezone(timedelta(hours=3))),
        tags={"c", "b", "a"},
        notes={"y": 2, "x": 1},
        lines=[Line(Decimal("10.00"), trace="retry")],
    )
    assert await node.call(place, Order()) == await node.call(place, same)


async def test_a_mismatch_names_fields_and_state_but_no_values(rig):
    node = await rig.node(place)
    await node.call(place, Order())
    other = Order(notes={"secret": 1}, lines=[Line(Decimal("99.5"))])
    with pytest.raises(
        RequestMismatch, match=r"is succeeded .* differs in notes, lines\.price\."
    ) as raised:
        await node.call(place, other)
    assert raised.value.non_retryable
    assert "secret" not in str(raised.value) and "99.5" not in str(raised.value)


async def test_a_new_field_or_parameter_at_its_default_matches_old_records(rig):
    class Later(BaseModel):
        tenant: str = "acme"
        order: str = "1042"
        amount: Decimal = Decimal(10)
        coupon: str | None = None

    @guarded(key=("request.tenant", "request.order"), name="charge")
    @activity.defn
    async def renamed(request: Later, rush: bool = False) -> str:
        return "ran again"

    provider = Provider()
    await (await rig.node(provider)).call(provider.charge)
    node = await rig.node(renamed)
    assert await node.call(renamed, Later().model_dump(mode="json")) == "receipt 1"
    with pytest.raises(RequestMismatch, match="differs in rush"):
        await node.call(renamed, Later(), True)


def returns(value):
    async def step(provider):
        provider.apply()
        return value

    return step


async def test_large_requests_and_results_replay_whole(rig):
    provider = Provider(returns("r" * 1_000_000))
    node = await rig.node(provider)
    for trace in "ab":
        assert await node.call(provider.charge, Charge(trace=trace * 400_000)) == "r" * 1_000_000
    found = await rig.operation()
    assert found.result_size > 1_000_000 and found.request_size > 400_000
    assert len((await node.store.read(found.id)).result) < 100


@pytest.mark.parametrize("result", [object(), "r" * 3_000_000], ids=["unserialisable", "too large"])
async def test_a_result_that_cannot_be_delivered_is_still_a_success(rig, result):
    provider = Provider(returns(result))
    node = await rig.node(provider)
    for _ in range(2):
        with pytest.raises(ResultUnavailable, match="succeeded and will not run again"):
            await node.call(provider.charge)
    assert (len(provider.ledger), await rig.review_kinds()) == (1, ["undeliverable"])
    await rig.resolve("applied", result="a reference")
    assert [await node.call(provider.charge), await rig.review_kinds()] == ["a reference", []]


async def test_with_a_codec_nothing_but_key_fields_is_readable(rig):
    async def checkpoints_and_fails(provider):
        await current_operation().checkpoint("intent", "SECRET checkpoint")
        raise RuntimeError("SECRET error")

    sends = [
        returns("SECRET result"),
        returns("SECRET" * 60_000),
        raises(Declined("SECRET", "SECRET")),
    ]
    provider = Provider(*sends, checkpoints_and_fails, answers=[NeedsReview("SECRET")] * 99)
    node = await rig.node(provider, converter=encrypting)

    def call(order, workflow):
        return node.call(
            provider.charge, Charge(order=order, trace="SECRET"), workflow=workflow, timeout=2
        )

    for workflow in ("first", "with another codec key"):
        assert await call("small", workflow) == "SECRET result"
        assert await call("large", workflow) == "SECRET" * 60_000
        with pytest.raises(Declined, match="SECRET"):
            await call("declined", workflow)
        with pytest.raises(OutcomeUnknown):
            await call("unknown", workflow)
    stored = await everything_in(rig.url)
    assert b"SECRET" not in stored and b"ambiguous" in stored


async def test_a_persons_result_that_only_the_workers_can_fault_reaches_no_caller(rig):
    class Payout(BaseModel):  # local, so the operator cannot find the class
        id: Annotated[str, AfterValidator(lambda id: id if id.startswith("po_") else int("x"))]

    @guarded(key="order")
    @activity.defn
    async def pay(request: Charge) -> Payout:
        raise TimeoutError

    node = await rig.node(pay)

    async def stays_unknown():
        with pytest.raises(OutcomeUnknown):
            await node.call(pay, attempt=2)
        return await rig.operator.reviews()

    await stays_unknown(), await stays_unknown()
    await rig.resolve("applied", result={"id": "98123"})
    [review] = await stays_unknown()
    assert (review.kind, await stays_unknown()) == ("undeliverable", [review])

    await rig.resolve("applied", result={"id": "po_1"})
    assert (await node.call(pay, attempt=2), await rig.review_kinds()) == (Payout(id="po_1"), [])
