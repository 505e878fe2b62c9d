"""Which learning rate, template, wording and expert balance suit IPDM on this data, and does it beat simpler models?"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ehr_models.ipdm.settings import DEFAULTS, IDLE, PAPER_RATES, check_settings
from ehr_models.ipdm.templates import templates
from studies.engine.command import launch
from studies.engine.space import Range, Space
from studies.engine.storage.folder import Folder
from studies.ipdm.data import DEMO_PLM, RecordOptions, as_begun, load_records

if TYPE_CHECKING:
    from ehr_models.protocol import Progress
    from studies.engine.study import Study

SPACE = {
    "lr": PAPER_RATES,
    "template": ["all"],
    "wording": ["digits", "levels", "both", "embedded"],
    "hard_cap": Range(0.5, 1.0),
    "soft_weight": Range(1e-3, 1.0, log=True),
    "schedule": "linear",
}


@dataclass(frozen=True, kw_only=True)
class Options(RecordOptions):
    """Search IPDM's settings on ADNI, MIMIC's vital signs or your own table, then score the winner on test."""

    plm: str | None = None
    """A hub name or a folder. Default: google/electra-base-discriminator, or a tiny BERT in the demo."""

    @property
    def default_name(self) -> str:
        return f"ipdm-{self.chosen_task}" + "-demo" * (self.data is None)


def study(options: Options, progress: Progress) -> Study:
    # Imported here so that --help need not wait for PyTorch.
    from ehr_models.data.table import digests_by_split
    from ehr_models.ipdm.language_model import NO_PROMPT
    from ehr_models.ipdm.model import IPDM
    from ehr_models.ipdm.probes import prompt_and_numbers
    from studies.cohort_table.profiles import AS_PROMPTS, records_profile
    from studies.engine.study import Study
    from studies.ipdm.baselines import baselines, departures
    from studies.ipdm.costs import estimate_costs
    from studies.ipdm.export import export_ipdm
    from studies.ipdm.rounds import likeliest_first, rounds
    from studies.ipdm.views import VIEWS

    task, folder = options.chosen_task, Folder(options.folder)
    defaults = DEFAULTS | {"template": templates(task)[0]} | ({} if options.data else {"plm": DEMO_PLM})
    plm = str(Path(options.plm).resolve()) if options.plm and Path(options.plm).is_dir() else options.plm
    # A study goes on with the wordings that it began with, whatever a later release adds.
    usual = SPACE | {"wording": folder.stored_space().get("wording", SPACE["wording"])}
    space = Space.read(options.space, defaults, usual, plm=plm).expanding("template", "all", templates(task))
    space.check(check_settings)
    # Stored runs that were not corrected for undersampling must not be mixed with corrected ones.
    data = load_records(as_begun(options, folder), progress, corrected=not folder.predates_rules)
    space = space.acting(() if folder.predates_rules else (*IDLE, NO_PROMPT))
    trials, epochs, final_seeds = (30, 10, 5) if options.data else (8, 4, 2)
    costs = estimate_costs(space, data, options, options.epochs or epochs)
    return Study(
        model="IPDM",
        build=IPDM,
        data=data,
        space=space,
        trials=trials,
        epochs=epochs,
        final_seeds=final_seeds,
        rounds=() if options.space or folder.predates_rules else rounds(task, costs.size),
        first=likeliest_first(space, costs.size) if options.sampler == "grid" and options.prune else (),
        parts=prompt_and_numbers,
        notes=[*space.notes, *costs.notes],
        forecast=costs.forecast,
        weight_bytes=costs.weight_bytes,
        trial_bytes=costs.trial_bytes,
        export_bytes=costs.export_bytes,
        baselines=baselines(data, options),
        defaults_from="paper",
        departures=departures,
        views=VIEWS,
        export=partial(export_ipdm, data, options),
        facts={"task": task},
        profile=records_profile(data, task, options, AS_PROMPTS),
        row_digests=digests_by_split(data) if task == "table" else {},
    )


def main(argv: list[str] | None = None) -> None:
    launch(Options, study, argv)


if __name__ == "__main__":
    main()
