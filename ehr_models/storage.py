"""Files that are whole or absent, and a cache made of them."""

import hashlib
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

Arrays = dict[str, np.ndarray]


def digest(*parts: Any) -> str:
    """A name for arrays and JSON values that is the same on every machine and in every release."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            hashed.update(f"{part.dtype.str}{part.shape}".encode())
            hashed.update(np.ascontiguousarray(part).data)
        else:
            hashed.update(json.dumps(part.tolist() if isinstance(part, np.ndarray) else part, sort_keys=True).encode())
    return hashed.hexdigest()[:16]


def partial_name(path: Path) -> Path:
    """Where `path` is written until it is complete."""
    return path.with_name(f".{path.name}.{os.getpid()}.partial")


def partial_files(folder: Path) -> list[Path]:
    """What writers in `folder` have not finished, perhaps because they were killed."""
    return [path for path in folder.glob(".*.partial") if re.fullmatch(r"\..+\.\d+\.partial", path.name)]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete. Only its owner can read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(path)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cached(folder: Path | None, name: str, key: Mapping[str, Any], make: Callable[[], Arrays]) -> Arrays:
    """What `make` returns, computed once per `key`, which must hold all that determines it. No folder, no cache."""
    if folder is None:
        return make()
    path = folder / f"{name}-{digest(key)}.npz"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            return dict(stored)
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError):  # a damaged entry fails its checksum
        arrays = make()
    with replacing(path) as entry:
        np.savez(entry, allow_pickle=False, **arrays)
    return arrays
