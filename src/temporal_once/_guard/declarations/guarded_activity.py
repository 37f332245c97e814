"""Makes a declaration ready to run: named, checked, and bound to the worker's instance."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from enum import Enum
from typing import Any

import msgspec
from pydantic import TypeAdapter

from temporal_once._guard.declarations import connection_use
from temporal_once._guard.declarations.decorators import Declaration, declaration_of
from temporal_once._guard.declarations.parameters import Parameters, require_result_field
from temporal_once._guard.declarations.result_type import result_type
from temporal_once._rules.keys import (
    WORKFLOW_ID,
    Path,
    differences,
    key_parts,
    key_type,
    operation_id,
)
from temporal_once._rules.operations.record import Definition, Policy
from temporal_once._sdk import activity_name
from temporal_once.errors import ConfigurationError, InvalidRequest

_to_json = msgspec.json.Encoder().encode


class Key(msgspec.Struct, frozen=True, gc=False):
    """The names and values of the business fields that identify one operation."""

    fields: Sequence[str]
    values: Sequence[Any]

    def as_json(self) -> str:
        """Write the key as a record shows it to people, with every value as text."""
        shown = {}
        for position, value in enumerate(self.values):
            if type(value) is not str:
                value = str(value.value if isinstance(value, Enum) else value)
            shown[self.fields[position]] = value
        return _to_json(shown).decode()


class GuardedActivity:
    """A guarded activity or step, such as "charge". Each of its keys is one operation."""

    def __init__(self, declaration: Declaration, activity: Any, lease: timedelta) -> None:
        """`activity` is as given to the worker: a function, bound method or callable instance."""
        self.declaration = declaration
        self.function = activity
        name = activity_name(activity) or declaration.activity_name
        self.activity_name = name
        self.name = declaration.name or name
        is_routine = inspect.isroutine(activity)
        self.instance = getattr(activity, "__self__", None) if is_routine else activity
        function = getattr(activity, "__func__", activity) if is_routine else activity.__call__
        function = getattr(function, "__func__", function)
        self.in_thread = not inspect.iscoroutinefunction(function)
        self.is_method = self.instance is not None or _takes_self(function)
        self.parameters = parameters = Parameters(
            function, is_method=self.is_method, is_batch=declaration.is_batch
        )
        self.key_fields = () if callable(declaration.key) else declaration.key
        # The workflow's id is in no argument, so its path is empty.
        self.key_paths = key_paths = [
            () if field == WORKFLOW_ID else parameters.resolve(field) for field in self.key_fields
        ]
        self.scope = ""  # The guard sets this to the store's scope, which is hashed into every id.
        self._key_hints = [parameters.hint_at(path) if path else str for path in key_paths]
        places = [(parameters.names.index(p[0]), p[1:]) if p else (-1, ()) for p in key_paths]
        self._ignore = {parameters.resolve(path, through_lists=True) for path in declaration.ignore}
        if declaration.effect_id:
            require_result_field(function, parameters.result_hint, declaration.effect_id)
        self._body = function
        # Whether a transactional body is known to use the guard's connection. Its code may show
        # that now, or else a run that takes the connection sets this later.
        self.takes_connection = declaration.transactional and connection_use.takes_connection(
            function, self.instance
        )
        self.query = self._bound_query()
        self.original: GuardedActivity | None = None
        undone = declaration.undoes
        self.policy = Policy(
            lease=lease.total_seconds(),
            review_after=declaration.review_after.total_seconds(),
            has_query=declaration.query is not None,
            absent_after=_seconds(declaration.absent_after),
            dedupes_for=_seconds(declaration.provider_dedupes_for),
            resend_blind=declaration.resend_blind,
            retention=_seconds(declaration.retention),
            undoes=(undone.name or undone.activity_name) if undone else None,
            transactional=declaration.transactional,
            key_types=tuple(map(key_type, self._key_hints)),
            key_parts=tuple(tuple(key_parts(hint, "")) for hint in self._key_hints),
            key_paths=tuple(places),
            may_send_late=declaration.may_send_late,
            assumes_applied=declaration.if_unknown is not None,
            is_batch=declaration.is_batch,
            reference_form=declaration.reference.stored if declaration.reference else "",
        )

    @property
    def definition(self) -> Definition:
        returns = result_type(self.parameters.result_hint)
        return Definition(self.name, self.key_fields, self.policy, result_type=returns)

    def is_undone_by_rollback(self) -> bool:
        """Whether a transactional body is known to write, if at all, in the guard's transaction."""
        is_method = self.instance is not None
        return self.takes_connection or connection_use.is_inert(self._body, is_method)

    def key(self, args: Sequence[Any], workflow_id: str | None = None) -> Key:
        function = self.declaration.key
        if not callable(function):
            return Key(self.key_fields, _values_at(self.policy.key_paths, (*args, workflow_id)))
        try:
            found = function(*args)
        except Exception as error:
            raise InvalidRequest(f"The key function of {self.name!r} raised an error.") from error
        parts = found if isinstance(found, tuple | list) and found else (found,)
        return Key(getattr(parts, "_fields", [str(n + 1) for n in range(len(parts))]), parts)

    def key_within(self, untyped: Sequence[Any], workflow_id: str | None) -> Key:
        """Read just the key from plain JSON, for arguments that no longer fit their types."""
        if callable(self.declaration.key):
            raise InvalidRequest(f"The key function of {self.name!r} needs typed arguments.")
        values = zip(self._key_hints, self.key(untyped, workflow_id).values, strict=True)
        # A missing value is left for `id_of`, which names its field.
        typed = [v if v is None else TypeAdapter(h or Any).validate_python(v) for h, v in values]
        return Key(self.key_fields, typed)

    def require_same_key(self, first: Definition) -> None:
        """Raise if the key's fields or types have changed since the store first saw them.

        The stored operations would get new ids, and so could run again.
        """
        fields, change = self.key_fields, None
        if fields and first.key_fields and not keys_agree(fields, first.key_fields):
            change = f"{first.key_fields} in this database, and {fields}"
        for field, old, new in zip(
            fields, first.policy.key_types, self.policy.key_types, strict=False
        ):
            if old and new and old != new:
                change = change or f"{field!r} as {old} in this database, and {new}"
        parts = zip(fields, first.policy.key_parts, self.policy.key_parts, strict=False)
        for field, before, after in parts:
            if path := _changed_part(dict(before), dict(after)):
                change = change or f"every field of {field!r}, and the change to {field + path!r}"
        if change:
            raise ConfigurationError(
                f"{self.name!r} is keyed on {change} would let its stored operations run again. "
                "Restore the key, or give the activity a new `name=` once no workflow can repeat "
                "the old ones."
            )

    def id_of(self, key: Key) -> str:
        return operation_id(self.name, key.fields, key.values, self.scope)

    def differing_fields(self, stored: Sequence[Any], new: Sequence[Any]) -> list[str]:
        paths = {
            path: None
            for name, old, now in zip(self.parameters.names, stored, new, strict=True)
            for path in differences(old, now, self._ignore, (name,))
        }
        return [self.parameters.show(path) for path in paths]

    def _bound_query(self) -> Callable[..., Any] | None:
        """Return the status query ready to call. None if there is none, or no instance to bind."""
        query = self.declaration.query
        if query is None:
            return None
        if _takes_self(query):
            if self.instance is None:
                return None
            own = getattr(self.instance, query.__name__, None)  # A subclass may override the query.
            query = own or query.__get__(self.instance)
        try:
            inspect.signature(query).bind(*self.parameters.names)
        except TypeError:
            raise ConfigurationError(
                f"The status query {query.__qualname__} must take the same arguments as "
                f"{self.activity_name}: ({', '.join(self.parameters.names)})."
            ) from None
        return query


