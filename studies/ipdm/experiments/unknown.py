"""Unknown features: can a model that never saw a feature guess it from its description?"""

from functools import partial

import numpy as np

from ehr_models.ipdm.probes import GuessTargets, guesses
from studies.engine.evaluation.intervals import estimates
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Cell, Figure, Section, Table
from studies.engine.report.words import listed
from studies.ipdm.experiments.cells import Comparisons, NotRun
from studies.ipdm.experiments.methods import one_expert

TRAINED_ON = ("sel", "easy")
FEWEST_KNOWN = 10  # test patients with a true value
RANDOM = "random variable"
COLUMNS = {
    "distance": "paper's D",
    "shuffled_distance": "D, shuffled",
    "kl": "KL",
    "shuffled_kl": "KL, shuffled",
    "spearman": "Spearman",
    "shuffled_spearman": "Spearman, shuffled",
}


def unknown_features(task: Comparisons) -> Section:
    if not task.feature_sets:
        raise NotRun("The feature sets are ADNI's.")
    model, conditions = one_expert(task.text), [task.feature_sets[name] for name in TRAINED_ON]
    whole, seen = task.feature_sets["all"].data.test, {one for c in conditions for one in c.data.test.features}
    truths = {
        feature.description: values
        for feature, values in zip(whole.features, whole.values.T, strict=True)
        if feature not in seen
        and feature.categories is None
        and len(np.unique(whole.patients[~np.isnan(values)])) >= FEWEST_KNOWN
    }
    if not truths:
        raise NotRun(f"No feature outside {listed(TRAINED_ON)} is known for {FEWEST_KNOWN} test patients.")
    truths[RANDOM] = np.random.default_rng(0).random(len(whole.targets))
    trained = task.probe(model, conditions, partial(guesses, [*truths]), "guesses", [*truths])

    rows: list[list[Cell]] = []
    ranks: dict[str, dict[str, dict[str, float]]] = {}
    for condition, result in zip(conditions, trained, strict=True):
        seeds = result.predictions("guesses")
        for place, (name, truth) in enumerate(truths.items() if seeds else ()):
            known, random = ~np.isnan(truth), np.random.default_rng(place)
            paired = [np.stack([one[known, place], random.permutation(one[known, place])], 1) for one in seeds]
            measured = estimates(GuessTargets(truth[known]), whole.patients[known], paired)
            scores = {metric: measured[metric].summary() for metric in COLUMNS}
            distance = scores["distance"]["mean"]
            rows.append([condition.label, name, int(known.sum()), 1 / distance if distance else None, *scores.values()])
            ranks.setdefault(condition.label, {})[name] = scores["spearman"]
    if not rows:
        raise NotRun("Every seed diverged.")
    clauses = (
        f"{sum(one['low'] > 0 for name, one in own.items() if name != RANDOM)} of {len(own) - 1} with {label}"
        for label, own in ranks.items()
    )
    return Section(
        "Unknown features",
        f"The guess clearly rises with the truth for {listed(clauses)}.",
        [Figure("unknown_features", [interval_panel("Spearman's correlation of guess and truth", ranks, marks=[0])])],
        [Table("unknown_features", ["trained on", "feature", "records", "similarity 1 / D", *COLUMNS.values()], rows)],
        "The guess is the product of the vectors at [CLS] and at a mask in the value's place. The paper's D ignores "
        "whose guess is whose unless it beats the shuffled records, and can be negative; KL is D with both sides "
        "summing to 1. A feature that goes with the diagnosis can correlate without being understood.",
    )
