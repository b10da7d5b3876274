"""`mf train`: one run, with its progress, summary, JSON, model and checkpoints."""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ssp_coll import UsageError
from ssp_coll.launch import LaunchOptions
from ssp_mf._dataset import Dataset
from ssp_mf._files import replacing
from ssp_mf._job import Job, peak_memory_bytes
from ssp_mf._model import Epoch, Model
from ssp_mf._run import Result, Run

_FORMAT_VERSION = 1
_NOTICEABLE = 2e-4  # of the RMSE, which is printed with four decimals


def _changes(model: Model, job: Job) -> Iterator[str]:
    if not model.settings:
        now = job.step_settings
        yield f"It does not record its --lr and --reg, which now are {now['lr']} and {now['reg']}."
    for name, now in job.step_settings.items():
        if (before := model.settings.get(name, now)) != now:
            yield f"--{name.replace('_', '-')} was {before}, and from here on is {now}."


def _resume(path: Path, data: Dataset, job: Job) -> Model:
    model = Model.load(path)
    if model.data_fingerprint != data.fingerprint:
        cause = "was trained on other ratings, or on another split of them"
    elif model.users.shape[1] != job.factors + 1:
        cause = f"has {model.users.shape[1] - 1} factors, not {job.factors}"
    elif len(model.history) > job.epochs:
        cause = f"is at epoch {len(model.history)}, beyond --epochs {job.epochs}"
    else:
        print(f"Resuming from {path} after epoch {len(model.history)}.", file=sys.stderr)
        for change in _changes(model, job):
            print(change, file=sys.stderr)
        return model
    raise UsageError(
        f"The checkpoint {path} {cause}",
        code="E108",
        fix="Repeat its --data, --test, --seed, --factors and --epochs, or name a new file.",
    )


def _as_json(data: Dataset, job: Job, result: Result) -> dict[str, Any]:
    settings = asdict(job)
    del settings["kept_epochs"], settings["lasting"]
    finished = result.status == "ok"
    return {
        "format_version": _FORMAT_VERSION,
        "status": result.status,
        "message": result.message,
        "data": data.name,
        "n_train": len(data.train),
        "n_test": len(data.test),
        "n_users": data.users_in_file,
        "n_items": data.items_in_file,
        "n_repeated": data.repeated,
        "n_test_unknown": data.unknown_in_test,
        "n_test_trained": data.trained_in_test,
        "test_rmse": result.history[-1].test_rmse if finished else None,
        "global_mean_rmse": data.mean_rmse,
        "train_seconds": result.history[-1].seconds if result.history else 0.0,
        "load_seconds": data.load_seconds,
        "launcher_peak_memory_bytes": peak_memory_bytes(),
        "settings": settings,
        "ranks": [asdict(rank) for rank in result.ranks],
        "history": [epoch._asdict() for epoch in result.history],
    }


def _summary(data: Dataset, job: Job, result: Result) -> str:
    last = result.history[-1]
    rate = len(data.train) * job.epochs / last.seconds / 1e6
    text = (
        f"Test RMSE {last.test_rmse:.4f} (the global mean gives {data.mean_rmse:.4f}) after "
        f"{last.seconds:.2f} s, {rate:.1f} million updates a second."
    )
    if data.trained_in_test:
        text += f"\nThat is too low: {data.trained_in_test:,} test pairs were also trained on."
    best = min(result.history, key=lambda epoch: epoch.test_rmse)
    if best.test_rmse < (1 - _NOTICEABLE) * last.test_rmse:
        text += (
            f"\nEpoch {best.epoch} was better, with {best.test_rmse:.4f}. "
            f"Train with --epochs {best.epoch}, or with a larger --reg."
        )
    if result.ranks:
        blocked = statistics.mean(rank.collective_seconds for rank in result.ranks)
        text += f"\nA rank spent {blocked:.2f} s in the collective, on {result.ranks[0].transport}."
    return text


def train(
    data: Dataset,
    job: Job,
    options: LaunchOptions,
    *,
    scratch: Path | None,
    json_path: Path | None,
    save: Path | None,
    checkpoint: Path | None,
    checkpoint_every: int,
) -> int:
    """Returns the exit status."""
    resumed = _resume(checkpoint, data, job) if checkpoint and checkpoint.exists() else None
    kept = [*range(checkpoint_every, job.epochs, checkpoint_every)] if checkpoint else []
    if save or checkpoint:
        kept.append(job.epochs)
    job = replace(job, epochs_done=len(resumed.history) if resumed else 0, kept_epochs=tuple(kept))

    def show(epoch: Epoch) -> None:
        print(
            f"epoch {epoch.epoch:>{len(str(job.epochs))}}/{job.epochs}  {epoch.seconds:8.2f} s  "
            f"test RMSE {epoch.test_rmse:.4f}",
            file=sys.stderr,
        )

    if resumed and job.epochs_done == job.epochs:
        result = Result(history=resumed.history, model=resumed)
    else:
        result = Run(data, job, options, scratch, show, resumed, checkpoint).execute()
    if options.dry_run:
        return 0
    if result.status == "ok" and save and result.model:
        result.model.save(save)
    if json_path:
        with replacing(json_path) as file:
            file.write(json.dumps(_as_json(data, job, result), indent=1).encode() + b"\n")
    if result.status != "ok":
        print(result.message, file=sys.stderr)
        return 1
    print(_summary(data, job, result))
    return 0
