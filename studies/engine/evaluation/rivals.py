"""What makes a winner's rivals fair: an equal search for each that asks for one, and a ranking on validation."""

from collections.abc import Sequence
from dataclasses import replace

from ehr_models.protocol import Settings
from ehr_models.storage import digest
from studies.engine.errors import StudyFailed
from studies.engine.evaluation.arms import Arm, ArmResult
from studies.engine.evaluation.finalists import rank_finalists
from studies.engine.jobs import Job
from studies.engine.session.session import Session
from studies.engine.storage.record import Run
from studies.engine.study import Study
from studies.engine.tuning.search import Search, seed_for


class RivalSearch(Search):
    """Its runs are not the study's trials, and their failure does not end the study."""

    def ended(self, run: Run) -> None:
        try:
            super().ended(run)
        except StudyFailed:
            self._stop()

    def _job(self, settings: Settings, label: str, params: Settings) -> Job:
        return replace(super()._job(settings, label, params), kind="rival", optional=True)


def study_of(arm: Arm) -> Study | None:
    """What the arm searches for itself, if anything: the study's space, less what its changes fix or disable."""
    study, space = arm.study, arm.study.space.fixing(arm.baseline.changes) if arm.baseline.tuned else arm.study.space
    same = (space.dimensions, space.settings({})) == (study.space.dimensions, study.space.settings({}))
    if same or not space.dimensions:
        return None
    first = [{key: value for key, value in point.items() if key in space.dimensions} for point in study.first]
    return replace(study, space=space, first=first)


def tuned(session: Session, main: Search, arm: Arm) -> Arm:
    """The arm with the settings that win its own search, which has the trials, pruning and finalists of `main`."""
    if not (study := study_of(arm)):
        return arm
    options = replace(main.options, trials=len(main.runs), timeout=None)
    name = f"{arm.name} {digest(study.data.fingerprint, study.space.as_json())}"
    with session.lock:
        search = RivalSearch(study, options, session.record, session.folder, name, arm.label)
    session.run(f"Tuning {arm.label}", search)
    try:
        return replace(arm, settings=rank_finalists(session, search, options.finalists)[0].trial.settings)
    except StudyFailed:
        return replace(arm, lost="its search did not train to its end, and any errors are in private/errors")


def add_ranking_runs(session: Session, winner: ArmResult[Arm], rivals: Sequence[ArmResult[Arm]]) -> None:
    """Train a further seed of each seeded rival among which the strongest is chosen.

    Lucky seeds are lucky on test too, so a rival that its final seeds had chosen would seem better than it is.
    """
    contenders = [one for one in rivals if one.runs != winner.runs and one.learned]
    seeds = [seed_for(session.options.seed, "ranking")]
    jobs = {
        one.arm.name: replace(
            one.arm.jobs(seeds)[0],
            kind="rival",
            name=f"{one.arm.label}, to rank it",
            test=None,
            probe=None,
            keep_weights_above=None,
        )
        for one in contenders
        if len(contenders) > 1 and len(one.runs) > 1
    }
    runs = session.train("Ranking the rivals", list(jobs.values()))
    for one in contenders:
        if one.arm.name in jobs:
            one.ranking_runs.append(runs[jobs[one.arm.name].key])
