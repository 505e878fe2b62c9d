import numpy as np
import pandas as pd
import pytest

from ehr_models.data.adni import load_adni
from ehr_models.data.adni_synthetic import write_adni
from ehr_models.data.designs import split_by_time
from ehr_models.data.icu import load_icu
from ehr_models.data.icu_synthetic import write_icu
from ehr_models.data.next_visit import load_next_visit, next_visit_data
from ehr_models.data.synthetic import write_mimic
from ehr_models.data.table import load_table
from ehr_models.data.visits.sources import Source, read_source
from ehr_models.errors import InputError
from ehr_models.protocol import Design
from tests.studies.serving.winners import write_visits

BY_TIME = Design(by_time=True)


def people(data):
    return [set(split.patients.tolist()) for split in (data.train, data.valid, data.test)]


def rows(count=200):
    """A patient a week, who comes again after 30 weeks."""
    random, numbers = np.random.default_rng(0), np.repeat(np.arange(count // 2), 2)
    return pd.DataFrame(
        {
            "patient_id": random.permutation(count)[numbers],
            "seen": pd.Timestamp("2010-01-01") + pd.to_timedelta(7 * (numbers + 30 * (np.arange(count) % 2)), "D"),
            **{name: random.normal(size=count).round(6) for name in ("a", "b", "c")},
            "outcome": random.choice(["die", "live"], count, p=(0.35, 0.65)),
        }
    )


def table(frame, folder, design, **flags):
    frame.to_csv(folder / "table.csv", index=False)
    return load_table(folder / "table.csv", label="outcome", subject="patient_id", design=design, **flags)


def test_each_patient_is_tested_once_and_with_their_copies(tmp_path):
    frame = rows()
    copies = frame[:40].assign(patient_id=frame.patient_id + 1000, outcome=frame.outcome[:40][::-1].to_numpy())
    frame = pd.concat([frame, copies])
    everyone, *folds = (people(table(frame, tmp_path, Design(folds=3, fold=fold))) for fold in range(4))
    assert everyone[0] | everyone[1] == set(frame.patient_id)
    assert sorted(one for fold in folds for one in fold[2]) == sorted(set(frame.patient_id))
    for fold in folds:
        assert sum(map(len, fold)) == frame.patient_id.nunique()
        assert all(one - 1000 in split for split in fold for one in split if one >= 1000)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y %H:%M"])
def test_no_row_from_the_test_period_is_learnt_from(tmp_path, form):
    frame = rows()
    data = table(frame.assign(seen=frame.seen.dt.strftime(form)), tmp_path, BY_TIME, date="seen")
    in_order = frame.patient_id.unique().tolist()
    assert people(data) == [set(in_order[:65]), set(in_order[65:80]), set(in_order[80:])]
    dates = frame.set_index("a").seen
    train, valid, test = (dates[split.values[:, 0]] for split in (data.train, data.valid, data.test))
    assert max(train.max(), valid.max()) < test.min()
    assert (len(train), len(valid), len(test)) == (115, 15, 40)
    assert any("test samples from 2011 to 2012" in note and "15% of all" in note for note in data.notes)


def test_years_alone_will_do_and_are_no_feature(tmp_path):
    frame = rows().assign(seen=np.repeat([2001, 2002, 2003, 2004, 2005], 40))
    data = table(frame, tmp_path, BY_TIME, date="seen")
    assert people(data)[2] == set(frame.patient_id[frame.seen == 2005])
    assert [feature.name for feature in data.train.features] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["01/02/2010", "03/02/2011", "03/04/2012"], "day or the month first"),
        (["13/02/2010", "02/13/2011", "03/04/2012"], "line 3: 'seen' is '02/13/2011'"),
        (["2010-01-01", "1900-01-01", "2012-01-01"], "line 3: .* placeholder"),
        (["01/02/10", "03/02/11", "13/04/12"], "year of four digits"),
        (["2010-01-01", "2011-01-01", ""], "line 4: 'seen' is empty"),
        (["2010-01-01"], "three different dates"),
        (["2150-01-01", "2151-01-01", "2152-01-01"], "shifted for privacy"),
    ],
)
def test_dates_that_cannot_order_patients_are_refused(tmp_path, dates, message):
    with pytest.raises(InputError, match=message):
        table(rows().assign(seen=np.resize(dates, 200)), tmp_path, BY_TIME, date="seen")


def test_a_sliver_is_not_taken_for_a_period():
    years = np.repeat(np.array(["2008", "2011", "2014", "2015", "2017", "2019"], "M8[Y]"), [40, 20, 29, 1, 29, 1])
    assert np.bincount(split_by_time(np.arange(120), years, (65, 15, 20))).tolist() == [60, 30, 30]


