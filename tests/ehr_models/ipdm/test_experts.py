"""The fast forms against transformers' own forward pass and PyTorch's own optimiser."""

import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from ehr_models.errors import InputError
from ehr_models.ipdm.language_model import load_language_model
from ehr_models.ipdm.network.mixture import collate
from ehr_models.ipdm.survey import survey
from ehr_models.training import epoch_seed
from tests.ehr_models.ipdm.miniature import SMALL, build, records, save_model


def batch_of(model, split, samples):
    """For the first expert."""
    inputs, chosen = model.inputs_SD[: len(samples)], np.zeros((len(samples), 1), np.int64)
    noise = np.zeros((len(samples), model.config.experts), np.float32)
    return collate(model.description.prompts(split), samples, inputs, noise, chosen)


def plain_scores(language_model, model, batch):
    logits = language_model(input_ids=batch.tokens_RL, attention_mask=batch.real_RL.long()).logits
    read = logits[torch.arange(len(logits))[:, None], batch.read_RQ]
    pieces = model.prompts.frame.class_pieces
    if model.config.head == "discriminator":
        return -torch.stack([slot.mean(1) for slot in read.split([len(one) for one in pieces], 1)], 1)
    return torch.stack([read[:, 0, one].mean(1) for one in pieces], 1)


@pytest.mark.parametrize(
    ("kind", "head", "sizes"),
    [
        ("ElectraForPreTraining", "discriminator", SMALL),
        ("ElectraForMaskedLM", "masked", SMALL),
        ("BertForMaskedLM", "masked", SMALL),
        ("RobertaForMaskedLM", "masked", SMALL),
        ("DistilBertForMaskedLM", "masked", {"dim": 32, "hidden_dim": 64, "n_heads": 2, "n_layers": 1}),
    ],
)
def test_an_expert_starts_as_the_checkpoint_and_can_memorise_a_batch(tmp_path, kind, head, sizes):
    plm = save_model(tmp_path, kind, initializer_range=0.2, **sizes)
    split = records(12, classes=("live", "grade 1", "xyz"))
    model = build(plm, split)
    assert survey({"plm": plm}, split).head == model.config.head == head
    batch = batch_of(model, split, np.arange(12))
    assert not batch.real_RL.all()
    expected = plain_scores(load_language_model(plm, head).model, model, batch)
    torch.testing.assert_close(model.network.expert_scores(batch), expected, atol=1e-4, rtol=1e-4)
    learner = build(plm, split, epochs=40, experts=1, lr=1e-2)
    for epoch in range(40):
        learner.train_epoch(epoch)
    assert learner.score(split)["accuracy"] == 1


def test_one_expert_trains_like_plain_adamw_over_the_whole_vocabulary(electra, train, valid):
    model = build(electra, train, experts=1, weight_decay=0.5)
    plain = deepcopy(load_language_model(electra, "auto").model)
    decayed = [p for p in plain.parameters() if p.ndim > 1 and p is not plain.get_input_embeddings().weight]
    rest = [p for p in plain.parameters() if all(p is not one for one in decayed)]
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": rest, "weight_decay": 0}], 1e-3, weight_decay=0.5)
    offset = model.network.prior_C - model.network.centre_C
    for samples in model._batches(np.random.default_rng(epoch_seed(0, 0))):
        scores = offset + plain_scores(plain, model, batch_of(model, train, samples))
        torch.nn.functional.cross_entropy(scores, torch.from_numpy(train.targets.labels[samples])).backward()
        optimizer.step()
        optimizer.zero_grad()
    before = model.predict(valid)
    model.train_epoch(0)

    batch = batch_of(model, valid, np.arange(40))
    assert not np.isin(batch.tokens_RL, model.description.vocabulary).all()  # some words are new
    expected = (offset + plain_scores(plain, model, batch)).softmax(1).detach().numpy()
    np.testing.assert_allclose(model.predict(valid), expected, atol=1e-5)
    assert np.abs(expected - before).max() > 1e-2


def test_attention_with_dropout_is_the_same_attention(bert, train):
    model = build(bert, train, dropout=1e-9)
    batch = batch_of(model, train, np.arange(12))
    assert not batch.real_RL.all()
    torch.testing.assert_close(model.network.train().expert_scores(batch), model.network.eval().expert_scores(batch))


def test_training_leaves_the_shared_checkpoint_alone(bert, train):
    shared = load_language_model(bert, "masked").model
    before = deepcopy(shared.state_dict())
    build(bert, train).train_epoch(0)
    assert load_language_model(bert, "auto").model is shared
    torch.testing.assert_close(shared.state_dict(), before, atol=0, rtol=0)


def test_a_checkpoint_with_no_head_is_fine_tuned_at_cls(tmp_path, train):
    plm = save_model(tmp_path, "BertModel", **SMALL)
    assert survey({"plm": plm}, train).head == "cls"
    with pytest.raises(InputError, match="no pretrained masked head"):
        survey({"plm": plm, "head": "masked"}, train)


def test_a_head_that_the_checkpoint_lacks_is_refused(electra, bert, train):
    for plm, head in ((electra, "masked"), (bert, "discriminator")):
        with pytest.raises(InputError, match=f"no pretrained {head} head"):
            survey({"plm": plm, "head": head}, train)


@pytest.mark.parametrize("lost", ["config.json", "model.safetensors", "vocab.txt"])
def test_an_incomplete_folder_is_refused(tmp_path, electra, train, lost):
    folder = shutil.copytree(electra, tmp_path / "model")
    (folder / lost).unlink()
    with pytest.raises(InputError, match="tokenizer"):
        survey({"plm": str(folder)}, train)


def test_the_survey_knows_the_size_of_the_weights(electra, train):
    found = survey({"plm": electra, "experts": 3}, train)
    actual = sum(tensor.nbytes for tensor in build(electra, train, experts=3).weights().values())
    assert found.weights_bytes == pytest.approx(actual, rel=0.01)
    assert found.notes == ()
    assert 0 < found.seconds_per_epoch() < replace(found, operations=1e15).seconds_per_epoch()
