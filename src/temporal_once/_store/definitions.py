"""What the store remembers of each guarded activity."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection, select, update

from temporal_once._rules.record import Definition, Policy
from temporal_once._store.expressions import Now, insert_if_absent
from temporal_once._store.tables import definitions


def declare(connection: Connection, declared: Sequence[Definition]) -> dict[str, Definition]:
    # Sorted, so that workers starting together lock the rows in one order.
    for definition in sorted(declared, key=lambda definition: definition.name):
        policy = msgspec.json.encode(definition.policy).decode()
        connection.execute(
            insert_if_absent(connection, definitions).values(
                name=definition.name,
                key_fields=msgspec.json.encode(definition.key_fields).decode(),
                policy=policy,
                first_guarded_at=Now(),
            )
        )
        connection.execute(
            update(definitions).where(definitions.c.name == definition.name).values(policy=policy)
        )
    return load(connection)


def load(connection: Connection) -> dict[str, Definition]:
    age = Now() - definitions.c.first_guarded_at
    query = select(definitions.c.name, definitions.c.key_fields, definitions.c.policy, age)
    return {
        name: Definition(
            name,
            msgspec.json.decode(key_fields, type=tuple[str, ...]),
            msgspec.json.decode(policy, type=Policy),
            guarded_for,
        )
        for name, key_fields, policy, guarded_for in connection.execute(query)
    }
