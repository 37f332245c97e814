import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def examples(monkeypatch):
    module = ModuleType("examples")
    monkeypatch.setitem(sys.modules, "examples", module)
    exec("\n".join(blocks("python")), vars(module))
    return module


async def test_the_fault_kit_prints_the_table_shown(examples, capsys):
    await examples.test_charge_happens_once()

    assert [capsys.readouterr().out.lstrip()] == blocks("text")


async def test_the_environment_example_passes(examples):
    await examples.test_an_order_is_charged_one_amount()

    assert len(examples.ledger) == 1
