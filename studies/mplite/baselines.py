"""MPLite's rivals in a search."""

from collections.abc import Callable
from functools import partial

from ehr_models.data.visits.samples import Histories
from ehr_models.mplite.count_models import BASELINES, BoostedTrees
from ehr_models.mplite.settings import PAPER_EPOCHS
from ehr_models.protocol import Settings
from studies.engine.study import Baseline


def baselines(train: Histories, export: Callable[..., None]) -> dict[str, Baseline]:
    """Boosted trees need an ensemble for each code, which is too slow for diagnoses."""
    alone = {"without_mplite": Baseline(changes={"lab_input": "none"}, tuned=True)} if train.vocabulary.labs else {}
    return alone | {
        name: Baseline(build, epochs=1, seeded=build is BoostedTrees, export=partial(export, baseline=name))
        for name, build in BASELINES.items()
        if train.outcome or build is not BoostedTrees
    }


def departures(pretrain_epochs: int, settings: Settings, epochs: int) -> list[str]:
    """Of the default setting, which keeps the study's head and epochs."""
    has_labs = settings["lab_input"] != "none"
    found = {
        f"it trains for {epochs} epochs, not {PAPER_EPOCHS}": epochs != PAPER_EPOCHS,
        f"it pretrains for {pretrain_epochs} epochs, not {PAPER_EPOCHS}": has_labs and pretrain_epochs != PAPER_EPOCHS,
        f"it has the {settings['head']} head": settings["head"] != "plain",
        "it has no labs": not has_labs,
        "the epochs at which its rate falls are our choice": True,
    }
    return [text for text, holds in found.items() if holds]
