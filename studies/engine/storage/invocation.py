"""The script and flags that a study last ran with. They name the data's path, so they stay in its private folder."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ehr_models.errors import InputError
from ehr_models.protocol import Progress
from ehr_models.storage import replacing
from studies.engine.options import RunOptions
from studies.engine.storage.folder import Folder, write_json
from studies.engine.study import Study

FILE, SPACE = "invocation.json", "space.toml"
# Where the study ran and how its trials were chosen, which no run's score depends on.
NOT_KEPT = ("out", "name", "address", "tracking_uri", "storage", "checkpoints", "sampler", "pruner")


@dataclass(frozen=True)
class Invocation:
    options: Any
    describe: Callable[[Any, Progress], Study]
    started_in: Path  # a flag that is text may still be a relative path


def save_invocation(folder: Folder, options: RunOptions, describe: Callable[..., Study]) -> None:
    flags = {name: value for name, value in _given(options).items() if name not in NOT_KEPT}
    if isinstance(space := flags.get("space"), Path):  # its user will go on to edit it
        with replacing(folder.private / SPACE) as file:
            file.write(space.read_bytes())
    stored = {"options": type(options), "describe": describe, "started_in": Path.cwd(), "flags": flags}
    write_json(folder.private / FILE, json.loads(json.dumps(stored, default=_stored, skipkeys=True)))


def load_invocation(folder: Folder) -> Invocation:
    """This imports the study's script."""
    if not (folder.private / FILE).exists():
        raise InputError(
            f"{folder.private} lacks a search's flags. MLflow never has them: use the folder that the search ran in. "
            "The runs of a table or of the experiments cannot be rerun."
        )
    stored = json.loads((folder.private / FILE).read_text(), object_hook=_restored)
    flags = {name: tuple(value) if isinstance(value, list) else value for name, value in stored["flags"].items()}
    if isinstance(flags.get("space"), Path):
        flags["space"] = folder.private / SPACE
    options = stored["options"](**flags, out=folder.path.parent, name=folder.name)
    return Invocation(options, stored["describe"], stored["started_in"])


def _given(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance) if field.init}


def _stored(value: Any) -> dict[str, Any]:
    """What JSON has no form for. A class or a function is kept as where to find it."""
    if isinstance(value, Path):
        return {"$path": str(value.absolute())}
    if isinstance(value, partial):
        return {"$partial": [value.func, value.args, value.keywords]}
    if not hasattr(value, "__qualname__"):
        return {"$call": [type(value), _given(value)]} if is_dataclass(value) else {"$lost": type(value).__name__}
    source = str(getattr(value, "__module__", ""))
    if hasattr(value, "_facts"):  # its notebook or script is not this process
        return {"$lost": "class from a notebook or a script"}
    if source == "__main__":
        main = sys.modules[source]
        source = main.__spec__.name if main.__spec__ else str(Path(getattr(main, "__file__", "notebook")).absolute())
    return {"$name": [source, value.__qualname__]}


def _restored(stored: dict[str, Any]) -> Any:
    match stored:
        case {"$path": path}:
            return Path(path)
        case {"$partial": [function, arguments, keywords]}:
            return partial(function, *arguments, **keywords)
        case {"$call": [kind, keywords]}:
            return kind(**keywords)
        case {"$name": [source, name]}:
            return _find(source, name)
        case {"$lost": kind}:
            raise InputError(f"The study was given a {kind}, which could not be kept. Use plain, importable ones.")
    return stored


def _find(source: str, name: str) -> Any:
    module = source
    if Path(source).is_absolute():
        sys.path.insert(0, str(Path(source).parent))  # as when it was run
        module = Path(source).stem
    try:
        return getattr(import_module(module), name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise InputError(
            f"The study used {name} from {source}, which cannot be loaded: {error}. Put the script back, with that "
            "name defined at its top level."
        ) from None
