import threading
from unittest import mock

import pytest

from temporal_once._bulkhead import MAX_THREADS, Bulkhead


async def test_a_spell_in_which_no_thread_can_start_uses_up_no_slot():
    bulkhead, refusal = Bulkhead(), RuntimeError("can't start new thread")
    with mock.patch.object(threading.Thread, "start", side_effect=refusal):
        for _ in range(MAX_THREADS):
            with pytest.raises(RuntimeError):
                await bulkhead.call(str, timeout=30)

    assert await bulkhead.call(str, 7, timeout=30) == "7"
