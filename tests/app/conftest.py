import contextlib

import pytest

from storefront.stack import deploy
from tests.app.rig import Rig


@pytest.fixture
async def open_shop(temporal_address, task_queue, tmp_path):
    """Opens a shop with real worker and sandbox processes, for the length of the test."""
    async with contextlib.AsyncExitStack() as stack:

        async def opened(temporal=temporal_address, **options):
            options = {"task_queue": task_queue, **options}
            rig = Rig(await stack.enter_async_context(deploy(temporal, tmp_path, **options)))
            await rig.sandbox.behave(delivery_takes=0)
            await rig.shop.restock({"teapot": 1000, "cup": 1000})
            return rig

        yield opened


@pytest.fixture
async def rig(open_shop):
    return await open_shop()
