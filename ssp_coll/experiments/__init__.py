"""Staleness experiments for apps: injected stragglers, and sweeps that end in a report."""

from ssp_coll.experiments._launch import launch_setting
from ssp_coll.experiments._model import Goal, Outcome, Point, RankTime, Setting
from ssp_coll.experiments._straggler import Straggler
from ssp_coll.experiments._sweep import run_sweep

__all__ = [
    "Goal",
    "Outcome",
    "Point",
    "RankTime",
    "Setting",
    "Straggler",
    "launch_setting",
    "run_sweep",
]
