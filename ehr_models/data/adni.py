"""The `ad_diagnosis` and `ad_progression` tasks, from ADNIMERGE.csv."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from ehr_models.data.designs import time_note
from ehr_models.data.files.headers import column_key
from ehr_models.data.splits import TEST, TRAIN
from ehr_models.data.tabular.columns import Marks, TextTable
from ehr_models.data.tabular.dates import dates_in
from ehr_models.data.tabular.reading import read_table
from ehr_models.data.tabular.records import Records
from ehr_models.data.tabular.samples import SYNTHETIC_COLUMN, Samples, groups_of
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import ONE_SPLIT, Dataset, Design

FEATURE_SETS = Path(__file__).with_name("adni_features.toml")
NORMAL, IMPAIRED, DEMENTIA = range(3)
STATES = {"cn": NORMAL, "nl": NORMAL, "mci": IMPAIRED, "dementia": DEMENTIA, "dem": DEMENTIA, "ad": DEMENTIA}
FOLLOW_UP_MONTHS = 48

CATEGORIES = ("ptgender", "ptethcat", "ptraccat", "ptmarry", "fldstreng", "fsversion", "site", "colprot", "origprot")
MISSING_CODES = (-1, -4)
SIGNED = ("ravlt_learning", "ravlt_forgetting", "ravlt_perc_forgetting", "mpacc")  # here those codes are true values
NEVER_FEATURES = ("dx", "dx_bl", "rid", "ptid", "examdate", "examdate_bl", "imageuid", "imageuid_bl", "update_stamp")
DIAGNOSTIC_CRITERIA = ("cdrsb", "mmse", "ldeltotal", "mpaccdigit", "mpacctrailsb")

PAPER_TEST_SHARE = {"ad_diagnosis": 2000 / 10993, "ad_progression": 80 / 619}
PAPER_DROPS_RACE = "hawaiian/other pi"


def load_adni(
    path: Path,
    *,
    task: Literal["ad_diagnosis", "ad_progression"],
    features: str = "all",
    keep: Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    protocol: Literal["sound", "paper"] = "sound",
    split_seed: int = 0,
    split_file: Path | None = None,
    design: Design = ONE_SPLIT,
    date: str = "EXAMDATE",
) -> Dataset[Records]:
    """`path` is the file or its folder. `features` names a packaged set, or is the path of a TOML file of sets."""
    paper, by_row = protocol == "paper", protocol == "paper" and task == "ad_diagnosis"
    if by_row and split_file:
        raise InputError("A split file assigns patients, and the paper's ad_diagnosis splits rows. Use one of the two.")
    table = read_table(find_adni(path), having="RID").marked(Marks(decimal=decimal))
    visits = _visits(table)
    descriptions, notes = _feature_set(features, table, _withheld(keep) if task == "ad_diagnosis" and not paper else ())
    counts = {"patients": visits.rid.nunique(), "visits": len(visits)}

    visits = visits.drop_duplicates(["rid", "code"])
    counts["visits_without_repeats"] = len(visits)
    if paper and table.has("PTRACCAT"):
        visits = visits[table.text("PTRACCAT").str.lower().ne(PAPER_DROPS_RACE).fillna(True)[visits.index]]
        counts["visits_in_paper_races"] = len(visits)
        notes.append("As in the paper, Hawaiian and other Pacific Islander participants are left out.")
    visits = visits.dropna(subset="state")
    counts |= {"patients_with_diagnosis": visits.rid.nunique(), "visits_with_diagnosis": len(visits)}

    classes: tuple[str, ...]
    if task == "ad_diagnosis":
        classes, labels = ("normal", "impaired", "dementia"), visits.state
        if criteria := [name for name in descriptions if column_key(name).removesuffix("_bl") in DIAGNOSTIC_CRITERIA]:
            notes.append(
                f"These features share tests with ADNI's criteria for the diagnosis, and so flatter every score: "
                f"{', '.join(criteria)}."
            )
    else:
        baselines = _impaired_at_baseline(visits)
        classes, labels = ("keep", "worse"), baselines.rid.map(_worsened(visits, paper)).dropna()
        counts |= {"patients_impaired_at_baseline": len(baselines), "patients_with_outcome": len(labels)}
        notes += ["The positive class is 'worse'.", _PAPER_RULE if paper else _SOUND_RULE]
    if absent := [name for place, name in enumerate(classes) if not labels.eq(place).any()]:
        raise InputError(
            f"{table.file} has no sample of {absent[0]!r} for {task}. Use the whole file, with all visits."
        )

    table = table.rows(labels.index)
    if lacking := [name for name in descriptions if not table.has(name)]:
        notes.append(f"The file lacks these columns of the feature set: {', '.join(lacking)}.")
    if design.by_time and not table.has(date):
        raise InputError(f"{table.file} has no column {date!r} to split by. Name the visits' dates with --date.")
    samples = Samples(
        columns=pd.DataFrame(
            {name: adni_column(table, name) for name in descriptions if table.has(name)}, labels.index
        ),
        descriptions=descriptions,
        patients=visits.rid[labels.index].to_numpy(np.int64),
        targets=ClassTargets(labels.to_numpy(np.int64), classes),
        groups=adni_groups(table),
        design=design,
        dates=dates_in(table, date) if design.by_time else None,
    )
    units = np.arange(len(labels)) if by_row else samples.patients
    splits = samples.split(units, split_seed, split_file, PAPER_TEST_SHARE[task] if paper else None)
    if samples.dates is not None:
        notes.append(time_note(samples.dates, splits, "their first visit") + _LATE_OUTCOME * (task == "ad_progression"))
    if by_row:
        train, test = samples.patients[splits == TRAIN], samples.patients[splits == TEST]
        notes.append(
            f"The paper's protocol splits visits, not people: {len(np.intersect1d(train, test))} of "
            f"{len(np.unique(test))} test subjects are also in training, so scores are too high for new patients."
        )
    synthetic = table.has(SYNTHETIC_COLUMN)
    return samples.dataset(splits, source="ADNI", synthetic=synthetic, counts=counts, notes=notes)


_LATE_OUTCOME = (
    " Outcomes take years of follow-up, so some training patients' became known only in the test period, and the "
    "latest patients, who were followed least, are more often 'worse'."
)
_SOUND_RULE = (
    f"'Worse' is dementia at any later visit; 'keep' is none, with a diagnosis at month {FOLLOW_UP_MONTHS} or later. "
    "Only 'keep' needs long follow-up, so the share of 'worse' is above a population's."
)
_PAPER_RULE = (
    f"The paper's protocol takes only people followed for more than {FOLLOW_UP_MONTHS} months who end as impaired or "
    "with dementia. It misses those who worsen early and leave, and those who recover."
)


def labelled_visits(table: TextTable, task: str, *, paper: bool) -> pd.Series:
    """The rows that a model of `task` can score, each with its label, or NaN where the file does not settle it."""
    visits = _visits(table).drop_duplicates(["rid", "code"])
    if task == "ad_diagnosis":
        return visits.state
    return _impaired_at_baseline(visits).rid.map(_worsened(visits.dropna(subset="state"), paper))


def _impaired_at_baseline(visits: pd.DataFrame) -> pd.DataFrame:
    return visits[(visits.month == 0) & (visits.state == IMPAIRED)].drop_duplicates("rid")


def _worsened(visits: pd.DataFrame, paper: bool) -> pd.Series:
    """By subject: 1 for worse, 0 for keep, and nothing for those whom the rule leaves out."""
    later = visits[visits.month > 0].sort_values("month", kind="stable").groupby("rid")
    last = later.last()
    if paper:
        return last.state[last.month > FOLLOW_UP_MONTHS].map({IMPAIRED: 0, DEMENTIA: 1})
    worse = later.state.max() == DEMENTIA
    return worse[worse | (last.month >= FOLLOW_UP_MONTHS)].astype(int)


def find_adni(path: Path) -> Path:
    if not path.is_dir():
        return path
    named = sorted(file for file in path.iterdir() if file.name.lower().startswith("adnimerge"))
    found = [file for file in named if file.suffix.lower() == ".csv" and "dict" not in file.name.lower()]
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or "no ADNIMERGE*.csv"
        raise InputError(f"{path} holds {names}. Name the one file to read.")
    return found[0]


def _visits(table: TextTable) -> pd.DataFrame:
    """Each row's subject, visit code, month and state, in an order that does not depend on the file's."""
    if absent := [name for name in ("RID", "VISCODE", "DX") if not table.has(name)]:
        raise InputError(f"{table.file} has no {absent[0]} column. Give ADNIMERGE.csv, or use the task `table`.")
    rid, code, dx = table.numbers("RID"), table.text("VISCODE").str.lower(), table.text("DX")
    if (unkeyed := rid.isna() | code.isna()).any():
        raise InputError(f"{table.at(unkeyed.idxmax())}: RID or VISCODE is empty. Fill it in or remove the row.")
    state = dx.str.lower().str.replace(r".* to ", "", regex=True).map(STATES).astype(float)
    if (unknown := state.isna() & dx.notna() & ~dx.isin(map(str, MISSING_CODES))).any():
        raise InputError(
            f"{table.at(unknown.idxmax())}: DX is {dx[unknown].iloc[0]!r}. "
            "Write CN, NL, MCI, Dementia or a change such as 'MCI to Dementia', or empty the cell."
        )
    scheduled = code.replace("bl", "m0").str.extract(r"^([my])(\d+)$")
    month = scheduled[1].astype(float) * scheduled[0].map({"m": 1, "y": 12}).astype(float)
    return pd.DataFrame({"rid": rid, "month": month, "code": code, "state": state}).sort_values(
        ["rid", "month", "code"]
    )


def adni_column(table: TextTable, name: str) -> pd.Series:
    if column_key(name).removesuffix("_bl") in CATEGORIES:
        return table.categories(name).pipe(lambda text: text.mask(text.str.lower().isin(("unknown", "-1", "-4"))))
    numbers = table.numbers(name, censored=True)
    return numbers if column_key(name).startswith(SIGNED) else numbers.mask(numbers.isin(MISSING_CODES))


def adni_groups(table: TextTable) -> dict[str, np.ndarray]:
    return groups_of(sex=table.categories("PTGENDER") if table.has("PTGENDER") else None, age=_age_at_visit(table))


def _age_at_visit(table: TextTable) -> pd.Series | None:
    if not table.has("AGE"):
        return None
    return adni_column(table, "AGE") + (table.numbers("Years_bl").fillna(0) if table.has("Years_bl") else 0)


def _withheld(keep: Sequence[str]) -> list[str]:
    if stray := [name for name in keep if column_key(name) not in DIAGNOSTIC_CRITERIA]:
        raise InputError(
            f"For ADNI, --keep takes the scores that define the diagnosis: {', '.join(DIAGNOSTIC_CRITERIA)}. "
            f"For {stray[0]!r}, give --features a set of your own."
        )
    return [key for key in DIAGNOSTIC_CRITERIA if key not in map(column_key, keep)]


def _feature_set(features: str, table: TextTable, withheld: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The set's columns with their descriptions, and what to say of the choice. A packaged set loses `withheld`."""
    packaged = chosen = tomllib.loads(FEATURE_SETS.read_text("utf-8"))
    name, notes = features.lower(), []
    if name not in packaged["sets"]:
        chosen = _read_own_sets(Path(features), list(packaged["sets"]))
        name = next(iter(chosen["sets"]))
        notes.append(f"The features are {name!r}, the first set in {Path(features).name}.")
    elif defining := [column for column in chosen["sets"][name] if column_key(column) in withheld]:
        chosen["sets"][name] = [column for column in chosen["sets"][name] if column not in defining]
        notes.append(
            f"These scores define the diagnosis, and are left out unless --keep names them: {', '.join(defining)}."
        )
    if leaking := [column for column in chosen["sets"][name] if column_key(column) in NEVER_FEATURES]:
        raise InputError(f"{leaking[0]} gives away the label or the subject. Take it out of {features}.")
    standard = set(map(column_key, packaged["descriptions"]))
    for column in chosen["sets"][name]:
        if column_key(column) not in standard:  # older releases lack some of those; any other is a slip
            table.find(column)
    known = {column_key(k): text for k, text in (packaged["descriptions"] | chosen.get("descriptions", {})).items()}
    return {column: known.get(column_key(column), column) for column in chosen["sets"][name]}, notes


def _read_own_sets(path: Path, packaged: list[str]) -> dict:
    try:
        own = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"No feature set {str(path)!r}. Give {', '.join(packaged)} or a TOML file's path.") from error
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}. Start from a copy of {FEATURE_SETS}.") from error
    match {"descriptions": {}} | own:
        case {"sets": dict(sets), "descriptions": dict(texts)} if sets and own.keys() <= {"sets", "descriptions"}:
            columns = next(iter(sets.values()))
            if isinstance(columns, list) and all(isinstance(word, str) for word in (*columns, *texts.values())):
                return own
    raise InputError(
        f"{path} must hold only [sets], with a list of column names, and [descriptions], with text for columns. "
        f"Start from a copy of {FEATURE_SETS}."
    )
