"""A provider in memory, and a right way to charge at it."""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity

from temporal_once import Applied, NotFound, current_operation, guarded, status_query

ABSENT_AFTER = timedelta(minutes=10)


@dataclass
class Charge:
    order_id: str
    note: str = ""


class Bank:
    def __init__(self, dedupes=False):
        self.ledger = []
        self._dedupes = dedupes

    def pay(self, order_id, reference):
        if not (self._dedupes and self.find(reference) != NotFound()):
            self.ledger.append((order_id, reference))
        return f"receipt for {order_id}"

    def find(self, reference):
        orders = [order_id for order_id, known in self.ledger if known == reference]
        return Applied(f"receipt for {orders[0]}") if orders else NotFound()

    def count(self, order_id):
        return sum(known == order_id for known, _ in self.ledger)


def charge_at(bank, *, sends=None, answers=None, absent_after=ABSENT_AFTER, **declared):
    """`sends` gives the reference, and `answers` is the status query, or False for none."""

    @guarded(**{"key": "order_id", **declared})
    @activity.defn
    async def charge(request: Charge) -> str:
        return bank.pay(request.order_id, sends() if sends else current_operation().id)

    async def charge_status(request: Charge):
        return answers(request) if answers else bank.find(current_operation().id)

    if answers is not False:
        status_query(charge, absent_after=absent_after)(charge_status)
    return charge


class Till:
    """Sync methods, with two arguments, a checkpoint and an undo."""

    def __init__(self):
        self.charges, self.refunds = Bank(), Bank()

    @guarded(key=("tenant", "order_id"))
    @activity.defn
    def charge(self, tenant: str, order_id: str) -> str:
        intent = current_operation().checkpoint_sync("intent", activity.info().workflow_run_id)
        return self.charges.pay(order_id, intent)

    @status_query(charge, absent_after=ABSENT_AFTER)
    def find_charge(self, tenant: str, order_id: str):
        return self.charges.find(current_operation().checkpoints.get("intent"))

    @guarded(key=("tenant", "order_id"), undoes=charge)
    @activity.defn
    def refund(self, tenant: str, order_id: str) -> str:
        return self.refunds.pay(order_id, current_operation().id)

    @status_query(refund, absent_after=ABSENT_AFTER)
    def find_refund(self, tenant: str, order_id: str):
        return self.refunds.find(current_operation().id)
