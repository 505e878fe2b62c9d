"""A methods paragraph that is true of the study at hand, and the TRIPOD+AI checklist."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import numpy as np

from studies.engine.evaluation.claims import with_intervals
from studies.engine.evaluation.intervals import RESAMPLES
from studies.engine.evaluation.risks import has_two_classes
from studies.engine.evaluation.summary import WINNER
from studies.engine.report.content import Cell, Section, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.words import counted, listed, metric_name

SAMPLERS = {"tpe": "Optuna's tree-structured Parzen estimator", "random": "random search", "grid": "a grid search"}
AUTHOR, BOTH, REPORT = "author", "author, from the report", "report"


def methods(evidence: Evidence, identity: Mapping[str, Any], sections: Sequence[Section]) -> Section:
    """`identity` is the study's, and `sections` are the rest of its report."""
    said = {
        "data": _data(evidence),
        "split": _split(evidence),
        "preparation": evidence.study.profile.preparation if evidence.study.profile else "",
        "sampling": _sampling(evidence),
        "search": _search(evidence, identity),
        "findings": _findings(evidence.summary),
        "test": _test(evidence.summary),
        "risks": _risks(evidence, sections),
        "software": f"We used ehr-studies {version('ehr-studies')}.",
    }
    said = {topic: text for topic, text in said.items() if text}
    rows = list(_checklist(said, {section.title.partition(":")[0] for section in sections if section.tables}))
    alone, partly = (sum(row[2] == who for row in rows) for who in (AUTHOR, BOTH))
    paragraph = " ".join(said.values())
    return Section(
        "Methods and TRIPOD+AI checklist",
        paragraph,
        tables=[Table("tripod_ai", ["item", "what to report", "filled in by", "where"], rows)],
        caption=f"The paragraph is also in exports/methods.txt. Of the {len(rows)} items, only the author can fill in "
        f"{alone}, and must add to {partly}. The numbers are those of TRIPOD+AI (Collins and others, BMJ "
        "2024;385:e078378), and the wording is a summary, so submit the journal's own form.",
        files={"methods.txt": f"{paragraph}\n"},
    )


def _checklist(said: Mapping[str, str], titles: set[str]) -> Iterator[list[Cell]]:
    """An item whose evidence this report lacks falls to the author."""
    items = tomllib.loads(files(__package__).joinpath("tripod_ai.toml").read_text("utf-8"))
    for number, item in items.items():
        topics, sections = item.get("methods", []), item.get("sections", [])
        found = [
            *["the methods paragraph"] * any(topic in said for topic in topics),
            *filter(titles.__contains__, sections),
        ]
        whole = item.get("whole") and all(topic in said for topic in topics) and titles.issuperset(sections)
        yield [number, item["asks"], REPORT if whole else BOTH if found else AUTHOR, "; ".join(found)]


def _data(evidence: Evidence) -> str:
    summary, profile = evidence.summary, evidence.study.profile
    source = {"table": "a table"}.get(summary["data"], summary["data"]) + " (SYNTHETIC data)" * summary["synthetic"]
    task = f" to predict {profile.label} from {profile.features}" if profile else ""
    left_out = f" We left out {listed(profile.left_out)}." if profile and profile.left_out else ""
    return f"We trained {summary['model']} on {source}{task}.{left_out}"


def _split(evidence: Evidence) -> str:
    data, summary = evidence.study.data, evidence.summary
    if folds := summary.get("folds"):
        return (
            f"We used nested cross-validation by patient with {len(folds)} folds: each fold had a search of its own, "
            "on training and validation patients from the other folds, and test scores were averaged over folds, "
            "with the variance over patients doubled to allow for the training patients that folds share. "
            "The saved model comes from one more search on all patients, and has no test score of its own."
        )
    splits = {"training": data.train, "validation": data.valid, "test": data.test}
    patients = {name: np.unique(split.patients) for name, split in splits.items()}
    sizes = listed(
        f"{len(patients[name]):,} for {name}" + f" ({samples:,} samples)" * (samples > len(patients[name]))
        for name, samples in ((name, len(split.targets)) for name, split in splits.items())
    )
    if len(np.unique(np.concatenate(list(patients.values())))) < sum(map(len, patients.values())):
        return f"Samples were split, and some patients are in several sets. The patients numbered {sizes}."
    by_time = " by time, with the earliest in training and the latest in test" * (summary.get("split_by") == "time")
    return f"Patients were split{by_time}: {sizes}."


