"""The two decisions that a reset workflow must not make differently.

A reset forgets part of a run's history, but not what that run did. Making a decision an operation
stores it outside the history: the first answer stands, for every run.
"""

from typing import Literal

from temporalio import activity

from activities.models import PARCEL_KEY, Goods, Model, Order, ParcelId
from activities.stock import available
from temporal_once import current_operation, guarded


class Paid(Model):
    """The parcel is paid for, and goes out."""

    payment_id: str
    label_id: str | None = None


class CalledOff(Model):
    """The parcel does not go out, and whatever was done for it is undone."""

    stage: Literal["cancelled", "failed"]
    reason: str


class ShippingDecision(ParcelId):
    outcome: Paid | CalledOff


@guarded(key="id", transactional=True)
@activity.defn
async def accept_order(order: Order) -> list[Goods]:
    """Split the order into parcels: what is in stock together, and each other line by itself."""
    wanted = {line.sku: line.quantity for line in order.lines}
    on_hand = await available(current_operation().connection, wanted)
    ready = {sku: count for sku, count in wanted.items() if on_hand.get(sku, 0) >= count}
    back_orders = [{sku: count} for sku, count in wanted.items() if sku not in ready]
    return [ready, *back_orders] if ready else back_orders


@guarded(key=PARCEL_KEY, ignore="outcome", transactional=True)
@activity.defn(name="seal_fate")  # the name that records and histories hold
async def decide_to_ship_or_cancel(proposal: ShippingDecision) -> ShippingDecision:
    """Return the first decision ever proposed for the parcel: its point of no return."""
    return proposal
