"""A trained model and its file. A checkpoint is the model of an earlier epoch."""

from __future__ import annotations

import json
import zipfile
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssp_coll import UsageError
from ssp_mf._files import replacing
from ssp_mf._records import Floats, Indices, Scale

_FORMAT = "ssp-mf model"
_FORMAT_VERSION = 1
_ARRAYS = ("users", "items", "rated_starts", "rated_items", "liked_starts", "liked_items")


class Epoch(NamedTuple):
    epoch: int
    seconds: float
    test_rmse: float


@dataclass(frozen=True)
class Model:
    """User u rated the items `rated_items[rated_starts[u]:rated_starts[u + 1]]` in training.

    The `liked` arrays list in the same way the test ratings above the training mean. They, and the
    `settings` of the run, are missing from files of the first release.
    """

    users: Floats
    items: Floats
    rated_starts: NDArray[np.int64]
    rated_items: Indices
    user_ids: list[str]
    item_ids: list[str]
    scale: Scale
    data_fingerprint: str
    history: list[Epoch]
    settings: dict[str, Any] = field(default_factory=dict)
    liked_starts: NDArray[np.int64] | None = None
    liked_items: Indices | None = None

    def save(self, path: Path) -> None:
        description = {
            "format": _FORMAT,
            "format_version": _FORMAT_VERSION,
            "scale": asdict(self.scale),
            "data_fingerprint": self.data_fingerprint,
            "history": [epoch._asdict() for epoch in self.history],
            "settings": self.settings,
            "user_ids": self.user_ids,
            "item_ids": self.item_ids,
        }
        arrays = {name: array for name in _ARRAYS if (array := getattr(self, name)) is not None}
        arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
        with replacing(path) as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: Path) -> Model:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                description = json.loads(stored["description"].tobytes())
                _check_version(path, description["format"], description["format_version"])
                model = cls(
                    **{name: stored[name] for name in _ARRAYS if name in stored},
                    settings=dict(description.get("settings", {})),
                    user_ids=description["user_ids"],
                    item_ids=description["item_ids"],
                    scale=Scale(**description["scale"]),
                    data_fingerprint=description["data_fingerprint"],
                    history=[Epoch(**epoch) for epoch in description["history"]],
                )
            if model._is_consistent():
                return model
        except UsageError:
            raise
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}", code="E108") from None
        except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
            pass
        raise UsageError(
            f"{path} is not a model, or is damaged",
            code="E108",
            fix="Give a file that `mf train` wrote with --save or --checkpoint.",
        )

    def _is_consistent(self) -> bool:
        width = self.users.shape[1]
        return bool(
            self.users.shape == (len(self.user_ids), width)
            and self.items.shape == (len(self.item_ids), width)
            and self.users.dtype == self.items.dtype == np.float32
            and self.rated_starts.shape == (len(self.user_ids) + 1,)
            and self.rated_items.max() < len(self.item_ids)
            and (self.liked_starts is None or self.liked_starts.shape == self.rated_starts.shape)
            and self.history
        )


def _check_version(path: Path, name: str, version: int) -> None:
    if name != _FORMAT:
        raise ValueError(name)
    if version != _FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this release reads {_FORMAT_VERSION}",
            code="E108",
            fix="Use the release that wrote it.",
        )
