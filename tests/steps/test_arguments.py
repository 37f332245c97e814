"""A step's function gets the arguments that it was called with, or the call is refused."""

import asyncio
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import pytest
from pydantic import BaseModel
from temporalio import activity
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter, PayloadCodec

from temporal_once import Applied, InvalidRequest, guarded, guarded_batch, with_steps
from temporal_once._converter import with_pydantic
from temporal_once.testing import OnceEnvironment

T = TypeVar("T")
CONVERTERS = {
    "default": DataConverter.default,
    "the plugin's": with_pydantic(None),
    "pydantic": pydantic_data_converter,
}


@dataclass
class Employee:
    id: str


@dataclass
class Contractor:
    id: str


@dataclass
class Wage:
    id: str
    cents: int = 100
    payee: Employee | Contractor | None = None
    shared_with: list[Employee] = field(default_factory=list)
    by_role: dict[str, Employee] = field(default_factory=dict)
    note: Any = None


class PartTimeWage(Wage):
    pass


class Intern(Employee):
    pass


class Envelope(BaseModel, Generic[T]):
    id: str
    content: T


class RegisteredEnvelope(Envelope[list[int]]):
    pass


async def what_the_step_gets(hint, argument, converter):
    seen = []

    @guarded(key="id")
    async def pay(request: hint) -> None:
        seen.append(request)

    await OnceEnvironment(data_converter=converter).run(with_one_step(pay, argument))
    return seen


def with_one_step(step, argument):
    @with_steps(step)
    @activity.defn
    async def host() -> None:
        await step(argument)

    return host


@pytest.mark.parametrize("converter", CONVERTERS)
@pytest.mark.parametrize(
    ("wage", "named"),
    [
        (Wage("1", payee=Contractor("7")), "payee"),
        (PartTimeWage("1"), "request"),
        (Wage("1", shared_with=[Employee("6"), Intern("7")]), "shared_with"),
        (Wage("1", by_role={"private": Intern("7")}), "by_role"),
    ],
)
async def test_an_object_that_would_come_back_as_another_class_is_refused(converter, wage, named):
    with pytest.raises(InvalidRequest, match=rf"read: {named}\. "):
        await what_the_step_gets(Wage, wage, CONVERTERS[converter])


async def test_a_models_subclass_is_refused_but_a_generic_models_parameters_do_not_matter():
    hint, content = Envelope[list[int]], {"id": "1", "content": (1, 2)}
    [seen] = await what_the_step_gets(hint, Envelope(**content), pydantic_data_converter)
    assert seen.content == [1, 2]
    with pytest.raises(InvalidRequest, match="read: request"):
        await what_the_step_gets(hint, RegisteredEnvelope(**content), pydantic_data_converter)


@pytest.mark.parametrize("converter", CONVERTERS)
async def test_a_change_of_form_alone_is_accepted(converter):
    wage = Wage("1", payee=Employee("7"), shared_with=(Employee("8"),), note=Employee("9"))
    [seen] = await what_the_step_gets(Wage, wage, CONVERTERS[converter])
    assert seen == Wage("1", 100, Employee("7"), [Employee("8")], note={"id": "9"})


class Remote(PayloadCodec):
    """Lets the event loop run, as a codec that calls a key service does."""

    async def encode(self, payloads):
        await asyncio.sleep(0)
        return list(payloads)

    decode = encode


def payroll(ledger):
    @guarded_batch(key="id")
    async def pay(wages: dict[str, Wage]) -> dict[str, Applied[None]]:
        ledger.extend((wage.id, wage.cents) for wage in wages.values())
        return dict.fromkeys(wages, Applied(None))

    return pay


@pytest.mark.parametrize("codec", [None, Remote()], ids=["no codec", "a codec that waits"])
async def test_all_of_a_batchs_items_are_fixed_when_it_is_called(codec):
    pay = payroll(ledger := [])

    @with_steps(pay)
    @activity.defn
    async def host() -> None:
        wages = [Wage(str(number)) for number in range(200)]
        paying = asyncio.create_task(pay(wages))
        await asyncio.sleep(0)
        for wage in wages:
            wage.id, wage.cents = "changed", 5
        await paying

    converter = replace(DataConverter.default, payload_codec=codec)
    await OnceEnvironment(data_converter=converter).run(host)
    assert sorted(ledger) == sorted((str(number), 100) for number in range(200))


@pytest.mark.parametrize("bad", [Wage(""), Wage("x", note=object()), PartTimeWage("x")])
async def test_a_batch_names_the_item_that_it_refuses(bad):
    pay, wages = payroll(ledger := []), [Wage(str(number)) for number in range(100)]
    with pytest.raises(InvalidRequest, match="No item was sent, because of the one at index 70"):
        await OnceEnvironment().run(with_one_step(pay, [*wages[:70], bad, *wages[70:]]))
    assert ledger == []
