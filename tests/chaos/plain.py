"""Stands in for `execute` and `Saga`, so that every third order uses plain `execute_activity`."""

import contextlib
from dataclasses import replace

from temporalio import workflow
from temporalio.exceptions import ActivityError, CancelledError

import temporal_once.workflow as once
from temporal_once import Declined, NothingToUndo, RequestMismatch, Undone, Voided

FINAL = Declined, Voided, Undone, NothingToUndo, RequestMismatch


def is_plain(order):
    """Takes the order's id, or its workflow's."""
    return int(order.rpartition("-")[2]) % 3 == 0


async def execute(activity, request, *, on_doubt=None, **options):
    if not is_plain(workflow.info().workflow_id):
        return await once.execute(activity, request, on_doubt=on_doubt, **options)
    # With so few attempts, many calls end in doubt, and the interceptor has to settle them.
    options["retry_policy"] = replace(options["retry_policy"], maximum_attempts=2)
    while True:
        try:
            return await workflow.execute_activity(activity, request, **options)
        except ActivityError as error:
            if isinstance(error.cause, CancelledError) or once.failed_with(error, *FINAL):
                raise
        await workflow.sleep(1)


class CompensationLoop:
    def __init__(self, **options):
        self._options = options
        self._undos = []

    def add_undo(self, undo, request):
        self._undos.append((undo, request))

    async def compensate(self):
        for undo, request in reversed(self._undos):
            try:
                await execute(undo, request, **self._options)
            except ActivityError as error:
                # The app undoes steps that this run never took, and those calls raise.
                if not once.failed_with(error, NothingToUndo):
                    raise


def Saga(**options):
    if is_plain(workflow.info().workflow_id):
        return contextlib.nullcontext(CompensationLoop(**options))
    return once.Saga(**options)
