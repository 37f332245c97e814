"""Fixes a step's arguments at the moment of its call, before its caller can change them.

The body gets a decoded copy, which is exactly what the status query will get. So arguments that
would not survive that are refused: the body would act on other values than it was given.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from msgspec import Struct
from pydantic import BaseModel
from temporalio.api.common.v1 import Payload

from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.payloads import Payloads, Request, decode_arguments, unfit_arguments
from temporal_once._rules.keys import Path, fields_in
from temporal_once._rules.operations.origin import Origin
from temporal_once.errors import InvalidRequest


class FixedArguments(Struct, frozen=True):
    """The copies of a step's arguments, and the JSON or the payloads that they were read from."""

    args: Sequence[Any]
    json: bytes | None = None
    sent: Sequence[Payload] | None = None

    @classmethod
    def of(
        cls, payloads: Payloads, guarded: GuardedActivity, origin: Origin, given: Sequence[Any]
    ) -> "FixedArguments":
        hints = guarded.parameters.hints
        try:
            serializer = payloads.serializers.at(origin)
            if len(hints) == 1 and hints[0] and (copy := serializer.copy_of(given[0], hints[0])):
                return cls((copy.value,), copy.json)
            sent = serializer.to_payloads(given)
            args = decode_arguments(guarded, serializer, sent)
        except Exception as error:
            raise unfit_arguments(guarded, error) from error
        if list(args) != list(given) and (fields := _changed_fields(guarded, given, args)):
            raise InvalidRequest(
                f"The arguments of {guarded.name!r} change when they are stored and read: "
                f"{', '.join(fields[:20])}. Give each a value of exactly its annotated type, and "
                "pass no secret or client."
            )
        return cls(args, sent=sent)

    async def request(
        self, payloads: Payloads, guarded: GuardedActivity, origin: Origin, call: str
    ) -> Request:
        return await payloads.request(
            guarded, origin, self.args, sent=self.sent, call=call, json=self.json
        )


def _changed_fields(
    guarded: GuardedActivity, given: Sequence[Any], copies: Sequence[Any]
) -> list[str]:
    parameters, fields = guarded.parameters, guarded.differing_fields(copies, given)
    for name, hint, one, copy in zip(
        parameters.names, parameters.hints, given, copies, strict=True
    ):
        # An argument with no annotation comes back as plain JSON, even if it means the same.
        if hint is None and type(one) is not type(copy):
            fields.append(name)
        fields += map(parameters.show, _of_another_class(one, copy, (name,)))
    return list(dict.fromkeys(fields))


def _of_another_class(given: Any, copy: Any, path: Path) -> Iterator[Path]:
    """Yield the path of each model that came back with the same fields but other behaviour.

    A subclass comes back as its annotated base, and a union's member as the first one that fits.
    """
    if _is_model(given) and _is_model(copy):
        if _class_of(given) is not _class_of(copy):
            yield path
            return
        theirs = fields_in(copy) or {}
        for name, value in (fields_in(given) or {}).items():
            yield from _of_another_class(value, theirs.get(name), (*path, name))
    elif isinstance(given, Mapping) and isinstance(copy, Mapping):
        # A mapping's keys may be customers' data, so they stay out of the path.
        for key, value in given.items():
            yield from _of_another_class(value, copy.get(key), path)
    elif isinstance(given, list | tuple) and isinstance(copy, list | tuple):
        for pair in zip(given, copy, strict=False):
            yield from _of_another_class(*pair, path)


def _is_model(value: Any) -> bool:
    return isinstance(value, BaseModel) or is_dataclass(value)


def _class_of(model: Any) -> object:
    """Pydantic makes a class for each use of a generic model. They all count as that model."""
    generic = getattr(model, "__pydantic_generic_metadata__", {})
    return generic.get("origin") or type(model)
