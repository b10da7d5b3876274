"""The runs of `ssp-run sweep`: a user's script, or their baseline, under the probe."""

from __future__ import annotations

import json
import os
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ssp_coll._runtime import observer
from ssp_coll.experiments import _probe
from ssp_coll.experiments._launch import launch_setting
from ssp_coll.experiments._logs import read_outcome
from ssp_coll.experiments._model import Goal, Outcome, Setting
from ssp_coll.launch import LaunchOptions

_INTERRUPTED = 130


@dataclass(frozen=True)
class Scripts:
    """`command` and `baseline` are the interpreter's arguments, with placeholders."""

    command: Sequence[str]
    baseline: Sequence[str]
    options: LaunchOptions

    def run(self, out: Path, goal: Goal, setting: Setting, seed: int) -> Outcome:
        # Under `out` and not /tmp, so that ranks on other hosts can write there.
        with tempfile.TemporaryDirectory(prefix=".run-", dir=out.resolve()) as directory:
            run = {
                "directory": directory,
                "seed": seed,
                "straggler": setting.straggler and str(setting.straggler),
                "metric": goal.metric,
                "maximize": goal.maximize,
                "baseline": setting.mode == "baseline",
            }
            env = {
                observer.VARIABLE: f"{_probe.__name__}:from_environment",
                _probe.ENVIRONMENT_VARIABLE: json.dumps(run),
                "SSP_LATENCY_MS": str(setting.latency_ms),
            }
            status = self.launch(setting, seed, env)
            if status == _INTERRUPTED:
                raise KeyboardInterrupt
            return read_outcome(Path(directory), setting, status)

    def launch(self, setting: Setting, seed: int, env: dict[str, str]) -> int:
        words = self.command
        if setting.mode == "baseline":
            words, env = self.baseline, env | _torch_rendezvous()
        return launch_setting(setting, _fill_in(words, setting, seed), self.options, env=env)


def _fill_in(command: Sequence[str], setting: Setting, seed: int) -> list[str]:
    """Replaces the placeholders. Other braces, as in a JSON argument, stay."""
    values = {"staleness": setting.staleness, "algorithm": setting.algorithm, "seed": seed}
    words = list(command)
    for name, value in (*values.items(), *setting.variant):
        words = [word.replace(f"{{{name}}}", str(value)) for word in words]
    return words


def _torch_rendezvous() -> dict[str, str]:
    """What `init_process_group` needs on one host, beside the local launcher's RANK."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
