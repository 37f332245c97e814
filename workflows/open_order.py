"""Looks after an order for as long as anything can still happen to it."""

from collections.abc import Callable

from temporalio import workflow

from workflows.sale import Sale

with workflow.unsafe.imports_passed_through():
    from workflows.state import ParcelStatus


class OpenOrder(Sale):
    async def attend_while(self, lags: Callable[[ParcelStatus], bool]) -> None:
        """Parcels move at their own pace, so those that are further on are served meanwhile."""
        while self.is_open() and (self.has_news() or any(map(lags, self.status.parcels))):
            for parcel in self.parcels:
                if parcel.status.cancellable:
                    await parcel.fulfil()
                await parcel.track()
                parcel.confirmation.follow_review()
            await self.refund_returns()
            await self.wait_for_news()
            await self.continue_as_new_if_long()

    def all_decided(self) -> bool:
        parcels = self.status.parcels
        return bool(parcels or self.status.refusal) and not any(p.cancellable for p in parcels)

    def is_open(self) -> bool:
        return self.has_news() or any(
            parcel.cancellable or (parcel.sent and workflow.now() < parcel.waits_until)
            for parcel in self.status.parcels
        )

    async def wait_for_news(self) -> None:
        now = workflow.now()
        waiting = [parcel for parcel in self.status.parcels if parcel.cancellable or parcel.sent]
        pauses = [parcel.waits_until - now for parcel in waiting if parcel.waits_until > now]
        if any(parcel.stage != "delivered" for parcel in waiting):
            pauses.append(self.terms.poll_every)
        if not (self.is_open() and pauses):
            return
        try:
            await workflow.wait_condition(self.has_news, timeout=min(pauses))
        except TimeoutError:
            # Webhooks get lost, so silence is no news.
            for parcel in self.parcels:
                await parcel.ask_the_carrier()

    def has_news(self) -> bool:
        cancelled = self.status.cancellation and not self.all_decided()
        arrived = any(parcel.has_just_arrived for parcel in self.parcels)
        return bool(cancelled or arrived or self.refunds_due)

    async def continue_as_new_if_long(self) -> None:
        """Between rounds no parcel is half-way, so the fulfilment is all there is to carry."""
        info = workflow.info()
        long = info.get_current_history_length() > self.terms.max_history
        if (long or info.is_continue_as_new_suggested()) and not self.has_news():
            await workflow.wait_condition(
                lambda: workflow.all_handlers_finished() or self.has_news()
            )
            if self.is_open() and not self.has_news():
                workflow.continue_as_new(self.fulfilment)
