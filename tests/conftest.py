import asyncio
import contextlib
import os
import shutil
import uuid

import pytest
from hypothesis import HealthCheck, settings
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.testing import WorkflowEnvironment

from tests.support.postgres import Cluster, find_binaries

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    if skipped := terminalreporter.stats.get("skipped"):
        message = f"{len(skipped)} TESTS WERE SKIPPED; the reasons are listed with the results"
        terminalreporter.write_sep("!", message, red=True, bold=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome, report.longrepr = "failed", f"FAIL_ON_SKIP is set. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def temporal_address():
    loop = asyncio.new_event_loop()
    start = WorkflowEnvironment.start_local(dev_server_existing_path=shutil.which("temporal"))
    server = loop.run_until_complete(start)
    yield server.client.service_client.config.target_host
    loop.run_until_complete(server.shutdown())
    loop.close()


@pytest.fixture
async def client(temporal_address):
    return await Client.connect(temporal_address, data_converter=pydantic_data_converter)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def task_queue():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def postgres():
    if not find_binaries():
        pytest.skip("PostgreSQL's server binaries are not installed")
    with Cluster(fsync="off") as cluster:  # no test cuts the power
        yield cluster


@pytest.fixture
def postgres_url(postgres):
    postgres.drop_databases()  # earlier tests'. Once on disk, hundreds take minutes to delete
    return postgres.new_database()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/once.db"


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    return request.getfixturevalue(f"{request.param}_url")
