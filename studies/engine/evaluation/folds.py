"""Nested cross-validation: each fold searches for itself and is scored once, and the folds' scores are averaged.

Scores are averaged, not predictions pooled: two folds' models have their own scales of risk, and their own numbers
for codes.

Shapes: K folds, S seeds, R resamples.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from studies.engine.evaluation.arms import Arm, ArmResult, caveats, final_seeds, train
from studies.engine.evaluation.budget import Budget
from studies.engine.evaluation.choice import Choice, choose
from studies.engine.evaluation.intervals import Estimate
from studies.engine.evaluation.rivals import study_of, tuned
from studies.engine.evaluation.summary import arms_of, score_on_test, summarise
from studies.engine.jobs import Job
from studies.engine.options import SearchOptions
from studies.engine.session.session import Session
from studies.engine.storage.answers import save_answers
from studies.engine.storage.needs import Needs
from studies.engine.study import Study
from studies.engine.tuning.search import Search

# One fold's test patients train the other folds' models, so a chance pattern that two folds share counts in both.
# Where the models have learnt nothing else, that doubles the variance that resampling shows.
SHARED_TRAINING = 2


@dataclass(frozen=True)
class Fold:
    choice: Choice
    results: list[ArmResult[Arm]]  # the winner first


@dataclass(frozen=True)
class PooledResult(ArmResult[Arm]):
    """One arm in every fold."""

    folds: Sequence[ArmResult[Arm]] = ()

    @cached_property
    def test(self) -> dict[str, Estimate]:
        """Empty if any fold is without a model, as the other folds' patients are not those of the other arms."""
        return pool([fold.test for fold in self.folds]) if all(fold.test for fold in self.folds) else {}

    @cached_property
    def learned(self) -> bool:
        """One fold's validation patients are few, so a miss there shows little."""
        return any(fold.learned for fold in self.folds)

    @property
    def failure(self) -> str:
        return next((fold.failure for fold in self.folds if fold.failure), "")

    def strength(self, metric: str) -> float:
        scores = [score for fold in self.folds if np.isfinite(score := fold.strength(metric))]
        return float(np.mean(scores)) if scores else np.nan


def pool(folds: Sequence[Mapping[str, Estimate]]) -> dict[str, Estimate]:
    """Each metric's mean over the folds that define it, weighted by their patients."""
    return {metric: _pooled([fold[metric] for fold in folds]) for metric in folds[0]}


def _pooled(folds: Sequence[Estimate]) -> Estimate:
    folds = [fold for fold in folds if np.isfinite(fold.scores_S).all()] or folds
    seeds, patients_K = min(len(fold.scores_S) for fold in folds), [fold.patients for fold in folds]

    def mean(values_K: list[np.ndarray]) -> np.ndarray:
        return np.ma.filled(np.ma.average(np.ma.masked_invalid(values_K), 0, patients_K), np.nan)

    scores_S = mean([fold.scores_S[:seeds] for fold in folds])
    # Folds of one size draw the same resamples. Rolling makes them independent, and keeps arms paired.
    resampled_SR = mean([np.roll(fold.resampled_SR[:seeds], turn, 1) for turn, fold in enumerate(folds)])
    return replace(
        folds[0],
        scores_S=scores_S,
        resampled_SR=resampled_SR + (np.sqrt(SHARED_TRAINING) - 1) * (resampled_SR.mean(0) - scores_S.mean()),
        patients=sum(patients_K),
        rarest=1 + sum(fold.rarest - 1 for fold in folds),
        constant=all(fold.constant for fold in folds),
    )


def for_one_search(options: SearchOptions) -> SearchOptions:
    """Its share of --timeout."""
    if not options.folds:
        return options
    return replace(options, timeout=options.timeout and options.timeout / (options.folds + 1))


