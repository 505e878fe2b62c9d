"""The experiments by name. Each trains what it needs for a task, and returns its section of the report."""

from studies.engine.report.content import Section
from studies.ipdm.experiments.cells import Comparisons, NotRun
from studies.ipdm.experiments.maps import tsne
from studies.ipdm.experiments.rankings import ablations, baselines, language_models, radar
from studies.ipdm.experiments.scarcity import few_features, few_samples, stability
from studies.ipdm.experiments.template_ranks import templates
from studies.ipdm.experiments.unknown import unknown_features
from studies.ipdm.experiments.zero_shot import zero_shot

EXPERIMENTS = {
    experiment.__name__: experiment
    for experiment in (
        *(baselines, radar, ablations, language_models, templates),
        *(few_features, few_samples, stability, tsne, unknown_features, zero_shot),
    )
}


def section_of(experiment: str, task: Comparisons) -> Section:
    try:
        return EXPERIMENTS[experiment](task)
    except NotRun as reason:
        return Section(experiment.replace("_", " ").capitalize(), f"Not run. {reason}")
