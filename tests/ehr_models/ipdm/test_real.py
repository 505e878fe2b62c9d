import pytest

from ehr_models.data.table import load_table
from ehr_models.errors import Pruned
from ehr_models.ipdm.rivals.baselines import BoostedTrees, Logistic
from ehr_models.ipdm.rivals.chat import LocalChat
from ehr_models.protocol import Setup
from tests.ehr_models.ipdm.miniature import build

pytestmark = pytest.mark.slow
TINY = "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture(scope="module")
def stays(real_data):
    return load_table(real_data / "physionet-challenge-2012" / "icu_stays.csv", label="outcome", subject="stay_id")


def test_the_tiny_model_learns_who_dies(stays):
    model = build(TINY, stays.train, wording="embedded", lr=5e-5, schedule="linear", batch_size=32)
    model.train_epoch(0)
    assert model.score(stays.valid)["auroc"] > 0.77


def test_a_real_chat_model_answers_alike_alone_and_in_a_batch(stays):
    settings = {"chat_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "stem": "patient will"}
    chat = LocalChat(Setup(settings=settings, train=stays.train))
    capital = "What is the capital of France? Answer in one word."
    together = chat.answers([chat.question(stays.valid.values[0].tolist()), capital])
    assert together[0].strip() and together[1] == chat.answers([capital])[0] != together[0]


def test_the_papers_highest_rate_is_hopeless(stays):
    with pytest.raises(Pruned):
        build(TINY, stays.train, wording="levels", lr=0.5, prunable=True).train_epoch(0)


@pytest.mark.parametrize("baseline", [Logistic, BoostedTrees])
def test_the_baselines_are_strong(stays, baseline):
    assert baseline(Setup(settings={}, train=stays.train)).score(stays.valid)["auroc"] > 0.8
