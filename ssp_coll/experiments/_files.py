"""Writing results so that a kill never leaves half a file."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ssp_coll._common.files import replacing
from ssp_coll._errors import UsageError


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}",
            code="E108",
            fix="Choose a writable place with free space.",
        ) from None


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(plain(document)) + "\n")


def plain(value: Any) -> Any:
    """`value` as strict JSON would give it back: NaN and infinity become None."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
