"""The report's sections on IPDM's templates and experts."""

from itertools import islice

import numpy as np

from studies.engine.report.content import Cell, Figure, Panel, Section, Series, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.sections.findings import finding_sentence
from studies.engine.report.sections.training_checks import curve
from studies.engine.report.words import metric_name, number

MOST_TEMPLATES = 12
STARVED = 0.25  # of an even share


def templates(evidence: Evidence) -> Section | None:
    groups = evidence.grouped(lambda run: f'"{run.settings["template"]}"')
    if len(groups) < 2:
        return Section("Templates", f"Every scored trial used the template {next(iter(groups))}.") if groups else None
    rows: list[list[Cell]] = [
        [runs[0].settings["template"], len(runs), evidence.score(runs[0])] for runs in groups.values()
    ]
    return Section(
        "Templates",
        f"The trials used {len(groups)} templates. {finding_sentence(evidence, 'template')}",
        [Figure("templates", [evidence.rows_panel(dict(islice(groups.items(), MOST_TEMPLATES)))])],
        [Table("templates", ["template", "trials", f"best {evidence.score_name}"], rows, MOST_TEMPLATES)],
        "Each score is one seed's, and a pruned trial's is from its first epochs. The order is partly luck.",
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


def credit(evidence: Evidence) -> Section | None:
    """A quick gate is a logistic regression on the record, and the record vector is a network on it."""
    scores, settings = evidence.summary.get("confirmation", {}), evidence.winner.settings
    others = ["the gate"] * (settings["experts"] > 1) + ["the record vector"] * (settings["wording"] == "embedded")
    if "prompt" not in scores or not others:
        return None
    whole, prompt, numbers, neither = (scores[name] for name in ("valid", "prompt", "numbers", "neither"))
    # Shapley's value: the mean of what the prompt adds alone, and what it adds to the numbers.
    share = float(np.clip((prompt - neither + whole - numbers) / (2 * (whole - neither)), 0, 1))
    name, rest = metric_name(scores["metric"]), " and ".join(others)
    rows: list[list[Cell]] = [["both", whole], ["the prompt", prompt], ["the numbers", numbers], ["neither", neither]]
    return Section(
        "What the winner goes by",
        f"Of the winner's {name} above chance, {share:.0%} is from the language model's prompt, and {1 - share:.0%} "
        f"from the numbers that go to {rest}: it scores {number(prompt)} with the prompt alone, and {number(numbers)} "
        "with the numbers alone.",
        tables=[Table("credit", ["the patient's own inputs", f"validation {name}"], rows)],
        caption="The winner over fresh seeds. An input is taken away by giving each patient another's, so this shows "
        "what the model uses, and not what another could learn without it.",
        advice=f"Do not credit the language model with this score: most of it is from {rest}. IPDM as the paper has it "
        'has no wording "embedded", and the baseline "one expert" has no gate.' * (share < 0.5),
    )


VIEWS = (credit, templates, expert_load)
