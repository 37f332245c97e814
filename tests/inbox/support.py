import base64
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
from standardwebhooks import Webhook

LATE_FILE = Path(__file__).with_name("late-notifications.jsonl")
LATE = [json.loads(line) for line in LATE_FILE.read_text().splitlines()]
LATE_DECISIONS = ["applied", "stale", "duplicate", "applied", "review", "review"]
NEW, OLD, OTHER = ("whsec_" + base64.b64encode(bytes([n]) * 32).decode() for n in range(3))


def signed(body, secret=NEW, age=timedelta(0)):
    at = datetime.now(UTC) - age
    return {
        "webhook-id": "msg_1",
        "webhook-timestamp": str(int(at.timestamp())),
        "webhook-signature": Webhook(secret).sign("msg_1", at, body),
    }


async def post(app, body, headers=None, path="/tool"):
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://test"
    ) as http:
        return await http.post(
            path, content=body, headers=signed(body) if headers is None else headers
        )


def body_of(event):
    return json.dumps(event).encode()


def event(id, version, state="paid", subject="s", source="tool", **more):
    return dict(source=source, id=id, subject=subject, version=version, state=state, **more)


async def decisions(inbox, *events):
    return [f"{r.decision}:{r.reason}" for r in await inbox.receive_many(events)]


async def standing(inbox, subject="s", source="tool"):
    """Version, state and the kinds of the open reviews."""
    found = await inbox.subject(source, subject)
    kinds = sorted(r.kind for r in await inbox.reviews(source=source, subject=subject))
    return found.version, found.state, kinds
