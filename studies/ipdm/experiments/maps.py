"""t-SNE of the raw features beside the learned embeddings.

A report goes to MLflow, so it shows groups of patients. The figure with a dot for each record stays in private/.
Shapes: S samples, C classes.
"""

import numpy as np

from ehr_models.data.splits import FEWEST_SHARING
from ehr_models.data.tabular.encoding import fit_columns, numeric
from ehr_models.data.tabular.records import Records
from ehr_models.ipdm.probes import embeddings
from ehr_models.storage import replacing
from studies.engine.evaluation.intervals import estimates
from studies.engine.report.content import Cell, Figure, Panel, Section, Series, Table
from studies.engine.report.figures import draw
from studies.engine.report.page import SYNTHETIC
from studies.engine.report.words import listed, with_interval
from studies.ipdm.experiments.cells import Comparisons, NotRun
from studies.ipdm.experiments.methods import one_expert

MOST_SAMPLES, NEIGHBOURS = 2000, 10


def tsne(task: Comparisons) -> Section:
    model, conditions = one_expert(task.text), list(task.feature_sets.values())[:4] or [task.usual]
    trained = task.probe(model, conditions, embeddings, "embeddings")
    rows: list[list[Cell]] = []
    grouped, dotted, clauses = [], [], []
    for condition, result in zip(conditions, trained, strict=True):
        test = condition.data.test
        if not result.complete or len(np.unique(test.patients)) < 2 * FEWEST_SHARING:
            continue
        shown = np.sort(np.random.default_rng(0).permutation(len(test.targets))[:MOST_SAMPLES])
        spaces = {
            "raw features": [numeric(test.values, fit_columns(condition.data.train))],
            "embeddings": result.predictions("embeddings"),
        }
        scores = []
        for name, seeds in spaces.items():
            points, label = _mapped(seeds[0][shown]), f"{name}, {condition.label}"
            dotted.append(_panel(label, test, shown, points, grouped=False))
            grouped.append(_panel(label, test, shown, points, grouped=True))
            votes = [_votes(vectors, test, shown) for vectors in seeds]
            scores.append(estimates(test.targets, test.patients, votes, seeded=name == "embeddings")["auroc"].summary())
        rows.append([condition.label, *scores])
        clauses.append(f"{with_interval(scores[1])} against {with_interval(scores[0])} with {condition.label}")
    if not rows:
        raise NotRun(f"It needs a trained model and {2 * FEWEST_SHARING} test patients.")
    private = task.session.folder.private / f"{task.name}_tsne.pdf"
    with replacing(private) as file:
        file.write(draw(Figure("tsne", dotted, 2), ["pdf"], SYNTHETIC * task.usual.data.synthetic)["pdf"])
    return Section(
        "t-SNE",
        f"A record's neighbours tell its class, among embeddings against raw features, with AUROC {listed(clauses)}.",
        [Figure("tsne", grouped, 2)],
        [Table("neighbours", ["neighbours' AUROC", *spaces], rows)],
        f"The maps show test records under the first seed of one expert that reads text only. A dot is the centre of "
        f"nearby records of one class from at least {FEWEST_SHARING} patients; private/{private.name} has them all. "
        f"The table covers every seed: the {NEIGHBOURS} nearest records of other patients vote, before t-SNE.",
    )


def _mapped(vectors: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE

    return TSNE(perplexity=min(30, (len(vectors) - 1) / 3), init="random", random_state=0).fit_transform(vectors)


def _votes(vectors: np.ndarray, test: Records, voters: np.ndarray) -> np.ndarray:
    from sklearn.metrics import pairwise_distances_chunked

    patient_S, labels_S = np.unique(test.patients, return_inverse=True)[1], test.targets.labels
    ballots = np.eye(len(test.targets.classes))[labels_S[voters]]

    def vote(distances: np.ndarray, start: int) -> np.ndarray:
        distances[patient_S[start : start + len(distances), None] == patient_S[voters]] = np.inf
        nearest = np.argsort(distances, 1, kind="stable")[:, :NEIGHBOURS]
        return (ballots[nearest] * np.isfinite(np.take_along_axis(distances, nearest, 1))[..., None]).mean(1)

    return np.concatenate(
        list(pairwise_distances_chunked(vectors, vectors[voters], reduce_func=vote, working_memory=64))
    )


def _panel(label: str, test: Records, shown: np.ndarray, points: np.ndarray, *, grouped: bool) -> Panel:
    series = []
    for place, name in enumerate(test.targets.classes):
        own = test.targets.labels[shown] == place
        dots = centres(points[own], test.patients[shown][own]) if grouped else points[own]
        series.append(Series(dots[:, 0], dots[:, 1], "dots" if grouped else "specks", name, place))
    return Panel(series=series, x_label=label)


def centres(points: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """The means of groups of nearby points: a group is halved while both halves have enough patients."""

    def enough(rows: np.ndarray) -> bool:
        return len(np.unique(patients[rows])) >= FEWEST_SHARING

    found, waiting = [], [rows for rows in [np.arange(len(points))] if enough(rows)]
    while waiting:
        rows = waiting.pop()
        halves = np.array_split(rows[np.argsort(points[rows, np.ptp(points[rows], axis=0).argmax()])], 2)
        if all(map(enough, halves)):
            waiting += halves
        else:
            found.append(points[rows].mean(0))
    return np.reshape(found, (-1, 2))
