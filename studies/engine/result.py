"""A finished search as `summary.json`, and as the terminal's last words."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from studies.engine.finals import WINNER, Finalist, contenders, estimates_on_test
from studies.engine.folder import ORIGIN, Folder
from studies.engine.intervals import difference
from studies.engine.record import Run
from studies.engine.report.scores import headline_metric, model_name
from studies.engine.report.verdict import comparisons, looks_sentence
from studies.engine.report.words import number, with_interval
from studies.engine.search import Search, describe
from studies.engine.session import Session
from studies.engine.status import count_states


def summarise(
    session: Session, search: Search, finalists: list[Finalist], tested: Mapping[str, list[Run]]
) -> dict[str, Any]:
    study, winner = search.study, finalists[0].trial
    notes = [*study.data.notes, *study.notes]
    if not study.data.valid.targets.can_rank_models:
        notes.append("The validation patients lack a class, which leaves metrics undefined: trials are chosen by loss.")
    summary: dict[str, Any] = {
        "name": session.folder.name,
        "model": study.model,
        **study.facts,
        "data": study.data.source,
        "data_fingerprint": study.data.fingerprint,
        "synthetic": study.data.synthetic,
        "protocol": search.options.protocol,
        "objective": search.objective,
        "notes": notes,
        "cohort": dict(study.data.counts),
        "trials": count_states(search.runs),
        "epochs_trained": sum(len(run.curve) for run in search.runs),
        "best": {
            "run": winner.id,
            "params": dict(winner.settings),
            "searched": dict(winner.params),
            "epoch": (winner.best_epoch or 0) + 1,
            "valid": winner.valid,
        },
        "finalists": [
            {
                "run": one.trial.id,
                "searched": dict(one.trial.params),
                "valid": [run.valid[search.objective] if run.state == "complete" else math.nan for run in one.reruns],
            }
            for one in finalists
        ],
        "times_test_was_scored": len(session.test_looks),
        "times_test_was_scored_elsewhere": _looks_elsewhere(session.folder, study.data.fingerprint),
        "test": {},
        "baselines": {},
        "gains": {},
        "final_runs": {name: [run.id for run in runs] for name, runs in tested.items()},
    }
    models = contenders(search, winner)
    measured = {
        name: estimates_on_test(session, study, runs, seeded=models[name].seeded) for name, runs in tested.items()
    }
    if sum(run.state == "complete" for run in tested.get(WINNER, ())) == 1:
        notes.append("With one final seed, intervals cover patients only and no gain is clear. Raise --final-seeds.")
    for name, metrics in measured.items():
        if lost := sum(run.state != "complete" for run in tested[name]):
            notes.append(
                f"{lost} of {len(tested[name])} final seeds of {model_name(name)} did not finish and are left out."
            )
        scores = {metric: estimate.summary() for metric, estimate in metrics.items()}
        if name == WINNER:
            summary["test"] = scores
            continue
        summary["baselines"][name] = scores
        if metrics and measured[WINNER] and tested[name] != tested[WINNER]:
            summary["gains"][name] = {
                metric: difference(measured[WINNER][metric], metrics[metric]) for metric in metrics
            }
    return summary


def show_result(summary: Mapping[str, Any], session: Session) -> None:
    say, best, objective = session.display.say, summary["best"], summary["objective"]
    label = " (SYNTHETIC data)" * summary["synthetic"]
    say(f"\nBest setting{label}: {describe(best['searched'])}")
    say(f"Validation {objective} {number(best['valid'][objective])}, at epoch {best['epoch']}.")
    if summary["test"]:
        metric = headline_metric(summary)
        table = Table(f"Test{label}", f"{metric} (95% interval)", box=None)
        for name, scores in {WINNER: summary["test"], **summary["baselines"]}.items():
            table.add_row(Text(model_name(name)), with_interval(scores[metric]) if scores else "did not train")
        say("", table, "")
        say("\n".join([*comparisons(summary), looks_sentence(summary)]))
    for note in summary["notes"]:
        if note not in session.display.said:
            say(note)
    say(f"Results: {session.folder.summary}")
    say(f"Report: {session.folder.report}")
    if (session.folder.model / ORIGIN).exists():
        say(f"Model: {session.folder.model}")
    out = shlex.quote(str(session.options.out))
    say("Next: open your MLflow server." if session.tracking_uri else f"Next: ehr-study ui --out {out}")


def _looks_elsewhere(folder: Folder, fingerprint: str) -> int:
    """How often the other studies under the same --out scored this test split."""
    others = [Folder(path.parent) for path in folder.path.parent.glob(f"*/{folder.manifest.name}")]
    summaries = [
        json.loads(one.summary.read_text()) for one in others if one.name != folder.name and one.summary.exists()
    ]
    summaries += [task for one in summaries for task in one.get("tasks", {}).values()]  # of studies with several
    return sum(one.get("times_test_was_scored", 0) for one in summaries if one.get("data_fingerprint") == fingerprint)
