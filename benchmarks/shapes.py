"""The three ways in which workers commonly carry a request. A ratio counts for the worst."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel
from temporalio.api.common.v1 import Payload
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter, PayloadCodec

from benchmarks.workload import Charge, Receipt


@dataclass
class PlainCharge:
    tenant: str
    order_id: str
    amount: int
    currency: str = "EUR"
    note: str = ""


@dataclass
class PlainReceipt:
    id: str
    note: str = ""


class Reversing(PayloadCodec):
    """Wraps each payload as an encrypting codec does, with next to no cipher."""

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        metadata = {"encoding": b"binary/reversed"}
        return [Payload(metadata=metadata, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


class Shape(NamedTuple):
    name: str
    converter: DataConverter
    request: Any
    result: Any

    def carry(self, charge: Charge) -> Any:
        if issubclass(self.request, BaseModel):
            return charge
        return self.request(**dict(charge) | {"amount": int(100 * charge.amount)})


PYDANTIC = Shape("pydantic", pydantic_data_converter, Charge, Receipt)
DATACLASSES = Shape("dataclasses", DataConverter.default, PlainCharge, PlainReceipt)
WITH_CODEC = DATACLASSES._replace(
    name="dataclasses and a codec",
    converter=dataclasses.replace(DataConverter.default, payload_codec=Reversing()),
)
SHAPES = (PYDANTIC, DATACLASSES, WITH_CODEC)
