"""Find the tables of a MIMIC-III or MIMIC-IV download, and read who its patients are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ehr_models.data.files.scan import Scanner
from ehr_models.data.files.tables import TableFile, open_table, read_header
from ehr_models.data.files.values import Column
from ehr_models.errors import InputError
from ehr_models.storage import Arrays

FORMATS = (".csv", ".csv.gz", ".parquet", ".tsv")  # of a table that is there in several, the first is read
MODULES = ("hosp", "core", "icu")
SYNTHETIC_MARKER = "SYNTHETIC.txt"
SUBJECT = Column("subject_id", "integer")


@dataclass(frozen=True)
class Download:
    root: Path
    version: int  # 3 or 4

    @property
    def name(self) -> str:
        return "MIMIC-III" if self.version == 3 else "MIMIC-IV"

    @property
    def synthetic(self) -> bool:
        return (self.root / SYNTHETIC_MARKER).exists()

    def table(self, name: str, columns: Sequence[Column]) -> TableFile:
        """The table `name`, given in lower case, checked to have `columns`."""
        return open_table(_require(self.root, name), columns)

    def patients_table(self) -> TableFile:
        """What `read_patients` reads."""
        if self.version == 3:
            birth = [Column("dob", "birth", optional=True)]
        else:
            birth = [Column("anchor_age", "integer", optional=True), Column("anchor_year", "integer", optional=True)]
        return self.table("patients", [SUBJECT, Column("gender", "text", optional=True), *birth])


def holds_download(folder: Path) -> bool:
    return any(map(_is_root, [folder, *_children(folder)]))


def find_download(folder: Path) -> Download:
    """The download in `folder` or, as an unpacked archive leaves it, one folder down."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder that holds the MIMIC download, unpacked.")
    roots = [folder] if _is_root(folder) else [child for child in _children(folder) if _is_root(child)]
    if len(roots) > 1:
        names = ", ".join(root.name for root in roots)
        raise InputError(f"{folder} holds several MIMIC downloads ({names}). Give the folder of one.")
    root = roots[0] if roots else folder
    header = read_header(_require(root, "patients"), ["subject_id", "gender"])
    return Download(root, 4 if any(name.startswith("anchor") for name in header.names) else 3)


def read_patients(scanner: Scanner, download: Download, table: TableFile) -> Arrays:
    """Each patient's "subject_id", ascending, with "sex" as text and "born" as datetime64[s], NaT where unknown.

    MIMIC-IV has no birth dates. New Year's Day of the birth year gives the ages that its documentation defines.
    """
    born = "dob" if download.version == 3 else "try(make_timestamp(anchor_year - anchor_age, 1, 1, 0, 0, 0))"
    rows = scanner.read(
        table,
        f"""SELECT DISTINCT subject_id, {born} AS born,
                   CASE upper(gender[1]) WHEN 'F' THEN 0 WHEN 'M' THEN 1 ELSE 2 END AS sex
            FROM source ORDER BY subject_id""",
    )
    require_unique(rows["subject_id"], table, "subject_id")
    return {
        "subject_id": rows["subject_id"],
        "sex": np.array(["female", "male", "unknown"])[rows["sex"]],
        "born": np.ma.filled(rows["born"], np.datetime64("NaT")).astype("M8[s]"),
    }


def require_unique(keys: np.ndarray, table: TableFile, column: str) -> None:
    if repeats := np.count_nonzero(np.diff(np.sort(keys)) == 0):
        raise InputError(
            f"{table.path} repeats a {column} with other values in {repeats:,} of its rows. Keep one row for each."
        )


def places_of_patients(subjects: np.ndarray, patients: Arrays, table: TableFile) -> np.ndarray:
    """Where each of `table`'s `subjects` is in what `read_patients` gave."""
    if strangers := np.count_nonzero(~np.isin(subjects, patients["subject_id"])):
        raise InputError(
            f"{table.path} has a subject_id that the patients table lacks in {strangers:,} of its rows. "
            "Take both files from the same release, or cut both to the same patients."
        )
    return np.searchsorted(patients["subject_id"], subjects)


def files_in(folder: Path) -> dict[str, Path]:
    """By their names in lower case."""
    return {path.name.lower(): path for path in _children(folder) if path.is_file()}


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (NotADirectoryError, FileNotFoundError, PermissionError):
        return []


def _find(root: Path, name: str) -> Path | None:
    folders = [root, *(child for child in _children(root) if child.name.lower() in MODULES)]
    files = {known: path for folder in reversed(folders) for known, path in files_in(folder).items()}
    return next((files[name + ending] for ending in FORMATS if name + ending in files), None)


def _is_root(folder: Path) -> bool:
    return any(_find(folder, name) for name in ("patients", "admissions"))


def _require(root: Path, name: str) -> Path:
    if path := _find(root, name):
        return path
    raise InputError(
        f"{root} has no readable {name} table. Put {name}.csv, .csv.gz or .parquet (in any letter case) there or in "
        "its hosp, core or icu folder, or give the folder that holds the MIMIC download."
    )
