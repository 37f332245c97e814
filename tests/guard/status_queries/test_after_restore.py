"""After lost commits, where the provider cannot say what they were."""

import asyncio
import json

import pytest
from sqlalchemy import delete, select, update

from temporal_once import (
    Applied,
    Declined,
    NotFound,
    NothingToUndo,
    NotSent,
    OutcomeUnknown,
    Undone,
    current_operation,
    status_query,
)
from temporal_once._guard.restore_detector import RestoreDetector
from temporal_once._rules.keys import generation_id
from temporal_once._rules.operations import proof
from temporal_once._store.memory import MemoryStore
from temporal_once._store.schema import tables
from temporal_once.inbox import Inbox, Source
from temporal_once.operator import Operator
from tests.guard.rig import NO_QUERY, Charge, Provider, after, raises, request_lost, seconds
from tests.support.waiting import eventually
from tests.worker.housekeeping.calls import SIGNED

OLD = 3600  # the age of a workflow that began before the gap


async def lose_everything(rig, node, *, marked=True):
    def wipe(connection):
        for table in reversed(tables.metadata.sorted_tables):
            if table not in (tables.store, tables.definitions):
                connection.execute(delete(table))

    await node.store.database.write(wipe)
    if marked:
        await rig.operator.mark_restored()


async def test_a_worker_misses_its_own_last_commit_with_no_witness(rig):
    provider = Provider()
    node = await rig.node(provider.charge, lease=1)
    receipt = await node.call(provider.charge)
    await lose_everything(rig, node, marked=False)
    await node.guard.runtime.restore_detector.check()

    assert await node.call(provider.charge) == receipt
    assert len(provider.ledger) == 1
    assert await rig.review_kinds() == ["lost_commits"]


async def test_a_sender_whose_claim_is_lost_does_not_wait_out_its_timeout(rig):
    async def applied_and_lost(provider):
        await lose_everything(rig, node)
        return provider.apply()

    provider = Provider(applied_and_lost)
    node = await rig.node(provider.charge, lease=1)
    with pytest.raises(OutcomeUnknown):
        await asyncio.wait_for(node.call(provider.charge, timeout=3600), 20)

    assert await node.call(provider.charge, attempt=2) == "receipt 1"
    assert (len(provider.ledger), await rig.review_kinds()) == (1, ["lost_commits"])


async def test_a_healthy_call_asks_and_reads_nothing(rig):
    provider = Provider()
    node = await rig.node(provider)
    await node.call(provider.charge, Charge(order="warm"))
    await node.guard.runtime.restore_detector.catch_up()
    node.store.reads = node.store.writes = 0
    await node.call(provider.charge)

    assert (provider.asked, node.store.reads, node.store.writes) == (0, 0, 2)


async def test_with_no_gap_a_retry_that_finds_no_record_asks_once(rig):
    provider = Provider(answers=[None, raises(ConnectionError())])
    node = await rig.node(provider)
    receipt = await node.call(provider.charge)
    await lose_everything(rig, node, marked=False)
    node = await rig.node(provider)

    assert await node.call(provider.charge, attempt=2) == receipt
    await node.call(provider.charge, Charge(order="never sent"), attempt=2)
    assert (provider.asked, len(provider.ledger)) == (2, 2)


@pytest.mark.parametrize("absent_after", [NO_QUERY, None])
async def test_without_proof_only_an_old_workflow_waits_for_a_person(rig, absent_after):
    provider = Provider(absent_after=absent_after)
    await rig.node(provider)
    await rig.operator.mark_restored()
    node = await rig.node(provider)

    await node.call(provider.charge, Charge(order="new"))
    with pytest.raises(OutcomeUnknown):
        await node.call(provider.charge, Charge(order="old"), age=OLD, timeout=0.5)
    assert len(provider.ledger) == 1
    assert await rig.review_kinds() == ["lost_commits", "no_proof"]


