"""Tell from a folder's content what kind of records it holds, and read them as timelines."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ehr_models.data.codes.naming import Coding
from ehr_models.data.files.cache import read_once
from ehr_models.data.files.mimic import SYNTHETIC_MARKER, find_download, holds_download
from ehr_models.data.files.scan import Scanner, connect
from ehr_models.data.visits.meds import Meds, shards_of
from ehr_models.data.visits.mimic_timelines import Mimic, year_shifts
from ehr_models.data.visits.plain_tables import PlainTables, holds_plain_tables
from ehr_models.data.visits.samples import Vocabulary
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.protocol import Progress, silent
from ehr_models.storage import Arrays

# What became of rows that were not as they should be, by their counts.
FATES = {
    "void_visits": "visits have a status such as cancelled, and are left out",
    "admissions_without_identifier": "visits have no patient or no number, and are left out",
    "admissions_without_start": "visits have no date, or a placeholder such as 1900-01-01, and are left out",
    "repeated_admission_rows": "rows of visits repeat another, and are read once",
    "twin_admissions": "visits begin with another of the same patient, and are joined to it",
    "admissions_ending_before_start": "visits end before they begin, so their discharge is taken as missing",
    "admissions_without_end": "visits have no discharge, and are taken to end with their first day",
    "admissions_without_diagnosis": "visits have no diagnosis, and are skipped",
    "admissions_overlapping_the_last": "visits had not ended when the patient's last began, and are skipped",
    "void_diagnoses": "diagnoses have a status such as refuted, and are left out",
    "diagnosis_rows_without_admission": "diagnoses belong to no visit in the data, and are left out",
    "mapped_icd10_rows": "diagnoses in ICD-10 are mapped to ICD-9",
    "unmapped_icd10_rows": "diagnoses in ICD-10 have no equivalent in ICD-9, and keep their own codes",
    "mapped_icd9_rows": "diagnoses in ICD-9 are mapped to ICD-10",
    "unmapped_icd9_rows": "diagnoses in ICD-9 have no equivalent in ICD-10, and keep their own codes",
    "void_labs": "lab results have a status such as cancelled, and are left out",
    "lab_rows_without_item": "lab results name no test, and are left out",
    "lab_rows_without_time": "lab results have no time, or a placeholder, and are left out",
}


@dataclass(frozen=True)
class Source:
    name: str
    shares: Sequence[float] = (8, 1, 1)  # of training, validation and test patients
    most_patients: int | None = None  # a larger cohort is sampled
    synthetic: bool = False
    own_splits: Callable[[np.ndarray], np.ndarray] | None = None  # a MEDS dataset's, for these patients
    year_shifts: Callable[[], np.ndarray] | None = None  # of each patient, where dates are not the true ones
    notes: tuple[str, ...] = ()


def read_source(
    path: Path,
    protocol: Protocol,
    cache: Path | None = None,
    cpus: int | None = None,
    progress: Progress = silent,
    vocabulary: Vocabulary | None = None,
) -> tuple[Timelines, Source]:
    """Everyone in plain tables, a MEDS dataset or a MIMIC download. For a trained model, give its `vocabulary`."""
    coding = Coding(system=vocabulary.system, known=vocabulary.codes) if vocabulary else Coding()

    def timelines_of(
        files: Iterable[Path], read: Callable[[Scanner, Protocol, Coding], Timelines], time_zone: str | None = None
    ) -> Timelines:
        def arrays() -> Arrays:
            with connect(cache, cpus, progress, time_zone or "UTC") as scanner:
                return read(scanner, protocol, coding).to_arrays()

        key = {"protocol": protocol, "coding": vars(coding)}
        return Timelines.from_arrays(read_once(cache, "timelines", files, key, arrays))

    folder = path
    if holds_plain_tables(path):
        plain = PlainTables(path)
        folder, files = plain.description.folder, [table.file.path for table in plain.tables.values()]
        timelines = timelines_of(files + [path] * path.is_file(), plain.read, plain.description.time_zone)
        notes = [table.note() for table in plain.tables.values()]
        source = Source("plain tables", notes=(*["There is no labs table."] * (not timelines.has_labs), *notes))
    elif shards_of(path):
        meds = Meds(path)
        timelines = timelines_of([table.path for table in meds.tables], meds.read)
        source = Source("MEDS", own_splits=meds.own_splits(), notes=tuple(meds.notes))
    elif holds_download(path):
        download = find_download(path)
        folder, mimic = download.root, Mimic(download)
        timelines = timelines_of([table.path for table in mimic.tables.values()], mimic.read)
        shares, most = ((6000, 493, 1000), None) if download.version == 3 else ((8000, 1000, 1000), 10_000)
        source = Source(download.name, shares, most, year_shifts=partial(year_shifts, download, cache))
    else:
        raise InputError(
            f"{path} {'holds no records that can be read' if path.is_dir() else 'is not a folder'}. Give a folder with "
            "an unpacked MIMIC download, with visits.csv and diagnoses.csv, or with MEDS files under data/; or give a "
            "description of your tables, in TOML."
        )
    synthetic = (folder / SYNTHETIC_MARKER).exists()
    fates = [f"{count:,} of the {fate}." for name, fate in FATES.items() if (count := timelines.counts.get(name))]
    name = "synthetic " * synthetic + source.name
    return timelines, replace(source, name=name, synthetic=synthetic, notes=(*source.notes, *fates))
