"""What a study searches.

A key such as "dipole.attention" is conditional: it holds, as "attention", when some setting's value is "dipole".
"""

import difflib
import itertools
import math
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ehr_models.errors import InputError
from ehr_models.protocol import Idle, Settings

LARGEST_GRID = 100_000
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False

    def __contains__(self, value: Any) -> bool:
        return type(value) in (int, float) and self.low <= value <= self.high


class Space:
    """`searched` maps keys to a list of choices, a `Range` or one value. The rest stay at `defaults`.

    `identifying` keys, such as the backbone, say which model is studied rather than how it is tuned. A key is not
    searched where an `idle` rule says that it cannot act.
    """

    typed = True  # whether each value must have its default's type

    def __init__(
        self,
        defaults: Settings,
        searched: Mapping[str, Any],
        identifying: Collection[str] = (),
        idle: Sequence[Idle] = (),
    ) -> None:
        self.identifying, self.idle = identifying, idle
        self.defaults = dict(defaults)
        self.dimensions: dict[str, list[Any] | Range] = {}
        self.fixed: dict[str, Any] = {}
        conditioned = {_name(key) for key in (*defaults, *searched) if "." in key}
        # The keys that decide which conditional ones hold are drawn first.
        for key in sorted(searched, key=lambda key: "." in key or key in conditioned):
            domain = self._checked(key, searched[key])
            if isinstance(domain, list) and len(domain) == 1:
                self.fixed[key] = domain[0]
            else:
                self.dimensions[key] = domain
        self.declared = {key: [value] for key, value in self.fixed.items()} | self.dimensions
        self.unsearched = {key: reason for key in self.dimensions if (reason := self._always_idle(key))}
        acting = [key for key in self.dimensions if key not in self.unsearched]
        # Likewise a key is drawn after those that decide whether it acts.
        waits = {key: bool(self._deciding(key) & set(map(_name, acting[place:]))) for place, key in enumerate(acting)}
        self.dimensions = {key: self.dimensions[key] for key in sorted(acting, key=waits.__getitem__)}
        self._check: Callable[[Settings], object] = lambda settings: None

    @classmethod
    def read(
        cls, chosen: Path | Mapping[str, Any] | None, defaults: Settings, usual: Mapping[str, Any], **flags: Any
    ) -> "Space":
        """The space in a TOML file or a dictionary, else `usual`. `flags` say which model is studied, if not None."""
        given = {key: value for key, value in flags.items() if value is not None}
        if chosen is None:
            return cls(defaults, {**usual, **given}, tuple(flags))
        try:
            table = chosen if isinstance(chosen, Mapping) else tomllib.loads(chosen.read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InputError(
                f"{chosen} is not TOML in UTF-8: {error}. A line looks like: dropout = [0.2, 0.4]"
            ) from None
        searched = dict(_flattened(table))
        if both := given.keys() & searched.keys():
            raise InputError(f"{min(both)} is set both by a flag and in --space; remove one.")
        return cls(defaults, searched | given, tuple(flags))

    def expanding(self, key: str, word: str, meanings: Sequence[Any]) -> "Space":
        """This space, with `word` among the choices of `key` standing for all of `meanings`."""
        searched: dict[str, Any] = dict(self.declared)
        if key in searched:
            searched[key] = [one for choice in searched[key] for one in (meanings if choice == word else [choice])]
        return self._with(searched, self.idle)

    def fixing(self, changes: Settings) -> "Space":
        """This space with those settings fixed, and without the dimensions that then cannot act."""
        others = {key: domain for key, domain in self.declared.items() if _name(key) not in changes}
        return self._with(others | {key: [value] for key, value in changes.items()}, self.idle)

    def acting(self, idle: Sequence[Idle]) -> "Space":
        """This space under those rules. It is refused if nothing that it was to search can act."""
        space = self._with(self.declared, idle)
        if space.unsearched and not space.dimensions:
            raise InputError(
                f"Nothing in the space can change the model. {' '.join(space.notes)} Search another setting."
            )
        return space

    @property
    def notes(self) -> list[str]:
        return [f"{key} is not searched: it has no effect {reason}." for key, reason in self.unsearched.items()]

    def allows(self, params: Settings) -> bool:
        """Whether the model takes this point, which may lie outside the space, as far as `check` was told."""
        try:
            self._check(self.settings(params))
        except InputError:
            return False
        return True

    def choices(self, key: str) -> list[Any]:
        """The values that a setting which is not a range can take."""
        domain = self.dimensions.get(key, [(self.defaults | self.fixed)[key]])
        assert isinstance(domain, list)
        return domain

    def settings(self, params: Settings) -> dict[str, Any]:
        """Every setting of the point whose searched values are `params`."""
        layers = self.defaults, {**self.fixed, **params}
        chosen = {key: value for layer in layers for key, value in layer.items() if "." not in key}
        settings: dict[str, Any] = {}
        for layer in layers:
            for key in sorted(layer, key=lambda key: "." in key):
                if _holds(key, chosen):
                    settings[_name(key)] = layer[key]
        return settings

    def default_settings(self, like: Settings) -> dict[str, Any]:
        """The defaults, for the model that `like` is: its `identifying` settings are kept."""
        return Space(self.defaults, {}).settings({key: like[key] for key in self.identifying if key in like})

    def draw(self, choose: Callable[[str, list[Any] | Range], Any]) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for key, domain in self.dimensions.items():
            if self._matters(key, params):
                params[key] = choose(key, domain)
        return params

    def default_point(self) -> dict[str, Any] | None:
        """The defaults' searched values, if the space includes them."""
        default = self.default_settings(self.settings({}))

        params = self.draw(lambda key, domain: default.get(_name(key)))
        for key, value in params.items():
            domain = self.dimensions[key]
            if value not in domain or (
                isinstance(domain, list) and type(domain[domain.index(value)]) is not type(value)
            ):
                return None
        return params

    def grid(self) -> list[dict[str, Any]] | None:
        """Every point, unless there is a range of real numbers or more than LARGEST_GRID points."""
        points: list[dict[str, Any]] = [{}]
        for key, domain in self.dimensions.items():
            if isinstance(domain, Range) and not isinstance(domain.low, int):
                return None
            values = domain if isinstance(domain, list) else range(int(domain.low), int(domain.high) + 1)
            grown = (
                point | extra
                for point in points
                for extra in (({key: value} for value in values) if self._matters(key, point) else [{}])
            )
            points = list(itertools.islice(grown, LARGEST_GRID + 1))
        return points if len(points) <= LARGEST_GRID else None

    def check(self, check: Callable[[Settings], object]) -> None:
        """Show `check` each choice and each range's ends, so that a bad value is refused before training."""
        self._check, ends = check, {key: _ends(domain) for key, domain in self.declared.items()}
        first = {key: values[0] for key, values in ends.items()}

        def varied(params: dict[str, Any], conditional: bool) -> list[dict[str, Any]]:
            keys = [key for key in ends if ("." in key) == conditional]
            return [params, *(params | {key: value} for key in keys for value in ends[key][1:])]

        for plain in varied(first, conditional=False):
            for params in varied(plain, conditional=True):
                if absent := [key for key, value in self.settings(params).items() if value is None]:
                    raise InputError(f"The space gives {absent[0]} the value None, which this model cannot take.")
                check(self.settings(params))

    def as_json(self) -> dict[str, Any]:
        return {key: asdict(one) if isinstance(one, Range) else one for key, one in self.declared.items()} | self.fixed

    def _with(self, searched: Mapping[str, Any], idle: Sequence[Idle]) -> "Space":
        space = type(self)(self.defaults, searched, self.identifying, idle)
        space._check = self._check
        return space

    def _deciding(self, key: str) -> set[str]:
        return {name for rule in self.idle if _name(key) in rule.settings for name in rule.given}

    def _why_idle(self, key: str, params: Settings) -> str:
        rules = [rule for rule in self.idle if _name(key) in rule.settings]
        settings = self.settings(params) if rules else {}
        return next((rule.reason for rule in rules if rule.when(*(settings[name] for name in rule.given))), "")

    def _always_idle(self, key: str) -> str:
        deciding = self._deciding(key)
        # Conditional keys hold or not by other choices, such as the backbone.
        conditional = any("." in other and _name(other) in deciding for other in (*self.declared, *self.defaults))
        keys = [
            other
            for other in self.dimensions
            if _name(other) in deciding or (conditional and other in self.identifying)
        ]
        reasons = []
        for values in itertools.product(*(_ends(self.dimensions[other]) for other in keys)):
            if not (reason := self._why_idle(key, dict(zip(keys, values, strict=True)))):
                return ""
            reasons.append(reason)
        return reasons[0]

    def _matters(self, key: str, params: Settings) -> bool:
        """Whether `key` changes the settings, given the values drawn before it. Distinct points then differ."""
        if self._why_idle(key, params):
            return False
        chosen = self.defaults | self.fixed | dict(params)
        conditional = [other for other in (*self.fixed, *self.dimensions) if "." in other and _holds(other, chosen)]
        if "." in key:
            return key in conditional
        unused = key not in self.defaults and not any(
            other.endswith(f".{key}") and _holds(other, chosen) for other in self.defaults
        )
        return not unused and not any(other.endswith(f".{key}") for other in conditional)

    def _checked(self, key: str, domain: Any) -> list[Any] | Range:
        """`domain` as choices or a range, in the type of the key's default. None is a choice for any key."""
        plain = {_name(known): value for known, value in self.defaults.items()}
        condition, _, name = key.rpartition(".")
        conditions = {"", *(known.rpartition(".")[0] for known in self.defaults)}
        if name not in plain or condition not in conditions:
            known = sorted({*plain, *self.defaults} if condition else plain)
            close = difflib.get_close_matches(key.lower(), known, 1)
            remedy = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(sorted(plain))}."
            raise InputError(f"The space names {key!r}, which is not a setting. {remedy}")
        kind, any_type = type(plain[name]), plain[name] is None or not self.typed

        def typed(value: Any) -> Any:
            value = value.item() if hasattr(value, "item") else value  # NumPy's
            if kind is float and type(value) is int and (self.typed or isinstance(domain, Range)):
                return float(value)
            fits = value is None or (type(value) in KINDS if any_type else type(value) is kind)
            if not fits or (type(value) is float and not math.isfinite(value)):
                rule = "a number, text, True, False or None" if any_type or kind not in KINDS else KINDS[kind]
                raise InputError(f"The space gives {key} the value {value!r}; it must be {rule}.")
            return value

        if not isinstance(domain, Range):
            several = isinstance(domain, Iterable) and not isinstance(domain, str)
            values = list(map(typed, domain if several else [domain]))
            choices = list(dict.fromkeys(values))
            if len(choices) < len({(type(value), value) for value in values}):
                raise InputError(
                    f"The space gives {key} values that Optuna cannot tell apart, such as 1, 1.0 and True."
                )
            if not choices:
                raise InputError(f"The space gives {key} an empty list; name at least one value.")
            return choices
        if any_type and kind is not float:
            kind = int if type(domain.low) is type(domain.high) is int else float
        if kind not in (int, float):
            raise InputError(f"The space gives {key} a range, but it is not a number; list its choices.")
        low, high = typed(domain.low), typed(domain.high)
        if low >= high or (domain.log and low <= 0):
            raise InputError(
                f"The range of {key} runs from {low} to {high}; low must be below high, and above 0 with log."
            )
        return Range(low, high, domain.log)


def is_ordered(domain: list[Any] | Range) -> bool:
    return isinstance(domain, Range) or all(type(one) in (int, float) for one in domain)


def _name(key: str) -> str:
    return key.rpartition(".")[2]


def _ends(domain: list[Any] | Range) -> list[Any]:
    return [domain.low, domain.high] if isinstance(domain, Range) else domain


def _holds(key: str, chosen: Settings) -> bool:
    condition = key.rpartition(".")[0]
    return not condition or any(value == condition for name, value in chosen.items() if "." not in name)


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif not value.keys() & {"low", "high", "log", "min", "max"}:
            yield from _flattened(value, f"{prefix}{key}.")
        elif value.keys() - {"log"} == {"low", "high"} and isinstance(value.get("log", False), bool):
            yield prefix + key, Range(**value)
        else:
            raise InputError(f"The range of {key} must look like {{low = 1e-4, high = 1e-2, log = true}}.")
