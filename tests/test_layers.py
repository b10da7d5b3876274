"""Imports point down: a part of the project uses only itself and the layers below its own."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"rdma"},
    {"_errors", "_engine"},
    {"_common"},
    {"_arrays", "_plans", "_bootstrap"},
    {"_runtime"},
    {"_allreduce", "_table", "_launchers"},
    {"_elastic"},
    {"_api"},
    {"__init__"},
    {"torch", "launch"},
    {"experiments"},
    {"_tools"},
    {"__main__"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}
SOURCES = sorted([*ROOT.glob("ssp_coll/**/*.py"), *ROOT.glob("rdma/**/*.py")])


def part_of(module):
    """None for another project's module."""
    package, part, *_ = *module.split("."), "__init__"
    if package == "ssp_coll":
        return part if part in HEIGHT else "__init__"
    return "rdma" if package == "rdma" else None


def imports_of(source):
    """Any layer may read the package's version."""
    text = source.read_text()
    exempt = None if re.search(r"(?<!from )\bssp_coll\.[a-zA-Z]", text) else "ssp_coll"
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name != exempt)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{source} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_part_has_a_layer():
    parts = {
        source.relative_to(ROOT).with_suffix("").parts[1]
        for source in ROOT.glob("ssp_coll/**/*.py")
    }
    assert parts <= HEIGHT.keys()


@pytest.mark.parametrize("part", sorted(HEIGHT.keys() - {"_engine"}))
def test_imports_point_down(part):
    names = {source: ".".join(source.relative_to(ROOT).with_suffix("").parts) for source in SOURCES}
    own = [source for source in SOURCES if part_of(names[source]) == part]
    assert own
    wrong = [
        (names[source], module)
        for source in own
        for module in imports_of(source)
        if (used := part_of(module)) not in (None, part) and HEIGHT[used] >= HEIGHT[part]
    ]
    assert not wrong
