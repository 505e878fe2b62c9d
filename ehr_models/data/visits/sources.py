"""Tell from a folder's content what kind of records it holds, and read them as timelines."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ehr_models.data.files.mimic import SYNTHETIC_MARKER, find_download, holds_download
from ehr_models.data.visits import meds
from ehr_models.data.visits.mimic_timelines import read_timelines
from ehr_models.data.visits.plain_tables import holds_plain_tables, read_plain_tables
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.protocol import Progress, silent


@dataclass(frozen=True)
class Source:
    name: str
    shares: Sequence[float] = (8, 1, 1)  # of training, validation and test patients
    most_patients: int | None = None  # a larger cohort is sampled
    synthetic: bool = False
    own_splits: Path | None = None  # a MEDS dataset's
    notes: tuple[str, ...] = ()


def read_source(
    folder: Path, protocol: Protocol, cache: Path | None = None, cpus: int | None = None, progress: Progress = silent
) -> tuple[Timelines, Source]:
    """Everyone in a folder of plain tables, a MEDS dataset, or a MIMIC-III or MIMIC-IV download."""
    synthetic, own_splits = (folder / SYNTHETIC_MARKER).exists(), None
    if holds_plain_tables(folder):
        timelines = read_plain_tables(folder, protocol, cache, cpus, progress)
        name, no_labs = "plain tables", "The folder has no labs table."
    elif meds.shards_of(folder):
        timelines = meds.read_meds(folder, protocol, cache, cpus, progress)
        name, no_labs = "MEDS", "No lab is read, because the events have no column `flag` to say which are abnormal."
        own_splits = folder / meds.SPLITS_FILE if (folder / meds.SPLITS_FILE).exists() else None
    elif holds_download(folder):
        download = find_download(folder)
        shares, most = ((6000, 493, 1000), None) if download.version == 3 else ((8000, 1000, 1000), 10_000)
        source = Source("synthetic " * download.synthetic + download.name, shares, most, download.synthetic)
        return read_timelines(download, protocol, cache, cpus, progress), source
    else:
        raise InputError(
            f"{folder} {'holds no records that can be read' if folder.is_dir() else 'is not a folder'}. Give a folder "
            "with an unpacked MIMIC download, with visits.csv and diagnoses.csv, or with MEDS files under data/."
        )
    notes = [] if timelines.has_labs else [no_labs]
    if open_ended := timelines.counts["admissions_without_end"]:
        notes.append(f"{open_ended:,} of the visits have no discharge, and are taken to end with their first day.")
    if strays := timelines.counts["diagnosis_rows_without_admission"]:
        notes.append(f"{strays:,} of the diagnoses belong to no visit in the data, and are left out.")
    return timelines, Source(
        "synthetic " * synthetic + name, synthetic=synthetic, own_splits=own_splits, notes=tuple(notes)
    )
