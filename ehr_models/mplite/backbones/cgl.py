"""CGL (Lu et al., 2021) without notes: code vectors come from a graph of training patients and codes.

B links patients to their codes. A_ij is 1 + the levels that two codes share if they share a visit, and otherwise 0.
With rn for row normalisation and f = ReLU(BatchNorm(Linear)):

    Phi = rn(sigmoid(mu_j A_ij + theta_j))        P1 = f(P0 + rn(B) C0 W)
    C1 = f(C0 + rn(B') P0 W + Phi C0)             C2 = f(C1 + rn(B') P1 W + Phi C1)
    v_t = mean of the visit's C2        h_t = GRU        o = sum of softmax(u . W h_t) h_t

Shapes: P training patients, K values of A above 0.
"""

from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ehr_models.data.visits.samples import Histories, Vocabulary
from ehr_models.mplite.backbones.base import Backbone
from ehr_models.mplite.backbones.graphs import Incidence, hold
from ehr_models.mplite.backbones.layers import States, embedding
from ehr_models.mplite.batches import Batch
from ehr_models.mplite.icd_tree import CATEGORY, ROOT, tree_paths
from ehr_models.nn.linear import Linear
from ehr_models.protocol import Settings

LEVEL_SIZE, ATTENTION_SIZE = 32, 32
P0_SIZE, P1_SIZE = 16, 32
C0_SIZE, C1_SIZE, C2_SIZE = ROOT * LEVEL_SIZE, 64, 128
STRENGTHS = 4  # distinct codes share at most category, section and chapter

Cells = tuple[np.ndarray, np.ndarray]


@lru_cache(maxsize=2)
def counted(train: Histories) -> tuple[Cells, Cells]:
    """The cells of B, and of A with a block of columns for each of its values. Only input visits count."""
    n_codes, paths = len(train.vocabulary.codes), tree_paths(train.vocabulary.codes)
    visits = train.codes.keep(train.codes.values < n_codes).take(train.visits.values)
    patients = train.visits.owners[visits.owners]
    companions = visits.take(visits.owners)
    i, j = np.divmod(np.unique(visits.values[companions.owners] * n_codes + companions.values), n_codes)
    i, j = i[i != j], j[i != j]
    shared = sum(paths[i, level] == paths[j, level] for level in range(CATEGORY, ROOT))
    return np.divmod(np.unique(patients * n_codes + visits.values), n_codes), (i, shared * n_codes + j)


def _activation(size: int) -> nn.Module:
    # Every step sees the whole graph, so its statistics are the population's and need no running estimate.
    return nn.Sequential(nn.BatchNorm1d(size, track_running_stats=False), nn.ReLU())


class Collaboration(nn.Module):
    """Works out C2. It holds patient-level data."""

    paths: Tensor

    def __init__(self, train: Histories) -> None:
        super().__init__()
        paths = tree_paths(train.vocabulary.codes)[:, :ROOT]
        n_patients, n_codes, (b, a) = len(train.visits), len(paths), counted(train)
        hold(self, paths=paths)
        self.b, self.a = Incidence(*b, (n_patients, n_codes)), Incidence(*a, (n_codes, STRENGTHS * n_codes))
        self.nodes, self.p0 = embedding(int(paths.max()) + 1, LEVEL_SIZE), embedding(n_patients, P0_SIZE)
        self.mu, self.theta = (nn.Parameter(torch.randn(n_codes) * n_codes**-0.5) for _ in range(2))
        self.c0_to_p0 = Linear(C0_SIZE, P0_SIZE, bias=False)
        self.p0_to_c0, self.p1_to_c1 = Linear(P0_SIZE, C0_SIZE, bias=False), Linear(P1_SIZE, C1_SIZE, bias=False)
        self.to_p1 = nn.Sequential(Linear(P0_SIZE, P1_SIZE, bias=False), _activation(P1_SIZE))
        self.to_c1, self.activate_c1 = Linear(C0_SIZE, C1_SIZE, bias=False), _activation(C1_SIZE)
        self.to_c2 = nn.Sequential(Linear(C1_SIZE, C2_SIZE, bias=False), _activation(C2_SIZE))

    def c0(self) -> Tensor:
        return self.nodes.index_select(0, self.paths.flatten()).view(-1, C0_SIZE)

    def phi(self, codes_CH: Tensor) -> Tensor:
        """Phi times `codes_CH`: a rank-one term, as if A were all 0, and a sparse one for what A adds."""
        strengths_K1 = torch.arange(1, STRENGTHS + 1, device=codes_CH.device)[:, None]
        base_C = self.theta.sigmoid()
        extra_KC = (self.mu * strengths_K1 + self.theta).sigmoid() - base_C
        sums_CH = base_C @ codes_CH + self.a((extra_KC[:, :, None] * codes_CH).flatten(0, 1))
        return sums_CH / (base_C.sum() + self.a(extra_KC.view(-1, 1)))

    def forward(self) -> Tensor:
        # Products are grouped so that the graphs multiply the narrower matrix.
        c0 = self.c0()
        p1 = self.to_p1(self.p0 + self.b.mean(self.c0_to_p0(c0)))
        from_p0, from_p1 = self.b.mean(torch.cat([self.p0, p1], 1), transposed=True).split([P0_SIZE, P1_SIZE], 1)
        own = self.to_c1(c0)
        c1 = self.activate_c1(own + from_p0 @ self.to_c1(self.p0_to_c0.weight) + self.phi(own))
        return self.to_c2(c1 + self.p1_to_c1(from_p1) + self.phi(c1))


class CGL(Backbone):
    defaults: ClassVar = {"backbone_size": 200}
    c2: Tensor

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        self.width = size = settings["backbone_size"]
        self.register_buffer("c2", torch.zeros(len(vocabulary.codes), C2_SIZE))
        self.states = States(C2_SIZE, size)
        self.score = nn.Sequential(Linear(size, ATTENTION_SIZE, bias=False), Linear(ATTENTION_SIZE, 1, bias=False))

    def study(self, train: Histories) -> None:
        self.scaffold = Collaboration(train)
        self.settle()

    @torch.no_grad()
    def settle(self) -> None:
        self.c2.copy_(self.scaffold())

    def forward(self, batch: Batch) -> Tensor:
        codes_CH = self.scaffold() if self.training else self.c2
        states_VH = self.states(batch.visits.mean(codes_CH.index_select(0, batch.codes_N)), batch.patients)
        return batch.patients.pool(self.score(states_VH), states_VH)
