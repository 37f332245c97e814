import asyncio

import pytest

from temporal_once.http import AsyncClient
from tests.support.waiting import eventually


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_call_that_is_cancelled_twice_leaves_no_socket_open(turns, stack):
    """As when its timeout and the end of its lease come together, after a freeze."""
    readers = []

    def stay_silent(reader, writer):
        readers.append(reader)
        stack.callback(writer.close)

    server = await asyncio.start_server(stay_silent, "127.0.0.1", 0)
    stack.callback(server.close)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    http = await stack.enter_async_context(AsyncClient(url, trust_env=False))
    calling = asyncio.create_task(http.get("/"))
    [reader] = await eventually(lambda: readers)
    await reader.readuntil(b"\r\n\r\n")

    calling.cancel()
    for _ in range(turns):
        await asyncio.sleep(0)
    calling.cancel()
    await asyncio.wait([calling])

    assert calling.cancelled()
    assert await asyncio.wait_for(reader.read(), 20) == b""
