"""What an MPLite study can tell before it starts: how large its models are."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import product

from ehr_models.data.visits.samples import Histories
from ehr_models.protocol import Build, Settings, Setup
from studies.engine.space import Range, Space

# Weights, gradients, Adam's two averages, the best epoch's copy, and a checkpoint on its way out.
COPIES_IN_MEMORY = 14
BATCH_BYTES, PATIENT_BYTES = 100_000_000, 8_000  # the logits of a validation batch; a history and its lab features


def largest_settings(space: Space) -> list[Settings]:
    """For each kind of model in the space, the paper's setting and the one with every size at its highest."""
    sizes = {
        key: domain.high if isinstance(domain, Range) else max(domain)
        for key, domain in space.dimensions.items()
        if key.endswith("_size")
    }
    keys = "backbone", "head", "lab_input"
    kinds = [dict(zip(keys, kind, strict=True)) for kind in product(*map(space.choices, keys))]
    largest = [space.settings(kind | sizes) for kind in kinds]
    return [*largest, *map(space.default_settings, largest)]


def footprint(build: Build, train: Histories, candidates: Iterable[Settings]) -> tuple[int, int]:
    """The bytes of weights and of memory that the largest of the `candidates` takes, found by building them."""
    weight_bytes = trial_bytes = 0
    for settings in {repr(one): one for one in candidates}.values():
        with suppress(Exception):  # such as a user's backbone that needs a GPU; its trials will say what is wrong
            model = build(Setup(settings=settings, train=train))
            weights, state = (sum(one.nbytes for one in part.values()) for part in (model.weights(), model.state()))
            # Pretraining's network has a decoder to every code, whatever the task.
            encoder = 4 * settings["hidden_size"] * (len(train.vocabulary.labs) + len(train.vocabulary.codes))
            own = max(weights, state // 3, encoder * (settings["lab_input"] == "pretrained"))
            activations = settings["backbone_size"] * model.network.backbone.bytes_per_unit  # type: ignore[attr-defined]
            data = BATCH_BYTES + PATIENT_BYTES * len(train.targets)
            weight_bytes = max(weight_bytes, own)
            trial_bytes = max(trial_bytes, COPIES_IN_MEMORY * own + activations + data)
    return weight_bytes, trial_bytes
