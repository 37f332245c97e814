"""Runs the Stripe activities attempt by attempt, and reads localstripe's books."""

import contextlib
import dataclasses
import sqlite3
from datetime import timedelta

from temporal_once import NotSent, OutcomeUnknown
from temporal_once.operator import Operator
from temporal_once.providers.stripe import Authorisation, Capture, StripeActivities, StripeGateway
from temporal_once.testing import OnceEnvironment

API_KEY = "sk_test_loopback"
GOOD_CARD, BAD_CARD = "pm_card_visa", "pm_card_chargeCustomerFail"


def an_authorisation(**fields):
    usual = {"tenant": "acme", "reference": "order-1", "amount": 1999, "currency": "EUR"}
    return Authorisation(**{**usual, "payment_method": GOOD_CARD, **fields})


class Books:
    """What localstripe holds, read past the proxy."""

    def __init__(self, http):
        self.http = http

    async def all(self, collection):
        response = await self.http.get(f"/v1/{collection}", params={"limit": 1000})
        return response.raise_for_status().json()["data"]

    async def post(self, path, **form):
        return (await self.http.post(f"/v1/{path}", data=form)).raise_for_status().json()

    async def card(self, number):
        details = {"number": number, "exp_month": 1, "exp_year": 2040, "cvc": "123"}
        form = {f"card[{name}]": value for name, value in details.items()}
        return (await self.post("payment_methods", type="card", **form))["id"]

    async def summary(self):
        """The status of each intent that has a successful charge, and each refund's amount."""
        charged = [c["payment_intent"] for c in await self.all("charges") if c["paid"]]
        statuses = {each["id"]: each["status"] for each in await self.all("payment_intents")}
        refunds = sorted(refund["amount"] for refund in await self.all("refunds"))
        return [statuses[intent] for intent in charged], refunds


class Attempts:
    """Runs guarded activities on one store, as a worker would, one attempt at a time."""

    def __init__(self, file):
        self.url = f"sqlite:///{file}"
        self._file = file

    async def attempt(self, activity, request, patience=60, number=1):
        environment = OnceEnvironment(database=self.url, timeout=timedelta(seconds=patience))
        environment.info = dataclasses.replace(environment.info, attempt=number)
        return await environment.run(activity, request)

    async def retried(self, activity, request):
        for _ in range(3):
            with contextlib.suppress(NotSent, OutcomeUnknown):
                return await self.attempt(activity, request)
        return await self.attempt(activity, request)

    async def stays_unknown(self, activity, request, until):
        """Make short attempts, each of which must end in doubt, until `until()` holds."""
        for _ in range(30):
            try:
                result = await self.attempt(activity, request, patience=2)
            except OutcomeUnknown:
                if await until():
                    return
            else:
                raise AssertionError(f"settled as {result}")
        raise AssertionError("the condition never held")

    def let_pass(self, time):
        """Ages every record, since the guard reads the database's clock."""
        with contextlib.closing(sqlite3.connect(self._file)) as database, database:
            database.execute(
                "UPDATE once_operations SET claimed_at = claimed_at - ?1, stops_at = stops_at - ?1",
                [time.total_seconds()],
            )

    def execute(self, *statements):
        with contextlib.closing(sqlite3.connect(self._file)) as database, database:
            for statement in statements:
                database.execute(statement)

    async def reviews(self):
        async with Operator(self.url) as operator:
            return [review.kind for review in await operator.reviews()]

    async def has_heard(self, name, event):
        async with Operator(self.url) as operator:
            [operation] = await operator.operations(name=name)
            return event in [entry.event for entry in (await operator.show(operation.id)).timeline]


class Rig(Attempts):
    def __init__(self, client, file):
        super().__init__(file)
        self.stripe = StripeActivities(StripeGateway(client, create={}, confirm={}))

    async def held(self):
        payment = await self.attempt(self.stripe.authorise, an_authorisation())
        return Capture(payment_intent=payment.id)

    async def captured(self):
        capture = await self.held()
        await self.attempt(self.stripe.capture, capture)
        return capture
