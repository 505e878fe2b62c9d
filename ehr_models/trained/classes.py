"""A user's own class is saved by name, never as code, so its model predicts where the class can be imported."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ehr_models.errors import InputError
from ehr_models.storage import digest


def class_facts(own: type) -> dict[str, str]:
    """Where to find it, a digest of its methods, and one of its whole source where that can be read."""
    if "_facts" in vars(own):
        return vars(own)["_facts"]
    module, main = own.__module__, sys.modules["__main__"]
    if module == "__main__" and hasattr(main, "__file__"):
        module = main.__spec__.name if main.__spec__ else Path(str(main.__file__)).stem
    methods = digest(["".join(_source(one).split()) for one in vars(own).values() if inspect.isfunction(one)])
    return {"module": module, "name": own.__name__, "methods": methods, "source": digest(_source(own) or methods)}


def carry_facts(own: type) -> None:
    """A class from a notebook or a script reaches another process without its source, so it takes its facts along."""
    if own.__module__ == "__main__":
        own._facts = class_facts(own)  # type: ignore[attr-defined]


def find_class(facts: Mapping[str, str], base: type, known: Iterable[type] = ()) -> type:
    name, module = facts["name"], facts["module"]
    found = [*(own for own in known if own.__name__ == name), getattr(sys.modules["__main__"], name, None)]
    if not any(found):
        with suppress(ImportError):
            found = [getattr(import_module(module), name, None)]
    own = next((one for one in found if isinstance(one, type) and issubclass(one, base)), None)
    if own is None:
        remedy = "Define it in this notebook or script" + f", or put {module} on PYTHONPATH" * (module != "__main__")
        raise InputError(f"The model needs your class {name}. {remedy}.")
    if class_facts(own)["methods"] != facts["methods"]:
        raise InputError(f"Your class {name} has been edited since the model was trained. Restore it, or train again.")
    return own


def _source(code: object) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(code)  # type: ignore[arg-type]
    return ""
