"""Mean predicted risk against the observed rate of `icu_death`, on generated stays in which deaths are rare.

python -m benchmarks.icu_risks
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from ehr_models.data.icu import load_icu
from ehr_models.data.icu_synthetic import write_icu
from ehr_models.ipdm.model import IPDM
from ehr_models.ipdm.rivals.baselines import BASELINES
from ehr_models.ipdm.settings import DEFAULTS
from ehr_models.ipdm.templates import templates
from ehr_models.metrics import at_true_rate
from ehr_models.protocol import Setup
from studies.engine.space import Space
from studies.ipdm.data import DEMO_PLM

STAYS, MEAN_HOURS, STRIDE_HOURS, EPOCHS, COHORTS = 12_000, 200, 24, 2, 3
CHANGES = {"plm": DEMO_PLM, "template": templates("icu_death")[0], "wording": "embedded", "lr": 5e-5}
SETTINGS = Space(DEFAULTS | CHANGES, {}).settings({})


def measure(seed: int) -> None:
    with TemporaryDirectory() as scratch:
        write_icu(Path(scratch), stays=STAYS, mean_hours=MEAN_HOURS, seed=seed)
        data = load_icu(Path(scratch), stride_hours=STRIDE_HOURS)
    rate = data.test.targets.labels.mean()
    print(f"SYNTHETIC cohort {seed}: {len(data.test.targets):,} test windows, of which {rate:.2%} have a death.")
    for name, build in {**BASELINES, "IPDM": IPDM}.items():
        model = build(Setup(settings=SETTINGS if build is IPDM else {}, train=data.train, seed=seed, epochs=EPOCHS))
        for epoch in range(EPOCHS):
            model.train_epoch(epoch)
        predictions = model.predict(data.test)
        risk = predictions[:, 1].mean()
        uncorrected = at_true_rate(predictions, 1 / (data.train.targets.negatives_kept or 1))[:, 1].mean()
        print(f"{name:20} {risk:.2%}, {risk / rate:.2f} times the rate; uncorrected {uncorrected:.2%}", flush=True)


if __name__ == "__main__":
    for cohort in range(COHORTS):
        measure(cohort)
