"""The experiments by name. Each trains what it needs on a bench, and returns its section of the report."""

from studies.engine.report.content import Section
from studies.experiment_parts.bench import Bench, NotRun
from studies.experiment_parts.comparisons import ablations, baselines, language_models, radar
from studies.experiment_parts.maps import tsne
from studies.experiment_parts.scarcity import few_features, few_samples, stability
from studies.experiment_parts.template_ranks import templates
from studies.experiment_parts.unknown import unknown_features
from studies.experiment_parts.zero_shot import zero_shot

EXPERIMENTS = {
    experiment.__name__: experiment
    for experiment in (
        *(baselines, radar, ablations, language_models, templates),
        *(few_features, few_samples, stability, tsne, unknown_features, zero_shot),
    )
}


def section_of(experiment: str, bench: Bench) -> Section:
    try:
        return EXPERIMENTS[experiment](bench)
    except NotRun as reason:
        return Section(experiment.replace("_", " ").capitalize(), f"Not run. {reason}")
