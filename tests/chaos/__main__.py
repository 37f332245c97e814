import asyncio
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table
from temporalio.runtime import Runtime, TelemetryConfig

from sandbox.faults import CALL_FAULTS, WEBHOOK_FAULTS
from tests.chaos.run import run
from tests.support.postgres import find_binaries


def figures(outcome):
    faults, verdict, doubts = outcome.faults, outcome.verdict, outcome.verdict.doubts

    def of(names, total):
        return f"{sum(faults[name] for name in names)} of {faults[total]}"

    rows = {
        "Orders": outcome.orders,
        "Seconds": round(outcome.seconds),
        "Workers killed / frozen": f"{faults['kill_worker']} / {faults['freeze_worker']}",
        "PostgreSQL crashes": faults["crash_postgres"],
        "Temporal restarts": faults["restart_temporal"],
        "Workflows reset": faults["reset"],
        "Workflows cancelled": faults["cancel"] + faults["cancel_workflow"],
        "Workflows terminated": faults["terminate"],
        "Provider calls faulted": of(CALL_FAULTS, "calls"),
        "Effects in the ledger": verdict.effects.total(),
        "Doubled effects": verdict.count("doubled"),
    }
    if doubts:
        rows |= {
            "Lost effects": verdict.count("lost"),
            "Wrong totals of money or stock": verdict.count("unbalanced", "stock"),
            "Orders stuck without a review": verdict.count("stuck"),
            "Orders delivered": verdict.endings["delivered"],
            "Refunds": verdict.effects["refund"],
            "Receivers killed": faults["kill_receiver"],
            "Look-ups faulted": of(["look_up_error"], "look_ups"),
            "Webhooks disordered": of(WEBHOOK_FAULTS, "webhooks"),
            "Doubts with a status query": doubts.settled + len(doubts.unsettled),
            "Settled with no person": f"{doubts.settled} ({doubts.share_settled:.1%})",
            "E-mail doubts in review / settled": f"{doubts.mail_in_review} / {doubts.mail_settled}",
            "Notification reviews left open": len(doubts.other_reviews),
        }
    return rows


def show(outcomes, seed):
    columns = {title: figures(outcome) for title, outcome in outcomes.items()}
    table = Table(f"Seed {seed}", *columns, box=None)
    for name in max(columns.values(), key=len):
        table.add_row(name, *(str(column.get(name, "")) for column in columns.values()))
    Console().print(table)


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
@click.option("--orders", type=click.IntRange(10), default=1000, help="Orders with the guard.")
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
    # This process's client would log each of its retries while Temporal is down.
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))
    folder = Path(tempfile.mkdtemp(prefix="once-chaos-"))
    outcomes = asyncio.run(run_all(folder, {"unguarded": unguarded, "guarded": orders}, seed))
    doubts = outcomes["guarded"].verdict.doubts
    for left in doubts.unsettled + doubts.other_reviews:
        print(f"Left to a person: {left}")
    failures = [each for outcome in outcomes.values() for each in outcome.verdict.failures()]
    for failure in failures:
        print(f"FAILED: {failure}")
    if not (failures or keep):
        shutil.rmtree(folder)
    print(f"\nFailed. The logs are in {folder}" if failures else "\nPassed.", flush=True)
    show(outcomes, seed)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
