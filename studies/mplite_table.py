"""Does MPLite help every backbone? The paper's Table III, with paired intervals and the baselines to beat."""

from __future__ import annotations

from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ehr_models.errors import InputError
from studies.engine.command import command
from studies.engine.options import MOST_RUNS, MOST_SEEDS, DataOptions, RunOptions, limited
from studies.mplite.data import CohortOptions, load_cohort
from studies.mplite_search import SPACE

if TYPE_CHECKING:
    from ehr_models.protocol import Progress
    from studies.engine.study import Study

ARMS, CONTROLS = ("none", "pretrained"), ("raw", "random")  # values of the setting lab_input
# Only what every arm has, so that equal trials are an equal chance. Sizes stay as published.
TUNED = {key: SPACE[key] for key in ("dropout", "lr", "final_lr", "lr_decay")}


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    """Train each backbone with and without MPLite, and tabulate the test scores. A larger table reuses a smaller."""

    data: tuple[Path, ...] = ()
    """One or more data sets, as downloaded. Without any: a reduced table on a small synthetic demo."""
    task: tuple[Literal["diagnosis", "heart_failure"], ...] = ("diagnosis", "heart_failure")
    """What to predict of the next admission."""
    backbone: tuple[str, ...] = ()
    """Default: all ten."""
    head: tuple[Literal["plain", "history"], ...] = ("plain",)
    """plain is the paper's; history starts from the patient's own past codes. Each gets its own table."""
    seeds: int | None = limited(None, 1, MOST_SEEDS)
    """Runs a cell. Default: 10, or 3 on the demo."""
    pretrain_epochs: int | None = limited(None, 1, MOST_RUNS)
    """Epochs of lab pretraining. Default: as --epochs, which is 100, or 12 on the demo."""
    tune: int | None = limited(None, 1, MOST_RUNS)
    """First tune every cell on validation, with so many trials each. Default: the paper's settings."""
    controls: bool = False
    """Add raw labs and a random frozen encoder, which tell pretraining from merely having labs."""

    @property
    def default_name(self) -> str:
        return "mplite-table" + ("" if self.data else "-demo")

    def check(self) -> None:
        super().check()
        if not (self.task and self.head):
            raise InputError("--task and --head each need a value. Give one, or leave the flag out.")
        if self.split_file and len(self.data) > 1:
            raise InputError("--split-file names the patients of one data set. Give one --data folder at a time.")


def run_table(options: Options) -> dict[str, Any]:
    """Run or resume the table, and return its summary."""
    # Imported here so that --help need not wait for PyTorch.
    from ehr_models.mplite.backbones import BACKBONES
    from studies.engine.evaluation.arms import evaluate, tune
    from studies.engine.session.identity import identity_of
    from studies.engine.session.session import opened
    from studies.mplite.table import report
    from studies.mplite.table.cells import BASELINES, Cell, Row, needs

    backbones, arms = options.backbone or tuple(BACKBONES), ARMS + CONTROLS * options.controls
    rows = [Row(*choice) for choice in dict.fromkeys(product(options.head, backbones, arms))]
    for row in rows:
        row.paper_settings()  # refuses an unknown backbone before the data is read
    epochs = options.epochs or (100 if options.data else 12)
    seeds = options.seeds or (10 if options.data else 3)
    # Each run is keyed by its data and settings, so the subset, the seeds and the tuning may change under one name.
    identity = identity_of("MPLite's table", options, epochs=epochs, pretrain_epochs=options.pretrain_epochs or epochs)
    with opened(options) as session:
        studies = read_studies(options, identity, session.display.progress)
        cells = [Cell.of(*place, study, row, TUNED) for place, study in studies.items() for row in rows]
        session.begin(identity, [study.data for study in studies.values()], needs(cells, seeds, options.tune or 0))
        sources = ", ".join(dict.fromkeys(source for source, _ in studies))
        session.display.say(f"MPLite's table on {sources}: {len(cells)} cells; seeds: {seeds}; epochs: {epochs}.")

        if options.tune:
            cells = tune(session, cells, options.tune, "--tune")
        session.note_test_look(f"{options.tune or 0} trials a cell")
        cells += [Cell.of(*place, study, row) for place, study in studies.items() for row in BASELINES]
        results = evaluate(session, "Cells", cells, seeds)
        session.release_workers()
        summary = report.write(session, results, identity | {"seeds": seeds, "tune": options.tune})
    report.show(session, summary)
    return summary


def read_studies(options: Options, identity: dict[str, Any], progress: Progress) -> dict[tuple[str, str], Study]:
    """What is studied, by the data set's name and the task."""
    from ehr_models.mplite.model import MPLite
    from studies.engine.space import Space
    from studies.engine.study import Study
    from studies.mplite.parts import lab_pretraining

    studies: dict[tuple[str, str], Study] = {}
    shared = {flag.name: getattr(options, flag.name) for flag in fields(DataOptions)}
    folders = dict.fromkeys(folder.resolve() for folder in options.data) or [None]
    for (place, folder), task in product(enumerate(folders, 1), dict.fromkeys(options.task)):
        data = load_cohort(CohortOptions(data=folder, task=task, **shared), progress)
        if not data.train.vocabulary.labs:
            raise InputError(f"{folder} has no labs, so there is no MPLite to compare. Add them, or use mplite-search.")
        source = f"{data.source} ({place})" if (data.source, task) in studies else data.source
        stage = lab_pretraining(data.pool, identity["pretrain_epochs"], options.seed)
        studies[source, task] = Study(
            model="MPLite", build=MPLite, data=data, space=Space({}, {}), epochs=identity["epochs"], stage=stage
        )
    return studies


def main(argv: list[str] | None = None) -> None:
    command(Options, run_table, argv)


if __name__ == "__main__":
    main()
