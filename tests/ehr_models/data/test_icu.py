import shutil

import numpy as np
import pandas as pd
import pytest

from ehr_models.data.icu import load_icu
from ehr_models.data.icu_synthetic import demo_folder, write_icu
from ehr_models.data.tabular.icu_windows import VITALS
from ehr_models.errors import InputError


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return demo_folder(tmp_path_factory.mktemp("cache"))


def parts(data):
    return data.train, data.valid, data.test


def read(folder, name, *times):
    (path,) = (path for path in folder.rglob("*") if path.name.lower().startswith(f"{name}.csv"))
    frame = pd.read_csv(path, low_memory=False).rename(columns={"icustay_id": "stay_id"})
    return frame.assign(**{column: pd.to_datetime(frame[column]) for column in times if column in frame})


def plain_windows(folder, stride_hours):
    """The task as its definition reads, with no SQL and no index arithmetic."""
    events = read(folder, "chartevents", "charttime")
    events = events[events.error != 1] if "error" in events else events
    deaths = read(folder, "admissions", "deathtime").groupby("subject_id").deathtime.min()
    stays = read(folder, "icustays", "intime", "outtime").merge(read(folder, "patients", "dob"), on="subject_id")
    if "dob" in stays:
        stays = stays[stays.dob + pd.DateOffset(years=18) <= stays.intime]
    by_stay, hour, windows = events.groupby("stay_id").indices, np.timedelta64(1, "h"), []
    item, time, value = (events[name].to_numpy() for name in ("itemid", "charttime", "valuenum"))
    for stay in stays[stays.stay_id.isin(by_stay)].itertuples():
        death = deaths[stay.subject_id]
        ends = pd.date_range(stay.intime + 4 * hour, stay.outtime, freq=pd.Timedelta(hours=stride_hours))
        ends = ends[~(ends >= death)]
        window = {"subject": stay.subject_id, "dies": ends + 24 * hour >= death}
        for name, vital in VITALS.items():
            rows = by_stay[stay.stay_id]
            rows = rows[np.isin(item[rows], vital.items) & (vital.low <= value[rows]) & (value[rows] <= vital.high)]
            before = ends.to_numpy()[:, None] - time[rows]
            inside = (before >= 0 * hour) & (before < 4 * hour)
            window[name] = inside @ value[rows] / np.where(inside.any(1), inside.sum(1), np.nan)
        windows.append(pd.DataFrame(window, index=range(len(ends))))
    return pd.concat(windows).dropna(subset=list(VITALS), how="all")


def assert_matches(data, expected):
    assert data.counts["windows_with_vitals"] == len(expected)
    assert data.counts["windows_with_death"] == expected.dies.sum()
    assert data.counts["patients_with_windows"] == expected.subject.nunique()
    assert sum(len(set(part.patients)) for part in parts(data)) == len({p for s in parts(data) for p in s.patients})
    for part in (data.valid, data.test):
        rows = expected[expected.subject.isin(part.patients)]
        found = pd.DataFrame(part.values, columns=list(VITALS)).assign(subject=part.patients, dies=part.targets.labels)
        pd.testing.assert_frame_equal(
            *(
                frame.astype({"dies": int}).groupby(["subject", "dies"]).agg(["mean", "count"])
                for frame in (found, rows)
            ),
            atol=2e-3,
        )
    assert sum(part.targets.labels.sum() for part in parts(data)) == expected.dies.sum()


@pytest.mark.parametrize(
    ("name", "source", "stays"),
    [
        ("mimic-iii-clinical-database-demo-1.4", "MIMIC-III", 136),
        ("mimic-iv-clinical-database-demo-2.2", "MIMIC-IV", 140),
    ],
)
def test_real_demos_match_an_independent_query(real_data, name, source, stays):
    data = load_icu(real_data / name)
    assert (data.source, data.synthetic, data.counts["patients"], data.counts["icu_stays"]) == (
        source,
        False,
        100,
        stays,
    )
    assert_matches(data, plain_windows(real_data / name, 1))
    assert all(part.targets.labels.any() for part in parts(data))
    assert any("smoke test" in note for note in data.notes)


