from temporalio import workflow


@workflow.defn
class Plain:
    @workflow.run
    async def run(self) -> None: ...