def cross_validate(session: Session, study: Study, options: SearchOptions) -> list[Fold]:
    folds = []
    for number, part in enumerate(study.folds, 1):
        session.display.say(f"Fold {number} of {len(study.folds)}.")
        search = Search(part, for_one_search(options), session.record, session.folder, f"fold {number}")
        session.run(f"Trials of fold {number}", search)
        choice = choose(session, search, confirm=False)
        folds.append(Fold(choice, score_on_test(session, choice)))
        save_answers(session.folder, part.data.test, number)
    return folds


def pooled_results(folds: Sequence[Fold]) -> list[ArmResult[Arm]]:
    return [
        PooledResult(parts[0].arm, [run for part in parts for run in part.runs], parts[0].folder, folds=parts)
        for parts in zip(*(fold.results for fold in folds), strict=True)
    ]


def train_on_everyone(session: Session, choice: Choice) -> list[ArmResult[Arm]]:
    """The models to save, the winner first. Nobody is left to test them on."""
    search, seeds = choice.search, final_seeds(session.options.seed, 1)
    arms = arms_of(search.study, choice.winner.settings, search.objective)
    saved = [tuned(session, search, arm) for arm in arms if arm.keeps_model]
    return train(session, "Saved models", [(arm, list(map(_untested, arm.jobs(seeds)))) for arm in saved])


def _untested(job: Job) -> Job:
    return replace(job, name=f"everyone, {job.name}", test=None, predicts=True)


def summarise_folds(
    session: Session, choice: Choice, saved: Sequence[ArmResult[Arm]], folds: Sequence[Fold]
) -> dict[str, Any]:
    """`choice` and `saved` are from the search on everyone."""
    summary = summarise(session, choice, pooled_results(folds))
    notes = [
        f"Test scores are means over {len(folds)} folds, each with its own search, so they measure the search and not "
        "one setting. The saved model and the winning setting come from one more search, on everyone, and have no "
        "test score of their own.",
        *caveats((result for fold in folds for result in fold.results), "--final-seeds"),
    ]
    if lacking := sum(not fold.choice.search.study.data.test.targets.can_rank_models for fold in folds):
        notes.append(
            f"In {lacking} of the folds the test patients lack a class. A score that needs it leaves them out."
        )
    looks = Counter(session.record.by_key[key].search for key in session.test_looks)
    return summary | {
        "notes": list(dict.fromkeys([*summary["notes"], *notes])),
        "times_test_was_scored": max(looks.values()),
        "tuned_baselines": _tuned_settings(saved),
        "folds": [
            {
                "test_patients": len(np.unique(fold.choice.search.study.data.test.patients)),
                **{key: value for key, value in fold.choice.as_json().items() if key in ("trials", "best")},
                "test": fold.results[0].scores,
                "baselines": {rival.arm.name: rival.scores for rival in fold.results[1:]},
                "tuned_baselines": _tuned_settings(fold.results),
                "final_runs": {result.arm.name: [run.id for run in result.runs] for result in fold.results},
            }
            for fold in folds
        ],
    }


def _tuned_settings(results: Sequence[ArmResult[Arm]]) -> dict[str, dict[str, Any]]:
    return {one.arm.name: dict(one.arm.settings) for one in results if study_of(one.arm) and one.runs}


def budgets_of(study: Study, options: SearchOptions) -> list[Budget]:
    """The main search's, then each fold's."""
    budget = Budget.of(study, options)
    if study.folds:
        saved = {arm.label for arm in arms_of(study, study.space.settings({}), "loss") if arm.keeps_model}
        once = Budget.of(replace(study, final_seeds=1), options)
        budget = replace(once, finals=[work for work in once.finals if work.name in saved])
    return [budget, *(Budget.of(part, replace(options, confirm=False)) for part in study.folds)]


def needs_of(study: Study, options: SearchOptions, budgets: Sequence[Budget]) -> Needs:
    weightless = (replace(part, weight_bytes=0, export=None) for part in study.folds)  # a fold keeps no model
    needs = [budget.needs(part, options) for budget, part in zip(budgets, (study, *weightless), strict=True)]
    return replace(
        needs[0], result_bytes=sum(one.result_bytes for one in needs), most_jobs=max(one.most_jobs for one in needs)
    )
