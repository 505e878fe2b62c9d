"""A dataset of records with fewer features, or fewer training patients."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ehr_models.data.splits import by_rarity, queues_by_stratum
from ehr_models.data.tabular.records import Records
from ehr_models.protocol import Dataset
from ehr_models.storage import digest


def with_features(data: Dataset[Records], names: Sequence[str]) -> Dataset[Records]:
    places = [place for place, feature in enumerate(data.train.features) if feature.name in names]
    train, valid, test = (
        replace(split, values=split.values[:, places], features=tuple(split.features[place] for place in places))
        for split in (data.train, data.valid, data.test)
    )
    return replace(data, train=train, valid=valid, test=test, fingerprint=digest(data.fingerprint, places))


def with_training_share(data: Dataset[Records], share: float, seed: int) -> Dataset[Records]:
    """That share, rounded up, of each class's training patients. Under one seed, a smaller share lies in a larger.

    A patient with several classes counts towards the rarest.
    """
    train, labels_S = data.train, data.train.targets.labels
    patients, patient_S = np.unique(train.patients, return_inverse=True)
    queues = queues_by_stratum(patients, patient_S, by_rarity(labels_S), seed, "subset")
    kept_S = np.isin(patient_S, np.concatenate([queue[: math.ceil(share * len(queue) - 1e-9)] for queue in queues]))
    fewer = replace(
        train,
        patients=train.patients[kept_S],
        values=train.values[kept_S],
        targets=replace(train.targets, labels=labels_S[kept_S]),
        groups={name: members[kept_S] for name, members in train.groups.items()},
    )
    return replace(data, train=fewer, fingerprint=digest(data.fingerprint, kept_S))
