"""Trains a recorded run again in this process, through the loop that trained it first."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ehr_models.errors import InputError
from ehr_models.protocol import Build, Progress
from studies.engine import bundle, cluster
from studies.engine.command import StudyFailed
from studies.engine.export import staging
from studies.engine.jobs import Assignment, Job
from studies.engine.loop import Member, as_safetensors
from studies.engine.options import RunOptions
from studies.engine.placement import Machine, on_machine
from studies.engine.record import Run
from studies.engine.study import Study


def retrain(
    study: Study, options: RunOptions, run: Run, progress: Progress, model: Path | None = None
) -> tuple[str, dict[str, float]]:
    """The run's state and validation scores. It is saved in the folder `model`, if given. Test is left alone."""
    build = _baseline_build(study, run)
    if model and (build or not study.export):
        raise InputError("This run cannot be saved as a model. Leave out --save-model.")
    job = study.job(
        run.settings,
        run.seed,
        build=build,
        key=run.key,
        kind=run.kind,
        name=run.name,
        epochs=run.epochs,
        objective=run.objective,
    )
    cluster.prepare_environment(options)
    machine = Machine.here(options)
    fitting = replace(options, cpus=min(options.cpus or machine.cpus, machine.cpus), gpus=None)
    placement = on_machine(fitting, machine, study.trial_bytes)
    torch.set_num_threads(placement.cpus)  # a worker's: the order of a sum follows the threads
    device = "cuda" if placement.gpus else "cpu"

    pretrained = _stage_weights(job.needs, options, device, progress) if job.needs else None
    # A run that was pruned or levelled off has its score from the epochs until then.
    stopped = run.state in ("pruned", "complete") and bool(run.curve)
    assignment = Assignment(job, pretrained, fast_cpu=options.fast_cpu)
    member = _train(assignment, len(run.curve) if stopped else run.epochs, device, progress)
    if model and study.export:
        if not member.best:
            raise StudyFailed(f"The run {member.report.state} in its first epoch, so there is no model to save.")
        with TemporaryDirectory() as scratch, staging(model) as folder:
            weights = Path(scratch) / "weights.safetensors"
            weights.write_bytes(as_safetensors(member.best))
            study.export(run.settings, weights, folder)
            folder.rename(model)
    state = run.state if stopped and member.report.state in ("running", "complete") else member.report.state
    return state, member.best_valid() if member.curve else {}


def _baseline_build(study: Study, run: Run) -> Build | None:
    builds = {name.replace("_", " "): baseline.build for name, baseline in study.baselines.items()}
    return builds.get(run.name.partition(", seed ")[0]) if run.kind == "final" else None


def _stage_weights(stage: Job, options: RunOptions, device: str, progress: Progress) -> bytes:
    path = options.cache / f"{stage.key}.zip"
    if cached := bundle.unpack(path.read_bytes() if path.exists() else None, "weights"):
        return cached[1][0]
    report = _train(Assignment(stage, fast_cpu=options.fast_cpu), stage.epochs, device, progress).report
    if not report.weights:
        raise StudyFailed(f"{stage.name} {report.state}.")
    return report.weights


def _train(assignment: Assignment, epochs: int, device: str, progress: Progress) -> Member:
    member = Member(assignment, device)
    while member.report.state == "running" and len(member.curve) < epochs:
        progress(assignment.job.name, len(member.curve) / epochs)
        member.attempt(member.begin)
        if member.report.state == "running":
            member.attempt(member.finish)
    if member.report.state == "refused":
        raise InputError(member.report.error)
    if member.report.error:
        raise StudyFailed(f"{assignment.job.name} failed. Its error:\n\n{member.report.error}")
    return member
