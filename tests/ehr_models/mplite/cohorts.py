"""Small random cohorts, made without a reader so that they serve on a bare GPU machine too."""

import numpy as np

from ehr_models.data.visits.samples import Histories, LabPool, Vocabulary
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.protocol import Setup
from ehr_models.ragged import Ragged, offsets_of

VOCABULARY = Vocabulary(tuple(f"{400 + code}0" for code in range(40)), tuple(map(str, range(12))))
SETTINGS = {
    "backbone": "gru",
    "backbone_size": 24,
    "head": "plain",
    "lab_input": "random",
    "hidden_size": 10,
    "dropout": 0.0,
    "lr": 1e-2,
    "final_lr": 1e-3,
    "lr_decay": "exponential",
    "batch_size": 16,
}


def bags(random, count, below, most):
    return [sorted(random.choice(below, random.integers(most + 1), replace=False)) for _ in range(count)]


def histories(seed=0, patients=70, task="diagnosis"):
    """Some visits are empty, and some codes are outside the vocabulary. The last visit's codes recur."""
    random, n_codes = np.random.default_rng(seed), len(VOCABULARY.codes)
    offsets = offsets_of(random.geometric(0.5, patients))
    codes = bags(random, offsets[-1], n_codes + 2, 6)
    answers = [sorted({*codes[end - 1], int(random.integers(n_codes))}) for end in offsets[1:]]
    labels = np.array([min(answer) < 5 for answer in answers], np.int64)
    return Histories(
        patients=np.arange(patients),
        visits=Ragged(np.arange(offsets[-1]), offsets),
        codes=Ragged.from_rows(codes),
        days=random.uniform(0, 400, offsets[-1]).astype(np.float32),
        labs=Ragged.from_rows(bags(random, patients, len(VOCABULARY.labs), 4)),
        targets=CodeTargets(Ragged.from_rows(answers)) if task == "diagnosis" else ClassTargets(labels, ("no", "yes")),
        outcome=("428",),
        vocabulary=VOCABULARY,
        groups={},
    )


def pool(seed=0, rows=90):
    random = np.random.default_rng(seed)
    labs = bags(random, rows, len(VOCABULARY.labs), 4)
    codes = Ragged.from_rows([[3 * item for item in row] for row in labs])
    return LabPool(labs=Ragged.from_rows(labs), codes=codes, vocabulary=VOCABULARY, fingerprint=str(seed))


def setup(train, *, seed=0, epochs=4, device="cpu", fast_gpu=True, fast_cpu=False, pretrained=None, **changes):
    return Setup(
        settings=SETTINGS | changes,
        train=train,
        seed=seed,
        epochs=epochs,
        device=device,
        fast_gpu=fast_gpu,
        fast_cpu=fast_cpu,
        pretrained=pretrained,
    )