def _sampling(evidence: Evidence) -> str:
    profile, kept = evidence.study.profile, getattr(evidence.study.data.train.targets, "negatives_kept", None)
    if kept is not None:
        share = "" if evidence.summary.get("folds") else f", keeping {kept:.1%}"
        return (
            f"Training samples without the outcome were undersampled{share}, and every model's predicted odds were "
            f"multiplied by the share that was kept. {evidence.summary['model']}'s intercept was also refitted to the "
            "training patients' true rate."
        )
    if profile and profile.undersampled:
        where = "all three sets" if evidence.summary["protocol"] == "paper" else "training"
        return f"Samples without the outcome were undersampled in {where}, and risks were not corrected for it."
    return ""


def _search(evidence: Evidence, identity: Mapping[str, Any]) -> str:
    summary, study = evidence.summary, evidence.study
    objective, finalists = metric_name(summary["objective"]), summary["finalists"]
    sampler = SAMPLERS.get(identity["sampler"], f"Optuna's {identity['sampler']}")
    if study.rounds and identity["sampler"] == "tpe":
        sampler = f"a fixed plan of rounds around the leading trial, which {sampler} continues if trials remain"
    over = f" over {listed(study.space.dimensions)} with {sampler}" if study.space.dimensions else ""
    epochs = f" of up to {study.epochs} epochs" * (study.epochs > 1)
    pruned = f", of which {summary['trials']['pruned']:,} were pruned" * bool(summary["trials"]["pruned"])
    text = (
        f"{'The last search' if summary.get('folds') else 'The search'} ran "
        f"{counted(sum(summary['trials'].values()), 'trial')}{epochs}{over}{pruned}. "
        + f"Each model was kept at the epoch with its best validation {objective}. "
        * (study.epochs > 1)
    )
    if len(finalists) < 2:
        return f"{text}The trial with the best validation {objective} won."
    return (
        f"{text}The {len(finalists)} leading settings were trained again with {len(finalists[0]['valid'])} fresh seeds "
        f"each, and the best mean validation {objective} won."
    )


def _findings(summary: Mapping[str, Any]) -> str:
    if not any("effect" in one for one in summary.get("findings", {}).values()):
        return ""
    return (
        "To learn which settings matter, the winner was trained again beside variants that each changed one setting, "
        "over shared fresh seeds, and the pairs were compared on validation with intervals that hold jointly at 95%."
    )


def _test(summary: Mapping[str, Any]) -> str:
    labels, looks = summary["labels"], summary["times_test_was_scored"]
    rivals = [labels[name] for name in summary["gains"]]
    seeds = len(summary["final_runs"][WINNER]) // max(1, len(summary.get("folds") or ()))
    whose = "Each fold's" if summary.get("folds") else "The"
    text = f"{whose} winning setting was trained with {counted(seeds, 'further seed')} and scored on test"
    text += f", beside these comparators: {listed(rivals)}. " if rivals else ". "
    if tuned := [labels[name] for name in summary["tuned_baselines"]]:
        text += f"An equal search tuned {listed(tuned)}. "
    text += (
        f"The 95% intervals come from {RESAMPLES} bootstrap resamples of the test patients"
        f"{' and the variance between seeds' * (seeds > 1)}, and differences are paired on the same patients. "
    )
    if with_intervals(summary["claims"]) > 1:
        strongest = labels[summary["strongest_rival"]]
        weighted = f" that favours the comparator that was strongest on validation ({strongest})"
        text += (
            f"Claims of a gain hold jointly at 95%, by a Bonferroni correction{weighted * ('folds' not in summary)}. "
        )
    if (looks := looks + summary["times_test_was_scored_elsewhere"]) > 1:
        text += f"In this and other stored studies, some or all test patients were scored {looks} times. "
    return text.strip()


def _risks(evidence: Evidence, sections: Sequence[Section]) -> str:
    valid = evidence.study.data.valid.targets
    if not has_two_classes(valid) or not any(section.title == "Decision curve" for section in sections):
        return ""
    rule = "the threshold that maximised sensitivity plus specificity on validation" if valid.can_rank_models else "0.5"
    pooled = ", pooled over folds," * bool(evidence.summary.get("folds"))
    return (
        f"For the first seed of each model{pooled} we report the Brier score, the calibration intercept and slope, "
        f"a decision curve, and sensitivity, specificity, PPV and NPV at {rule}."
    )
