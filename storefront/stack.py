"""Starts and stops the real parts on loopback: a Temporal dev server, the sandbox and workers."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.testing import WorkflowEnvironment

from activities import database
from activities.settings import Settings
from sandbox.control import Sandbox
from storefront.client import Shop

APP = Path(__file__).resolve().parent.parent
START_SECONDS = 90
STOP_SECONDS = 15


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.asynccontextmanager
async def temporal_server(**options: Any) -> AsyncIterator[str]:
    """Yield a dev server's address. `options` are those of `WorkflowEnvironment.start_local`."""
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    try:
        server = await WorkflowEnvironment.start_local(
            dev_server_existing_path=shutil.which("temporal", path=path),
            dev_server_log_level="never",
            **options,
        )
    except RuntimeError as error:
        raise RuntimeError(
            f"{error}\nInstall the Temporal CLI (https://docs.temporal.io/cli) and put it on PATH."
        ) from None
    async with server:
        yield server.client.service_client.config.target_host


class Process:
    """A running program of the app, such as a worker, whose output goes to a log file."""

    def __init__(self, process: asyncio.subprocess.Process, log: Path) -> None:
        self.process = process
        self.log = log

    @classmethod
    async def start(cls, log: Path, environment: dict[str, str], *arguments: str) -> "Process":
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                *arguments,
                cwd=APP,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        return cls(process, log)

    async def line_with(self, text: str) -> str:
        async with asyncio.timeout(START_SECONDS):
            while True:
                ended = self.process.returncode is not None
                output = self.log.read_text(errors="replace")
                for line in output.splitlines():
                    if text in line:
                        return line
                if ended:
                    raise RuntimeError(f"{self.log.stem} did not start:\n{output}")
                await asyncio.sleep(0.05)

    def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.send_signal(number)

    async def kill(self) -> None:
        self.signal(signal.SIGKILL)
        await self.process.wait()

    async def stop(self) -> int:
        """Ask the process to shut down, wait for it, and return its exit status."""
        self.signal(signal.SIGTERM)
        return await asyncio.wait_for(self.process.wait(), STOP_SECONDS)


class Deployment:
    """A shop with its own task queue, database, sandbox and worker processes."""

    def __init__(self, folder: Path, shop: Shop, sandbox: Sandbox, guarded: bool) -> None:
        self.folder = folder
        self.shop = shop
        self.sandbox = sandbox
        self.guarded = guarded
        self.program = ["worker.py"] if guarded else ["-m", "storefront.unguarded"]
        self.workers: list[Process] = []
        self.receiver: Process | None = None
        self._numbers = itertools.count(1)

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that point worker.py and shop.py at this deployment."""
        address = self.shop.client.service_client.config.target_host
        return {"TEMPORAL_ADDRESS": address, **self.shop.settings.as_environment()}

    @property
    def environment(self) -> dict[str, str]:
        return isolated(self.folder) | self.variables

    async def start_worker(self, *program: str) -> Process:
        """Start a worker. `program` has Python's arguments, if they are not the deployment's."""
        log = self.folder / f"worker-{next(self._numbers)}.log"
        worker = await Process.start(log, self.environment, *(program or self.program))
        self.workers.append(worker)
        await worker.line_with("Fulfilling orders")
        return worker

    async def start_receiver(self) -> None:
        """Start the webhook receiver. Until then the sandbox sends no webhooks, and orders poll."""
        port, log = free_port(), self.folder / f"receiver-{next(self._numbers)}.log"
        self.receiver = await Process.start(
            log, self.environment, "shop.py", "webhooks", f"--port={port}"
        )
        await self.receiver.line_with("running on")
        await self.sandbox.behave(
            webhook_url=f"http://127.0.0.1:{port}",
            webhook_secret=self.shop.settings.webhook_secrets,
        )


def isolated(folder: Path) -> dict[str, str]:
    """Return the environment without the settings that could point a child at real services."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TEMPORAL_", "SHOP_")) and not name.lower().endswith("_proxy")
    }
    return kept | {"TEMPORAL_CONFIG_FILE": str(folder / "no-profiles.toml")}


@contextlib.asynccontextmanager
async def sandbox_process(folder: Path) -> AsyncIterator[Sandbox]:
    arguments = ["-m", "sandbox", "--port", "0", "--smtp-port", "0"]
    process = await Process.start(folder / "sandbox.log", isolated(folder), *arguments)
    try:
        addresses = json.loads(await process.line_with("smtp_url"))
        async with httpx.AsyncClient(
            base_url=addresses["url"], timeout=60, trust_env=False
        ) as http:
            yield Sandbox(http, addresses["smtp_url"])
    finally:
        await process.kill()


@contextlib.asynccontextmanager
async def deploy(
    temporal: str,
    folder: Path,
    *,
    workers: int = 1,
    webhooks: bool = False,
    guarded: bool = True,
    **settings: Any,
) -> AsyncIterator[Deployment]:
    """Run a shop against the Temporal server at `temporal`, with its files in `folder`."""
    await asyncio.to_thread(folder.mkdir, parents=True, exist_ok=True)
    async with contextlib.AsyncExitStack() as stack:
        sandbox = await stack.enter_async_context(sandbox_process(folder))
        chosen = Settings(
            provider_url=sandbox.url,
            smtp_url=sandbox.smtp_url,
            webhook_secrets=f"whsec_{base64.b64encode(os.urandom(32)).decode()}",
            **{"database": f"sqlite:///{folder / 'once.db'}", **settings},
        )
        engine = database.connect(chosen.database)
        stack.push_async_callback(engine.dispose)
        await database.create_tables(engine)
        client = await Client.connect(temporal, data_converter=pydantic_data_converter)
        deployment = Deployment(folder, Shop(client, engine, chosen), sandbox, guarded)
        try:
            async with asyncio.TaskGroup() as starting:
                for _ in range(workers):
                    starting.create_task(deployment.start_worker())
                if webhooks:
                    starting.create_task(deployment.start_receiver())
            yield deployment
        finally:
            started = filter(None, [*deployment.workers, deployment.receiver])
            await asyncio.gather(*(process.kill() for process in started))
