import contextlib

import pytest

from tests.guard.rig import Rig


@pytest.fixture
async def rig(database_url):
    async with contextlib.AsyncExitStack() as stack:
        yield Rig(database_url, stack)
