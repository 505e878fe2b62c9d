"""Small plain tables, and a MIMIC download written again as plain tables or as a MEDS dataset."""

import duckdb

from tests.ehr_models.data.mimic_files import write_csv

PATIENTS = [f"P-{letter}" for letter in "abcdefgh"]
SPLIT = list(zip(PATIENTS, ["train"] * 6 + ["valid", "test"], strict=True))


def tables(folder, codes=("428.0", "V45.81"), labs=True, system=("", "")):
    """Eight patients, whose two visits are numbered 1 and 2. The first five have `codes[0]`, the rest `codes[1]`."""
    stays = [(1, "2020-01-14 08:00", "2020-01-20 12:30"), (2, "2020-03-15 09:00", "2020-03-18 17:00")]
    visits = [(patient, *stay) for patient in PATIENTS for stay in stays]
    write_csv(folder / "visits.csv", ["patient", "visit", "admitted", "discharged"], visits)
    coded = [(p, visit, codes[n // 5], system[n // 5]) for n, p in enumerate(PATIENTS) for visit in (1, 2)]
    write_csv(folder / "diagnoses.csv", ["patient", "visit", "code", "system"], coded)
    write_csv(folder / "patients.csv", ["patient", "sex", "born"], [(p, "F", "1950-06-01") for p in PATIENTS[:7]])
    results = [("NA", "2020-01-15 10:00", "H"), ("Urea", "2020-01-15 10:00", "N"), ("late", "2020-03-16 10:00", "L")]
    if labs:
        write_csv(
            folder / "labs.csv", ["patient", "item", "time", "flag"], [(p, *r) for p in PATIENTS for r in results]
        )
    write_csv(folder / "split.csv", ["patient", "split"], SPLIT)
    return folder


def _views(download):
    """Views of the download. MIMIC-IV's admissions are cut to 2013 on, a rule that only its own reader has."""
    database = duckdb.connect(config={"threads": 1})
    files = {path.name.lower().partition(".")[0]: path for path in download.rglob("*.csv*")}
    for name in ("patients", "admissions", "diagnoses_icd", "labevents"):
        database.read_csv(str(files[name]), all_varchar=True, header=True, sep=",", quotechar='"').create_view(name)
    if "anchor_age" in database.sql("FROM patients").columns:
        born, code, version = "(anchor_year::INT - anchor_age::INT) || '-01-01'", "icd_code", "icd_version"
        recent = "year(admittime::TIMESTAMP) - anchor_year::INT + anchor_year_group[:4]::INT >= 2013"
    else:
        born, code, version, recent = "dob", "icd9_code", "'9'", "true"
    reported = "storetime" if "storetime" in database.sql("FROM labevents").columns else "charttime"
    database.execute(f"""
        CREATE VIEW results AS SELECT subject_id, itemid, charttime, {reported} AS result_time, flag FROM labevents;
        CREATE VIEW people AS SELECT subject_id, gender, {born} AS dob FROM patients;
        CREATE VIEW stays AS SELECT subject_id, hadm_id, admittime, dischtime
            FROM admissions JOIN patients USING (subject_id) WHERE {recent};
        CREATE VIEW coded AS SELECT stays.*, {code} AS code, {version} AS version
            FROM diagnoses_icd JOIN stays USING (hadm_id)""")
    return database


def as_plain_tables(download, folder):
    folder.mkdir(parents=True)
    queries = {
        "patients": "FROM people",
        "visits": "FROM stays",
        "diagnoses": "SELECT hadm_id, code, version FROM coded",
        "labs": "FROM results",
    }
    with _views(download) as database:
        for name, query in queries.items():
            database.sql(query).to_csv(str(folder / f"{name}.csv"))
    return folder


def as_meds(download, folder, *, newer=True, drop=(), splits=None):
    """As the MIMIC-IV conversion codes events, in its `newer` spelling or the older, but with the labs' flags kept."""
    result, edition = ("RESULT//", "CM") if newer else ("", "")
    with _views(download) as database:
        database.execute(f"""
            CREATE TABLE events AS SELECT s::BIGINT AS subject_id, t::TIMESTAMP AS time, code,
                NULL::FLOAT AS numeric_value, h::BIGINT AS hadm_id, flag FROM (
            SELECT subject_id, NULL, 'GENDER//' || gender, NULL, NULL FROM people
            UNION ALL SELECT subject_id, dob, 'MEDS_BIRTH', NULL, NULL FROM people
            UNION ALL SELECT subject_id, admittime, 'HOSPITAL_ADMISSION//URGENT//UNK', hadm_id, NULL FROM stays
            UNION ALL SELECT subject_id, dischtime, 'HOSPITAL_DISCHARGE//HOME', hadm_id, NULL FROM stays
            UNION ALL SELECT subject_id, dischtime, 'PROCEDURE//ICD//9//3961', hadm_id, NULL FROM stays
            UNION ALL SELECT subject_id, dischtime, 'DIAGNOSIS//ICD//' || version || '{edition}//' || code,
                hadm_id, NULL FROM coded WHERE code NOTNULL
            UNION ALL SELECT subject_id, greatest(charttime, result_time), 'LAB//{result}' || itemid || '//mg/dL',
                NULL, flag FROM results
            UNION ALL SELECT subject_id, charttime, 'LAB//SPECIMEN_COLLECTED//' || itemid, NULL, NULL FROM labevents
            ) t(s, t, code, h, flag)""")
        columns = f"* EXCLUDE ({', '.join(drop)})" if drop else "*"
        for shard, name in enumerate(("train", "held_out")):
            (folder / "data" / name).mkdir(parents=True)
            events = database.sql(
                f"SELECT {columns} FROM events WHERE subject_id % 2 = {shard} ORDER BY 1, 2 NULLS FIRST"
            )
            events.to_parquet(str(folder / "data" / name / "0.parquet"))
        if splits:
            (folder / "metadata").mkdir()
            listed = database.sql(f"FROM (VALUES {', '.join(map(str, splits))}) t(subject_id, split)")
            listed.to_parquet(str(folder / "metadata" / "subject_splits.parquet"))
    return folder
