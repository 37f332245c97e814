"""The loop skips its checks only where they would have done nothing."""

import pytest

from temporal_once import OutcomeUnknown, RequestMismatch
from temporal_once._guard.attempt_loop import CallLoop
from tests.guard.rig import Charge, Provider, reply_lost


async def test_a_record_that_is_in_order_would_pass_every_check_untouched(rig, monkeypatch):
    is_in_order, examine, skipped = CallLoop._is_in_order, CallLoop._examine, []

    async def examine_anyway(loop, record):
        if not is_in_order(loop, record):
            return await examine(loop, record)
        before = dict(vars(loop)), node.store.reads, node.store.writes, provider.asked
        assert await examine(loop, record) is record
        assert (vars(loop), node.store.reads, node.store.writes, provider.asked) == before
        skipped.append(record.state)
        return record

    monkeypatch.setattr(CallLoop, "_is_in_order", lambda loop, record: False)
    monkeypatch.setattr(CallLoop, "_examine", examine_anyway)
    node = await rig.node(provider := Provider(reply_lost))

    with pytest.raises(OutcomeUnknown):
        await node.call(provider.charge)
    assert await node.call(provider.charge) == await node.call(provider.charge)
    with pytest.raises(RequestMismatch):
        await node.call(provider.charge, Charge(amount=11))
    await rig.operator.mark_restored()
    node = await rig.node(provider, lease=0.2)
    await node.call(provider.charge, Charge(order="after the restore"))

    assert set(skipped) == {"open", "succeeded"}
