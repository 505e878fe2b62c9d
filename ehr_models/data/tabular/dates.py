"""A table's column of dates, read as every other date is."""

import numpy as np
import pandas as pd

from ehr_models.data.files.scan import connect
from ehr_models.data.files.values import WANTED, Column, Values
from ehr_models.data.tabular.columns import TextTable
from ehr_models.errors import InputError


def dates_in(table: TextTable, name: str) -> np.ndarray:
    """Each row's, as datetime64. Years alone will do."""
    text = table.text(name)
    if text.hasnans:
        raise InputError(
            f"{table.at(text.isna().idxmax())}: {name!r} is empty ({text.isna().sum():,} such in all), so the row "
            "cannot be placed in time. Fill it in or remove the row."
        )
    places, written = pd.factorize(text)
    if written.str.fullmatch(r"(19|2\d)\d\d(\.0)?").all():
        return written.str[:4].to_numpy(str).astype("M8[Y]")[places]
    readings = _readings(written.to_numpy(object))
    best, other = sorted(readings, key=lambda dates: np.isnat(dates).sum())
    if (unread := np.isnat(best)[places]).any():
        raise InputError(
            f"{table.at(text.index[unread.argmax()])}: {name!r} is {text.iloc[unread.argmax()][:40]!r}, which is a "
            f"placeholder or is not {WANTED['time']} ({unread.sum():,} such in all). Correct it or remove the row."
        )
    if not np.isnat(other).any() and (best != other).any():
        raise InputError(
            f"The dates in {name!r} of {table.file} could have the day or the month first. Write them as YYYY-MM-DD."
        )
    return best[places]


def _readings(texts: np.ndarray) -> list[np.ndarray]:
    """With the day first and with the month first. What is no real date is NaT."""
    readings = []
    with connect(cpus=1) as scanner:
        scanner.database.register("cells", pd.DataFrame({"place": np.arange(len(texts)), "raw_date": texts}))
        for day_first in (True, False):
            values = Values(Column("date", "time", day_first=day_first))
            query = f"""SELECT CASE WHEN {values.is_good} THEN parsed_date END AS date
                        FROM (SELECT place, {values.parsed} AS parsed_date FROM cells) ORDER BY place"""
            dates = scanner.database.execute(query).fetchnumpy()["date"]
            readings.append(np.ma.filled(dates, np.datetime64("NaT")).astype("M8[s]"))
    return readings
