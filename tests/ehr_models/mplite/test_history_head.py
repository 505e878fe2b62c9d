from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.mplite import predictor
from ehr_models.mplite.backbones import BACKBONES
from ehr_models.mplite.baselines import History, outcome_history
from ehr_models.mplite.history_head import ranking_score
from ehr_models.mplite.model import MPLite
from ehr_models.mplite.network import LAB_INPUTS
from ehr_models.mplite.past import counted_past, mentions
from ehr_models.mplite.predictor import Predictor, resident
from ehr_models.mplite.settings import check_settings
from ehr_models.ragged import Ragged
from tests.ehr_models.mplite import cohorts

TASKS = pytest.mark.parametrize("task", ["diagnosis", "heart_failure"])
N_CODES = len(cohorts.VOCABULARY.codes)


def trained(train, passes=range(3), *, state=None, fill=False, **changes):
    model = MPLite(cohorts.setup(train, **{"head": "history"} | changes))
    model.fill |= fill
    if state:
        model.load(state)
    for epoch in passes:
        model.train_epoch(epoch)
    return model


def foretold_by_labs(seed, patients=400, task="diagnosis"):
    """Besides what recurs, the first lab item brings codes 30 to 34, or the outcome."""
    split = cohorts.histories(seed, patients, task)
    abnormal = [0 in labs for labs in split.labs.tolist()]
    if task != "diagnosis":
        return replace(split, targets=ClassTargets(np.array(abnormal, np.int64), ("no", "yes")))
    answers = [
        sorted({*old, *range(30, 35)} if new else old)
        for old, new in zip(split.targets.codes.tolist(), abnormal, strict=True)
    ]
    return replace(split, targets=CodeTargets(Ragged.from_rows(answers)))


def one_visit_each(codes, answers, names=cohorts.VOCABULARY.codes):
    return replace(
        cohorts.histories(patients=len(codes)),
        visits=Ragged.from_rows([[row] for row in range(len(codes))]),
        codes=Ragged.from_rows(codes),
        days=np.zeros(len(codes)),
        targets=CodeTargets(Ragged.from_rows(answers)),
        vocabulary=Vocabulary(names, cohorts.VOCABULARY.labs),
    )


def test_traits_match_a_plain_count():
    split = cohorts.histories()
    (batch,) = resident(split, "cpu").batches
    found, latest = mentions(batch, batch.codes_N)
    got = {(int(who), int(code)): traits for who, code, traits in zip(*(part[latest] for part in found), strict=True)}
    expected, codes = {}, split.codes.tolist()
    for who, visits in enumerate(split.visits.tolist()):
        for code in range(N_CODES):
            if at := [visit for visit in visits if code in codes[visit]]:
                since, years = visits[-1] - at[-1], split.days[at[-1]] / 365
                traits = [since > 0, *np.log([1 + since, 1 + years, len(at), len(visits)])]
                expected[who, code] = torch.tensor(traits, dtype=torch.float32)
    assert int(latest.sum()) == len(expected)
    assert_close(got, expected)


def test_recurrence_is_per_code_and_shrunk_where_counts_are_few():
    # Code 0 always recurs and code 20 never does, 100 times each. Codes 10 and 30 do the same, once each.
    split = one_visit_each([[0, 20]] * 100 + [[10, 30]], [[0]] * 100 + [[10]])
    often_yes, once_yes, often_no, once_no = counted_past(split, split.targets.codes).again_O[::10].sigmoid()
    assert often_no < 0.1 < 0.3 < once_no < once_yes < 0.7 < 0.9 < often_yes


def test_a_code_raises_its_category_only_where_training_patients_show_it():
    names = ("2500", "2501", "4010", "4011")
    split = one_visit_each([[0]] * 50 + [[2]] * 50, [[1]] * 50 + [[2]] * 50, names)
    outputs, chances = trained(split, ()).ranked_codes(split, 4)
    after_2500, after_4010 = (dict(zip(outputs[row], chances[row], strict=True)) for row in (0, -1))
    assert after_2500[1] > 5 * after_4010[1]
    assert after_4010[3] < 0.05


def test_before_training_it_knows_what_the_history_baseline_knows():
    train, valid = cohorts.histories(0, 300), cohorts.histories(1, 300)
    baseline = History(cohorts.setup(train)).score(valid)
    assert trained(train, ()).score(valid)["weighted_f1"] >= baseline["weighted_f1"] - 0.01 > 0.6


def test_an_outcome_starts_from_its_own_codes():
    split = cohorts.histories(0, 300, "heart_failure")
    labels = outcome_history(split) > 0
    split = replace(split, targets=ClassTargets(labels.astype(np.int64), ("no", "yes")))
    assert trained(split, ()).score(split)["auroc"] == 1
    assert trained(replace(split, outcome=("no such code",)), ()).score(split)["auroc"] == 0.5


