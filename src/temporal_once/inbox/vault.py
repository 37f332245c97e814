"""Notification data on its way into the database and out again, through the user's codec."""

from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b
from secrets import token_hex
from typing import Any

import msgspec
from temporalio.converter import DataConverter, WorkflowSerializationContext

from temporal_once.errors import ConfigurationError
from temporal_once.rules.meaning import canonical
from temporal_once.rules.messages import SubjectState
from temporal_once.store import inbox_ledger
from temporal_once.store.database import Database
from temporal_once.store.inbox_views import Subject
from temporal_once.store.sealing import Sealer

NO_WORKFLOW = "temporal-once/inbox"  # the context of what belongs to no one workflow
Digest = Callable[[str, int | None, str, Any], str]


class Vault:
    """Sealed data starts with its context, so whoever has the codec can read it. None is empty."""

    def __init__(self, data_converter: DataConverter, namespace: str) -> None:
        self.namespace = namespace
        self._data_converter = data_converter
        self._sealer = lru_cache(maxsize=1024)(self._sealer_for)
        self._key: bytes | None = None

    async def seal(self, data: Any, workflow_id: str | None) -> bytes:
        if data is None:
            return b""
        context = self.namespace, workflow_id or NO_WORKFLOW
        sealer = self._sealer(*context)
        sealed = await sealer.seal([data])
        is_encoded = sealer.codec is not None
        return msgspec.msgpack.encode((*context, is_encoded, sealed.blob or sealed.inline))

    async def unseal(self, sealed: bytes) -> Any:
        if not sealed:
            return None
        namespace, workflow_id, is_encoded, payloads = msgspec.msgpack.decode(sealed)
        sealer = self._sealer(namespace, workflow_id)
        if not is_encoded:  # stored before there was a codec
            sealer = Sealer(sealer.converter, None)
        try:
            return sealer.decode((await sealer.unseal(payloads))[0])
        except Exception as error:
            raise ConfigurationError(
                f"The inbox's data cannot be decoded ({type(error).__name__}). Use the workers' "
                "payload codec: data_converter= in Python, --codec on the command line."
            ) from error

    async def state_of(self, found: Subject) -> SubjectState:
        return SubjectState(
            found.source,
            found.subject,
            found.state,
            found.version,
            await self.unseal(found.sealed),
            found.awaiting_verification,
            found.sequence,
        )

    async def digester(self, database: Database) -> Digest:
        """A keyed hash of content. With a bare one, a reader could test guesses at the data."""
        key = self._key = self._key or await self._load_key(database)

        def digest(subject: str, version: int | None, state: str, data: Any) -> str:
            content = f"{len(subject)}:{subject}{version}:{len(state)}:{state}{canonical(data)}"
            return blake2b(content.encode(), key=key, digest_size=16).hexdigest()

        return digest

    async def _load_key(self, database: Database) -> bytes:
        proposal = await self.seal(token_hex(32), None)
        stored = await database.write(lambda c: inbox_ledger.first_digest_key(c, proposal))
        key = await self.unseal(stored)
        if self._data_converter.payload_codec and stored != proposal:
            # The codec, or its own key, may be newer than this key's seal.
            sealed = await self.seal(key, None)
            await database.write(lambda c: inbox_ledger.reseal_digest_key(c, sealed))
        return bytes.fromhex(key)

    def _sealer_for(self, namespace: str, workflow_id: str) -> Sealer:
        context = WorkflowSerializationContext(namespace, workflow_id)
        converter = self._data_converter.with_context(context)
        return Sealer(converter.payload_converter, converter.payload_codec)
