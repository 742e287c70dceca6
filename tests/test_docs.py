import re
import sys
import types
from pathlib import Path

import pytest

import dtensor_strided as ds
from tests.harness import on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@on_ranks(2, timeout=180)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run(world, page, monkeypatch):
    """The blocks assert what they show."""
    if world.device != "cpu":
        pytest.skip("the examples make CPU meshes")
    ds.disable()
    module = types.ModuleType("example")  # dynamo imports the module of what it compiles
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text, names = page.read_text(), vars(module)
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks name the line
        exec(compile(padding + block[1], str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
