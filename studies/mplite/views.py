"""The report's section on MPLite's learning-rate decay."""

from ehr_models.mplite.schedule import learning_rate
from studies.engine.report.content import Figure, Panel, Section, Series
from studies.engine.report.evidence import Evidence
from studies.engine.report.sections.training_checks import curve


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
        f"Among {len(groups)} schedules, {evidence.lead(groups)}."
        if len(groups) > 1
        else f"Every scored trial used {next(iter(groups))}, so there is no other schedule to compare.",
        [Figure("decay_schedules", panels)],
        caption="Each schedule's best trial; their other settings differ too. Pruning favours those that gain early.",
    )


VIEWS = (decay_schedules,)
