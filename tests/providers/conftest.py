import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import stripe

from tests.providers.proxy import Proxy
from tests.providers.rig import API_KEY, Attempts, Books, Rig


@pytest.fixture(autouse=True)
def stay_on_loopback(monkeypatch):
    monkeypatch.setattr(stripe, "enable_telemetry", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def localstripe_url():
    launcher = Path(__file__).with_name("localstripe_server.py")
    with subprocess.Popen([sys.executable, launcher], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@pytest.fixture
async def books(localstripe_url):
    headers = {"authorization": f"Bearer {API_KEY}"}
    async with httpx.AsyncClient(base_url=localstripe_url, headers=headers, timeout=60) as http:
        (await http.delete("/_config/data")).raise_for_status()
        yield Books(http)


@pytest.fixture
async def proxy(books):
    async with Proxy(books.http) as proxy:
        yield proxy


@pytest.fixture
async def stripe_client(proxy):
    http = stripe.HTTPXClient()
    # The adapter has to switch these retries off.
    yield stripe.StripeClient(
        API_KEY, base_addresses={"api": proxy.url}, http_client=http, max_network_retries=2
    )
    await http.close_async()


@pytest.fixture
def rig(stripe_client, tmp_path):
    return Rig(stripe_client, tmp_path / "once.db")


@pytest.fixture
def attempts(tmp_path):
    return Attempts(tmp_path / "once.db")
