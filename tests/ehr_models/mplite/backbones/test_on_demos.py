"""Every backbone at its published sizes, on the open MIMIC demos and the synthetic one."""

from functools import cache

import pytest

from ehr_models.data.next_visit import load_next_visit
from ehr_models.data.synthetic import demo_folder
from ehr_models.mplite.backbones import BACKBONES
from ehr_models.mplite.baselines import Frequency
from ehr_models.mplite.model import MPLite
from ehr_models.mplite.pretraining import LabPretraining
from ehr_models.mplite.settings import PRETRAINING
from ehr_models.protocol import Setup
from tests.ehr_models.mplite.backbones.toy import published

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("backbone", BACKBONES),
    pytest.mark.parametrize("task", ["diagnosis", "heart_failure"]),
]

loaded = cache(load_next_visit)


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    return demo_folder(tmp_path_factory.mktemp("demo"))


@pytest.mark.parametrize("demo", ["mimic-iii-clinical-database-demo-1.4", "mimic-iv-clinical-database-demo-2.2"])
def test_memorises_a_real_demo_with_labs(real_data, demo, task, backbone):
    data, settings = loaded(real_data / demo, task=task), published(backbone)
    encoder = LabPretraining(Setup(settings=settings | PRETRAINING, train=data.pool))
    encoder.train_epoch(0)
    model = MPLite(Setup(settings=settings, train=data.train, epochs=1000, pretrained=encoder.weights()))
    for epoch in range(80):  # G-BERT, at its low rate, needs about 45
        model.train_epoch(epoch)
        scores = model.score(data.train)
        # Code frequency scores 0.15 at most, and a coin's loss is 0.69.
        if scores["weighted_f1"] > 0.8 if task == "diagnosis" else scores["auroc"] == 1 and scores["loss"] < 0.1:
            return
    pytest.fail(f"Its own training patients score only {scores}.")


def test_beats_code_frequency_on_the_synthetic_demo(synthetic, task, backbone):
    data = loaded(synthetic, task=task)
    # Without labs, so that the gain is the backbone's.
    setup = Setup(settings=published(backbone) | {"lab_input": "none"}, train=data.train, epochs=100)
    model = MPLite(setup)
    for epoch in range(2):
        model.train_epoch(epoch)
    ours, frequency = model.score(data.valid), Frequency(setup).score(data.valid)
    for metric in ("weighted_f1", "recall_at_10") if task == "diagnosis" else ("auroc",):
        assert ours[metric] > 1.3 * frequency[metric]
