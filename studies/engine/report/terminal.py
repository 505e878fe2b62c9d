"""A finished search's last words in the terminal."""

import shlex
from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from studies.engine.evaluation.summary import WINNER
from studies.engine.report.verdict import comparisons, findings_sentence, headline_metric, looks_sentence
from studies.engine.report.words import listed, number, with_interval
from studies.engine.session.session import Session
from studies.engine.storage.folder import ORIGIN
from studies.engine.tuning.search import describe


def show_result(summary: Mapping[str, Any], session: Session) -> None:
    say, best, objective = session.display.say, summary["best"], summary["objective"]
    label = " (SYNTHETIC data)" * summary["synthetic"]
    say(f"\nBest setting{label}: {describe(best['searched'])}")
    say(f"Validation {objective} {number(best['valid'][objective])}, at epoch {best['epoch']}.")
    session.display.say_once(findings_sentence(summary))
    if summary["test"]:
        metric = headline_metric(summary)
        table = Table(f"Test{label}", f"{metric} (95% interval)", box=None)
        for name, scores in {WINNER: summary["test"], **summary["baselines"]}.items():
            score = with_interval(scores[metric]) if scores else "did not train"
            flag = ", not shown to learn" * (not summary["learned"].get(name, True))
            table.add_row(Text(summary["labels"][name]), score + flag)
        say("", table, "")
        say("\n".join([*comparisons(summary), looks_sentence(summary)]))
    for note in summary["notes"]:
        session.display.say_once(note)
    say(f"Results: {session.folder.summary}")
    say(f"Report: {session.folder.report}")
    if (session.folder.model / ORIGIN).exists():
        say(f"Model: {session.folder.model}")
    if saved := sorted(path.parent.name for path in session.folder.baselines.glob(f"*/{ORIGIN}")):
        say(f"Baselines: {session.folder.baselines} holds {listed(saved)}")
    out = shlex.quote(str(session.options.out))
    say("Next: open your MLflow server." if session.options.mlflow_uri else f"Next: ehr-study ui --out {out}")
