"""How often a verdict over five rivals makes a false claim, and how often it finds a gain of three standard errors.

    python -m benchmarks.verdicts

Simulated scores go through the real intervals. The strongest rival is chosen as in a study: by a further seed, on
other patients.
"""

from dataclasses import replace

import numpy as np

from ehr_models.metrics import Targets
from studies.engine.evaluation.claims import joint_gains
from studies.engine.evaluation.intervals import Estimate, estimates, judge

RIVALS, SEEDS, PATIENTS = 5, 5, 60
# Standard deviations of a model's luck with each patient, with each seed, and with each pair of them.
NOISES = {
    "all three noises": (0.05, 0.007, 0.1),
    "seeds disagree on single patients": (0.0, 0.0, 0.1),
    "whole seeds are better or worse": (0.01, 0.02, 0.01),
}


class Credit(Targets):
    """A mean of each sample's credit, like recall at k. Its standard error is known, and it is quick."""

    metrics = ("credit",)

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def resampled_scores(self, predictions: np.ndarray, weights_RN: np.ndarray) -> dict[str, np.ndarray]:
        return {"credit": weights_RN @ predictions / weights_RN.sum(1)}


def simulate(noise: tuple[float, float, float], verdicts: int = 1000) -> dict[str, float]:
    """Shares of the verdicts. The rivals are equal, and the winner equals them or leads by three standard errors."""
    random, (by_patient, by_seed, by_both) = np.random.default_rng(0), noise
    gain = 3 * np.sqrt(2 * (by_patient**2 / PATIENTS + by_seed**2 / SEEDS + by_both**2 / (PATIENTS * SEEDS)))

    def luck(seeds: int) -> np.ndarray:
        shapes = PATIENTS, (seeds, 1), (seeds, PATIENTS)
        return sum(random.normal(0, sd, shape) for sd, shape in zip(noise, shapes, strict=True))

    def model(ease: np.ndarray) -> Estimate:
        return estimates(Credit(PATIENTS), np.arange(PATIENTS), ease + luck(SEEDS))["credit"]

    outcomes = []
    for _ in range(verdicts):
        ease = random.normal(0.5, 0.1, PATIENTS)
        winner, *rivals = (model(ease) for _ in range(1 + RIVALS))
        rivals.sort(key=lambda rival: -luck(1).mean())
        better = replace(winner, scores_S=winner.scores_S + gain, resampled_SR=winner.resampled_SR + gain)
        equal, ahead = ([judge(one) for one in joint_gains(first, rivals)] for first in (winner, better))
        outcomes.append([set(equal) != {"no clear gain"}, ahead[0] == "clear gain", ahead[1] == "clear gain"])
    names = "any claim among equals", "gain found over the strongest", "gain found over another"
    return dict(zip(names, np.mean(outcomes, 0).tolist(), strict=True))


if __name__ == "__main__":
    for name, noise in NOISES.items():
        print(f"{name}: " + ", ".join(f"{what} {share:.1%}" for what, share in simulate(noise).items()))
