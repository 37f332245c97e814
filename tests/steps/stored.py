"""Writes steps and items as a worker would, so that a test needs no Temporal and no waiting."""

import asyncio
import random

from temporalio.contrib.pydantic import pydantic_data_converter

from temporal_once import Applied, guarded
from temporal_once._guard.declarations.decorators import declaration_of
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.guard import DEFAULT_LEASE
from temporal_once._guard.payloads import TEMPORAL_PAYLOAD_LIMIT, Payloads
from temporal_once._rules.operations import callers, proof, sending
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.sending import Outcome, OutcomeKind
from temporal_once._rules.references import batch_reference
from temporal_once._rules.review_kinds import ReviewKind, ReviewRequest
from temporal_once._store.store import SqlStore
from tests.steps.bank import Payout

SIGNED = {"by": "on call", "reason": "checked"}
BY = ("--by", "on call", "--reason", "checked")


@guarded(key="seller", if_unknown=Applied("made up"))
async def ping(payout: Payout) -> str:
    return "pinged"


class Sender:
    def __init__(self, store):
        self.store, self.chance = store, random.Random(1)
        self.payloads = Payloads(store, pydantic_data_converter, TEMPORAL_PAYLOAD_LIMIT)

    async def declare(self, step):
        self.guarded = GuardedActivity(declaration_of(step), step, DEFAULT_LEASE)
        self.guarded.scope = (await self.store.status()).scope or ""
        declared = await self.store.declare([self.guarded.definition])
        self.policy = declared[self.guarded.name].policy
        return self

    async def requests(self, items, call="run/1"):
        origin = Origin("default", "1", "pay_all", "payouts", "pay-day", "PayDay")
        caller = callers.step_attempt(call, 1)
        return [await self.payloads.request(self.guarded, origin, [i], call=caller) for i in items]

    async def change(self, ids, rule):
        records = await asyncio.gather(*map(self.store.read, ids))
        assert all(await asyncio.gather(*(self.store.write(rule(each)) for each in records)))

    async def in_doubt(self, items, call="run/1"):
        """Send the items, in one batch if they are a batch's, and lose the reply."""
        self.batch = batch_reference(self.policy.reference_form, self.chance.getrandbits(128))
        batch, policy = self.batch * self.policy.is_batch, self.policy
        blanks = [request.blank for request in await self.requests(items, call)]
        claims = [sending.claim(each, policy, 1, each, {}, (), call, batch) for each in blanks]
        assert all(await asyncio.gather(*map(self.store.write, claims)))
        ids = [each.id for each in blanks]
        await self.change(ids, lambda r: sending.finish(r, policy, r, Outcome(OutcomeKind.UNKNOWN)))
        return ids

    async def review(self, ids, kind=ReviewKind.NO_PROOF):
        request = ReviewRequest(kind, f"It is {kind}.")
        await self.change(ids, lambda r: proof.request_review(r, self.policy, request))

    async def conclude(self, ids, result, event="found_applied"):
        outcome = await self.payloads.success(await self.store.read(ids[0]), result)
        await self.change(ids, lambda r: sending.conclude(r, self.policy, event, outcome))


async def assume_one(url):
    await (store := SqlStore(url)).open()
    try:
        sender = await Sender(store).declare(ping)
        await sender.conclude(await sender.in_doubt([Payout("a")]), "made up", "assumed")
    finally:
        await store.close()
