"""Small made-up patients with recognisable identifiers and values, and the studies that are run on them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from studies.engine.run import run_study
from studies.engine.storage.folder import Folder
from tests.studies.inline import inline

CODES = ["4280", "42823", "4019", "25000", "5849", "V4581", "0389", "E8801", "2724", "41401", "5990", "486"]
LABS = ["Sodium", "Lactate", "Troponin", "Creatinine"]
SECRET_FOLDER = "ward-qzx7-export"
RARE_CATEGORY, OUTLIER = "Zyxwv-keeper", 7654321.987


def patient_name(number):
    return f"MRNQX{7730000 + number}"


def write_visits(folder, patients=90, seed=0):
    """Plain tables. Every fifth patient has one visit."""
    random, visits, diagnoses, labs = np.random.default_rng(seed), [], [], []
    for number in range(patients):
        patient, own, day = patient_name(number), random.choice(CODES, 4, replace=False), np.datetime64("2171-03-09")
        for visit in range(random.integers(2, 5) if number % 5 else 1):
            name, day = f"ENCQX{number}N{visit}", day + random.integers(20, 400)
            visits.append((patient, name, str(day), str(day + 3)))
            diagnoses += [(patient, name, code, 9) for code in own[random.random(4) < (1, 0.7, 0.7, 0.7)]]
            labs += [(patient, lab, str(day + 1), random.choice(["abnormal", "normal"])) for lab in LABS]
    folder.mkdir(parents=True)
    for name, rows, columns in (
        ("visits", visits, "patient visit admitted discharged"),
        ("diagnoses", diagnoses, "patient visit code system"),
        ("labs", labs, "patient item time flag"),
    ):
        pd.DataFrame(rows, columns=columns.split()).to_csv(folder / f"{name}.csv", index=False)
    return folder


def raw_rows(folder, patients, *, hold_out=1):
    """What a clinic would send for those patients, from the same tables but without the product's readers."""
    visits, diagnoses, labs = (
        pd.read_csv(folder / f"{name}.csv", dtype=str) for name in ("visits", "diagnoses", "labs")
    )
    codes, rows = diagnoses.groupby("visit").code.agg(list), []
    for patient in patients:
        own = visits[visits.patient == patient]
        known = own[: len(own) - hold_out]
        latest = labs[(labs.patient == patient) & (labs.time <= known.discharged.max())].groupby("item").flag.last()
        history = [
            {"admitted": one.admitted, "codes": codes[one.visit], "icd_version": 9} for one in known.itertuples()
        ]
        rows.append({"visits": history, "abnormal_labs": latest.index[latest == "abnormal"].tolist()})
    return rows


def write_table(path, patients=90, seed=0):
    """Two rows a patient. Every eleventh patient has a category of their own, and three have an extreme value."""
    random, numbers = np.random.default_rng(seed), np.repeat(np.arange(patients), 2)
    pulse = random.normal(80, 12, len(numbers)).round(7)
    table = pd.DataFrame(
        {
            "mrn": [patient_name(number) for number in numbers],
            "pulse": pulse,
            "age": random.integers(30, 90, patients)[numbers],
            "ferritin": np.where(numbers % 30 == 0, OUTLIER, random.lognormal(5, 1, len(numbers)).round(7)),
            "work": [f"{RARE_CATEGORY}{n}" if n % 11 == 0 else ("clerk", "nurse", "smith")[n % 3] for n in numbers],
            "outcome": np.where(pulse + random.normal(0, 6, len(numbers)) > 86, "=die", "live"),
        }
    )
    table.loc[::7, "ferritin"] = np.nan
    path.parent.mkdir(parents=True)
    table.to_csv(path, index=False)
    return path


@dataclass(frozen=True)
class Done:
    folder: Folder
    data: Path
    summary: dict

    @property
    def uri(self):
        return f"sqlite:///{self.folder.path.parent / 'mlflow.db'}"

    def stored_predictions(self):
        """The test patients, and what the winner predicted for them as it finished training."""
        with (
            np.load(self.folder.private / "test_answers.npz") as answers,
            np.load(self.folder.predictions(self.summary["final_runs"]["winner"][0])) as predictions,
        ):
            return answers["patients"], predictions["test"]

    def facts(self):
        return json.loads((self.folder.model / "trained/facts.json").read_text())


def search(script, out, *, mlflow=False, describe=None, **flags):
    flags = {"trials": 2, "epochs": 2, "final_seeds": 1, "finalists": 1, "confirm": False} | flags
    options, threads = script.Options(out=out, **flags), torch.get_num_threads()
    torch.set_num_threads(1)  # as a worker has
    try:
        with inline(mlflow=mlflow):
            summary = run_study(options, describe or script.study)
    finally:
        torch.set_num_threads(threads)
    return Done(Folder(options.folder), options.data, summary)
