"""What a search says of its settings, and the settings that it does not search."""

from dataclasses import replace
from functools import partial

import pytest

from benchmarks.findings import World, simulate
from ehr_models.errors import InputError
from ehr_models.ipdm import settings as ipdm
from ehr_models.mplite import settings as mplite
from studies.engine.run import run_study
from studies.engine.space import Range, Space
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record
from studies.engine.study import Round
from studies.ipdm.rounds import rounds
from tests.studies import toy
from tests.studies.inline import inline

FOR_IPDM = partial(Space, ipdm.DEFAULTS, idle=ipdm.IDLE)
FOR_MPLITE = partial(Space, mplite.paper_settings(), idle=mplite.IDLE)


@pytest.mark.parametrize(
    ("space", "fixed", "idle"),
    [
        (FOR_IPDM, {"experts": 1}, {"hard_cap": [0.5, 1.0], "soft_weight": Range(0.0, 1.0), "gate_speed": [1.0, 9.0]}),
        (FOR_IPDM, {"experts": 2, "top_k": 2}, {"hard_cap": [0.5, 1.0]}),
        (FOR_MPLITE, {"lab_input": "raw"}, {"hidden_size": [8, 16]}),
        (FOR_MPLITE, {"lr": 0.01, "final_lr": 0.01}, {"lr_decay": ["step", "linear"]}),
    ],
)
def test_a_setting_that_cannot_act_is_not_searched_and_alone_is_refused(space, fixed, idle):
    wider = space(idle | {"dropout": [0.1, 0.2]})
    assert (set(wider.dimensions), list(wider.fixing(fixed).dimensions)) == ({*idle, "dropout"}, ["dropout"])
    with pytest.raises(InputError, match=".*".join(f"{key} is not searched" for key in idle)):
        space(idle | fixed).acting(wider.idle)


def test_a_setting_is_searched_only_where_it_acts():
    grid = FOR_IPDM({"hard_cap": [0.5, 1.0], "experts": [1, 2]}).grid()
    assert grid == [{"experts": 1}, {"experts": 2, "hard_cap": 0.5}, {"experts": 2, "hard_cap": 1.0}]


def searched(tmp_path, space, *, changes={}, **flags):  # noqa: B006
    def describe(options, progress):
        study = toy.study(options, progress)
        return replace(study, space=Space(toy.DEFAULTS | {"unused": 0}, space), baselines={}, **changes)

    options = toy.Options(out=tmp_path, final_seeds=1, finalists=1, **flags)
    with inline():
        summary = run_study(options, describe)
    return summary, [run for run in Record.in_file(Folder(options.folder).journal).runs if run.kind == "trial"]


def test_a_real_effect_is_found_and_a_setting_that_does_nothing_ties(tmp_path):
    space = {"lr": [1e-6, 0.1], "unused": [0, 1], "fault": ["none", "nan"]}
    summary, trials = searched(tmp_path, space, sampler="grid", prune=False, confirm=True)
    assert len({run.valid["loss"] for run in trials if run.state == "complete"}) == 2
    found = summary["findings"]
    assert [found[key]["finding"] for key in space] == ["matters", "no detectable effect", "matters"]
    assert (found["lr"]["against"], found["fault"]["why"]) == (1e-6, "the variant diverged")
    assert found["lr"]["effect"]["low"] > 0 == found["unused"]["effect"]["high"]
    assert "lr and fault matter, and unused has no detectable effect" in (tmp_path / "study/report.html").read_text()


def test_simulated_searches_find_what_is_there_and_little_else():
    """A small run of `benchmarks.findings`."""
    names = ["seeds", "mixed", "patients"] * 2
    assert not any(simulate(World(name, seed, None), 12)[0] for seed, name in enumerate([*names, "shuffled labels"]))
    assert sum("dropout" in simulate(World(name, seed, "dropout"), 12)[0] for seed, name in enumerate(names)) >= 4


def test_each_round_is_around_the_leader_of_those_before_it_even_after_a_pause(tmp_path):
    stages = [
        Round(3, lambda leader: [{"lr": lr, "unused": 0} for lr in (1e-6, 0.1, 1e-4)]),
        Round(2, lambda leader: [{"unused": value} for value in range(3)]),
    ]
    space, flags = {"lr": [1e-6, 1e-4, 0.1], "unused": [0, 1, 2]}, {"changes": {"rounds": stages}}
    assert len(searched(tmp_path, space, trials=5, timeout=0, **flags)[1]) == 1
    trials = searched(tmp_path, space, trials=6, **flags)[1]
    assert [tuple(run.params.values()) for run in trials[:5]] == [(1e-6, 0), (0.1, 0), (1e-4, 0), (0.1, 1), (0.1, 2)]
    assert len(trials) == 6


def test_ipdms_rounds_cover_every_rate_stem_and_both_weights():
    wordings, rates, prompts, balances = (
        stage.changes({"lr": 1e-4})[: stage.weight + 2] for stage in rounds("table", "small")
    )
    assert len({point["wording"] for point in wordings}) == 4
    assert {point["lr"] for point in rates} == set(ipdm.PAPER_RATES)
    assert len({point["template"].strip("# ")[:8] for point in prompts[:3]}) == 3
    assert all(len({point[key] for point in balances[:2]}) == 2 for key in ("hard_cap", "soft_weight"))
