"""What the trials say about training and about the budget."""

from collections import defaultdict

import numpy as np

from studies.engine.report.content import Figure, Panel, Section, Series, Style, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.trials import trial_rows
from studies.engine.report.words import counted, listed, metric_name
from studies.engine.storage.record import Run, count_states

LEADERS_COLOURS = (1, 0, 2)
NOTICEABLE = 0.002  # a change in a score
TOO_MANY_LOST = 0.2
KINDS = {"trial": "trials", "finalist": "finalists' reruns", "confirmation": "confirmations", "final": "final seeds"}
KINDS |= {"rival": "tuning the baselines"}


def curve(run: Run, name: str) -> np.ndarray:
    return np.array([epoch.get(name, np.nan) for epoch in run.curve])


def curve_flags(score_E: np.ndarray, train_loss_E: np.ndarray, valid_loss_E: np.ndarray) -> list[str]:
    """What a run's curves show, over E epochs. A higher score is better."""
    epochs, quarter = len(score_E), max(1, len(score_E) // 4)
    best, lowest, steps = score_E.argmax(), valid_loss_E.argmin(), np.diff(score_E[-quarter - 1 :])
    flags = {
        "was still improving at the end": best >= 0.9 * (epochs - 1)
        and score_E[best] - score_E[:-quarter].max() > NOTICEABLE,
        "levelled off in the first third": score_E[best] - score_E[: max(1, epochs // 3)].max() <= NOTICEABLE,
        "overfits (validation loss rose while training loss fell)": valid_loss_E[-1] > 1.05 * valid_loss_E[lowest]
        and train_loss_E[-1] < train_loss_E[lowest],
        "is noisy in its last epochs": steps.max() > 5 * NOTICEABLE and steps.min() < -5 * NOTICEABLE,
    }
    return [flag for flag, holds in flags.items() if holds]


def curves(evidence: Evidence) -> Section:
    winner, objective = evidence.winner, f"valid_{evidence.objective}"
    scores, losses = [], []
    for colour, run in zip(LEADERS_COLOURS, dict.fromkeys([winner, *evidence.leaders]), strict=False):
        epochs = range(1, len(run.curve) + 1)
        style: Style = "joined" if len(epochs) < 6 else "line"
        scores.append(Series(epochs, curve(run, objective), style, run.label, colour))
        losses.append(Series(epochs, curve(run, "valid_loss"), style, colour=colour))
        losses.append(Series(epochs, curve(run, "train_loss"), "dashed", colour=colour))
    panels = [
        Panel(series=scores, x_label="epoch", y_label=evidence.score_name),
        Panel(series=losses, x_label="epoch", y_label="loss (dashed: training)"),
    ]
    epochs_run, advice = len(winner.curve), ""
    if epochs_run < 3:
        shows = "is too short to show a trend"
    else:
        flags = curve_flags(evidence.sign * scores[0].y / evidence.unit, losses[1].y, losses[0].y)
        shows = listed(flags) if flags else "settled, with no sign of overfitting"
        if "still improving" in shows:
            advice = f"Train for longer: try --epochs {2 * epochs_run}, under a new --name."
    peak = f"epoch {(winner.best_epoch or 0) + 1} of {epochs_run}"
    return Section(
        "The leaders' curves",
        f"The {evidence.role} peaked at {peak}, and {shows}.",
        [Figure("curves", panels)],
        caption="A trial is scored at its best epoch on validation, and keeps that epoch's weights.",
        advice=advice,
    )


def budget(evidence: Evidence) -> Section:
    trials, grid = evidence.trials, evidence.study.space.grid()
    so_far = np.fmax.accumulate([run.sort_key[0] if run.state == "complete" else np.nan for run in trials])
    counts, found = range(1, len(trials) + 1), int(np.nanargmax(so_far)) + 1
    last_third = max(1, len(trials) // 3)
    late_gain = so_far[-1] - so_far[max(len(trials) - last_third - 1, 0)]
    finding, advice = f"The best score came after {found} of {counted(len(trials), 'trial')}", ""
    if grid and len(trials) >= len(grid):
        finding += ", which cover the whole space"
    elif len(trials) < 3 or not late_gain <= NOTICEABLE * evidence.unit:
        finding += ", and may still be improving"
        advice = f"Search further: --trials {max(2 * len(trials), 10)} continues this study."
    else:
        finding += f", and the last {last_third} " + (
            f"improved it by only {late_gain:.4f}" if late_gain else "did not improve it"
        )
    scored = set(evidence.scored)
    points = evidence.points([(count, run) for count, run in zip(counts, trials, strict=True) if run in scored])
    steps = Series(np.repeat(counts, 2)[1:], np.repeat(evidence.sign * so_far, 2)[:-1], label="best so far", colour=2)
    panel = Panel(series=[steps, *points], x_label="trials", y_label=evidence.score_name)
    caption = "The best of many validation scores is partly luck. The test scores are free of that luck."
    return Section("Best score against budget", f"{finding}.", [Figure("budget", [panel])], [], caption, advice)


def accounting(evidence: Evidence) -> Section:
    trials, states = evidence.trials, count_states(evidence.trials)
    trained, planned = sum(len(run.curve) for run in trials), sum(run.epochs for run in trials)
    ends = listed(f"{count:,} {'completed' if state == 'complete' else state}" for state, count in states.items())
    advice = ""
    if states["failed"]:
        advice = f"Look into the {counted(states['failed'], 'failed trial')}: trials_frame() has each one's error."
    elif (lost := len(trials) - len(evidence.scored)) > TOO_MANY_LOST * len(trials):
        advice = f"Narrow the learning rate's range: {counted(lost, 'trial')} diverged or learned nothing."
    rows = trial_rows(trials)
    hidden = {"seed", *(f"valid_{metric}" for metric in evidence.winner.valid if metric != evidence.objective)}
    keys = [key for key in rows[0] if key not in hidden]
    return Section(
        "Trials",
        f"Of {counted(len(trials), 'trial')}, {ends}; they trained {trained:,} of {planned:,} possible epochs.",
        tables=[Table("trials", keys, [[row[key] for key in keys] for row in rows], shown=10)],
        caption=f"Complete trials come first, by {metric_name(evidence.objective)}. exports/trials.csv lists them all.",
        advice=advice,
    )


def time_spent(evidence: Evidence) -> Section:
    seconds: dict[str, float] = defaultdict(float)
    for run in evidence.runs:
        work = f"{run.state} trials" if run.kind == "trial" else KINDS.get(run.kind, run.kind)
        seconds[work] += run.seconds
    total, most = sum(seconds.values()), max(seconds, key=seconds.__getitem__)
    bars = {"seconds of training, in all commands": seconds, "seconds on the clock, in this command": evidence.seconds}
    panels = [
        Panel(series=[Series(list(one.values()), range(len(one)), "bars")], x_label=label, y_names=list(one))
        for label, one in bars.items()
        if one
    ]
    return Section(
        "Time spent",
        f"Training took {total:,.1f} s over {counted(len(evidence.runs), 'run')}, "
        f"with the largest share ({seconds[most] / (total or 1):.0%}) for {most}.",
        [Figure("time", panels)],
        caption="Training adds up runs that went side by side, and counts cached pretraining at its first cost. "
        "The clock includes starting the workers.",
    )
