"""An output folder that knows which of its files this conversion made."""

from __future__ import annotations

from anyshard.formats.drafts import drop
from anyshard.formats.storage import Location


class OutputFolder:
    def __init__(self, path: Location) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._files: list[Location] = []

    def new_file(self, name: str) -> Location:
        """Where to write it."""
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.exists():
            raise FileExistsError(f"another program has made {name!r} there")
        self._files.append(file)
        return file

    def discard(self) -> None:
        for file in self._files:
            drop(file)
