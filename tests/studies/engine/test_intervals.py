import numpy as np
import pytest
from scipy.stats import norm

from benchmarks.verdicts import NOISES, Credit, simulate
from ehr_models.metrics import ClassTargets
from studies.engine.evaluation.intervals import difference, estimates, judge

COMPARISONS, SEEDS = 1000, 5


def credit(predictions, patients=None, **options):
    count = len(predictions[0])
    return estimates(Credit(count), np.arange(count) if patients is None else patients, predictions, **options)[
        "credit"
    ]


def auroc(labels, risks, **options):
    predictions = [np.stack([1 - risk, risk], 1) for risk in risks]
    return estimates(ClassTargets(labels, ("no", "yes")), np.arange(len(labels)), predictions, **options)["auroc"]


def share(gains, outcome):
    return np.mean([judge(gain) == outcome for gain in gains])


@pytest.mark.slow
@pytest.mark.parametrize(("by_patient", "by_seed", "by_both"), NOISES.values(), ids=NOISES)
def test_clear_gain_is_rarely_claimed_without_one_and_usually_found_at_three_standard_errors(
    by_patient, by_seed, by_both
):
    random, patients = np.random.default_rng(0), 60
    error = np.sqrt(2 * (by_patient**2 / patients + by_seed**2 / SEEDS + by_both**2 / (patients * SEEDS)))

    def model(ease, gain):
        noises = (by_patient, patients), (by_seed, (SEEDS, 1)), (by_both, (SEEDS, patients))
        return credit(ease + gain + sum(random.normal(0, sd, shape) for sd, shape in noises))

    none, real = [], []
    for _ in range(COMPARISONS):
        ease = random.normal(0.5, 0.1, patients)
        baseline = model(ease, 0)
        none.append(difference(model(ease, 0), baseline))
        real.append(difference(model(ease, 3 * error), baseline))
    assert share(none, "clear gain") <= 0.05
    assert share(none, "no clear gain") >= 0.93
    assert share(real, "clear gain") >= 0.7


@pytest.mark.slow
def test_the_same_holds_for_auroc():
    random, labels = np.random.default_rng(0), np.arange(80) % 2

    def risks(shared, lift):
        skill = 1 + lift + random.normal(0, 0.15, (SEEDS, 1))
        return norm.cdf(skill * labels + shared + random.normal(0, 0.3, 80) + random.normal(0, 0.4, (SEEDS, 80)))

    def plain_gain(lift):
        shared = random.normal(size=80)
        wins = [
            (one[:, labels == 1, None] > one[:, None, labels == 0]) for one in (risks(shared, lift), risks(shared, 0))
        ]
        return wins[0].mean() - wins[1].mean()

    lift = 0.535
    truth = np.array([plain_gain(lift) for _ in range(2000)])
    assert truth.mean() / truth.std() == pytest.approx(3, abs=0.1)

    none, real = [], []
    for _ in range(COMPARISONS):
        shared = random.normal(size=80)
        baseline = auroc(labels, risks(shared, 0))
        none.append(difference(auroc(labels, risks(shared, 0)), baseline))
        real.append(difference(auroc(labels, risks(shared, lift)), baseline))
    assert share(none, "clear gain") <= 0.05
    assert share(real, "clear gain") >= 0.7


@pytest.mark.slow
def test_a_verdict_over_five_rivals_is_rarely_false_and_usually_finds_three_standard_errors():
    shares = simulate(NOISES["whole seeds are better or worse"])  # the hardest case
    assert shares["any claim among equals"] <= 0.05
    assert shares["gain found over the strongest"] >= 0.7


def test_repeating_a_patients_samples_does_not_narrow_the_interval():
    values = np.random.default_rng(0).random(30)
    once = credit([values], seeded=False).summary()
    assert credit([values.repeat(10)], np.arange(30).repeat(10), seeded=False).summary() == pytest.approx(once)


def test_a_handful_of_patients_gives_no_interval():
    score = credit([np.array([0.2, 0.4, 0.3, 0.2])] * 2)
    assert np.isnan(score.summary()["low"])
    assert judge(difference(score, credit([np.zeros(4)] * 2))) == "cannot tell"


def test_a_perfect_score_is_uncertain_and_still_beats_a_coin():
    labels = np.arange(40) % 2
    perfect, coin = auroc(labels, [labels * 1.0] * 2), auroc(labels, [np.full(40, 0.5)], seeded=False)
    assert perfect.summary()["low"] == pytest.approx(0.025 ** (1 / 20))
    assert coin.summary() == {"mean": 0.5, "sd": 0, "low": 0.5, "high": 0.5}
    assert judge(difference(perfect, coin)) == "clear gain"
    assert judge(difference(coin, perfect)) == "clear loss"


def test_one_seed_cannot_show_a_gain():
    values = np.random.default_rng(0).random(50) / 2
    baseline = credit([values / 2], seeded=False)
    assert judge(difference(credit([values]), baseline)) == "cannot tell"
    assert judge(difference(credit([values], seeded=False), baseline)) == "clear gain"
