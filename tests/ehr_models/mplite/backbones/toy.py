"""Small histories and models for the backbones' tests. Needs only PyTorch and NumPy."""

from functools import cache

import numpy as np
import torch

from ehr_models.data.visits.samples import Histories, Vocabulary
from ehr_models.metrics import CodeTargets
from ehr_models.mplite.backbones import BACKBONES
from ehr_models.mplite.model import MPLite, resident
from ehr_models.mplite.settings import paper_settings
from ehr_models.protocol import Setup
from ehr_models.ragged import Ragged, offsets_of

CODES = ("0389", "25000", "25001", "2724", "4019", "41401", "42731", "4280", "42832", "486", "5849", "E8490", "V5861")
UNKNOWN = len(CODES)
VOCABULARY = Vocabulary(CODES, ("lab",))
VARIANTS = {name: {"backbone": name} for name in BACKBONES} | {
    "dipole-general": {"backbone": "dipole", "attention": "general"},
    "dipole-concatenation": {"backbone": "dipole", "attention": "concatenation"},
    "hitanet-timestamps": {"backbone": "hitanet", "timestamps": True},
}
NO_DROPOUT = {"dropout": 0.0, "backbone_dropout": 0.0}


def published(backbone):
    shared = {key: value for key, value in paper_settings().items() if "." not in key}
    return shared | dict(BACKBONES[backbone].defaults) | {"backbone": backbone}


def small(variant, **changes):
    chosen = VARIANTS[variant]
    return (
        published(chosen["backbone"]) | chosen | {"backbone_size": 16, "lab_input": "none", "batch_size": 16} | changes
    )


def histories(patients, days=None, answers=None):
    """`patients` lists each one's visits, and those their codes. Visits are 20 days apart unless `days` differs."""
    lengths = np.array([len(visits) for visits in patients])
    days = days or [range(20 * (length - 1), -1, -20) for length in lengths]
    return Histories(
        patients=np.arange(len(patients)),
        visits=Ragged(np.arange(lengths.sum()), offsets_of(lengths)),
        codes=Ragged.from_rows(visit for visits in patients for visit in visits),
        days=np.concatenate([list(own) for own in days]).astype(float),
        labs=Ragged.from_rows([] for _ in patients),
        targets=CodeTargets(Ragged.from_rows(answers or [[0] for _ in patients])),
        vocabulary=VOCABULARY,
        groups={},
    )


def awkward_patients():
    """One visit; no known code at all, at first, midway or at last; every code; more visits than HiTANet reads."""
    long = [[visit % UNKNOWN] for visit in range(53)]
    return [[[1, 4]], [[UNKNOWN]], [[], [2]], [[3], [], [7, 8]], [[5, 6], []], long, [list(range(UNKNOWN)), [9]]]


@cache
def cohort(seed=0, size=60):
    """Patients whose codes recur: each has three, shows most of them at every visit, and all at the next."""
    rng = np.random.default_rng(seed)
    own = [np.sort(rng.choice(UNKNOWN, 3, replace=False)) for _ in range(size)]
    patients = [[codes[rng.random(3) < 0.9].tolist() for _ in range(rng.integers(1, 5))] for codes in own]
    awkward = awkward_patients()
    return histories(patients + awkward, answers=[codes.tolist() for codes in own] + [[0]] * len(awkward))


def batch_of(split, device="cpu"):
    return resident(split, device).batches[0]


def filled_batch_of(split, device="cpu"):
    batcher = resident(split, device).batcher
    (packed,), _, shape = next(batcher.runs(np.arange(len(batcher)), len(batcher), fill=True))
    return batcher.unpack(packed, shape)


def model_of(variant, device="cpu", seed=0, epochs=100, fast=True, **changes):
    return MPLite(
        Setup(
            settings=small(variant, **changes), train=cohort(), seed=seed, epochs=epochs, device=device, fast_gpu=fast
        )
    )


def backbone_of(variant, **changes):
    return model_of(variant, **changes).network.backbone.eval()


def output(backbone, *patients, days=None):
    with torch.no_grad():
        return backbone(batch_of(histories(patients, days)))


def differ(one, other):
    return not torch.allclose(one, other, atol=1e-4)


def output_and_gradients(backbone, batch, n_patients):
    """In training mode, of the first `n_patients`."""
    return with_gradients(backbone.train()(batch)[:n_patients], backbone)


def with_gradients(vectors, module):
    direction = torch.randn(vectors.shape, generator=torch.Generator().manual_seed(0)).to(vectors.device)
    names, parameters = zip(*module.named_parameters(), strict=True)
    gradients = torch.autograd.grad(vectors, parameters, direction)
    return {"output": vectors.detach().cpu()} | {name: one.cpu() for name, one in zip(names, gradients, strict=True)}


def assert_same(actual, expected, tolerance=1e-4):
    """Each named tensor agrees to within a share of its largest entry."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).abs().max() <= tolerance * tensor.abs().max() + 1e-6, name
