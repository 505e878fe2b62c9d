"""Does MPLite help every backbone? The paper's Table III, with paired intervals and the baselines to beat."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ehr_models.errors import InputError
from studies.engine.command import command
from studies.engine.options import RunOptions

if TYPE_CHECKING:
    from ehr_models.protocol import Progress
    from studies.engine.study import Study

ARMS, CONTROLS = ("none", "pretrained"), ("raw", "random")  # values of the setting lab_input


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
    seeds: int | None = None
    """Runs a cell. Default: 10, or 3 on the demo."""
    pretrain_epochs: int | None = None
    """Epochs of lab pretraining. Default: as --epochs, which is 100, or 12 on the demo."""
    tune: int | None = None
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
    from studies.engine.session import opened
    from studies.table_parts import cells, report

    backbones, arms = options.backbone or tuple(BACKBONES), ARMS + CONTROLS * options.controls
    models = [cells.Model(*choice) for choice in dict.fromkeys(product(options.head, backbones, arms))]
    settings = {model: model.paper_settings() for model in models}
    epochs = options.epochs or (100 if options.data else 12)
    seeds = options.seeds or (10 if options.data else 3)
    # Each run is keyed by its data and settings, so the subset, the seeds and the tuning may change under one name.
    identity = {
        "model": "MPLite's table",
        "protocol": options.protocol,
        "split_seed": options.split_seed,
        "seed": options.seed,
        "epochs": epochs,
        "pretrain_epochs": options.pretrain_epochs or epochs,
    }
    with opened(options) as session:
        studies = read_studies(options, identity, session.display.progress)
        synthetic = any(study.data.synthetic for study in studies.values())
        sources = ", ".join(dict.fromkeys(source for source, _ in studies))
        table = [
            cells.Cell(source, task, study, model, settings[model])
            for (source, task), study in studies.items()
            for model in models
        ]
        needs = cells.needs(table, seeds, options.tune or 0)
        session.begin(identity, {"data": sources, "synthetic": str(synthetic).lower()}, needs)
        session.display.say(f"MPLite's table on {sources}: {len(table)} cells; seeds: {seeds}; epochs: {epochs}.")

        if options.tune:
            table = cells.tuned(session, table, options.tune)
        session.note_test_look(f"{options.tune or 0} trials a cell")
        table += [cell for (source, task), study in studies.items() for cell in cells.baselines(source, task, study)]
        results = cells.score_on_test(session, table, seeds)

        facts = identity | {"seeds": seeds, "tune": options.tune, "synthetic": synthetic}
        summary = report.write(session, results, facts)
    report.show(session, summary)
    return summary


def read_studies(options: Options, identity: dict[str, Any], progress: Progress) -> dict[tuple[str, str], Study]:
    """What is studied, by the data set's name and the task."""
    from ehr_models.data.next_visit import load_next_visit
    from ehr_models.data.synthetic import demo_folder
    from ehr_models.mplite.model import MPLite
    from studies.engine.space import Space
    from studies.engine.study import Study
    from studies.mplite_parts import lab_pretraining

    studies: dict[tuple[str, str], Study] = {}
    folders = dict.fromkeys(folder.resolve() for folder in options.data or [demo_folder(options.cache)])
    for (place, folder), task in product(enumerate(folders, 1), dict.fromkeys(options.task)):
        data = load_next_visit(
            folder,
            task=task,
            protocol=options.protocol,
            split_seed=options.split_seed,
            split_file=options.split_file,
            cache=options.cache,
            cpus=options.cpus,
            progress=progress,
        )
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
