"""Requests and results. Amounts are integers in Stripe's smallest unit of the currency."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class PaymentKey:
    """Your own name for one try at a payment. A decline replays, so a new card needs a new one."""

    tenant: str
    reference: str


@dataclass(frozen=True, kw_only=True)
class Authorisation(PaymentKey):
    amount: int
    currency: str
    payment_method: str
    customer: str | None = None  # required by Stripe if the payment method is attached to one
    description: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _require_amount(self.amount)


@dataclass(frozen=True, kw_only=True)
class Capture:
    payment_intent: str
    amount: int | None = None  # None takes all that is held

    def __post_init__(self) -> None:
        if self.amount is not None:
            _require_amount(self.amount)


@dataclass(frozen=True, kw_only=True)
class PartialRefund:
    payment_intent: str
    reference: str  # your own name for this refund among the payment's, such as a return's id
    amount: int

    def __post_init__(self) -> None:
        _require_amount(self.amount)


@dataclass(frozen=True)
class Payment:
    """A PaymentIntent. `amount` is what was taken once it is captured, and else what was held."""

    id: str
    amount: int
    currency: str


@dataclass(frozen=True)
class Refund:
    id: str
    amount: int
    currency: str


def _require_amount(amount: object) -> None:
    # Temporal's converter would cut 19.99 down to 19, and Stripe reads no amount as "all of it".
    if type(amount) is not int or amount <= 0:
        raise ValueError(
            f"`amount` must be a positive integer, such as 1999 for 19.99 EUR, not {amount!r}."
        )
