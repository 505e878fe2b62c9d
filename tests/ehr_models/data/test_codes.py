"""Codes of either ICD version, their equivalents, and outcomes."""

import duckdb
import numpy as np
import pytest

from ehr_models.data.codes.equivalents import equivalents
from ehr_models.data.codes.icd import ICD9, ICD10, billable
from ehr_models.data.codes.naming import Coding, Diagnoses, name_codes
from ehr_models.data.codes.outcomes import matching, outcome_of
from ehr_models.data.codes.systems import system_named
from ehr_models.data.visits.histories import outcome_targets
from ehr_models.data.visits.sources import read_source
from ehr_models.errors import InputError


def named(*visits, **coding):
    """Each visit is a list of cells, or of pairs of a cell and its system's label."""
    rows = [(n, *((cell, "") if isinstance(cell, str) else cell)) for n, cells in enumerate(visits) for cell in cells]
    owners, cells, labels = zip(*rows, strict=True)
    diagnoses = Diagnoses(cells, labels, np.arange(len(rows)), np.array(owners), lambda visit: "here")
    coded = name_codes(diagnoses, len(visits), Coding(**coding))
    return [coded.names[row].tolist() for row in coded.codes.tolist()]


@pytest.mark.parametrize(
    ("code", "expected"),
    {
        "I2510": "41401",  # alternatives
        "J449": "496",
        "J441": "49121",
        "I4819": "42731",
        "I110": "40291",
        "A419": "0389 99591",  # combinations
        "E1142": "25060 3572",
        "N1830": "5853",  # newer than the mappings
        "E7800": "2720",
        "F32A": "311",
        "I5084": "4289",
        "T8140XA": "99859",
        "E1110": "250",  # not "without complications"
        "I21A1": "410",
        "J44": "496",  # a heading, and a filler
        "I10X": "4019",
        "U071": "",
    }.items(),
)
def test_equivalents(code, expected):
    assert equivalents(code, ICD10) == tuple(expected.split())


def test_heart_failure_is_the_same_in_both_versions():
    tens = [code for code in billable(ICD10) if code[0] in "IJR"]
    assert matching(["428"], [f"{ICD10}:{code}" for code in tens], ICD9).tolist() == [c.startswith("I50") for c in tens]
    nines = billable(ICD9)
    assert matching(["I50"], [f"{ICD9}:{code}" for code in nines], ICD10).tolist() == [c[:3] == "428" for c in nines]


@pytest.mark.parametrize(
    ("system", "labels"),
    {
        ICD9: "9|09|9.0|ICD9|icd-9-cm|ICD9CM|I9|I9CDX|urn:oid:2.16.840.1.113883.6.103|http://hl7.org/fhir/sid/icd-9-cm",
        ICD10: "10|ICD 10|ICD10CM|ICD-10-CM/PCS|ICD//10CM|I10|CIM-10|ICD-10-GM 2019|2.16.840.1.113883.6.90|http://hl7.org/fhir/sid/icd-10",
        None: "ICD-10-PCS|ICD9Proc|ICD-11|109|90|0|http://snomed.info/sct|Read",
    }.items(),
)
def test_names_of_systems(system, labels):
    assert {found if (found := system_named(one)) in (ICD9, ICD10) else None for one in labels.split("|")} == {system}


@pytest.mark.parametrize(
    "cell",
    [
        "D64.9, I50.9",
        "d649;i509",
        "D64.9|I50.9",
        "D64.9 I50.9*",
        "['D64.9', 'I50.9']",
        "ICD10:D64.9/ICD10:I50.9",
        "D649;NULL;I509",
        "D649 B12 anaemia, 100% sure; I509 Heart failure",
    ],
)
def test_several_codes_in_a_cell(cell):
    assert named([cell], ["I10"]) == [["D649", "I509"], ["I10"]]


@pytest.mark.parametrize(
    ("cells", "system", "expected"),
    [
        (["E880.1"], ICD9, ["E8801"]),
        (["E88.01"], ICD9, ["2734"]),
        (["E8801", "4280"], ICD9, ["4280", "E8801"]),
        (["E8801", "I10"], ICD9, ["2734", "4019"]),
        ([("E8801", "10")], ICD9, ["2734"]),
        ([("V4581", "10")], ICD9, ["ICD-10:V4581"]),
        ([("I10", "9")], ICD9, ["4019"]),
        (["i50.23", "SNOMED:42.a"], ICD10, ["I5023", "SNOMED:42.a"]),
        ([("428.0", "9"), "E8801"], ICD10, ["I509", "W101XXA"]),
        (["E8801"], ICD10, ["E8801"]),
        (["G30..", "g30.."], "other", ["G30..", "g30.."]),
    ],
)
def test_codes_are_never_taken_for_another_systems(cells, system, expected):
    assert named(cells, system=system, known=("x",), whole_file=False) == [expected]


