import asyncio

import pytest
from temporalio import activity

from temporal_once import (
    Declined,
    NothingToUndo,
    OperationConflict,
    OutcomeUnknown,
    Undone,
    Voided,
    guarded,
)
from temporal_once._guard.attempt import Attempt
from temporal_once._guard.guard import RecordMissing
from temporal_once._rules.operations.origin import Origin
from tests.guard.rig import (
    NO_QUERY,
    Charge,
    Provider,
    after,
    raises,
    reply_lost,
    request_lost,
    seconds,
    succeeds,
)
from tests.support.waiting import eventually


async def test_an_undo_runs_once_and_the_old_success_never_replays(rig):
    provider = Provider()
    node = await rig.node(provider)
    await node.call(provider.charge)
    undos = await asyncio.gather(*(node.call(provider.refund) for _ in range(5)))
    assert (undos, provider.refunds, await rig.state()) == (
        ["refunded"] * 5,
        ["receipt 1"],
        "undone",
    )
    with pytest.raises(Undone):
        await node.call(provider.charge)


async def test_an_undo_that_comes_first_voids_the_charge(rig):
    provider = Provider()
    node = await rig.node(provider)
    with pytest.raises(NothingToUndo):
        await node.call(provider.refund)
    with pytest.raises(Voided):
        await node.call(provider.charge)
    assert provider.references == provider.refunds == []


async def test_an_undo_waits_for_a_charge_in_transit(rig):
    go = asyncio.Event()
    provider = Provider(after(go, succeeds))
    node = await rig.node(provider)
    charging = node.start(provider.charge)
    await provider.sending.wait()
    refunding = node.start(provider.refund)
    await eventually(lambda: provider.asked > 3)
    go.set()
    assert (await refunding, provider.refunds) == ("refunded", ["receipt 1"])
    with pytest.raises(Undone):
        await charging


@pytest.mark.parametrize(("fault", "refunds"), [(reply_lost, ["receipt 1"]), (request_lost, [])])
async def test_an_undo_settles_a_charge_in_doubt_first(rig, fault, refunds):
    provider = Provider(fault)
    node = await rig.node(provider)
    with pytest.raises(OutcomeUnknown):
        await node.call(provider.charge)
    await asyncio.gather(node.call(provider.refund), return_exceptions=True)
    assert (provider.refunds, await rig.state()) == (refunds, "undone" if refunds else "voided")


async def test_a_dedupe_window_is_no_proof_for_an_undo_and_ends_resends(rig):
    provider = Provider(reply_lost, absent_after=NO_QUERY, provider_dedupes_for=seconds(600))
    node = await rig.node(provider)
    for function in (provider.charge, provider.refund, provider.charge):
        with pytest.raises(OutcomeUnknown):
            await node.call(function)
    assert (len(provider.references), await rig.review_kinds()) == (1, ["no_proof"])


async def test_a_declined_charge_has_nothing_to_undo(rig):
    provider = Provider(raises(Declined()))
    node = await rig.node(provider)
    with pytest.raises(Declined):
        await node.call(provider.charge)
    with pytest.raises(NothingToUndo):
        await node.call(provider.refund)


async def test_a_refused_undo_leaves_a_review_until_it_is_reopened_and_done(rig):
    provider = Provider()
    node = await rig.node(provider)
    await node.call(provider.charge)
    provider.refund_error = Declined("account closed")
    with pytest.raises(Declined):
        await node.call(provider.refund)
    assert (await rig.state(), await rig.review_kinds()) == ("undoing", ["undo_failed"])
    refund, provider.refund_error = await rig.operation("refund"), None
    await rig.operator.reopen(refund.id, seen=refund.revision, by="on call", reason="new account")
    await node.call(provider.refund)
    assert (await rig.state(), await rig.review_kinds()) == ("undone", [])


async def test_an_operation_has_one_undo(rig):
    provider = Provider()

    @guarded(key=("tenant", "order"), undoes=provider.charge)
    @activity.defn
    async def void(request: Charge) -> None:
        provider.refunds.append("void")

    node = await rig.node(provider.charge, provider.refund, void)
    await node.call(provider.charge)
    await node.call(provider.refund)
    with pytest.raises(OperationConflict, match="undone once at most"):
        await node.call(void)
    assert provider.refunds == ["receipt 1"]


async def test_an_undo_is_not_answered_from_an_unrelated_operation(rig):
    @guarded(key="order")
    @activity.defn
    async def ship(order: str) -> str:
        return "shipped"

    provider = Provider()
    node = await rig.node(provider.charge, provider.refund, ship)
    await node.call(ship, "1042")
    shipment = await rig.operation("ship")
    asking = Attempt.for_status(Origin("default"), (), may_send=False, operation=shipment.id)
    with pytest.raises(RecordMissing):
        await node.guard.check(node.operations[provider.refund], asking)
