from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehr_models.data.visits import latest_labs
from ehr_models.data.visits.latest_labs import LARGEST_ITEM, LatestLabs
from ehr_models.errors import InputError

ITEMS = st.sampled_from([0, 9, 10, 50_800, LARGEST_ITEM])
ROW = st.tuples(st.integers(0, 2), ITEMS, st.sampled_from([0, 1, 2, 2**31, 2**33]), st.integers(0, 1))


@given(st.lists(st.lists(ROW, max_size=20), max_size=5))
def test_it_matches_a_plain_search(batches):
    latest = LatestLabs(3)
    with patch.object(latest_labs, "MERGE_AFTER", 2):
        for batch in batches:
            latest.add(*np.array(batch, np.int64).reshape(-1, 4).T)
    measured, abnormal, names = latest.finish()
    for patient in range(3):
        rows = sorted((row for batch in batches for row in batch if row[0] == patient), key=lambda r: (-r[2], r[3]))
        flags = {str(item): flag for _, item, _, flag in rows}
        assert names[measured.tolist()[patient]].tolist() == sorted(flags)
        assert names[abnormal.tolist()[patient]].tolist() == sorted(item for item in flags if flags[item])


def test_more_items_than_fit_are_refused():
    zeros = np.zeros(4096, np.int64)
    with pytest.raises(InputError, match="at most 4,095 lab items"):
        LatestLabs(364_627).add(zeros, np.arange(4096), zeros, zeros)
