"""Rows that are copies of each other must share a split. Rows that are equal by chance need not.

Shapes: S samples, D distinct rows, F columns.
"""

import hashlib

import numpy as np

from ehr_models.errors import InputError

COLUMNS_TRIED = 2_000  # to judge how unlikely a row is
COLUMNS_USED = (24, 200)  # the most varied of those; fewer in a long table, since each pair of them is counted
MOST_PAIRS = 4_000_000  # of two columns' values, for one to be judged given the other
LARGEST_SHARE = 0.15  # of the rows, for what must stay together: more would fill a split
FEW_ROWS = 20
BLOCK_BYTES = 2**24


def row_digests(values: np.ndarray) -> np.ndarray:
    """A number for each row, which only equal rows share, on any machine."""
    digests = bytearray()
    for block in np.array_split(values, 1 + values.nbytes // BLOCK_BYTES):
        # Zero and NaN each have several spellings in bits.
        for row in np.ascontiguousarray(
            np.where(np.isnan(block), np.nan, block + 0) if block.dtype.kind == "f" else block
        ):
            digests += hashlib.blake2b(row.data, digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


def units_of(values: np.ndarray, labels_S: np.ndarray, patients_S: np.ndarray) -> np.ndarray:
    """Each row's patient, or the first of the patients whom copied rows join."""
    values_SF = values.reshape(len(values), -1)
    keys_S = row_digests(values_SF) + np.unique(labels_S, return_inverse=True)[1].astype(np.uint64)
    _, first_D, row_S, sizes_D = np.unique(keys_S, return_index=True, return_inverse=True, return_counts=True)
    shared_D = np.bincount(row_S, patients_S != patients_S[first_D][row_S]) > 0
    # A row that fills much of a table is a default, such as that of a form left empty.
    shared_D &= sizes_D <= max(FEW_ROWS, len(row_S) / FEW_ROWS)
    if not shared_D.any():
        return patients_S
    tried_DF = values_SF[:, :: -(-values_SF.shape[1] // COLUMNS_TRIED)][first_D]
    copied_S = _beyond_chance(shared_D, _expected_twins(tried_DF))[row_S]
    return _joined(patients_S, copied_S, first_D[row_S]) if copied_S.any() else patients_S


def copy_notes(units_S: np.ndarray, patients_S: np.ndarray, splits_S: np.ndarray) -> list[str]:
    if not (joined := len(np.unique(patients_S)) - len(np.unique(units_S))):
        return []
    _, first, unit_S = np.unique(units_S, return_index=True, return_inverse=True)
    outcome = (
        "They share a split, but the intervals count them as different people, and so are too narrow."
        if (splits_S == splits_S[first][unit_S]).all()
        else "The split file puts some in different splits, so the scores are too high."
    )
    return [f"{joined:,} patients have rows that are copies of another's. {outcome}"]


def _expected_twins(values_DF: np.ndarray) -> np.ndarray:
    """How many equal rows chance would give each row. Of two estimates, the higher counts."""
    columns = [(np.unique(one, return_inverse=True)[1], np.isnan(one)) for one in values_DF.T]
    n_used = int(np.clip(np.sqrt(2e8 / len(values_DF)), *COLUMNS_USED))
    columns = sorted(columns, key=lambda one: np.square(np.bincount(one[0])).sum())[:n_used]
    return np.maximum(len(values_DF) * _chances(columns), _from_near_twins([value_D for value_D, _ in columns]))


def _chances(columns: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Of each row, as a product over its cells. A cell is as likely as the earlier cell that best implies it says."""
    chances_D, earlier = np.ones(len(columns[0][0])), list[tuple[np.ndarray, int, np.ndarray]]()
    for value_D, missing_D in columns:
        counts = np.bincount(value_D)
        alike_D = counts[value_D]
        chance_D = alike_D / len(value_D)
        for given_D, n_given, others_D in earlier:
            if n_given * len(counts) <= MOST_PAIRS:
                pair_D = given_D * len(counts) + value_D
                np.maximum(chance_D, (np.bincount(pair_D) - 1)[pair_D] / others_D, out=chance_D)
        # Missing and usual values come in blocks, as a panel of tests does, or the zeros of a one-hot code.
        chances_D *= np.where(missing_D | (2 * alike_D > len(value_D)), 1, chance_D)
        earlier.append((value_D, len(counts), np.maximum(alike_D - 1, 1)))
    return chances_D


def _from_near_twins(columns: list[np.ndarray]) -> np.ndarray:
    """Where chance makes equal rows, it also makes rows that differ in one cell. Copying makes none."""
    random = np.random.default_rng(0)
    terms = [random.integers(2**58, size=value_D.max() + 1) for value_D in columns]
    total_D = sum(term[value_D] for term, value_D in zip(terms, columns, strict=True))
    expected_D = np.zeros(len(columns[0]))
    for term, value_D in zip(terms, columns, strict=True):
        _, rest_D, sizes = np.unique(total_D - term[value_D], return_inverse=True, return_counts=True)
        np.maximum(expected_D, (sizes[rest_D] - 1) * np.bincount(value_D)[value_D] / len(value_D), out=expected_D)
    return expected_D


def _beyond_chance(shared_D: np.ndarray, expected_D: np.ndarray) -> np.ndarray:
    """The shared rows among the least likely ones, as far as chance would explain under a tenth of them."""
    order = np.argsort(expected_D, kind="stable")
    seen, by_chance = np.cumsum(shared_D[order]), np.cumsum(expected_D[order])
    unexplained = (seen >= 10 * by_chance + 5) | (by_chance < 1e-3)
    return shared_D & (expected_D <= expected_D[order][unexplained].max(initial=-1))


def _joined(patients_S: np.ndarray, copied_S: np.ndarray, original_S: np.ndarray) -> np.ndarray:
    from scipy.sparse import coo_array  # slow to import, and few tables get here
    from scipy.sparse.csgraph import connected_components

    names, patient_S = np.unique(patients_S, return_inverse=True)
    links = patient_S[copied_S], patient_S[original_S[copied_S]]
    groups = connected_components(coo_array((np.ones(len(links[0])), links), (len(names),) * 2), directed=False)[1]
    first = np.unique(groups, return_index=True)[1]
    largest = np.bincount(groups[patient_S])[np.bincount(groups) > 1].max()
    if largest > max(FEW_ROWS, LARGEST_SHARE * len(patients_S), 3 * np.bincount(patient_S).max()):
        raise InputError(
            f"Copied rows join subjects with {largest:,} of the {len(patients_S):,} rows, too many to keep in one "
            "split. Remove the copies, or correct their subjects."
        )
    return names[first[groups[patient_S]]]
