import numpy as np
import pytest

from ehr_models.data.files.mimic import SUBJECT, find_download
from ehr_models.data.groups import age_bands, age_in_years
from ehr_models.errors import InputError
from tests.ehr_models.data.mimic_files import ordinary, write_download


def test_tables_are_found_in_modules_one_folder_down(tmp_path):
    core = write_download(tmp_path / "1.0" / "core", {1: ordinary()}, version=4)
    (core.parent / "HOSP").mkdir()
    labs = (core / "labevents.csv").rename(core.parent / "HOSP" / "LabEvents.CSV")
    download = find_download(tmp_path)
    assert (download.name, download.table("labevents", [SUBJECT]).path) == ("MIMIC-IV", labs)
    with pytest.raises(InputError, match="no readable icustays table"):
        download.table("icustays", [SUBJECT])


def test_a_folder_must_hold_one_download(tmp_path):
    with pytest.raises(InputError, match="not a folder"):
        find_download(tmp_path / "absent")
    with pytest.raises(InputError, match="no readable patients table"):
        find_download(tmp_path)
    for name in "ab":
        write_download(tmp_path / name, {1: ordinary()})
    with pytest.raises(InputError, match=r"several MIMIC downloads \(a, b\)"):
        find_download(tmp_path)


def test_ages_turn_on_the_birthday_and_survive_being_hidden():
    born = np.array(["2105-03-01", "2105-03-02", "1850-01-01", "NaT"], "M8[s]")
    years = age_in_years(born, np.full(4, "2150-03-01", "M8[s]"))
    np.testing.assert_equal(years, [45, 44, 91, np.nan])
    assert age_bands(years).tolist() == ["45-64", "18-44", "80+", "unknown"]
