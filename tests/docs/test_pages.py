"""The manual's Python samples run, and its links lead somewhere.

The `python` blocks of a page run in order as one program, on two ranks, in an empty folder. If they
run a sweep they get one rank. If they import CuPy they run on the double of the CUDA driver, and on
a GPU where there is one. Give a block that is not meant to run, such as a signature, another fence:
`text`, or `py` to keep its colours.
"""

import importlib.util
import re
from pathlib import Path

import pytest

from gpu.conftest import any_gpu, cuda_double  # noqa: F401
from support.ssp_run import ssp_run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def program_of(page):
    """Each line keeps its number, so that a traceback points into the page."""
    text = page.read_text()
    lines = [""] * (text.count("\n") + 1)
    for block in FENCED.finditer(text):
        if block[2] == "python":
            first = text.count("\n", 0, block.start(3))
            for number, line in enumerate(block[3].splitlines(), first):
                lines[number] = line.removeprefix(block[1])
    return "\n".join(lines).rstrip()


def imports(page, module):
    return bool(re.search(rf"^\s*(import|from) {module}\b", program_of(page), re.MULTILINE))


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_samples(page, folder):
    for module in ("torch", "mpi4py"):
        if imports(page, module) and not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")
    script = folder / f"{page.name}.py"
    script.write_text(program_of(page))
    drives_jobs = imports(page, "ssp_coll.experiments")
    ssp_run("-n", 1 if drives_jobs else 2, script, cwd=folder)


def on_pages(wanted):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)


@on_pages(lambda page: program_of(page) and not imports(page, "cupy"))
def test_samples_run(page, tmp_path):
    run_samples(page, tmp_path)


@on_pages(lambda page: imports(page, "cupy"))
@pytest.mark.usefixtures("any_gpu")
def test_gpu_samples_run(page, tmp_path):
    run_samples(page, tmp_path)


@on_pages(lambda page: True)
def test_relative_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken
