"""The code that goes to a cluster. It is chosen by an allow-list, so that data and results beside it stay put."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from studies.engine.storage.provenance import ROOT, UPLOADED_SOURCE, source_tags

PACKAGES = ("ehr_models", "studies", "mlflow_server")
CODE_FOLDER = "EHR_CODE_FOLDER"  # tells a driver the `script_folder` of the notebook or script that started it
RESOURCES = (".toml", ".html", ".css")  # taken from our own packages only


def script_folder() -> Path | None:
    """Where the running script's own modules are imported from, if it is a user's."""
    if CODE_FOLDER in os.environ:
        return Path(os.environ[CODE_FOLDER]) if os.environ[CODE_FOLDER] else None
    main = sys.modules["__main__"]
    if main.__spec__:  # python -m
        return None if main.__spec__.name.partition(".")[0] in PACKAGES else Path.cwd()
    script = Path(getattr(main, "__file__", ""))
    return script.resolve().parent if script.suffix == ".py" else Path.cwd() if "ipykernel" in sys.modules else None


def stage_code(target: Path, own_code: Path | None = None) -> Path:
    """Copy this product to `target`, with the Python modules and packages that lie in the folder `own_code`."""
    files = {
        path.relative_to(ROOT): path for name in PACKAGES for path in package_files(ROOT / name, (".py", *RESOURCES))
    }
    if own_code and own_code.resolve() != ROOT / "studies":
        packages = (
            path for marker in own_code.glob("*/__init__.py") for path in package_files(marker.parent, (".py",))
        )
        files = {path.relative_to(own_code): path for path in (*own_code.glob("*.py"), *packages)} | files
    for name, path in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / name)
    (target / UPLOADED_SOURCE).write_text(json.dumps(source_tags()))
    return target


def package_files(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """A package's files and those of its direct subfolders. Only subpackages are entered further."""
    for path in folder.iterdir():
        if (path / "__init__.py").is_file():
            yield from package_files(path, suffixes)
        else:
            files = path.iterdir() if path.is_dir() else [path]
            yield from (file for file in files if file.suffix in suffixes and file.is_file())