async def test_an_old_success_whose_undo_cannot_be_asked_about_waits_for_a_person(rig):
    provider = Provider()
    receipt = await (await rig.node(provider)).call(provider.charge)
    await rig.operator.mark_restored()
    node = await rig.node(provider)

    async def replay_and_decide(resolution):
        with pytest.raises(OutcomeUnknown):
            await node.call(provider.charge)
        [review] = await rig.operator.reviews(kind="unverified")
        await rig.operator.resolve(review.id, resolution, seen=review.revision, **SIGNED)

    await replay_and_decide("acknowledged")
    assert await node.call(provider.charge) == receipt
    await rig.operator.mark_restored()
    await node.guard.runtime.restore_detector.check()
    await replay_and_decide("applied")
    with pytest.raises(Undone):
        await node.call(provider.charge)


async def test_after_the_review_an_old_workflow_still_asks_before_nothing_to_undo(rig):
    provider = Provider()
    node = await rig.node(provider)
    receipt = await node.call(provider.charge)
    await lose_everything(rig, node)
    await rig.resolve("acknowledged")
    node = await rig.node(provider, lease=0.5)

    await node.call(provider.refund, age=OLD)
    assert provider.refunds == [receipt]
    with pytest.raises(NothingToUndo):
        await node.call(provider.refund, Charge(order="never charged"), age=OLD)
    asked = provider.asked
    await node.call(provider.charge, Charge(order="new"))
    assert provider.asked == asked


async def test_the_sweeper_asks_about_an_open_key_that_a_gap_may_have_sent(rig):
    provider = Provider(raises(NotSent()))
    node = await rig.node(provider, lease=1)
    with pytest.raises(NotSent):
        await node.call(provider.charge)
    provider.ledger += provider.references
    await rig.operator.mark_restored()
    await node.guard.runtime.restore_detector.check()

    assert (await rig.operation()).check_at is not None

    async def is_settled():
        record = await node.store.read((await rig.operation()).id)
        await node.guard.sweep(node.operations[provider.charge], record)
        return await rig.state() in ("succeeded", "voided")

    await eventually(is_settled)
    assert await rig.state() == "succeeded"


async def test_a_sender_from_before_a_gap_overwrites_no_record_that_was_made_again(rig):
    reply = asyncio.Event()
    provider = Provider(after(reply, request_lost))
    node = await rig.node(provider.charge)
    sending = node.start(provider.charge)
    await provider.sending.wait()
    await lose_everything(rig, node)
    await rig.operator.import_operation(provider.charge, Charge(), result="receipt", **SIGNED)
    await node.guard.runtime.restore_detector.check()
    reply.set()

    assert await sending == "receipt"
    assert await rig.state() == "succeeded"


def with_a_refund_query(provider, answer):
    async def refund_status(request):
        return await answer(current_operation().id)

    status_query(provider.refund, absent_after=seconds(0.1))(refund_status)
    return provider


async def test_a_success_is_not_replayed_if_its_refund_was_refused_and_reopened_in_a_gap(rig):
    references = []

    async def answer(reference):
        references.append(reference)
        return Declined("try later") if reference == references[0] else Applied("refunded")

    provider = with_a_refund_query(Provider(), answer)
    await (await rig.node(provider)).call(provider.charge)
    await rig.operator.mark_restored()

    with pytest.raises(Undone):
        await (await rig.node(provider, lease=0.5)).call(provider.charge)


async def test_an_undo_closes_its_original_again_before_it_sends(rig):
    async def answer(reference):
        if not states:  # the undo has closed its original, and now a gap takes that
            states.append(await rig.state())
            back = update(tables.operations).values(state="succeeded", undo=None)
            await node.store.database.write(lambda connection: connection.execute(back))
        return NotFound()

    class Refunds(list):
        def append(self, receipt):
            with node.store.database.engine(sync=True).connect() as connection:
                charge = tables.operations.c.name == "charge"
                states.append(connection.scalar(select(tables.operations.c.state).where(charge)))

    provider, states = with_a_refund_query(Provider(), answer), []
    provider.refunds = Refunds()
    await (await rig.node(provider)).call(provider.charge)
    await rig.operator.mark_restored()
    node = await rig.node(provider, lease=0.5)
    await node.call(provider.refund)

    assert states == ["undoing", "undoing"]


