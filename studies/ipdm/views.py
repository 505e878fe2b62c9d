"""The report's sections on IPDM's templates and experts."""

from itertools import islice

import numpy as np

from studies.engine.report.content import Cell, Figure, Panel, Section, Series, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.sections.training_checks import curve
from studies.engine.report.words import number

MOST_TEMPLATES = 12
FAST_GATE = 0.005
STARVED = 0.25  # of an even share


def templates(evidence: Evidence) -> Section | None:
    groups = evidence.grouped(lambda run: f'"{run.settings["template"]}"')
    if len(groups) < 2:
        return Section("Templates", f"Every scored trial used the template {next(iter(groups))}.") if groups else None
    rows: list[list[Cell]] = [
        [runs[0].settings["template"], len(runs), evidence.score(runs[0])] for runs in groups.values()
    ]
    worst = number(evidence.score([*groups.values()][-1][0]))
    return Section(
        "Templates",
        f"Among {len(groups)} templates, {evidence.lead(groups)}" + f"; the last has {worst}" * (len(groups) > 2) + ".",
        [Figure("templates", [evidence.rows_panel(dict(islice(groups.items(), MOST_TEMPLATES)))])],
        [Table("templates", ["template", "trials", f"best {evidence.score_name}"], rows, MOST_TEMPLATES)],
        "The trials' other settings differ too, so a template that was tried once may only have met a poor rate.",
    )


def expert_load(evidence: Evidence) -> Section:
    run, title = evidence.winner, "Expert load"
    experts, top_k, cap = (run.settings[key] for key in ("experts", "top_k", "hard_cap"))
    if experts == top_k:
        return Section(title, "Every sample goes to every expert, so there is no load to balance.")
    load_NE = np.array([curve(run, f"train_load_{expert}") for expert in range(experts)])
    load_N, even = load_NE[:, run.best_epoch or 0], top_k / experts
    epochs = range(1, len(run.curve) + 1)
    series = [Series(epochs, 100 * load, "joined", f"expert {n + 1}", n) for n, load in enumerate(load_NE)]
    series.append(Series(epochs, [100 * max(cap, even)] * len(epochs), "dashed", "hard cap", None))
    return Section(
        title,
        f"At the {evidence.role}'s best epoch, the busiest of {experts} experts took {load_N.max():.0%} of the "
        f"training samples and the idlest {load_N.min():.0%}, where an even share is {even:.0%}.",
        [Figure("expert_load", [Panel(series=series, x_label="epoch", y_label="% of training samples")])],
        caption="Routing in training, with the gate's noise and the hard cap.",
        advice="An expert is almost idle: lower hard_cap or raise soft_weight."
        if load_N.min() < STARVED * even
        else "",
    )


def gate(evidence: Evidence) -> Section | None:
    """A gate that learns quickly becomes a logistic regression on the record, whatever the experts say."""
    settings = evidence.winner.settings
    rate = settings["lr"] * settings["gate_speed"]
    if settings["experts"] == 1 or rate < FAST_GATE:
        return None
    return Section(
        "The gate",
        f"The {evidence.role}'s gate learns at a rate of {rate:g}, fast enough to classify the numeric record itself.",
        advice="Do not credit the language model with this score: the gate may be doing the work. Compare the baseline "
        '"one expert", and search with experts = 1 to measure the language model alone.',
    )


def record_vector(evidence: Evidence) -> Section | None:
    groups = evidence.grouped(lambda run: "embedded" if run.settings["wording"] == "embedded" else "text alone")
    if evidence.winner.settings["wording"] != "embedded":
        return None
    text = (
        f"; the best trial on text alone has {number(evidence.score(runs[0]))}"
        if (runs := groups.get("text alone"))
        else ""
    )
    return Section(
        "The record vector",
        f"The {evidence.role} is also given the record's numbers as a vector, which the paper's IPDM is not{text}.",
        advice="Do not credit the prompt with this score: the record vector may be doing the work. To measure IPDM as "
        'the paper has it, search without the wording "embedded".',
    )


VIEWS = (templates, expert_load, gate, record_vector)
