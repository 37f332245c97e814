"""What a status query can say. `Declined` is the fifth answer; raising means "could not tell"."""

from dataclasses import dataclass
from typing import Generic, TypeVar

_Result_co = TypeVar("_Result_co", covariant=True)


@dataclass(frozen=True)
class Applied(Generic[_Result_co]):
    """The effect happened, and this is what the activity would have returned."""

    result: _Result_co


@dataclass(frozen=True)
class Pending:
    """The provider has the request and has not decided yet."""


@dataclass(frozen=True)
class NotFound:
    """The provider shows no step of this operation as applied."""


@dataclass(frozen=True)
class NeedsReview:
    """A person must look, for instance at several matches or at partial work."""

    reason: str
