"""The marks of a lab result: HL7's interpretation codes, their names, and the usual words for yes and no."""

from ehr_models.data.files.values import Column, literals

ABNORMAL = (
    *("a", "aa", "h", "hh", "hu", "l", "ll", "lu", "<", ">", "h>", "l<", "pos", "det", "rr", "wr", "r", "ns"),
    *("abnormal", "high", "low", "critical", "critical abnormal", "critical high", "critical low"),
    *("significantly high", "significantly low", "off scale high", "off scale low"),
    *("positive", "detected", "reactive", "weakly reactive", "resistant", "yes", "y", "true", "1", "1.0"),
)
# A change since the last result, or a result that is neither, says nothing of the range.
NORMAL = (
    *("n", "neg", "nd", "nr", "s", "i", "ind", "e", "b", "w", "u", "d"),
    *(
        "normal",
        "negative",
        "not detected",
        "non-reactive",
        "susceptible",
        "intermediate",
        "indeterminate",
        "equivocal",
    ),
    *("delta", "no", "false", "0", "0.0"),
)
FLAG = Column(
    "flag",
    "text",
    optional=True,
    choices=ABNORMAL + NORMAL,
    headings=("flag", "abnormal", "abnormal_flag", "interpretation"),
)


def is_abnormal(marks: tuple[str, ...] = ABNORMAL) -> str:
    return f"coalesce(flag IN ({literals(marks)}), false)::TINYINT"
