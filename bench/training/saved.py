"""JSON files that are whole whenever they are read, and measurements kept for later jobs."""

import json
from pathlib import Path
from typing import Any


def write_json(path: Path, value: object) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(value, indent=1) + "\n")
    partial.replace(path)


def read_summary(path: Path) -> dict[str, Any]:
    try:
        summary = json.loads(path.read_text())
        return {key: summary[key] for key in ("preset", "machine", "job", "ceilings", "systems")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not the --json file of a run ({error!r})") from None


class Saved:
    """Measurements under a description of what was measured. Without a path, none is kept."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._values = json.loads(path.read_text()) if path and path.exists() else {}

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def put(self, key: str, value: object) -> None:
        if self._path is not None:
            self._values[key] = value
            write_json(self._path, self._values)
