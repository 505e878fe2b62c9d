"""Studies that are described, but have not yet read their data."""

import difflib
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from ehr_models.errors import InputError
from ehr_models.protocol import Progress
from ehr_models.trained.classes import carry_facts, code_digest
from studies import ipdm_search, mplite_search
from studies.engine.options import SearchOptions
from studies.engine.study import Study

OBJECTS = ("data", "space", "sampler", "pruner")  # flags that take more from Python than a command line can give


@dataclass(frozen=True)
class Recipe:
    options: SearchOptions
    describe: Callable[[Any, Progress], Study]
    classes: tuple[type, ...] = ()  # the user's own
    code: tuple[Any, ...] | None = None  # the classes and functions whose digest `describe` takes

    def describing(self) -> Callable[[Any, Progress], Study]:
        """`describe`, for another process. Source is read here and now, as only a notebook has that of its cells."""
        for own in self.classes:
            carry_facts(own)
        return self.describe if self.code is None else partial(self.describe, code=code_digest(*self.code))  # type: ignore[call-arg]

    def __repr__(self) -> str:
        return f"<study {self.options.name or self.options.default_name!r}: pass it to studies.run>"

    def with_flags(self, **flags: Any) -> "Recipe":
        names, hints = [one.name for one in fields(self.options)], get_type_hints(type(self.options))
        for name in flags.keys() - set(names):
            close = difflib.get_close_matches(name, names, 1)
            raise InputError(
                f"{name!r} is not a flag of this study." + "".join(f" Did you mean {one}?" for one in close)
            )
        return replace(self, options=replace(self.options, **{k: _parsed(k, v, hints[k]) for k, v in flags.items()}))


def mplite_study(*, backbones: Mapping[str, type] = {}, searched: Mapping[str, Any] = {}, **flags: Any) -> Recipe:
    """A search of MPLite. Keywords are the flags of `ehr-study mplite-search`, with `_` for `-`."""
    describe = partial(mplite_search.study, backbones=backbones, searched=searched)
    return Recipe(mplite_search.Options(), describe, tuple(backbones.values())).with_flags(**flags)


def ipdm_study(**flags: Any) -> Recipe:
    """A search of IPDM. Keywords are the flags of `ehr-study ipdm-search`, with `_` for `-`."""
    return Recipe(ipdm_search.Options(), ipdm_search.study).with_flags(**flags)


def model_study(model: Any, *, defaults: Mapping[str, Any] = {}, **flags: Any) -> Recipe:
    """A search of a `Classifier` or `Regressor` subclass, or of a scikit-learn estimator, over `space`."""
    from studies.own import export, search  # they import PyTorch

    name, classes = search.class_of(model).__name__.lower(), tuple(export.own_classes(model))
    functions = [] if isinstance(model, type) else filter(inspect.isfunction, model.get_params().values())
    describe = partial(search.study, model=model, defaults=defaults)
    return Recipe(search.Options(name=name), describe, classes, (*classes, *functions)).with_flags(**flags)


def _parsed(name: str, value: Any, hint: Any) -> Any:
    """`value` as the command line would have given it."""
    value = value.item() if isinstance(value, np.generic) else value
    if name in OBJECTS and not isinstance(value, str | os.PathLike):
        return value
    kinds = [hint] if get_origin(hint) in (None, tuple, Literal) else get_args(hint)
    for kind in kinds:
        if kind is Path and isinstance(value, str | os.PathLike):
            return Path(value).expanduser()
        if get_origin(kind) is tuple and value is not None:
            return (value,) if isinstance(value, str) else tuple(map(str, value))
        if kind is str and (isinstance(value, os.PathLike) or type(value) in (int, bool)):
            return str(value)
        if (get_origin(kind) is Literal and value in get_args(kind)) or type(value) is kind:
            return value
        if kind is float and type(value) is int:
            return float(value)
    choices = [repr(one) for kind in kinds if get_origin(kind) is Literal for one in get_args(kind)]
    raise InputError(f"{name} cannot be {value!r}. Give {' or '.join(choices or [kinds[0].__name__])}.")
