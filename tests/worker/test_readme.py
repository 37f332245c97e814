import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from pydantic import BaseModel
from temporalio import workflow
from temporalio.worker import Worker

from tests.worker.shop import TIMEOUT, Payments, body
from tests.worker.shop import Payment as SandboxPayment

README = Path(__file__).parents[2] / "README.md"
QUICKSTART = README.parent / "docs" / "quickstart.md"


class Charge(BaseModel):
    tenant: str
    order_id: str
    payment_attempt: int


class Receipt(BaseModel):
    id: str


@workflow.defn(sandboxed=False)
class Unchanged:
    @workflow.run
    async def run(self) -> str:
        request = Charge(tenant="acme", order_id="1042", payment_attempt=1)
        options = {"task_queue": "orders", "start_to_close_timeout": TIMEOUT}
        return (await workflow.execute_activity("charge", request, **options))["id"]


async def test_the_snippet_charges_once_through_a_lost_reply(stage, tmp_path, monkeypatch):
    http = Payments(stage.sandbox.url).http

    async def charge(request, reference):
        reply = await http.post("authorisation", json=body(SandboxPayment(request.order_id)))
        return Receipt(**reply.json())

    async def find(reference):
        entries = (await http.get("authorisation", params={"reference": reference})).json()
        return Receipt(**entries[0]) if entries else None

    monkeypatch.chdir(tmp_path)
    psp = SimpleNamespace(charge=charge, find=find)
    names = {"Charge": Charge, "Receipt": Receipt, "psp": psp, "client": stage.client}
    exec(re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1], names)
    await stage.sandbox.fault("reply_lost", "authorisation")
    async with (
        names["worker"],
        Worker(stage.client, task_queue=stage.task_queue, workflows=[Unchanged]),
    ):
        receipts = [await (await stage.start(Unchanged)).result() for _ in range(3)]
    assert receipts == [entry.id for entry in await stage.sandbox.ledger()] * 3


def test_the_quickstart_prints_what_it_says(temporal_address, tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", QUICKSTART.read_text(), re.DOTALL))
    (tmp_path / "pay.py").write_text(blocks["python"].replace("localhost:7233", temporal_address))

    def run(*command):
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert re.findall("paid.*", run("pay.py")) == blocks["text"].splitlines()
    assert "succeeded" in run("-m", "temporal_once.cli", *blocks["sh"].split()[1:])
