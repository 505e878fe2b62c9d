"""A finished search's arms, and its `summary.json`."""

from typing import Any

from ehr_models.protocol import Settings
from studies.engine.evaluation.arms import Arm, ArmResult, caveats, evaluate
from studies.engine.evaluation.choice import Choice
from studies.engine.evaluation.claims import claims_of
from studies.engine.evaluation.rivals import add_ranking_runs, study_of, tuned
from studies.engine.session.session import Session
from studies.engine.storage.looks import looks_elsewhere
from studies.engine.storage.migration import READING
from studies.engine.study import Baseline, Study

WINNER = "winner"


def arms_of(study: Study, settings: Settings, objective: str) -> list[Arm]:
    """The winner, which has these `settings`; the default setting; and the baselines, which are not yet tuned."""
    defaults = Baseline(changes=study.space.default_settings(settings), label=study.default_label)
    shared: dict[str, Any] = {"study": study, "objective": objective}
    return [
        Arm(name=WINNER, settings=settings, keeps_model=True, **shared),
        Arm(name=study.default_arm, baseline=defaults, keeps_model=True, optional=True, **shared),
        *(
            Arm(
                name=name,
                settings=settings,
                baseline=one,
                keeps_model=bool(study.export_of(one)),
                optional=True,
                **shared,
            )
            for name, one in study.baselines.items()
        ),
    ]


def score_on_test(session: Session, choice: Choice) -> list[ArmResult[Arm]]:
    """The winner first, then its rivals. There are none if the study leaves test alone."""
    search, study, winner = choice.search, choice.search.study, choice.winner
    if not study.final_seeds:
        return []
    arms = [tuned(session, search, arm) for arm in arms_of(study, winner.settings, search.objective)]
    session.note_test_look(winner.key)
    results = evaluate(session, "Final seeds", arms, study.final_seeds)
    add_ranking_runs(session, results[0], results[1:])
    return results


def summarise(session: Session, choice: Choice, results: list[ArmResult[Arm]]) -> dict[str, Any]:
    """`results` are those of `score_on_test`."""
    search, study = choice.search, choice.search.study
    untested = ArmResult(Arm(name=WINNER, study=study, objective=search.objective), [], session.folder)
    tested, *rivals = results or [untested]
    return {
        "name": session.folder.name,
        "model": study.model,
        **study.facts,
        "data": study.data.source,
        "data_fingerprint": study.data.fingerprint,
        "reading": READING,
        "synthetic": study.data.synthetic,
        "protocol": search.options.protocol,
        "objective": search.objective,
        "notes": list(dict.fromkeys([*study.data.notes, *study.notes, *caveats([tested, *rivals], "--final-seeds")])),
        "cohort": dict(study.data.counts),
        **choice.as_json(),
        "times_test_was_scored": len(session.test_looks),
        "times_test_was_scored_elsewhere": looks_elsewhere(session.folder, study.data),
        "test": tested.scores,
        "baselines": {rival.arm.name: rival.scores for rival in rivals},
        "gains": {
            rival.arm.name: gains
            for rival in rivals
            if rival.runs != tested.runs and (gains := tested.gains_over(rival))
        },
        **claims_of(tested, rivals),
        "failed": [rival.arm.name for rival in rivals if rival.failure],
        "tuned_baselines": {one.arm.name: dict(one.arm.settings) for one in rivals if study_of(one.arm) and one.runs},
        "final_runs": {result.arm.name: [run.id for run in result.runs] for result in results},
        "labels": {result.arm.name: result.arm.label for result in results},
        "default_arm": study.default_arm,
        "departures": _departures(study, choice.winner.settings),
    }


def _departures(study: Study, winner: Settings) -> list[str]:
    return list(study.departures(study.space.default_settings(winner), study.epochs)) if study.departures else []
