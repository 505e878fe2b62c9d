"""A finished search's arms, and its `summary.json`."""

import json
from typing import Any

from ehr_models.protocol import Settings
from studies.engine.evaluation.arms import Arm, ArmResult, caveats, evaluate
from studies.engine.evaluation.choice import Choice
from studies.engine.session.session import Session
from studies.engine.storage.folder import Folder
from studies.engine.storage.migration import READING
from studies.engine.study import Baseline, Study

WINNER = "winner"


def arms_of(study: Study, settings: Settings, objective: str) -> list[Arm]:
    """The winner, which has these `settings`; the default setting; and the baselines."""
    defaults = Baseline(changes=study.space.default_settings(settings), label=study.default_label)
    shared: dict[str, Any] = {"study": study, "objective": objective}
    return [
        Arm(name=WINNER, settings=settings, keeps_model=True, **shared),
        Arm(name=study.default_arm, baseline=defaults, keeps_model=True, **shared),
        *(Arm(name=name, settings=settings, baseline=one, **shared) for name, one in study.baselines.items()),
    ]


def score_on_test(session: Session, choice: Choice) -> list[ArmResult[Arm]]:
    """The winner first, then its rivals. There are none if the study leaves test alone."""
    study, winner = choice.search.study, choice.winner
    if not study.final_seeds:
        return []
    session.note_test_look(winner.key)
    return evaluate(session, "Final seeds", arms_of(study, winner.settings, choice.search.objective), study.final_seeds)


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
        "times_test_was_scored_elsewhere": _looks_elsewhere(session.folder, study.data.fingerprint),
        "test": tested.scores,
        "baselines": {rival.arm.name: rival.scores for rival in rivals},
        "gains": {
            rival.arm.name: gains
            for rival in rivals
            if rival.runs != tested.runs and (gains := tested.gains_over(rival))
        },
        "final_runs": {result.arm.name: [run.id for run in result.runs] for result in results},
        "labels": {result.arm.name: result.arm.label for result in results},
        "default_arm": study.default_arm,
    }


def _looks_elsewhere(folder: Folder, fingerprint: str) -> int:
    """How often the other studies under the same --out scored this test split."""
    others = [Folder(path.parent) for path in folder.path.parent.glob(f"*/{folder.manifest.name}")]
    summaries = [
        json.loads(one.summary.read_text()) for one in others if one.name != folder.name and one.summary.exists()
    ]
    summaries += [task for one in summaries for task in one.get("tasks", {}).values()]  # of studies with several
    return sum(one.get("times_test_was_scored", 0) for one in summaries if one.get("data_fingerprint") == fingerprint)