@pytest.mark.parametrize("sent_in", [1, 2, None], ids=["sent", "reopened and sent", "not sent"])
async def test_the_sweeper_asks_about_an_undo_whose_whole_record_was_lost(rig, sent_in):
    async def answer(reference):
        was_sent = sent_in and reference == generation_id(record.undo, sent_in)
        return Applied("refunded") if was_sent else NotFound()

    def lose_the_undo(connection):
        connection.execute(delete(tables.journal))
        connection.execute(delete(tables.operations).where(tables.operations.c.name == "refund"))
        connection.execute(update(tables.operations).values(state="undoing"))

    provider = with_a_refund_query(Provider(), answer)
    node = await rig.node(provider)
    await node.call(provider.charge)
    await node.call(provider.refund)
    await node.store.database.write(lose_the_undo)
    await rig.operator.mark_restored()
    node = await rig.node(provider)

    record = await node.store.read((await rig.operation()).id)
    await node.guard.sweep(node.operations[provider.charge], record)

    assert (await rig.state(), len(provider.refunds)) == ("undone" if sent_in else "undoing", 1)


async def test_a_write_based_on_a_reading_from_before_a_gap_loses(rig):
    provider = Provider(request_lost)
    node = await rig.node(provider)
    with pytest.raises(OutcomeUnknown):
        await node.call(provider.charge)
    before = await node.store.read((await rig.operation()).id)
    await rig.operator.mark_restored()

    policy = node.operations[provider.charge].policy
    assert not await node.store.write(proof.release(before, policy, "found_absent"))
    assert await rig.state() == "in_doubt"


async def test_a_subjects_sequence_passes_any_that_a_workflow_may_remember(rig):
    node = await rig.node(Provider())

    async def sequence_after(*versions):
        async with Inbox(rig.url) as inbox:
            for version in versions:
                event = {"id": str(version), "version": version, "state": f"step {version}"}
                await inbox.receive({"source": "carrier", "subject": "parcel", **event})
            head = select(tables.subjects.c.head)
            return json.loads(await node.store.database.read(lambda c: c.scalar(head)))["sequence"]

    remembered = await sequence_after(1, 2, 3)
    await lose_everything(rig, node)
    assert await sequence_after(4) > remembered


async def test_a_resend_does_not_count_on_checkpoints_that_a_gap_may_have_taken(rig):
    provider = Provider(request_lost, absent_after=NO_QUERY, provider_dedupes_for=seconds(3600))
    with pytest.raises(OutcomeUnknown):
        await (await rig.node(provider)).call(provider.charge)
    await rig.operator.mark_restored()

    with pytest.raises(OutcomeUnknown):
        await (await rig.node(provider)).call(provider.charge, attempt=2)
    assert len(provider.references) == 1
    assert await rig.review_kinds() == ["lost_commits", "no_proof"]


async def test_a_failover_just_before_a_new_witness_is_noticed_before_that_is_published():
    restore_detector = RestoreDetector(store := MemoryStore())
    await restore_detector.add_restore_marker()
    add_restore_marker = store.add_restore_marker

    async def after_a_failover():
        store.witnesses, store.epoch = [], 1
        return await add_restore_marker()

    store.add_restore_marker = after_a_failover
    await restore_detector.add_restore_marker()

    assert (await store.status()).gap_is_open


async def test_a_source_of_deltas_goes_on_after_a_gap(database_url):
    def moved(version):
        event = {"source": "stock", "subject": "socks", "state": "moved", "data": 2}
        return event | {"id": str(version), "version": version}

    stock = Source("stock", deltas=lambda units, delta: (units or 0) + delta)
    async with Inbox(database_url, sources=[stock]) as inbox:
        await inbox.receive(moved(1))
        async with Operator(database_url) as operator:
            await operator.mark_restored()
        assert (await asyncio.wait_for(inbox.receive(moved(2)), 30)).decision == "applied"
        assert await inbox.data(await inbox.subject("stock", "socks")) == 4