def test_the_ranking_favours_low_recurrence_only_among_likely_codes():
    chances, rates = torch.tensor([0.3, 0.35, 0.1, 0.001]), torch.tensor([0.1, 0.8, 0.8, 0.01])
    assert ranking_score(chances.logit(), rates.logit()).argsort(descending=True).tolist() == [0, 1, 2, 3]


def test_ranked_codes_carry_the_networks_probabilities():
    train = cohorts.histories()
    model = trained(train)
    ((_, logits),) = model._logits(train)
    for codes, chances, expected in zip(*model.ranked_codes(train, N_CODES + 2), logits.sigmoid(), strict=True):
        by_code = dict(zip(codes, chances, strict=True))
        assert [by_code[code] for code in range(N_CODES)] == pytest.approx(expected.tolist(), abs=1e-6)


def test_own_codes_outside_the_vocabulary_are_ranked(monkeypatch):
    monkeypatch.setattr(predictor, "SCORING_BATCH", 2)
    own = [[3], [N_CODES + 1], [N_CODES], [5], [7]]
    ranking = trained(cohorts.histories(0, 300), ()).predict(one_visit_each(own, own))
    assert ranking[:, :1].tolist() == own
    assert ranking[:, 1:].max() < N_CODES


@TASKS
def test_it_learns_what_labs_add(task):
    train, valid = foretold_by_labs(0, task=task), foretold_by_labs(1, task=task)
    with_labs, without = (
        trained(train, range(8), epochs=8, lab_input=labs).score(valid)["loss"] for labs in ("raw", "none")
    )
    assert with_labs < without - 0.1


def test_memorising_does_not_take_it_below_its_start():
    train, valid = cohorts.histories(0, 200), cohorts.histories(1, 200)
    model = trained(train, (), lr=0.05, final_lr=0.05, backbone_size=64)
    start = model.score(valid)["loss"]
    for epoch in range(15):
        model.train_epoch(epoch)
        assert model.score(valid)["loss"] < 1.01 * start
    model.network.trust_K.fill_(1)
    assert model.score(valid)["loss"] > 1.1 * start, "there was no overfitting to guard against"


def test_judges_teach_nothing():
    train = cohorts.histories()
    model = trained(train, range(1))
    (batch,) = resident(train, "cpu").batches
    model.network.train()
    for rows, moves in ((slice(0, None, 8), False), (slice(1, None, 8), True)):
        logits = model.training_logits(batch)[rows].sum()
        assert bool(torch.autograd.grad(logits, model.network.from_history.weight)[0].any()) == moves


@TASKS
def test_filler_patients_change_nothing(task):
    train = foretold_by_labs(0, 70, task)
    assert_close(trained(train, fill=True).weights(), trained(train).weights(), rtol=1e-3, atol=2e-3)


@TASKS
def test_it_resumes_exactly(task):
    train = foretold_by_labs(0, 70, task)
    resumed = trained(train, range(2, 4), state=trained(train, range(2), dropout=0.4).state(), dropout=0.4)
    assert_close(resumed.weights(), trained(train, range(4), dropout=0.4).weights(), rtol=0, atol=0)


@TASKS
@pytest.mark.parametrize("backbone", BACKBONES)
def test_its_weights_alone_predict_with_any_backbone(backbone, task):
    train, valid = foretold_by_labs(0, 71, task), foretold_by_labs(1, 20, task)
    own = {**BACKBONES[backbone].defaults, "backbone": backbone, "backbone_size": 8, "batch_size": 64}
    model = trained(train, range(1), **own, lab_input=LAB_INPUTS[len(backbone) % len(LAB_INPUTS)])
    model.network.trust_K.fill_(0.5)
    weights = model.weights()
    rebuilt = Predictor.rebuild(model.setup.settings, train.vocabulary, N_CODES if task == "diagnosis" else 1, weights)
    assert np.array_equal(rebuilt.predict(valid), model.predict(valid))
    assert rebuilt.score(valid) == pytest.approx(model.score(valid))
    assert not any({71, len(model.network.judges.patients)} & set(tensor.shape) for tensor in weights.values())


def test_an_unknown_head_is_named():
    with pytest.raises(InputError, match="plain, history"):
        check_settings(cohorts.SETTINGS | {"head": "past"})


@pytest.mark.gpu
@TASKS
def test_a_gpu_agrees_with_the_cpu(task):
    train, valid = (foretold_by_labs(seed, task=task) for seed in (0, 1))
    on_cpu, on_gpu = (trained(train, device=device, lab_input="raw") for device in ("cpu", "cuda"))
    assert on_gpu.step.graphs, "the step was never captured"
    assert on_gpu.network.trust_K[-1] > 0.2
    assert on_gpu.score(valid) == pytest.approx(on_cpu.score(valid), rel=2e-2, abs=2e-2)
