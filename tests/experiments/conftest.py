import os

import pytest


@pytest.fixture
def commands_without_plots(tmp_path_factory, monkeypatch):
    """Hides matplotlib from the commands that a test starts, since drawing takes seconds."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
