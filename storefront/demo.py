"""The same orders under the same faults, on one Temporal server, without the guard and with it."""

import asyncio
import contextlib
import shlex
import signal
import tempfile
import time
from pathlib import Path

from rich.console import Console

from storefront import report
from storefront.audit import Audit, audit
from storefront.scenes import ORDERS, TIMED_OUT, play
from storefront.stack import APP, Deployment, deploy, free_port, temporal_server

GIVE_UP_SECONDS = 240
INTERRUPTED = 130


def run_demo(seed: int, keep_running: bool) -> int:
    """Return the exit status: 1 if anything is wrong with the guarded shop's ledger."""
    with tempfile.TemporaryDirectory(prefix="temporal-once-demo-") as folder:
        try:
            return asyncio.run(Demo(Path(folder), seed).run(keep_running))
        except (KeyboardInterrupt, asyncio.CancelledError):
            return INTERRUPTED


class Demo:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder = folder
        self._seed = seed
        self._console = Console(markup=False, highlight=False)
        self._began = time.monotonic()

    async def run(self, keep_running: bool) -> int:
        if task := asyncio.current_task():
            for stop in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(stop, task.cancel)
        self._say("starting a Temporal server, and a sandbox and a worker for each shop")
        ui_port = free_port()
        async with contextlib.AsyncExitStack() as stack:
            temporal = await stack.enter_async_context(
                temporal_server(ui=keep_running, ui_port=ui_port)
            )
            guarded, unguarded = [
                await stack.enter_async_context(
                    deploy(
                        temporal,
                        self._folder / name,
                        guarded=on,
                        webhooks=on,
                        task_queue=name,
                        lease=5,
                    )
                )
                for name, on in (("guarded", True), ("unguarded", False))
            ]
            async with asyncio.TaskGroup() as shops:
                audits = [shops.create_task(self._play(each)) for each in (unguarded, guarded)]
            exit_status = await self._report(guarded, *(each.result() for each in audits))
            if keep_running:
                await self._stay_up(guarded, ui_port)
            return exit_status

    async def _play(self, deployment: Deployment) -> Audit:
        name = deployment.shop.settings.task_queue
        try:
            async with asyncio.timeout(GIVE_UP_SECONDS):
                statuses = await play(
                    deployment, self._seed, lambda news: self._say(f"{name}: {news}")
                )
        except TimeoutError:
            log = deployment.workers[-1].log.read_text()[-4000:]
            raise RuntimeError(f"The {name} orders did not end. The worker said:\n{log}") from None
        return await audit(deployment, ORDERS, statuses)

    async def _report(self, deployment: Deployment, unguarded: Audit, guarded: Audit) -> int:
        show = self._console.print
        history = await deployment.shop.handle(TIMED_OUT.order.id).fetch_history()
        show(f"\n{TIMED_OUT.order.id} with the guard, from its Temporal history", style="bold")
        show(report.timeline(history))
        show("\nThe providers' own ledgers", style="bold")
        show(report.LEGEND)
        show(report.ledgers(unguarded, guarded))
        if any("send_confirmation" in account.reviews for account in guarded.accounts.values()):
            show("review: a mail server cannot be asked, so a person decides whether to resend.")
        for finding in guarded.findings:
            show(f"{finding.order} {finding.problem}: {finding.detail}", style="red")
        wrong = [len({each.order for each in audit.findings}) for audit in (unguarded, guarded)]
        show(
            f"\nOrders gone wrong: {wrong[0]} without the guard, {wrong[1]} with it.", style="bold"
        )
        return 1 if guarded.findings else 0

    async def _stay_up(self, deployment: Deployment, ui_port: int) -> None:
        await deployment.sandbox.behave(fault_rate=0)
        database = deployment.shop.settings.database
        wanted = ("TEMPORAL_ADDRESS", "TEMPORAL_ONCE_DB", "SHOP_TASK_QUEUE")
        variables = shlex.join(f"{name}={deployment.variables[name]}" for name in wanted)
        for line in (
            f"\nTemporal UI  http://127.0.0.1:{ui_port}",
            f"Database     {database}",
            f"Sandbox      {deployment.sandbox.url}/control/ledger",
            f"Console      temporal-once console --db {shlex.quote(database)}",
            f"Orders       env {variables} python {shlex.quote(str(APP / 'shop.py'))} --help",
            "Ctrl-C stops everything and deletes its data.",
        ):
            self._console.print(line, soft_wrap=True)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    def _say(self, news: str) -> None:
        self._console.print(f"{time.monotonic() - self._began:5.1f} s  {news}", style="dim")
