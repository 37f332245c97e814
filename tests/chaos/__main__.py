import asyncio
import os
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import click
from temporalio.runtime import Runtime, TelemetryConfig

from tests.chaos.report import show
from tests.chaos.run import run
from tests.support.postgres import find_binaries

# A run is bound by the processor. These trim the runtimes of Temporal's server, its SDK and Python.
TUNING = {"GOMAXPROCS": "1", "GOGC": "800", "TOKIO_WORKER_THREADS": "1", "PYTHONNODEBUGRANGES": "1"}


async def run_all(folder, sizes, seed):
    # Ends the run as Ctrl-C does, so that no server or frozen worker is left behind.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    outcomes = {}
    for name, orders in sizes.items():
        if orders:
            print(f"{name.capitalize()}: {orders} orders. Logs: {folder / name}", flush=True)
            outcomes[name] = await run(
                folder / name, orders=orders, seed=seed, guarded=name == "guarded"
            )
    return outcomes


@click.command(context_settings={"show_default": True})
@click.option("--orders", type=click.IntRange(10), default=600, help="Orders with the guard.")
@click.option(
    "--unguarded",
    type=click.IntRange(0),
    default=100,
    help="Orders under the same faults without the guard, which must show doubles. 0 skips them.",
)
@click.option("--seed", default=1, help="Fixes the orders and the faults, but not their timing.")
@click.option("--keep", is_flag=True, help="Keep the logs of a run that passes, too.")
def main(orders, unguarded, seed, keep):
    """Run the order app amid crashes and faults, and judge it by the providers' ledger."""
    if not find_binaries():
        raise click.ClickException("Install PostgreSQL's server: initdb was not found.")
    os.environ.update(TUNING)
    # This process's client would log each of its retries while Temporal is down.
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))
    folder = Path(tempfile.mkdtemp(prefix="once-chaos-"))
    try:
        outcomes = asyncio.run(run_all(folder, {"unguarded": unguarded, "guarded": orders}, seed))
    except Exception:
        traceback.print_exc()
        sys.exit(f"\nFailed: the run broke off, or passed a deadline. The logs are in {folder}")
    doubts = outcomes["guarded"].verdict.doubts
    for left in doubts.unsettled + doubts.other_reviews:
        print(f"Left to a person: {left}")
    failures = [each for outcome in outcomes.values() for each in outcome.failures]
    for failure in failures:
        print(f"FAILED: {failure}")
    if not (failures or keep):
        shutil.rmtree(folder)
    print(f"\nFailed. The logs are in {folder}" if failures else "\nPassed.", flush=True)
    show(outcomes, seed)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
