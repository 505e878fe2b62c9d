"""Numbers and names as they read in a sentence."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ehr_models.metrics import ERRORS
from studies.engine.evaluation.intervals import Interval, judge

METRIC_NAMES = {"auroc": "AUROC", "auprc": "AUPRC", "f1": "F1", "weighted_f1": "weighted F1"}
METRIC_NAMES |= {"rmse": "RMSE", "mae": "MAE", "r2": "R²"}
METRIC_NAMES |= {"ppv": "PPV", "npv": "NPV", "brier": "Brier score"}


def metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, spaced(metric))


def spaced(name: str) -> str:
    return name.replace("_", " ")


def number(value: float, form: str = "") -> str:
    return "undefined" if math.isnan(value) else f"{value:{form or _form(value)}}"


def _form(*values: float) -> str:
    """Three decimals, unless they would show next to nothing, as of an error in a small unit."""
    return ".2g" if 0 < max(map(abs, values)) < 0.005 else ".3f"


def bounds(score: Interval) -> str:
    return " to ".join(number(score[end], _form(score["low"], score["high"])) for end in ("low", "high"))


def value_text(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def settings_text(params: Mapping[str, Any]) -> str:
    values = (f'"{value}"' if isinstance(value, str) else value_text(value) for value in params.values())
    return ", ".join(f"{key}={value}" for key, value in zip(params, values, strict=True)) or "the defaults"


def with_interval(score: Interval) -> str:
    if math.isnan(score["low"]):
        return number(score["mean"])
    return f"{number(score['mean'], _form(score['low'], score['high']))} ({bounds(score)})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(parts: Iterable[str]) -> str:
    *rest, last = parts
    return f"{', '.join(rest)} and {last}" if rest else last


def one_line(text: str, width: int | None = None) -> str:
    """`text` without control characters, which XML and LaTeX refuse, and cut to `width`."""
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if width is None or len(text) <= width else text[: width - 1] + "…"


def in_points(metric: str) -> int:
    """Differences are shown times this. An error's keep the target's unit."""
    return 1 if metric in ERRORS else 100


def gain_sentence(gain: Interval, other: str, metric: str) -> str:
    """
    >>> gain_sentence({"mean": 0.012, "low": 0.003, "high": 0.021}, "the paper's setting", "auroc")
    "Clear gain: +1.2 points over the paper's setting, 95% interval 0.3 to 2.1."
    >>> gain_sentence({"mean": 2.5, "low": 1.25, "high": 3.75}, "the mean", "rmse")
    'Clear gain: +2.5 (a fall in RMSE) over the mean, 95% interval 1.25 to 3.75.'
    """
    if math.isnan(gain["mean"]):
        return f"No comparison with {other}: these test patients leave the metric undefined."
    mean, low, high = (in_points(metric) * gain[key] for key in ("mean", "low", "high"))
    # A bound that decides the verdict must not be rounded to zero.
    form, unit = ".2f" if 0 < min(abs(low), abs(high)) < 0.05 else ".1f", "points"
    if metric in ERRORS:
        form, unit = ".3g", f"(a {'fall' if mean > 0 else 'rise'} in {metric_name(metric)})"
    size, interval = (
        f"{mean:+{form}} {unit}",
        f"{100 * gain.get('level', 0.95):.4g}% interval {low:{form}} to {high:{form}}",
    )
    return {
        "clear gain": f"Clear gain: {size} over {other}, {interval}.",
        "clear loss": f"Clear loss: {size} against {other}, {interval}.",
        "no clear gain": f"No clear gain over {other}: {size}, {interval}.",
        "cannot tell": f"No clear gain over {other}: {size}, with too few patients or seeds for an interval.",
    }[judge(gain)]
