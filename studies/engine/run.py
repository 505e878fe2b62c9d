"""A search from end to end: data, trials, finalists, test, result."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from ehr_models.errors import InputError
from ehr_models.protocol import Progress
from studies.engine.evaluation import folds
from studies.engine.evaluation.choice import choose
from studies.engine.evaluation.summary import score_on_test, summarise
from studies.engine.export import export_baselines, export_winner
from studies.engine.options import SearchOptions
from studies.engine.report.cohort.cells import SMALLEST_GROUP
from studies.engine.report.compose import LiveReport, write_report
from studies.engine.report.evidence import Evidence
from studies.engine.report.terminal import show_result
from studies.engine.session.display import Display
from studies.engine.session.identity import identity_of
from studies.engine.session.session import opened
from studies.engine.storage.answers import save_answers
from studies.engine.storage.invocation import save_invocation
from studies.engine.storage.split import save_split
from studies.engine.study import Study
from studies.engine.tuning.search import Search, objective_of

Options = TypeVar("Options", bound=SearchOptions)


def run_study(
    options: Options, describe: Callable[[Options, Progress], Study], display: Display | None = None
) -> dict[str, Any]:
    """Run or resume the study that `describe` makes of `options`, and return its summary."""
    seconds: dict[str, float] = {}
    with opened(options, display) as session:
        with _timed(seconds, "reading data"):
            study = read_study(options, describe, session.display.progress)
        data, budgets = study.data, folds.budgets_of(study, options)
        session.begin(search_identity(study, options), [data], folds.needs_of(study, options, budgets))
        save_split(session.folder, data, study.row_digests)
        save_invocation(session.folder, options, describe)
        trials = f"{budgets[0].trials.runs} trials of up to {study.epochs} epochs"
        session.display.say(
            f"{introduction(study)}; {trials}{f' in each of {len(budgets)} searches' * bool(study.folds)}."
        )
        for note in (*study.notes, study.forecast):
            session.display.say_once(note)

        search = Search(study, folds.for_one_search(options), session.record, session.folder)
        session.on_progress = LiveReport(session, search)
        with _timed(seconds, "searching"):
            session.run("Trials", search)
        with _timed(seconds, "finalists and final seeds"):
            choice = choose(session, search)
            if study.folds:
                results = folds.train_on_everyone(session, choice)
            elif results := score_on_test(session, choice):
                save_answers(session.folder, data.test)
        with _timed(seconds, "folds") if study.folds else nullcontext():
            tested = folds.cross_validate(session, study, options)
        session.release_workers()

        if tested:
            summary = folds.summarise_folds(session, choice, results, tested)
        else:
            summary = summarise(session, choice, results)
        session.folder.write_summary(summary)
        runs = session.record.runs
        evidence = Evidence(study=study, objective=search.objective, runs=runs, summary=summary, seconds=seconds)
        write_report(evidence, session.folder)
        # The winner's first final seed, or its trial if that seed diverged.
        for run in (*(result.runs[0] for result in results[:1]), choice.winner):
            if session.folder.weights(run.id).exists():
                export_winner(session, study, run)
                break
        export_baselines(session, results[1:])
    show_result(summary, session)
    return summary


def read_study(options: Options, describe: Callable[[Options, Progress], Study], progress: Progress) -> Study:
    """With the flags' budget, and its folds. Each is described afresh, so all that it fits is its own."""

    def described(flags: Options) -> Study:
        study = describe(flags, progress)
        if study.data.design != flags.design:
            raise InputError(f"{flags.design.flag} cannot split data that is already split. Leave it out.")
        design = {"folds": flags.folds} if flags.folds else {"split_by": "time"} if flags.design.by_time else {}
        return replace(with_flags(study, flags), facts={**study.facts, **design})

    study = described(options)
    folds = [described(replace(options, fold=1 + fold)) for fold in range(options.folds or 0)]
    if any(len(set(part.data.test.patients)) < SMALLEST_GROUP for part in folds):
        raise InputError(
            f"--folds {options.folds} leaves a fold with under {SMALLEST_GROUP} test patients, and its scores could "
            "give their labels away. Give fewer folds."
        )
    return replace(study, folds=folds)


def with_flags(study: Study, options: SearchOptions) -> Study:
    seeds = study.final_seeds if options.final_seeds is None else options.final_seeds
    return replace(study, epochs=options.epochs or study.epochs, final_seeds=seeds)


def introduction(study: Study) -> str:
    data = study.data
    train, valid, test = (len(split.targets) for split in (data.train, data.valid, data.test))
    sizes = f"{train:,} training, {valid:,} validation and {test:,} test samples"
    if study.folds:
        sizes = f"{sum(len(part.data.test.targets) for part in study.folds):,} samples in {len(study.folds)} folds"
    return f"{study.model} on {data.source}{' (SYNTHETIC data)' * data.synthetic}: {sizes}"


def search_identity(study: Study, options: SearchOptions) -> dict[str, Any]:
    """All that a trial's score, or its place in the search, depends on."""
    return identity_of(
        study.model,
        options,
        **study.facts,
        data_fingerprint=study.data.fingerprint,
        space=study.space.as_json(),
        epochs=study.epochs,
        objective=objective_of(study, options.objective),
        sampler=options.sampler_name,
        prune=type(options.pruner).__name__ if options.prune and options.pruner else options.prune,
    )


@contextmanager
def _timed(seconds: dict[str, float], step: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    seconds[step] = time.monotonic() - started
