"""A user's own class is saved by name, never as code, so its model predicts where the class can be imported."""

import inspect
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any

from ehr_models.errors import InputError
from ehr_models.storage import digest


def is_own(code: Any) -> bool:
    """Whether a class or a function is the user's, and not a library's or ours."""
    module = str(getattr(code, "__module__", ""))
    file = str(getattr(sys.modules.get(module), "__file__", None) or "site-packages")
    installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return module == "__main__" or not (installed or module.partition(".")[0] in ("ehr_models", "studies"))


def code_digest(*roots: Any) -> str:
    """Of the user's classes and functions that `roots` are, inherit or name, and of the constants that those name."""
    found, texts = [root for root in dict.fromkeys(roots) if is_own(root)], list[Any]()
    for code in found:
        if isinstance(code, type):
            named = [*code.__bases__, *(getattr(one, "__func__", one) for one in vars(code).values())]
            texts += [[name, one] for name, one in vars(code).items() if name[0] != "_" and _is_constant(one)]
        else:
            named = [code.__globals__.get(name) for name in _names(code.__code__)]
            texts += ["".join(_source(code).split()), *filter(_is_constant, named)]
        definitions = (one for one in named if isinstance(one, type) or inspect.isfunction(one))
        found += [one for one in dict.fromkeys(definitions) if is_own(one) and one not in found]
    return digest(texts)


def class_facts(own: type) -> dict[str, str]:
    """Where to find it, the digest of its code, and that of its own source where this can be read."""
    if "_facts" in vars(own):
        return vars(own)["_facts"]
    module, main, code = own.__module__, sys.modules["__main__"], code_digest(own)
    if module == "__main__" and "__name__ ==" in _source(main):  # importing a script without a guard would run it
        module = main.__spec__.name if main.__spec__ else Path(str(main.__file__)).stem
    where = {"module": module, "name": own.__name__, "trained_in": own.__module__}
    return where | {"code": code, "source": digest(_source(own) or code)}


def carry_facts(own: type) -> None:
    """A class from a notebook or a script reaches another process without its source, so it takes its facts along."""
    if own.__module__ == "__main__":
        with suppress(AttributeError):
            del own._facts  # type: ignore[attr-defined]
        own._facts = class_facts(own)  # type: ignore[attr-defined]


def find_class(facts: Mapping[str, str], base: type, known: Iterable[type] = ()) -> type:
    """Of several with its name, one whose code is unchanged."""
    name, module = facts["name"], facts["module"]
    found = [*(own for own in known if own.__name__ == name), getattr(sys.modules["__main__"], name, None)]
    if not any(isinstance(own, type) and class_facts(own)["code"] == facts["code"] for own in found):
        with suppress(ImportError):
            found.insert(0, getattr(import_module(module), name, None))
    if not (fitting := [own for own in found if isinstance(own, type) and issubclass(own, base)]):
        remedy = "Define or import it here" + f", or put {module} on PYTHONPATH" * (module != "__main__")
        raise InputError(f"The model needs your class {name}. {remedy}.")
    return max(fitting, key=lambda own: class_facts(own)["code"] == facts["code"])


def edited(name: str) -> InputError:
    return InputError(f"The code of {name} differs from what was trained. Restore or reload it, or train again.")


def _is_constant(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_constant(one) for key, one in value.items())
    return all(map(_is_constant, value)) if type(value) in (list, tuple) else type(value) in (int, float, str, bool)


def _names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return sorted(name for name in {*code.co_names, *inner} if not name.startswith("__"))


def _source(code: Any) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(code)
    return ""
