"""What `execute` and the status activity say to each other. Workflow histories hold all of it."""

import json
from typing import Literal, NamedTuple

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

_MARK = "temporal-once-verdict"


def status_activity(activity_name: str) -> str:
    return f"{activity_name}.status"


class Verdict(NamedTuple):
    """The status activity returns the operation's own result if there is one, and else this."""

    next: Literal["send", "wait", "replay"]
    operation: str = ""
    seconds: float = 0.0

    def as_result(self) -> RawValue:
        data = json.dumps(self._asdict()).encode()
        return RawValue(Payload(metadata={"encoding": b"json/plain", _MARK: b"1"}, data=data))

    @classmethod
    def within(cls, result: RawValue) -> "Verdict | None":
        return cls(**json.loads(result.payload.data)) if _MARK in result.payload.metadata else None
