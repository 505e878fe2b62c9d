"""The data of IPDM's studies: its flags, and the reader that each task takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ehr_models.errors import InputError
from studies.engine.options import SearchOptions
from studies.engine.storage.folder import Folder

if TYPE_CHECKING:
    from ehr_models.data.tabular.records import Records
    from ehr_models.protocol import Dataset, Progress

DEMO_PLM = "google/bert_uncased_L-2_H-128_A-2"
Task = Literal["ad_diagnosis", "ad_progression", "icu_death", "table"]
OWN_FLAGS = {
    "ad_diagnosis": ("features", "keep", "decimal", "date"),
    "ad_progression": ("features", "decimal", "date"),
    "icu_death": ("stride_hours",),
    "table": ("label", "subject", "positive", "leave_out", "keep", "missing", "decimal", "descriptions", "date"),
}


@dataclass(frozen=True, kw_only=True)
class ReadingFlags:
    label: str | None = None
    """table: the column to predict."""
    subject: str | None = None
    """table: the column that says whose row it is. Patients are then never split across sets."""
    positive: str | None = None
    """table: the class that sensitivity and AUPRC are about. Default: the rarer."""
    leave_out: tuple[str, ...] | None = None
    """table: columns that are not features, such as those that give the label away."""
    keep: tuple[str, ...] | None = None
    """table: columns to take as they stand, though they seem to leak or identify. ad_diagnosis: defining scores."""
    missing: tuple[str, ...] | None = None
    """table: marks for a missing value, such as -99 in every column, or creatinine=-99 in one."""
    decimal: Literal[".", ","] | None = None
    """table, ADNI: the decimal mark, where the file does not settle it."""
    descriptions: Path | None = None
    """table: a CSV file with columns column and description, for the prompts."""
    features: str | None = None
    """ADNI: all (default), sel, easy, bio, or your own TOML file."""
    stride_hours: float | None = None
    """icu_death: hours between windows (default 1)."""


@dataclass(frozen=True, kw_only=True)
class RecordFlags(ReadingFlags):
    task: Task | None = None
    """What to predict. Default: table with --label, else ad_diagnosis."""
    date: str | None = None
    """table, ADNI: the column of dates for --split-by time. Default for ADNI: EXAMDATE."""

    @property
    def chosen_task(self) -> Task:
        return self.task or ("table" if self.label else "ad_diagnosis")


@dataclass(frozen=True, kw_only=True)
class RecordOptions(RecordFlags, SearchOptions):
    pass


def as_begun(options: RecordOptions, folder: Folder) -> RecordOptions:
    """A study from before the scores that define ADNI's diagnosis were left out goes on with them."""
    if options.chosen_task != "ad_diagnosis" or not folder.predates_rules:
        return options
    from ehr_models.data.adni import DIAGNOSTIC_CRITERIA

    return replace(options, keep=DIAGNOSTIC_CRITERIA)


def load_records(options: RecordOptions, progress: Progress, *, corrected: bool = True) -> Dataset[Records]:
    task = options.chosen_task
    flags: dict[str, Any] = {flag: getattr(options, flag) for flags in OWN_FLAGS.values() for flag in flags}
    flags = {flag: value for flag, value in flags.items() if value is not None}
    if stray := flags.keys() - set(OWN_FLAGS[task]):
        raise InputError(f"--{min(stray).replace('_', '-')} has no meaning for --task {task}; leave it out.")
    flags |= {"split_seed": options.split_seed, "split_file": options.split_file, "design": options.design}

    if task == "table":
        from ehr_models.data.table import load_table

        if not (options.data and options.label):
            raise InputError("--task table needs --data FILE and --label COLUMN.")
        if options.protocol == "paper":
            raise InputError("The paper has no protocol for your own table; leave out --protocol.")
        return load_table(options.data, **flags)
    if task == "icu_death":
        from ehr_models.data.icu import load_icu
        from ehr_models.data.icu_synthetic import demo_folder

        folder = options.data or demo_folder(options.cache)
        flags["corrected"] = corrected
        return load_icu(
            folder, protocol=options.protocol, cache=options.cache, cpus=options.cpus, progress=progress, **flags
        )

    from ehr_models.data.adni import load_adni
    from ehr_models.data.adni_synthetic import demo_file

    if not options.data:
        flags.setdefault("features", "easy")  # short prompts keep the demo quick
    return load_adni(options.data or demo_file(options.cache), task=task, protocol=options.protocol, **flags)
