"""Puts a study's report together: now and then while it runs, and at its end."""

import logging
import time
from dataclasses import replace

from studies.engine.evaluation.risks import Risks, has_two_classes
from studies.engine.evaluation.summary import WINNER
from studies.engine.report.content import Page, Section
from studies.engine.report.evidence import Evidence
from studies.engine.report.sections import findings, scores, space_checks, training_checks
from studies.engine.report.sections.binary import risk_sections
from studies.engine.report.sections.folds import folds, out_of_fold
from studies.engine.report.sections.methods import methods
from studies.engine.report.sections.population import table_one, what_is_predicted
from studies.engine.report.sections.saved_model import saved_model
from studies.engine.report.sections.subgroups import subgroups
from studies.engine.report.verdict import headline_metric, verdict
from studies.engine.report.words import counted, number, settings_text
from studies.engine.session.session import Session
from studies.engine.storage.answers import predictions_of
from studies.engine.storage.folder import Folder
from studies.engine.study import Study, View
from studies.engine.tuning.search import Search

FIRST_REFRESH_SECONDS = 30
REFRESH_SHARE = 0.02  # of the driver's time
CHECKS: tuple[View, ...] = (
    findings.findings,
    scores.seeds,
    space_checks.slices,
    training_checks.curves,
    training_checks.budget,
)
ACCOUNTS: tuple[View, ...] = (training_checks.accounting, training_checks.time_spent, scores.settings)
log = logging.getLogger(__name__)


def write_report(evidence: Evidence, folder: Folder) -> None:
    from studies.engine.report.page import write_page  # matplotlib is slow to import

    summary = evidence.summary
    write_page(compose(evidence, folder), folder, exports=bool(summary), pdf=bool(summary.get("test")))


def compose(evidence: Evidence, folder: Folder) -> Page:
    study, summary = evidence.study, evidence.summary
    views = (*CHECKS, *study.views, *ACCOUNTS) if evidence.leaders else ()
    sections = [
        scores.on_test(evidence),
        folds(evidence),
        *_from_predictions(evidence, folder),
        *(view(evidence) for view in views),
        *(_population(study) if summary else ()),
        scores.cohort(evidence),
    ]
    if summary.get("test"):
        sections.append(methods(evidence, folder.read_manifest()["identity"], list(filter(None, sections))))
    task = f": {study.facts['task']}" if "task" in study.facts else ""
    return Page(
        title=f"{study.model} on {study.data.source}{task}",
        subtitle=f"Study {folder.name}: {counted(len(evidence.trials), 'trial')}, chosen by {evidence.score_name}. "
        f"Written {time.strftime('%Y-%m-%d %H:%M %Z')}.",
        verdict=verdict(summary) if summary else _so_far(evidence),
        notes=summary["notes"] if summary else [*study.data.notes, *study.notes],
        sections=[section if summary else replace(section, advice="") for section in sections if section],
        synthetic=study.data.synthetic,
    )


class LiveReport:
    """Called often while jobs train. It rewrites the report as often as REFRESH_SHARE allows."""

    def __init__(self, session: Session, search: Search) -> None:
        self.session, self.search = session, search
        self.due = time.monotonic() + FIRST_REFRESH_SECONDS
        self.ended: int | None = None

    def __call__(self) -> None:
        started = time.monotonic()
        if started < self.due:
            return
        with self.session.lock:  # a run that has ended no longer changes, so the rest needs no lock
            runs = [run for run in self.session.record.runs if run.state != "running"]
        if len(runs) == self.ended:
            return
        self.ended = len(runs)
        try:
            write_report(
                Evidence(study=self.search.study, objective=self.search.objective, runs=runs), self.session.folder
            )
        except Exception:  # training matters more; the final report will show the error
            log.exception("The report could not be refreshed.")
        self.due = started + max(FIRST_REFRESH_SECONDS, (time.monotonic() - started) / REFRESH_SHARE)


def _so_far(evidence: Evidence) -> list[str]:
    headline = f"The study has not finished: {counted(len(evidence.trials), 'trial')} ended so far."
    if not evidence.leaders:
        return [headline]
    leader = evidence.winner
    score = f"{evidence.score_name} {number(evidence.score(leader))}"
    return [headline, f"The leader is {settings_text(leader.params)}, with {score}, which is partly luck."]


def _from_predictions(evidence: Evidence, folder: Folder) -> list[Section]:
    summary, data = evidence.summary, evidence.study.data
    if not summary.get("test"):
        return []
    if evidence.study.folds:
        return out_of_fold(evidence, folder)
    runs = {name: [evidence.by_id[run] for run in ids] for name, ids in summary["final_runs"].items()}
    predictions = predictions_of(folder, [run.id for run in runs[WINNER] if run.state == "complete"])
    metric, sections = headline_metric(summary), []
    if runs[WINNER][0].state == "complete":
        sections.append(saved_model(data.test, predictions[0], summary["test"], len(predictions), metric))
    if runs[WINNER][0].state == "complete" and has_two_classes(data.test.targets):
        models = {}
        for name, seeds in runs.items():
            if (name == WINNER or name in summary["gains"]) and seeds[0].state == "complete":
                test, valid = (predictions_of(folder, [seeds[0].id], split)[0] for split in ("test", "valid"))
                models[summary["labels"][name]] = Risks.of(test, data.valid.targets, valid)
        sections += risk_sections(data.test, models, "The saved model on test, beside the first seed of each rival.")
    return [*sections, subgroups(data.test, predictions, metric)]


def _population(study: Study) -> list[Section | None]:
    data, profile = study.data, study.profile
    splits = {"training": data.train, "validation": data.valid, "test": data.test}
    return [what_is_predicted(profile), table_one(splits, profile.input_rows if profile else None)]
