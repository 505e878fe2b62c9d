"""GRAM (Choi et al., 2017): a code's vector is a learned mean of its own embedding and its ancestors'.

g_i = sum over i and its ancestors j of softmax(u . tanh(W [e_i ; e_j] + b)) e_j
v_t = tanh(sum of the visit's g_i)        o = a GRU's last state
"""

import numpy as np
from torch import Tensor, nn

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.mplite.backbones.base import Backbone
from ehr_models.mplite.backbones.graphs import Graph
from ehr_models.mplite.backbones.layers import States, embedding
from ehr_models.mplite.batches import Batch
from ehr_models.mplite.icd_tree import LEVELS, tree_paths
from ehr_models.nn.linear import Linear
from ehr_models.protocol import Settings


class AncestorAttention(nn.Module):
    def __init__(self, paths: np.ndarray, size: int) -> None:
        super().__init__()
        n_nodes, (lower, higher) = int(paths.max()) + 1, np.triu_indices(len(LEVELS), 1)
        self.ancestors = Graph(paths[:, lower], paths[:, higher], n_nodes)
        self.nodes = embedding(n_nodes, size)
        # W in two parts, so that each is applied once a node, not once a pair.
        self.own, self.other = Linear(size, size, fan_in=2 * size), Linear(size, size, bias=False, fan_in=2 * size)
        self.score = Linear(size, 1, bias=False)

    def forward(self, wanted: Tensor, *, filled: bool) -> tuple[Tensor, Tensor]:
        """A table of g, and the row of each wanted node."""
        near = self.ancestors.around(wanted, filled=filled)
        sources = self.nodes.index_select(0, near.sources)
        pairs_EH = near.edges.spread(self.own(near.of_targets(sources))) + near.of_edges(self.other(sources))
        return near.edges.pool(self.score(pairs_EH.tanh()), near.of_edges(sources)), near.wanted_places


class GRAM(Backbone):
    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        self.width = size = settings["backbone_size"]
        self.vectors = AncestorAttention(tree_paths(vocabulary.codes), size)
        self.states = States(size, size)

    def last_state(self, table: Tensor, rows_N: Tensor, batch: Batch) -> Tensor:
        return batch.patients.last(self.states(batch.visits.bag(table, rows_N).tanh(), batch.patients))

    def forward(self, batch: Batch) -> Tensor:
        table, rows_N = self.vectors(batch.codes_N, filled=batch.visits.filled)
        return self.last_state(table, rows_N, batch)
