"""The list of the results that a study wrote. Only those are replaced, deleted or uploaded.

Users keep files of their own beside ours, and edit ours, so a file counts as ours only while its checksum is listed.
"""

import hashlib
from contextlib import suppress
from itertools import count
from pathlib import Path


class Inventory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.path = root / ".inventory"
        self.set_aside: list[Path] = []  # where users' files went that had the name of one of ours

    def files(self, *places: Path) -> list[Path]:
        """Our files that are among `places`, or within them."""
        listed = self._read()
        paths = (path for path in listed if any(map(path.is_relative_to, places)))
        return [path for path in paths if _checksum(path) in listed[path]]

    def add(self, *paths: Path) -> None:
        self._append({path: _checksum(path) for path in paths})

    def write(self, path: Path, content: bytes) -> None:
        from ehr_models.storage import replacing  # it imports NumPy, which `status` does without

        self._make_way(path, hashlib.sha256(content).hexdigest())
        with replacing(path) as file:
            file.write(content)

    def move_in(self, source: Path, path: Path) -> None:
        self._make_way(path, _checksum(source))
        path.parent.mkdir(parents=True, exist_ok=True)
        source.replace(path)

    def remove(self, *places: Path) -> None:
        """Delete our files there, and the folders that this leaves empty."""
        for path in self.files(*places):
            path.unlink()
            with suppress(OSError):
                for folder in path.relative_to(self.root).parents[:-1]:
                    (self.root / folder).rmdir()

    def _make_way(self, path: Path, checksum: str) -> None:
        if path.exists() and _checksum(path) not in (checksum, *self._read().get(path, ())):
            names = (path.with_name(f"{path.stem}.yours-{number}{path.suffix}") for number in count(1))
            self.set_aside.append(path.rename(next(name for name in names if not name.exists())))
        self._append({path: checksum})  # first, so that a kill cannot leave a file of ours unlisted

    def _append(self, checksums: dict[Path, str]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            # The line break comes first, since a full disk may have cut the last line short.
            file.write("".join(f"\n{checksum} {path.relative_to(self.root)}" for path, checksum in checksums.items()))

    def _read(self) -> dict[Path, set[str]]:
        listed: dict[Path, set[str]] = {}
        for line in self.path.read_text("utf-8", "replace").split("\n") if self.path.exists() else []:
            checksum, _, name = line.partition(" ")
            if checksum and name and not name.startswith("/") and ".." not in Path(name).parts:
                listed.setdefault(self.root / name, set()).add(checksum)
        return listed


def _checksum(path: Path) -> str:
    """Empty if there is no such file."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return ""
