from temporalio import workflow

from temporal_once import Declined, OncePlugin, guarded  # noqa: F401
from temporal_once.workflow import Saga, execute  # noqa: F401


@workflow.defn
class Importing:
    @workflow.run
    async def run(self) -> None: ...