@pytest.mark.parametrize("stride_hours", [0.5, 2.5, 6])  # the first two put measurements on windows' edges
def test_strides_match_an_independent_query(tmp_path, stride_hours):
    write_icu(tmp_path, stays=40, mean_hours=30, rows=12_000)
    assert len(read(tmp_path, "chartevents")) == 12_000
    assert_matches(load_icu(tmp_path, stride_hours=stride_hours), plain_windows(tmp_path, stride_hours))


def test_the_demo_is_synthetic_and_has_signal(demo):
    data = load_icu(demo)
    assert data.synthetic
    assert set(data.test.groups) == {"sex", "age"}
    risk = data.valid.values @ [1, -1, -1, -1, 2, -4]
    assert data.valid.targets.scores(np.stack([-risk, risk], 1))["auroc"] > 0.75


def test_only_the_papers_protocol_undersamples_beyond_training(demo):
    sound, paper = (
        [part.targets.labels.mean() for part in parts(load_icu(demo, protocol=p))] for p in ("sound", "paper")
    )
    assert paper == [0.25] * 3
    assert sound[0] == 0.25 > max(sound[1:])


def test_the_cache_skips_reading_until_a_file_or_the_stride_changes(demo, tmp_path):
    folder = shutil.copytree(demo, tmp_path / "data")

    def load(**options):
        steps = []
        data = load_icu(folder, cache=tmp_path / "cache", progress=lambda *step: steps.append(step), **options)
        return data.fingerprint, bool(steps)

    first, _ = load(cpus=1)
    assert load() == (first, False)
    assert not load(split_seed=1)[1]
    assert load(stride_hours=2)[1]
    read(folder, "chartevents").sample(frac=1, random_state=0).to_csv(folder / "icu/chartevents.csv", index=False)
    assert load(cpus=2) == (first, True)


def test_children_open_stays_and_deaths_without_a_time(demo, tmp_path):
    folder, before = shutil.copytree(demo, tmp_path / "data"), load_icu(demo)
    read(folder, "admissions").assign(deathtime=None).to_csv(folder / "hosp/admissions.csv", index=False)
    assert load_icu(folder).fingerprint == before.fingerprint

    child, still_in = np.unique(before.test.patients)[:2]
    patients, stays = read(folder, "patients"), read(folder, "icustays")
    patients.loc[patients.subject_id == child, "anchor_age"] = 17
    stays.loc[stays.subject_id == still_in, "outtime"] = None
    patients.to_csv(folder / "hosp/patients.csv", index=False)
    stays.to_csv(folder / "icu/icustays.csv", index=False)
    after = load_icu(folder).counts
    assert after["adult_stays"] == before.counts["adult_stays"] - 1
    assert after["patients_with_windows"] == before.counts["patients_with_windows"] - 2


def test_a_split_file_is_followed(demo, tmp_path):
    patients = read(demo, "patients")[["subject_id"]]
    patients["split"] = np.array(["train", "valid", "test"])[patients.subject_id % 3]
    patients.to_csv(tmp_path / "split.csv", index=False)
    data = load_icu(demo, split_file=tmp_path / "split.csv")
    assert [set(part.patients % 3) for part in parts(data)] == [{0}, {1}, {2}]


def test_mistakes_are_named(demo, tmp_path):
    folder = shutil.copytree(demo, tmp_path / "data")
    with pytest.raises(InputError, match="stride is 0 hours"):
        load_icu(folder, stride_hours=0)
    read(folder, "admissions").assign(deathtime=None, hospital_expire_flag=0).to_csv(folder / "hosp/admissions.csv")
    with pytest.raises(InputError, match="no sample of 'die'"):
        load_icu(folder)
    read(folder, "chartevents").assign(itemid=1).to_csv(folder / "icu/chartevents.csv", index=False)
    with pytest.raises(InputError, match="no vital sign"):
        load_icu(folder)