def test_visits_go_by_the_one_that_is_predicted_and_later_patients_do_not_pretrain(tmp_path):
    folder = write_visits(tmp_path / "visits")
    for name in ("visits.csv", "labs.csv"):
        (folder / name).write_text((folder / name).read_text().replace(",217", ",201"))
    data = load_next_visit(folder, task="diagnosis", design=BY_TIME)
    visits = pd.read_csv(folder / "visits.csv").groupby("patient").admitted
    train, valid, test = (visits.max()[list(who)] for who in people(data))
    assert train.max() < valid.min() <= valid.max() < test.min()
    assert (len(train), len(valid), len(test)) == (58, 7, 7)

    single = visits.size().idxmin()
    frame = pd.read_csv(folder / "visits.csv")
    frame.loc[frame.patient == single, ["admitted", "discharged"]] = test.min()
    frame.to_csv(folder / "visits.csv", index=False)
    later = load_next_visit(folder, task="diagnosis", design=BY_TIME)
    assert later.counts["pretraining_patients"] == data.counts["pretraining_patients"] - 1

    own = Source("MEDS", own_splits=lambda patients: np.arange(len(patients)) % 3)
    with pytest.raises(InputError, match="split of its own, which --folds"):
        next_visit_data(read_source(folder, "sound")[0], own, outcome=None, protocol="sound", design=Design(folds=2))


def test_mimic_iv_goes_by_its_anchor_years_and_mimic_iii_is_refused(tmp_path):
    write_icu(tmp_path / "iv", stays=200, mean_hours=8)
    groups = pd.read_csv(tmp_path / "iv/hosp/patients.csv", index_col="subject_id").anchor_year_group.str[:4]
    periods = [set(groups[list(who)]) for who in people(load_icu(tmp_path / "iv", design=BY_TIME))]
    assert periods == [{"2008", "2011", "2014"}, {"2017"}, {"2020"}]
    folder = write_mimic(tmp_path / "iii", patients=40, labs_per_visit=3)
    for load in (
        lambda: load_icu(folder, design=BY_TIME),
        lambda: load_next_visit(folder, task="diagnosis", design=BY_TIME),
    ):
        with pytest.raises(InputError, match="MIMIC-III shifts"):
            load()


def test_the_real_mimic_iv_goes_by_true_years(real_data):
    folder = real_data / "mimic-iv-clinical-database-demo-2.2"
    patients = pd.read_csv(folder / "hosp/patients.csv.gz", index_col="subject_id")
    last = pd.read_csv(folder / "hosp/admissions.csv.gz").groupby("subject_id").admittime.max().str[:4].astype(int)
    years = last - patients.anchor_year + patients.anchor_year_group.str[:4].astype(int)
    train, valid, test = (years[list(who)] for who in people(load_next_visit(folder, task="diagnosis", design=BY_TIME)))
    assert train.max() < valid.min() <= valid.max() < test.min()


def test_adni_goes_by_the_first_examination(tmp_path):
    write_adni(path := tmp_path / "adni.csv", subjects=150)
    first = pd.read_csv(path).dropna(subset="DX").groupby("RID").EXAMDATE.min()
    train, valid, test = (first[list(who)] for who in people(load_adni(path, task="ad_diagnosis", design=BY_TIME)))
    assert train.max() < valid.min() <= valid.max() < test.min()
    with pytest.raises(InputError, match="--date"):
        load_adni(path, task="ad_diagnosis", design=BY_TIME, date="VISDATE")


def test_a_folds_deaths_do_not_change_the_icu_windows_that_it_trains_on(tmp_path):
    write_icu(tmp_path, stays=200, mean_hours=8)
    before = load_icu(tmp_path, design=Design(folds=3, fold=2))
    admissions = pd.read_csv(tmp_path / "hosp/admissions.csv")
    dying = admissions.subject_id.isin(before.test.patients) & (admissions.index % 2 == 0)
    admissions.loc[dying, "deathtime"] = (pd.to_datetime(admissions.dischtime) + pd.Timedelta("1h")).astype(str)
    admissions.to_csv(tmp_path / "hosp/admissions.csv", index=False)
    after = load_icu(tmp_path, design=before.design)
    assert after.test.targets.labels.sum() > before.test.targets.labels.sum()
    assert people(after)[:2] == people(before)[:2]
    np.testing.assert_array_equal(after.train.values, before.train.values)
