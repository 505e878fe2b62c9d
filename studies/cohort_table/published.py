"""The counts that the MPLite and IPDM papers, or their code, give. They were not recomputed."""

# By source and row: training, validation, test and all.
Counts = dict[str, tuple[int | None, int | None, int | None, int | None]]

NEXT_VISIT: dict[str, Counts] = {
    "MIMIC-III": {
        "patients": (6000, 493, 1000, 7493),
        "returning patients": (None, None, None, 7537),
        "single visit patients": (None, None, None, 38_983),
        "single visit patients with code and lab": (None, None, None, 26_092),
        "single visit patients with known code": (None, None, None, 26_085),
        "codes": (None, None, None, 4880),
        "lab items": (None, None, None, 697),
    },
    "MIMIC-IV": {"patients": (8000, 1000, 1000, 10_000), "codes": (None, None, None, 6102)},
}
NEXT_VISIT_CAVEAT = "The paper's vocabularies come from all patients, and these from training patients alone."


def _by_class(**classes: tuple[int, int]) -> Counts:
    classes["samples"] = sum(train for train, _ in classes.values()), sum(test for _, test in classes.values())
    return {name: (train, None, test, train + test) for name, (train, test) in classes.items()}


RECORDS: dict[str, Counts] = {
    "ad_diagnosis": _by_class(normal=(3127, 675), impaired=(3903, 895), dementia=(1963, 430)),
    "ad_progression": _by_class(keep=(224, 28), worse=(315, 52)),
    "icu_death": _by_class(live=(88_838, 18_301), die=(30_084, 5960)),
}
RECORDS_CAVEAT = "The paper has no validation split, and --protocol paper comes closest to its rules."
