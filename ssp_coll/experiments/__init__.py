"""Staleness experiments for apps: injected stragglers, and sweeps that end in a report."""

from ssp_coll.experiments._model import Goal, Outcome, Point, RankTime, Setting
from ssp_coll.experiments._straggler import Straggler

__all__ = ["Goal", "Outcome", "Point", "RankTime", "Setting", "Straggler"]
