import pytest

from temporal_once.inbox import Inbox


@pytest.fixture
def open_inbox(stack, database_url):
    return lambda *sources, **options: stack.enter_async_context(
        Inbox(database_url, sources=sources, **options)
    )


@pytest.fixture
async def inbox(open_inbox):
    return await open_inbox()
