"""Checks every interleaving of the protocols with Spin, and that broken ones fail."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest


def search(folder, model, *macros):
    """Spin's report."""
    if not shutil.which("spin"):
        pytest.skip("spin is not installed")
    shutil.copy(Path(__file__).with_name(model), folder)
    commands = [
        ["spin", *(f"-D{macro}" for macro in macros), "-a", model],
        ["cc", "-O1", "-w", "-DSAFETY", "-o", "pan", "pan.c"],
        ["./pan", "-m100000"],
    ]
    for command in commands:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0 or command is commands[-1], done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "model",
    [
        ["mailbox.pml"],
        ["mailbox.pml", "ONCE"],
        ["mailbox.pml", "ONCE", "LARGE"],
        ["lockstep.pml"],
        ["rounds.pml"],
        ["epochs.pml"],
        ["waves.pml"],
        ["waves.pml", "WINDOW=2"],
        ["waves.pml", "DEPTH=2"],
        ["waves.pml", "DEPTH=4"],
        ["pair.pml"],
        ["pair.pml", "MAILBOX"],
    ],
)
def test_no_interleaving_breaks_the_protocol(tmp_path, model):
    report = search(tmp_path, *model)
    assert "errors: 0" in report, report
    assert "Search not completed" not in report and "depth too small" not in report
    assert int(re.search(r"(\d+) states, stored", report)[1]) > 1000


@pytest.mark.parametrize(
    ("model", "violation"),
    [
        (["mailbox.pml", "NO_CREDITS"], "first==words"),
        (["mailbox.pml", "ONCE", "NO_CREDITS"], "assertion violated"),
        (["mailbox.pml", "ONCE", "NO_WAKING"], "assertion violated 0"),
        (["lockstep.pml", "SLOTS=1"], "assertion violated"),
        (["waves.pml", "NO_CREDITS"], "unread"),
        (["waves.pml", "NO_ATTENTION"], "assertion violated 0"),
        (["waves.pml", "WINDOW=2", "NO_SETTING_ASIDE"], "assertion violated 0"),
        (["pair.pml", "NO_CREDITS"], "assertion violated"),
        (["pair.pml", "NO_ASKING"], "assertion violated 0"),
        (["pair.pml", "NO_ATTENTION"], "assertion violated 0"),
        (["pair.pml", "ONE_SLOT"], "assertion violated"),
        (["pair.pml", "EARLY_FLUSH"], "assertion violated"),
        (["pair.pml", "NO_ROUNDS"], "assertion violated"),
        (["rounds.pml", "BY_HISTORY"], "takes_z"),
        (["rounds.pml", "NO_FENCE"], "assertion violated"),
        (["rounds.pml", "EARLY_MEETING"], "assertion violated"),
        (["rounds.pml", "NO_CONFIRMING"], "assertion violated"),
        (["rounds.pml", "NO_TURNING"], "assertion violated"),
        (["epochs.pml", "NO_MAJORITY"], "running[r]|running[q]"),
        (["epochs.pml", "NO_LEVELLING"], "result[r]==result[q]"),
        (["epochs.pml", "NO_SUCCESSION"], "assertion violated ok"),
    ],
)
def test_a_protocol_with_a_part_taken_out_fails(tmp_path, model, violation):
    assert violation in search(tmp_path, *model)
