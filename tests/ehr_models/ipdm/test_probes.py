import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy, spearmanr

from ehr_models.ipdm.language_model import load_language_model
from ehr_models.ipdm.probes import GuessTargets, embeddings, guesses
from ehr_models.ipdm.prompts import say
from tests.ehr_models.ipdm.miniature import build


def test_probes_read_what_transformers_computes_for_the_written_prompt(bert, train, valid):
    model, checkpoint = (
        build(bert, train, experts=1, template="patient will : {class}"),
        load_language_model(bert, "auto"),
    )
    guessed, embedded = (
        guesses(["age", "oxygen level"], model, valid)["guesses"],
        embeddings(model, valid)["embeddings"],
    )

    def hidden(row, more):
        pairs = zip(model.description.columns, valid.values[row], strict=True)
        record = ", ".join(f"{column.feature.description} is {say(column, value, 'digits')}" for column, value in pairs)
        ids = checkpoint.tokenizer(f"{record}{more}. [SEP] patient will : [MASK]", return_tensors="pt").input_ids
        with torch.no_grad():
            vectors = checkpoint.model.base_model(ids).last_hidden_state[0]
        return vectors[0].numpy(), vectors[ids[0] == checkpoint.tokenizer.mask_token_id][0].numpy()

    for row in (0, 7, 39):
        assert guessed[row, 1] == pytest.approx(np.dot(*hidden(row, ", oxygen level is [MASK]")), abs=1e-3)
        np.testing.assert_allclose(embedded[row], hidden(row, "")[1], atol=1e-4)


@given(st.integers(0, 1000), st.integers(5, 40))
def test_the_measures_follow_their_definitions(seed, count):
    random = np.random.default_rng(seed)
    truth, guess = np.append(random.integers(4, size=count), [0, 3]).astype(float), random.normal(size=(count + 2, 2))
    scores = GuessTargets(truth).scores(guess)
    for prefix, column in zip(("", "shuffled_"), guess.T, strict=True):
        guessed, true = ((one - one.min() + 1e-5) / (one.max() - one.min()) for one in (column, truth))
        assert scores[f"{prefix}distance"] == pytest.approx(sum(guessed * np.log(guessed / true)))
        assert scores[f"{prefix}kl"] == pytest.approx(entropy(guessed, true))
        assert scores[f"{prefix}spearman"] == pytest.approx(spearmanr(column, truth).statistic, abs=1e-9)


def test_a_constant_guess_has_no_score():
    assert np.isnan([*GuessTargets(np.arange(5.0)).scores(np.ones((5, 2))).values()]).all()
