"""Runs `temporal-once audit` on the providers' ledger, as an operator would on their statements."""

import asyncio
import json

from storefront.stack import Process

AMOUNTS = (
    *("--amount=amount", "--amount-field=request.price.amount"),
    *("--currency=currency", "--currency-field=request.price.currency"),
)
ID = "--id-field=result.id"
AUDITS = {
    "authorisation": ("--name=authorise_payment", ID, *AMOUNTS),
    "void": ("--name=void_authorisation", ID),
    "capture": ("--name=capture_payment", ID, *AMOUNTS),
    "refund": ("--name=refund_payment", ID),
    "label": ("--name=buy_label", ID),
    "label_cancellation": ("--name=cancel_label", ID),
    "dispatch": ("--name=dispatch_parcel", ID),
    "email": ("--name=send_confirmation",),
}


def reference_of(entry):
    """An e-mail has it inside its Message-ID."""
    return entry.reference.lstrip("<").partition("@")[0]


async def audit_statements(deployment, effects):
    """Returns the breaks, as the command prints them."""
    statement = deployment.folder / "statement.jsonl"
    rows = (e.model_copy(update={"reference": reference_of(e)}).model_dump_json() for e in effects)
    statement.write_text("\n".join(rows))
    found = await asyncio.gather(*(_audit(deployment, statement, kind) for kind in AUDITS))
    return [each for breaks in found for each in breaks]


async def _audit(deployment, statement, kind):
    log = deployment.folder / f"audit-{kind}.log"
    command = await Process.start(
        log,
        deployment.environment,
        *("-m", "temporal_once.cli", "audit", str(statement), "--json", "--since=2000-01-01"),
        *("--lag=0s", "--reference=reference", "--id=id", f"--where=kind={kind}", *AUDITS[kind]),
    )
    try:
        status = await command.process.wait()
    finally:
        await command.kill()
    breaks = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    if status != bool(breaks):
        raise RuntimeError(f"the audit exited with {status}: see {log.name}")
    return breaks
