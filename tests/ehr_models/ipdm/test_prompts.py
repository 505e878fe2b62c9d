from dataclasses import replace

import numpy as np
import pytest

from ehr_models.data.tabular.encoding import fit_columns, numeric
from ehr_models.data.tabular.records import Feature
from ehr_models.errors import InputError
from ehr_models.ipdm.language_model import load_language_model
from ehr_models.ipdm.predictor import Description
from ehr_models.ipdm.prompts import Frame, say, tokenise
from ehr_models.ipdm.settings import PAPER, PAPER_RATES, check_settings
from ehr_models.ipdm.survey import survey
from ehr_models.ipdm.templates import STEMS, templates
from tests.ehr_models.ipdm.miniature import SMALL, build, records, save_model


def prompt_of(plm, split, sample=0, **settings):
    """A sample's tokens, and those that the head reads."""
    prompts = Description.fit({"plm": plm, **settings}, split).prompts(split)
    tokens, read = prompts.padded(np.array([sample]), prompts.lengths_S[sample])
    words = np.array(load_language_model(plm, "auto").tokenizer.convert_ids_to_tokens(tokens[0].tolist()))
    return " ".join(words), words[read[0]].tolist()


@pytest.fixture
def known():
    values = np.array([[78.74, np.nan], [100, 1], [110, 2], [120, 3], [130, 4]])
    return replace(records(5, 2), values=values)


@pytest.mark.parametrize(("wording", "value"), [("digits", "78 . 7"), ("levels", "lowest"), ("both", "lowest 78 . 7")])
def test_a_record_reads_as_clauses_then_the_task(electra, known, wording, value):
    text, read = prompt_of(electra, known, wording=wording, template="# patient will : {class} ,")
    record = f"heart rate is {value} , systolic pressure is unknown ."
    assert text == f"[CLS] {record} [SEP] # patient will : live , die , [SEP]"
    assert read == ["live", "die"]


def test_the_other_heads_read_a_mask_or_the_start(bert, known):
    text, read = prompt_of(bert, known, template="patient will {class} .")
    assert text.endswith("[SEP] patient will [MASK] . [SEP]") and read == ["[MASK]"]
    text, read = prompt_of(bert, known, head="cls")
    assert text.endswith("unknown . [SEP]") and read == ["[CLS]"]


@pytest.mark.parametrize("task", STEMS)
@pytest.mark.parametrize("plm", ["electra", "bert"])
def test_the_18_variants_of_every_stem_differ_as_tokens(request, plm, task):
    checkpoint = load_language_model(request.getfixturevalue(plm), "auto")
    frames = [Frame.of(checkpoint, template, ("live", "die")) for template in templates(task)]
    assert len({tuple(frame.ending) for frame in frames}) == 18 * len(STEMS[task])
    slots = checkpoint.tokenizer.convert_tokens_to_ids(["live", "die"] if plm == "electra" else ["[MASK]"])
    assert all([frame.ending[-back] for back in frame.from_end] == slots for frame in frames)


def test_a_long_record_loses_whole_clauses_and_keeps_its_slots(tmp_path):
    plm = save_model(tmp_path, max_position_embeddings=28, **SMALL)
    split = records(20, 6)
    text, read = prompt_of(plm, split, wording="levels")
    assert text.count(" is ") == 4 and "mean" not in text  # three clauses and the stem
    assert text.endswith(". [SEP] the outcome is : live die [SEP]") and read == ["live", "die"]
    found = survey({"plm": plm, "wording": "levels"}, split, records(10, 6, seed=1))
    assert (found.dropped_clauses, found.shortened_prompts, found.longest) == (90, 30, 24)
    assert "90 clauses" in found.notes[0]
    with pytest.raises(InputError, match="Shorten the template"):
        survey({"plm": plm, "template": "is " * 30 + "{class}"}, split)


def test_a_category_spelled_like_a_special_token_stays_text(bert):
    split = replace(records(4, 1), values=np.zeros((4, 1)), features=(Feature("x", "level", ("[MASK]",)),))
    assert prompt_of(bert, split)[0].count("[MASK]") == 1


def test_prompts_are_tokenised_once_per_wording(electra):
    split, before = records(), tokenise.cache_info().misses
    for template in templates("table")[:2]:
        for wording in ("digits", "levels"):
            build(electra, split, template=template, wording=wording).predict(split)
    assert tokenise.cache_info().misses - before == 2


@pytest.mark.parametrize("ones", [5, 60, 200, 500, 1000, 1580, 1995])
def test_a_two_valued_feature_stays_informative(ones):
    split = replace(records(2000, 1), values=(np.arange(2000) < ones)[:, None].astype(float))
    columns = fit_columns(split)
    assert say(columns[0], 0.0, "levels") != say(columns[0], 1.0, "levels")
    zero, one = numeric(np.array([[0.0], [1.0]]), columns)
    assert one[0] > zero[0]


def test_numbers_keep_their_whole_part(known):
    column = fit_columns(known)[0]
    said = [say(column, value, "digits") for value in (1183450.2, 7.354, 54.0, -0.0, 0.01234)]
    assert said == ["1183450", "7.35", "54", "0", "0.0123"]


def test_the_papers_settings_are_valid():
    assert check_settings(PAPER).hard_cap == 0.8
    assert (len(PAPER_RATES), PAPER_RATES[0], PAPER_RATES[-1]) == (14, 1e-7, 0.5)


@pytest.mark.parametrize(
    "bad",
    [
        {"lr": 0},
        {"lr": "fast"},
        {"lr": float("nan")},
        {"hard_cap": 80},
        {"experts": 1.5},
        {"experts": True},
        {"top_k": 3},
        {"template": "patient will"},
        {"wording": "words"},
        {"learning_rate": 0.1},
    ],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        check_settings(bad)
