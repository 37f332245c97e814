import asyncio
import inspect
import time


async def eventually(probe, timeout=60.0, every=0.05):
    """Poll `probe`, sync or async, until it returns something true, and return that."""
    give_up = time.monotonic() + timeout
    while True:
        found = probe()
        if inspect.isawaitable(found):
            found = await found
        if found:
            return found
        assert time.monotonic() < give_up, f"still {found!r} after {timeout} s"
        await asyncio.sleep(every)
