"""Which hidden sizes, dropout and learning-rate decay suit MPLite on this data, and do labs help?"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from studies.engine.command import launch
from studies.engine.options import MOST_RUNS, limited
from studies.engine.space import Range, Space
from studies.engine.storage.folder import Folder
from studies.mplite.data import CohortOptions, load_cohort

if TYPE_CHECKING:
    from ehr_models.mplite.backbones import Backbone
    from ehr_models.protocol import Progress
    from studies.engine.study import Study

SPACE = {
    "hidden_size": [100, 200, 400],
    "backbone_size": [64, 128, 200, 256, 300],  # every backbone's published size is here
    "dropout": Range(0.0, 0.6),
    "lr": Range(3e-4, 3e-2, log=True),
    "final_lr": Range(1e-6, 3e-4, log=True),
    "lr_decay": ["step", "exponential", "cosine", "linear"],
}


@dataclass(frozen=True, kw_only=True)
class Options(CohortOptions):
    """Search MPLite's settings on MIMIC, MEDS or plain tables, then score the winner and the baselines on test."""

    backbone: tuple[str, ...] | None = None
    """The model of the visit history (default gru), or several to search among."""
    head: Literal["plain", "history"] | None = None
    """plain (default): the paper's. history: start from the patient's own past codes, and learn what the rest adds."""
    pretrain_epochs: int | None = limited(None, 1, MOST_RUNS)
    """Epochs of lab pretraining. Default: 100, as in the paper."""

    @property
    def default_name(self) -> str:
        return f"mplite-{self.chosen_task}" + "-history" * (self.head == "history") + "-demo" * (self.data is None)


def study(
    options: Options,
    progress: Progress,
    backbones: Mapping[str, type[Backbone]] = {},
    searched: Mapping[str, Any] = {},
) -> Study:
    """Your own `backbones` are searched unless --backbone says otherwise, and `searched` adds to SPACE."""
    # Imported here so that --help need not wait for PyTorch.
    from ehr_models.mplite.backbones import BACKBONES
    from ehr_models.mplite.model import MPLite
    from ehr_models.mplite.settings import IDLE, check_settings, paper_settings
    from studies.cohort_table.profiles import visits_profile
    from studies.engine.study import Study
    from studies.mplite.baselines import baselines, departures
    from studies.mplite.costs import footprint, largest_settings
    from studies.mplite.export import export_mplite
    from studies.mplite.parts import NO_LABS, code_facts, lab_pretraining, without_labs
    from studies.mplite.views import VIEWS

    known = {**BACKBONES, **backbones}
    chosen = options.backbone or tuple(backbones) or None
    space = Space.read(options.space, paper_settings(known), {**SPACE, **searched}, backbone=chosen, head=options.head)
    space.check(partial(check_settings, backbones=known))
    data = load_cohort(options, progress)
    has_labs = bool(data.train.vocabulary.labs)
    trials, epochs, final_seeds = (30, 100, 5) if options.data else (12, 15, 3)
    pretrain_epochs = options.pretrain_epochs or epochs
    space, build = space if has_labs else without_labs(space, options.space), partial(MPLite, backbones=known)
    space = space.acting(() if Folder(options.folder).predates_rules else IDLE)
    weight_bytes, trial_bytes = footprint(build, data.train, largest_settings(space))
    export = partial(export_mplite, data, options.protocol, own=backbones)
    return Study(
        model="MPLite",
        build=build,
        data=data,
        space=space,
        weight_bytes=weight_bytes,
        trial_bytes=trial_bytes,
        trials=trials,
        epochs=epochs,
        final_seeds=final_seeds,
        stage=lab_pretraining(data.pool, pretrain_epochs, options.seed),
        baselines=baselines(data.train, export),
        defaults_from="paper",
        departures=partial(departures, pretrain_epochs),
        views=VIEWS,
        export=export,
        facts={
            "task": options.chosen_task,
            **({"pretrain_epochs": pretrain_epochs} if has_labs else {}),
            **code_facts(backbones),
        },
        profile=visits_profile(data, options.protocol),
        notes=[*space.notes, *[NO_LABS] * (not has_labs)],
    )


def main(argv: list[str] | None = None, **own: Any) -> None:
    launch(Options, partial(study, **own), argv)


if __name__ == "__main__":
    main()