def guarded_among(activities: Sequence[Any], lease: timedelta) -> list[GuardedActivity]:
    """Return the guarded activities among a worker's, with each undo linked to its original."""
    found = {
        (declaration, activity_name(activity) or declaration.activity_name): GuardedActivity(
            declaration, activity, lease
        )
        for activity in activities
        if (declaration := declaration_of(activity))
    }
    by_declaration = {declaration: guarded for (declaration, _), guarded in found.items()}
    # A test may replace an original with a fake, which has the same name but its own declaration.
    by_name = {name: guarded for (_, name), guarded in found.items()}
    for undo in found.values():
        if undone := undo.declaration.undoes:
            original = (
                by_declaration.get(undone)
                or by_name.get(undone.activity_name)
                or GuardedActivity(undone, sibling(undo.instance, undone), lease)
            )
            _check_keys_agree(undo, original)
            undo.original = original
    return list(found.values())


def sibling(instance: object, declaration: Declaration) -> Any:
    """Find an undo's original, or an activity's step, as a method of the same instance.

    A status query that is a method needs that instance. If the function is no such method, it is
    returned as it was declared.
    """
    method = getattr(instance, declaration.activity.__name__, None)
    return method if declaration_of(method) is declaration else declaration.activity


def _check_keys_agree(undo: GuardedActivity, original: GuardedActivity) -> None:
    if (
        undo.key_fields
        and original.key_fields
        and not keys_agree(undo.key_fields, original.key_fields)
    ):
        raise ConfigurationError(
            f"{undo.name} undoes {original.name}, so its key must yield the same values in the "
            f"same order: {original.key_fields}, not {undo.key_fields}."
        )


def keys_agree(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether two keys line up. A field may be renamed, but not added, dropped or moved."""
    ours, theirs = ([path.rpartition(".")[2] for path in key] for key in (one, other))
    if len(ours) != len(theirs):
        return False
    return not any(a != b and (a in theirs or b in ours) for a, b in zip(ours, theirs, strict=True))


def _changed_part(before: Mapping[str, str | None], after: Mapping[str, str | None]) -> str | None:
    """Return the path of a field that a key's model has gained, lost, or given another type."""
    if not (before and after):
        return None
    retyped = (path for path, old in before.items() if old and after.get(path) not in (old, None))
    return min(before.keys() ^ after.keys() or retyped, default=None)


def _values_at(places: Sequence[tuple[int, Path]], args: Sequence[Any]) -> list[Any]:
    """Read the value at each position and path in the arguments, or None where it is missing."""
    values = []
    for position, steps in places:
        value = args[position]
        for step in steps:
            value = value.get(step) if isinstance(value, dict) else getattr(value, step, None)
        values.append(value)
    return values


def _takes_self(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters), None) == "self"


def _seconds(duration: timedelta | None) -> float | None:
    return None if duration is None else duration.total_seconds()