def test_a_code_of_both_versions_follows_its_file_but_not_another_patient():
    assert named(["E8801"], ["I10"]) == [["E8801"], ["I10"]]
    with pytest.raises(InputError, match="E8801 is a code of both"):
        named(["E8801"], ["I10"], system=ICD9, known=(), whole_file=False)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["25000", "4019", "5849", "4111", "389"], "'389'.*leading zeros"),
        (["250.00", "38.9"], "'38.9'.*leading zeros"),
        (["I10", "E11.9", "Heart failure (I509)"], "a code after words"),
        ([("I10", "0"), ("I50.0 Heart failure", "0"), ("4019", "9")], "system '0' is unknown"),
    ],
)
def test_codes_that_would_give_wrong_labels_are_refused(cells, message):
    with pytest.raises(InputError, match=message):
        named(cells)


def test_fillers_are_no_codes_and_change_no_system():
    assert named(["I10", "[]", "None"]) == [["I10"]]
    assert "I10" in named(["I10"], ["99999"])[0]


def test_categories_and_codes_with_their_zeros_are_not_taken_for_numbers():
    for cells in (["250", "401", "389", "486"], ["25000", "4019", "5849", "0389", "389", "401", "272"]):
        assert named(cells) == [sorted(cells)]
    assert named(["25000", "4019", "5849", "389"], zeros_kept=True)


def test_an_outcome_is_given_in_either_version():
    names = np.array(["25000", "4280", "E8790", "ICD-10:E119", "ICD-10:E876", "ICD-10:I509", "V4581"])

    def found(*typed):
        return names[matching(outcome_of("", typed, names, ICD9).prefixes, names, ICD9)].tolist()

    assert found("250") == found("e11") == found("250", "E11") == found("250", "E11.65") == ["25000", "ICD-10:E119"]
    assert found("250", "I50") == ["25000", "4280", "ICD-10:E119", "ICD-10:I509"]
    assert (found("V45"), found("9:E87"), found("E87.6")) == (["V4581"], ["E8790"], ["ICD-10:E876"])
    with pytest.raises(InputError, match="9:E87 or 10:E87"):
        found("E87")
    with pytest.raises(InputError, match="9:E86 or 10:E86"):
        found("E86")
    with pytest.raises(InputError, match="leading zeros"):
        found("38.9")


# Each disease as the literature writes it in ICD-9 and in ICD-10, and the ICD-10 codes on which the mappings differ.
DISEASES = {
    "414": ("I25", {"I252"}),  # an old infarction has a category of its own in ICD-9, 412
    "038": ("A40 A41", set()),
    "250": ("E10 E11", set()),
    "428": ("I50", set()),
    "584": ("N17", set()),
    "585": ("N18", set()),
    "410": ("I21 I22", set()),
    "401": ("I10", set()),
    "427.3": ("I48", set()),
    "493": ("J45", set()),
    "272": ("E78", set()),
    "491 492 496": ("J41 J42 J43 J44", set()),
}


@pytest.fixture(scope="module")
def demo(real_data):
    """The demo's timelines, and each of their admissions' rows by a plain query."""
    folder = real_data / "mimic-iv-clinical-database-demo-2.2"
    rows = duckdb.sql(f"""
        SELECT list((icd_version::INT, trim(icd_code))) FROM '{folder}/hosp/admissions.csv.gz'
        JOIN read_csv('{folder}/hosp/diagnoses_icd.csv.gz', all_varchar = true) d ON d.hadm_id::INT = admissions.hadm_id
        GROUP BY admissions.subject_id, admittime, admissions.hadm_id ORDER BY admissions.subject_id, admittime""")
    return read_source(folder, "sound")[0], [codes for (codes,) in rows.fetchall()]


@pytest.mark.parametrize("nines", DISEASES)
def test_outcomes_agree_visit_by_visit_with_a_query_in_both_versions(demo, nines):
    (timelines, visits), (tens, exceptions) = demo, DISEASES[nines]
    starts = {9: tuple(nines.replace(".", "").split()), 10: tuple(tens.split())}

    def ours(typed):
        outcome = outcome_of("", typed.split(), timelines.written_names, ICD9)
        return outcome_targets(outcome, timelines, np.arange(len(visits))).labels.tolist()

    def queried(but=()):
        return [any(c.startswith(starts[version]) and c not in but for version, c in codes) for codes in visits]

    assert any(queried())
    assert ours(f"{nines} {tens}") == queried()
    assert ours(nines) == queried(but=exceptions)
