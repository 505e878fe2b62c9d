"""A search from end to end: data, trials, finalists, test, result."""

import csv
import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from ehr_models.protocol import Dataset, Progress
from ehr_models.storage import replacing
from studies.engine import finals
from studies.engine.answers import save_answers
from studies.engine.budget import Budget
from studies.engine.export import export_winner
from studies.engine.folder import Folder
from studies.engine.invocation import save_invocation
from studies.engine.options import SearchOptions
from studies.engine.report.compose import LiveReport, write_report
from studies.engine.report.evidence import Evidence
from studies.engine.result import show_result, summarise
from studies.engine.search import Search, objective_of
from studies.engine.session import opened
from studies.engine.study import Study

Options = TypeVar("Options", bound=SearchOptions)


def run_study(options: Options, describe: Callable[[Options, Progress], Study]) -> dict[str, Any]:
    """Run or resume the study that `describe` makes of `options`, and return its summary."""
    seconds: dict[str, float] = {}
    with opened(options) as session:
        with _timed(seconds, "reading data"):
            study = with_flags(describe(options, session.display.progress), options)
        data, seeds, budget = study.data, study.final_seeds, Budget.of(study, options)
        session.begin(identity_of(study, options), tags_of(data), budget.needs(study, options))
        save_split(session.folder, data)
        save_invocation(session.folder, options, describe)
        session.display.say(f"{introduction(study)}; {budget.trials.runs} trials of up to {study.epochs} epochs.")
        for note in filter(None, [*study.notes, study.forecast]):
            session.display.say(note)

        search = Search(study, options, session.record, session.folder)
        session.on_progress = LiveReport(session, search)
        with _timed(seconds, "searching"):
            session.run("Trials", search)
        with _timed(seconds, "finalists and final seeds"):
            finalists = finals.race(session, search, options.finalists if seeds else 1)
            tested = finals.score_on_test(session, search, finalists[0].trial, seeds) if seeds else {}
        session.release_workers()

        summary = summarise(session, search, finalists, tested)
        if tested:
            save_answers(session.folder, data.test)
        session.folder.write_summary(summary)
        runs = session.record.runs
        write_report(
            Evidence(study=study, objective=search.objective, runs=runs, summary=summary, seconds=seconds),
            session.folder,
        )
        # The winner's first final seed, or its trial if that seed diverged.
        for run in (*tested.get(finals.WINNER, [])[:1], finalists[0].trial):
            if session.folder.weights(run.id).exists():
                export_winner(session, study, run)
                break
    show_result(summary, session)
    return summary


def with_flags(study: Study, options: SearchOptions) -> Study:
    seeds = study.final_seeds if options.final_seeds is None else options.final_seeds
    return replace(study, epochs=options.epochs or study.epochs, final_seeds=seeds)


def introduction(study: Study) -> str:
    data = study.data
    return (
        f"{study.model} on {data.source}{' (SYNTHETIC data)' * data.synthetic}: {len(data.train.targets):,} training, "
        f"{len(data.valid.targets):,} validation and {len(data.test.targets):,} test samples"
    )


def identity_of(study: Study, options: SearchOptions) -> dict[str, Any]:
    """All that a trial's score, or its place in the search, depends on."""
    return {
        "model": study.model,
        **study.facts,
        "protocol": options.protocol,
        "split_seed": options.split_seed,
        "data_fingerprint": study.data.fingerprint,
        "space": study.space.as_json(),
        "epochs": study.epochs,
        "objective": objective_of(study, options),
        "sampler": options.sampler,
        "prune": options.prune,
        "seed": options.seed,
    }


def tags_of(data: Dataset[Any]) -> dict[str, str]:
    return {"data": data.source, "data_fingerprint": data.fingerprint, "synthetic": str(data.synthetic).lower()}


def save_split(folder: Folder, data: Dataset[Any]) -> None:
    """Who is in which split, in the form that --split-file reads."""
    with replacing(folder.private / "split.csv") as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(["patient", "split"])
        for name in ("train", "valid", "test"):
            writer.writerows((patient, name) for patient in dict.fromkeys(getattr(data, name).patients.tolist()))


@contextmanager
def _timed(seconds: dict[str, float], step: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    seconds[step] = time.monotonic() - started
