"""Invented subjects in the format of ADNIMERGE.csv. One hidden severity drives every measure and the diagnosis."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ehr_models.data.tabular.samples import SYNTHETIC_COLUMN
from ehr_models.storage import replacing

DEMO_SUBJECTS = 300
MONTHS = (0, 6, 12, 24, 36, 48, 60, 72, 96, 108)


class Measure(NamedTuple):
    healthy: float
    per_stage: float
    noise: float
    decimals: int
    taken: float  # the share of visits that have it
    low: float = 0
    high: float = np.inf


ECOG_DOMAINS = ("Mem", "Lang", "Visspat", "Plan", "Organ", "Divatt", "Total")
MEASURES = {
    "FDG": Measure(1.35, -0.1, 0.1, 5, 0.3),
    "PIB": Measure(1.4, 0.2, 0.3, 4, 0.05),
    "AV45": Measure(1.05, 0.13, 0.18, 4, 0.25),
    "FBB": Measure(1.0, 0.15, 0.18, 4, 0.08),
    "ABETA": Measure(1450, -330, 380, 1, 0.35, 200, 1700),
    "TAU": Measure(200, 65, 90, 1, 0.35, 80, 1300),
    "PTAU": Measure(18, 7.5, 9, 2, 0.35, 8, 120),
    "CDRSB": Measure(-1, 2.2, 0.9, 0, 0.98, high=18),
    "ADAS11": Measure(2, 6.5, 3, 2, 0.98, high=70),
    "ADAS13": Measure(4, 10, 4.5, 2, 0.97, high=85),
    "ADASQ4": Measure(1.5, 2.8, 1.7, 0, 0.98, high=10),
    "MMSE": Measure(31, -3, 1.5, 0, 0.98, high=30),
    "RAVLT_immediate": Measure(51, -11, 7, 0, 0.97, high=75),
    "RAVLT_learning": Measure(7, -2, 2, 0, 0.97, -5, 14),
    "RAVLT_forgetting": Measure(3.4, 0.5, 2.5, 0, 0.97, -9, 15),
    "RAVLT_perc_forgetting": Measure(20, 27, 25, 4, 0.96, -100, 100),
    "LDELTOTAL": Measure(15, -5.5, 3, 0, 0.8, high=25),
    "DIGITSCOR": Measure(51, -9.5, 10, 0, 0.35, high=93),
    "TRABSCOR": Measure(50, 55, 45, 0, 0.95, 20, 300),
    "FAQ": Measure(-4, 6.5, 3, 0, 0.97, high=30),
    "MOCA": Measure(28, -4.3, 2.4, 0, 0.65, high=30),
    **{f"EcogPt{domain}": Measure(1.3, 0.25, 0.5, 5, 0.65, 1, 4) for domain in ECOG_DOMAINS},
    **{f"EcogSP{domain}": Measure(0.8, 0.75, 0.5, 5, 0.65, 1, 4) for domain in ECOG_DOMAINS},
    "Ventricles": Measure(30_000, 7_500, 15_000, 0, 0.75, 6_000),
    "Hippocampus": Measure(7_900, -850, 850, 0, 0.7),
    "WholeBrain": Measure(1_060_000, -32_000, 100_000, 0, 0.75),
    "Entorhinal": Measure(4_100, -500, 600, 0, 0.65),
    "Fusiform": Measure(18_800, -1_250, 2_300, 0, 0.65),
    "MidTemp": Measure(21_300, -1_550, 2_600, 0, 0.65),
    "ICV": Measure(1_530_000, 0, 160_000, 0, 0.8),
    "mPACCdigit": Measure(3.5, -7.5, 2.8, 5, 0.98, -np.inf),
    "mPACCtrailsB": Measure(3.2, -6.8, 2.6, 5, 0.98, -np.inf),
}
CENSORED = ("ABETA", "TAU", "PTAU")
TRAITS = {
    "PTGENDER": {"Male": 0.53, "Female": 0.47},
    "PTETHCAT": {"Not Hisp/Latino": 0.94, "Hisp/Latino": 0.05, "Unknown": 0.01},
    "PTRACCAT": {"White": 0.84, "Black": 0.08, "Asian": 0.04, "More than one": 0.02, "Hawaiian/Other PI": 0.02},
    "PTMARRY": {"Married": 0.74, "Widowed": 0.12, "Divorced": 0.09, "Never married": 0.04, "Unknown": 0.01},
}
NEWER_ONLY = ("FBB", "ADASQ4", "LDELTOTAL", "DIGITSCOR", "TRABSCOR", "mPACC", "IMAGEUID_bl")


def write_adni(path: Path, *, subjects: int, seed: int = 0, spelling: Literal["newer", "older"] = "newer") -> None:
    """Both spellings hold the same people. The older has NL and changes such as "NL to MCI", and fewer columns."""
    rng = np.random.default_rng(seed)
    people = _people(rng, subjects)
    visits = people.merge(pd.DataFrame({"M": MONTHS}), how="cross").query("M <= last_month").reset_index(drop=True)
    years = visits.M / 12
    severity = visits.start + visits.pace * years
    state = pd.Series(np.digitize(severity, (1, 2)))
    dx = state.map(dict(enumerate(("CN" if spelling == "newer" else "NL", "MCI", "Dementia"))))
    if spelling == "older":
        before = dx.groupby(visits.RID).shift().fillna(dx)
        dx = dx.where(dx == before, before + " to " + dx)
    date = visits.enrolled + pd.to_timedelta((years * 365.25).round(), "D")

    # A fast course shows in the measures before it shows in the diagnosis.
    measured = pd.DataFrame({name: _measure(rng, name, severity + 1.5 * (visits.pace - 0.1)) for name in MEASURES})
    scan = {"FLDSTRENG": "3 Tesla MRI", "FSVERSION": "Cross-Sectional FreeSurfer (5.1)", "IMAGEUID": visits.index + 1}
    measured = measured.assign(**scan, EXAMDATE=date)
    at_baseline = measured.groupby(visits.RID).first(skipna=False).loc[visits.RID].set_axis(visits.index)
    frame = pd.concat(
        [
            visits[["RID", "COLPROT", "ORIGPROT", "PTID", "SITE"]],
            visits.M.map(lambda month: f"m{month:02}" if month else "bl").rename("VISCODE"),
            visits[["DX_bl", "AGE", "PTEDUCAT", *TRAITS, "APOE4"]],
            measured.assign(DX=dx.mask((rng.random(len(visits)) < 0.08) & (visits.M > 0))),
            at_baseline.add_suffix("_bl").rename(columns={"LDELTOTAL_bl": "LDELTOTAL_BL"}),
            pd.DataFrame({"Years_bl": years.round(5), "Month_bl": visits.M, "Month": visits.M, "M": visits.M}),
        ],
        axis=1,
    ).assign(update_stamp="2023-07-07 04:59:40.0", **{SYNTHETIC_COLUMN: 1})
    if spelling == "older":
        frame = frame[[name for name in frame if not name.startswith(NEWER_ONLY)]]
    with replacing(path) as file:
        frame.to_csv(file, index=False, float_format="%.10g")


def demo_file(cache: Path) -> Path:
    """A small generated file, written afresh under `cache`."""
    path = cache / "synthetic-adni" / "ADNIMERGE.csv"
    write_adni(path, subjects=DEMO_SUBJECTS)
    return path


def _people(rng: np.random.Generator, n: int) -> pd.DataFrame:
    rid, site, apoe4 = np.arange(1, n + 1), rng.integers(2, 60, n), rng.choice(3, n, p=(0.55, 0.35, 0.1))
    start = rng.choice(3, n, p=(0.27, 0.58, 0.15)) + rng.uniform(0.05, 0.85, n)
    return pd.DataFrame(
        {
            "RID": rid,
            "COLPROT": "ADNI2",
            "ORIGPROT": "ADNI2",
            "PTID": [f"{place:03}_S_{number:04}" for place, number in zip(site, rid, strict=True)],
            "SITE": site,
            "DX_bl": np.array(("CN", "SMC", "EMCI", "LMCI", "AD"))[np.digitize(start, (0.6, 1, 1.4, 2))],
            "AGE": rng.normal(71 + 1.5 * start, 7).clip(55, 91).round(1),
            "PTEDUCAT": rng.normal(16.5 - 0.4 * start, 2.7).clip(6, 20).round(),
            **{name: rng.choice(list(shares), n, p=list(shares.values())) for name, shares in TRAITS.items()},
            "APOE4": apoe4,
            "start": start,
            "pace": rng.exponential(0.03 + 0.04 * start + 0.06 * apoe4).clip(max=0.5),  # stages a year
            "last_month": rng.choice(MONTHS[2:], n, p=(0.08, 0.1, 0.08, 0.14, 0.25, 0.2, 0.1, 0.05)),
            "enrolled": pd.Timestamp("2011-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
        }
    )


def _measure(rng: np.random.Generator, name: str, severity: pd.Series) -> pd.Series:
    measure = MEASURES[name]
    exact = rng.normal(measure.healthy + measure.per_stage * severity.clip(upper=4), measure.noise)
    values = pd.Series(exact.clip(measure.low, measure.high).round(measure.decimals) + 0)  # no negative zero
    if name in CENSORED:
        values = values.astype(str).mask(exact < measure.low, f"<{measure.low}")
        values = values.mask(exact > measure.high, f">{measure.high}")
    return values.where(rng.random(len(values)) < measure.taken)
