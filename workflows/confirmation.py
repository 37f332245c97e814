"""The confirmation e-mail. Only a person can settle a doubt about it, and orders do not wait."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace

from temporalio import workflow
from temporalio.exceptions import ActivityError

with workflow.unsafe.imports_passed_through():
    from activities.mail import Mail, Receipt
    from temporal_once import Declined, OutcomeUnknown
    from temporal_once.workflow import execute, failed_with
    from workflows.state import MailOutcome, ParcelStatus
    from workflows.steps import STEP


class ConfirmationMail:
    def __init__(self, receipt: Receipt, status: ParcelStatus) -> None:
        self._receipt = receipt
        self._status = status
        self._following: asyncio.Task[None] | None = None

    async def send(self) -> None:
        until_in_doubt = STEP.copy()
        until_in_doubt["retry_policy"] = replace(
            STEP["retry_policy"], non_retryable_error_types=[OutcomeUnknown.__name__]
        )
        # The call that meets an earlier call's doubt is the one that opens the review.
        for _ in range(2):
            outcome = await _outcome_of(
                workflow.execute_activity_method(
                    Mail.send_confirmation, self._receipt, **until_in_doubt
                )
            )
            if outcome != "under_review":
                break
        self._status.confirmation = outcome

    def follow_review(self) -> None:
        """While the order is open, a reviewer's "not applied" sends the e-mail again."""
        if self._status.confirmation == "under_review" and not self._following:
            self._following = asyncio.create_task(self._await_review())

    async def _await_review(self) -> None:
        sending = execute(Mail.send_confirmation, self._receipt, **STEP)
        self._status.confirmation = await _outcome_of(sending)


async def _outcome_of(sending: Awaitable[None]) -> MailOutcome:
    try:
        await sending
    except ActivityError as error:
        return "refused" if failed_with(error, Declined) else "under_review"
    return "sent"
