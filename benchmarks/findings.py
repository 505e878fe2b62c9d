"""How often a search says that a setting matters, when none does and when one does. All of it is simulated.

    python -m benchmarks.findings [--searches N] [--seed N]

Each search has MPLite's space and 30 trials, through the real sampler, pruner and confirmation.
"""

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import optuna

from ehr_models.metrics import Targets
from ehr_models.mplite.settings import paper_settings
from ehr_models.protocol import Dataset, Settings
from ehr_models.storage import digest
from studies.engine.evaluation.findings import LOOKS, MATTERS, find
from studies.engine.jobs import Job
from studies.engine.options import SearchOptions
from studies.engine.space import Range, Space
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record, leaders
from studies.engine.study import Study
from studies.engine.tuning.search import Search
from studies.mplite_search import SPACE

PATIENTS, EPOCHS, NOISE = 300, 9, 0.02
# Where the luck in a score comes from, as shares of its variance: the seed; the seed, patient by patient; the patients,
# by each setting's value; and the patients, by the whole point. Fresh seeds remove only the first two.
WORLDS = {
    "seeds": (1, 0, 0, 0),
    "mixed": (0.3, 0.4, 0.2, 0.1),
    "patients": (0.05, 0.05, 0.6, 0.3),
    "shuffled labels": (0, 0.3, 0.2, 0.5),
}


@dataclass(frozen=True, eq=False)
class Agreement(Targets):
    """The mean product of predictions and answers of 1 or -1. It is far quicker to resample than AUROC."""

    answers: np.ndarray
    metrics = ("agreement",)

    def __len__(self) -> int:
        return len(self.answers)

    def resampled_scores(self, predictions: np.ndarray, weights_RN: np.ndarray) -> dict[str, np.ndarray]:
        return {"agreement": weights_RN @ (predictions * self.answers) / len(self)}


class World:
    """What a model predicts for the validation patients. `planted` names a setting that matters."""

    def __init__(self, name: str, seed: int, planted: str | None) -> None:
        self.seed, self.planted, self.level = seed, planted, 0.0 if name == "shuffled labels" else 0.8
        self.of_seed, self.of_both, self.of_value, self.of_point = (NOISE * math.sqrt(share) for share in WORLDS[name])
        self.targets = Agreement(self._random("answers").choice([-1.0, 1.0], PATIENTS))
        variance = (self.of_seed**2 + self.of_both**2) / LOOKS[0][0] + self.of_value**2 / len(SPACE) + self.of_point**2
        self.standard_error = math.sqrt(2 * variance)  # of a comparison at the confirmation's first look

    def predictions(self, settings: Settings, seed: int) -> np.ndarray:
        point = dict(settings)
        level = self.level + self.of_seed * self._random(point, seed).normal()
        if self.planted:  # the upper half of its values is better
            level += 3 * self.standard_error * (_place(self.planted, settings) > 0.5)
        by_value = sum(self._luck_of(key, _place(key, settings)) for key in SPACE) / math.sqrt(len(SPACE))
        luck = self.of_value * by_value + self.of_point * self._random(point).normal(size=PATIENTS)
        luck += self.of_both * self._random(point, seed, 0).normal(size=PATIENTS)
        return level * self.targets.answers + math.sqrt(PATIENTS) * luck

    def _luck_of(self, key: str, place: float) -> np.ndarray:
        """A range has three independent stretches, and each choice is its own."""
        return self._random(key, min(int(3 * place), 2) if isinstance(SPACE[key], Range) else place).normal(
            size=PATIENTS
        )

    def _random(self, *parts: Any) -> np.random.Generator:
        return np.random.default_rng(int(digest(self.seed, *parts), 16))


def _place(key: str, settings: Settings) -> float:
    domain, value = SPACE[key], settings[key]
    if isinstance(domain, list):
        return domain.index(value) / (len(domain) - 1)
    assert isinstance(domain, Range)
    low, at, high = (math.log(one) if domain.log else one for one in (domain.low, value, domain.high))
    return (at - low) / (high - low)


def simulate(world: World, trials: int = 30) -> tuple[set[str], int]:
    """The settings that are said to matter, and how many runs it took to say so."""
    valid = SimpleNamespace(targets=world.targets, patients=np.arange(PATIENTS))
    data: Dataset[Any] = Dataset(train=None, valid=valid, test=None, source="", fingerprint="", counts={})
    study = Study(model="", build=print, data=data, space=Space(paper_settings(), SPACE), trials=trials, epochs=EPOCHS)  # type: ignore[arg-type]
    record = Record(optuna.storages.InMemoryStorage())
    search = Search(study, SearchOptions(seed=world.seed), record, Folder(Path("/nonexistent")))
    while search.remaining:
        run = search.begin(job := search.next())
        final, state = world.targets.scores(world.predictions(job.settings, job.seed))["agreement"], "complete"
        for epoch, wobble in enumerate(np.random.default_rng(run.number).normal(0, NOISE / 2, EPOCHS), 1):
            run.curve.append({})
            run.valid = {"agreement": final - (0.1 + wobble) * (1 - epoch / EPOCHS)}
            if search.judge(run):
                state = "pruned"
                break
        record.end(run, state)  # type: ignore[arg-type]
    trained = []

    def train(jobs: Sequence[Job]) -> list[dict[str, np.ndarray]]:
        trained.extend(jobs)
        return [{"valid": world.predictions(job.settings, job.seed)} for job in jobs]

    findings = find(search, leaders(search.runs)[0], train)["findings"]
    return {key for key, one in findings.items() if one["finding"] == MATTERS}, len(trained)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=1000, help="without an effect, and as many with one")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args(argv)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for title, worlds in (
        ("Any setting is said to matter, and none does", [*WORLDS]),
        ("3 SE are found", [*WORLDS][:3]),
    ):
        searches, hits, runs = Counter[str](), Counter[str](), 0
        for number in range(flags.searches):
            name = worlds[number % len(worlds)]
            planted = None if len(worlds) == len(WORLDS) else [*SPACE][number // len(worlds) % len(SPACE)]
            said, spent = simulate(World(name, flags.seed * 10**6 + number, planted))
            searches[name], runs = searches[name] + 1, runs + spent
            hits[name] += planted in said if planted else bool(said)
        shares = ", ".join(f"{name} {hits[name] / count:.1%}" for name, count in searches.items())
        print(f"{title}: {hits.total() / flags.searches:.1%} ({shares}); {runs / flags.searches:.0f} runs", flush=True)


if __name__ == "__main__":
    main()
