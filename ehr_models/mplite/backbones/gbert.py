"""G-BERT (Shang et al., 2019) without medications or its own pretraining.

One graph-attention layer runs twice over the tree: parents attend to their children, then codes to their ancestors.
A visit is [CLS] and its codes, without positions, through a Transformer. o = mean of ReLU(W cls_t + b).
"""

from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.mplite.backbones.attention import HEADS, TransformerLayer, whole_heads
from ehr_models.mplite.backbones.base import Backbone
from ehr_models.mplite.backbones.graphs import Graph, Neighbourhood
from ehr_models.mplite.backbones.layers import embedding
from ehr_models.mplite.batches import Batch
from ehr_models.mplite.icd_tree import CATEGORY, CODE, ROOT, SECTION, tree_paths
from ehr_models.nn.dropout import Dropout
from ehr_models.nn.linear import Linear
from ehr_models.protocol import Settings


class Ontology(nn.Module):
    def __init__(self, paths: np.ndarray, size: int) -> None:
        super().__init__()
        nodes, paths = np.unique(paths[:, [CODE, CATEGORY, SECTION, ROOT]], return_inverse=True)
        self.children_of = Graph(paths[:, 1:], paths[:, :-1], len(nodes))
        self.ancestors_of = Graph(paths[:, :1], paths[:, 1:], len(nodes))
        self.nodes = embedding(len(nodes), size)
        self.projection = Linear(size, size, bias=False)
        self.as_target, self.as_source = embedding(HEADS, size // HEADS), embedding(HEADS, size // HEADS)
        self.bias = nn.Parameter(torch.zeros(size))

    def attend(self, sources: Tensor, near: Neighbourhood) -> Tensor:
        """Per head: sum over j of softmax(LeakyReLU(a . [W e_i ; W e_j])) W e_j."""
        # (W a) . e is a . (W e), at a fraction of the cost.
        by_head = self.projection.weight.unflatten(1, (HEADS, -1))
        own, other = (sources @ (by_head * a).sum(2) for a in (self.as_target, self.as_source))
        scores_EK = F.leaky_relu(near.edges.spread(near.of_targets(own)) + near.of_edges(other), 0.2)
        return near.edges.pool(scores_EK, near.of_edges(self.projection(sources))) + self.bias

    def forward(self, codes_N: Tensor, *, filled: bool) -> Tensor:
        second = self.ancestors_of.around(codes_N, filled=filled)
        first = self.children_of.around(second.sources, filled=filled)
        # The second pass's sources are distinct and in order, so they are the first pass's targets as they stand.
        enriched = self.attend(self.nodes.index_select(0, first.sources), first)
        return self.attend(enriched, second).index_select(0, second.wanted_places)


class GBERT(Backbone):
    # The rate is G-BERT's own. At MPLite's 1e-2 every unit of the last ReLU dies within an epoch.
    defaults: ClassVar = {"backbone_size": 300, "backbone_dropout": 0.4, "lr": 5e-4}
    bytes_per_unit = 6_000_000

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        self.width = size = whole_heads(settings["backbone_size"])
        dropout = settings["backbone_dropout"]
        self.ontology = Ontology(tree_paths(vocabulary.codes), size)
        self.cls = embedding(1, size)
        self.enter = nn.Sequential(nn.LayerNorm(size), Dropout(dropout))
        self.lower, self.upper = (TransformerLayer(size, size, nn.GELU(), dropout, norm_first=True) for _ in range(2))
        self.output = Linear(size, size)

    def forward(self, batch: Batch) -> Tensor:
        codes_NH = self.ontology(batch.codes_N, filled=batch.visits.filled)
        visits, tokens = batch.visits.lead(self.cls.expand(len(batch.visits), -1), codes_NH)
        cls_VH = self.upper(self.lower(self.enter(tokens), visits), visits, first_only=True)
        return batch.patients.mean(self.output(cls_VH).relu())
