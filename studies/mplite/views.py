"""The report's sections on MPLite's learning-rate decay and its history head."""

from ehr_models.mplite.history_head import CORRECTIONS
from ehr_models.mplite.schedule import learning_rate
from studies.engine.report.content import Figure, Panel, Section, Series
from studies.engine.report.evidence import Evidence
from studies.engine.report.sections.findings import finding_sentence
from studies.engine.report.sections.training_checks import curve
from studies.engine.report.words import listed


def decay_schedules(evidence: Evidence) -> Section | None:
    groups = evidence.grouped(lambda run: f"{run.settings['lr_decay']} decay")
    if not groups:
        return None
    rates, scores = [], []
    for colour, (name, (best, *_)) in enumerate(groups.items()):
        decay = [best.settings[key] for key in ("lr_decay", "lr", "final_lr")]
        planned = [learning_rate(decay[0], decay[1], decay[2], epoch, best.epochs) for epoch in range(best.epochs)]
        label = f"{name} ({best.label}{', pruned' * (best.state == 'pruned')})"
        rates.append(Series(range(1, best.epochs + 1), planned, label=label, colour=colour))
        score_E = curve(best, f"valid_{evidence.objective}")
        scores.append(
            Series(range(1, len(score_E) + 1), score_E, "joined" if len(score_E) < 6 else "line", colour=colour)
        )
    panels = [
        Panel(series=rates, x_label="epoch", y_label="learning rate", y_log=True),
        Panel(series=scores, x_label="epoch", y_label=evidence.score_name),
    ]
    return Section(
        "Decay schedules",
        f"The trials used {len(groups)} schedules. {finding_sentence(evidence, 'lr_decay')}"
        if len(groups) > 1
        else f"Every scored trial used {next(iter(groups))}, so there is no other schedule to compare.",
        [Figure("decay_schedules", panels)],
        caption="Each schedule's best trial; their other settings differ too. Pruning favours those that gain early.",
    )


def trust(evidence: Evidence) -> Section | None:
    run = evidence.winner
    trusts = {name: curve(run, f"train_trust_{name}") for name in CORRECTIONS if f"train_trust_{name}" in run.curve[0]}
    if not trusts:
        return None
    kept = {name: float(trust_E[run.best_epoch or 0]) for name, trust_E in trusts.items()}
    series = [Series(range(1, len(one) + 1), one, "joined", name, n) for n, (name, one) in enumerate(trusts.items())]
    shown = listed(f"{value:.2f} in the {name}" for name, value in kept.items())
    return Section(
        "The history head's trust",
        f"At its best epoch, the {evidence.role}'s trust is {shown}.",
        [Figure("trust", [Panel(series=series, x_label="epoch", y_label="trust")])],
        caption="The head starts from counts of the patient's own codes, and adds each learned correction times its "
        "trust, from 0 to 1.",
        advice="The head trusts nothing that was learned: the score is that of the counts, and no setting changes it."
        * (not any(kept.values())),
    )


VIEWS = (decay_schedules, trust)
