"""Trains a recorded run again in this process, as a worker trained it first."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ehr_models.errors import InputError
from ehr_models.protocol import Progress
from studies.engine.errors import StudyFailed
from studies.engine.evaluation.summary import arms_of
from studies.engine.execution.loop import Trainer, as_safetensors, prepare_worker
from studies.engine.execution.placement import Machine, on_machine
from studies.engine.export import staging
from studies.engine.jobs import Assignment, Job
from studies.engine.options import RunOptions
from studies.engine.storage.record import Run
from studies.engine.storage.stages import load_stage
from studies.engine.study import Study


def retrain(
    study: Study, options: RunOptions, run: Run, progress: Progress, model: Path | None = None
) -> tuple[str, dict[str, float]]:
    """The run's state and validation scores. It is saved in the folder `model`, if given. Test is left alone."""
    arms = arms_of(replace(study, epochs=run.epochs), run.settings, run.objective)
    own = (arm for arm in arms if arm.baseline.build)
    build = next((arm.baseline.build for arm in own if arm.jobs([run.seed])[0].key == run.key), None)
    if model and (build or not study.export):
        raise InputError("This run cannot be saved as a model. Leave out --save-model.")
    recorded = {name: getattr(run, name) for name in ("key", "kind", "name", "epochs", "objective")}
    job = study.job(run.settings, run.seed, build=build, **recorded)
    machine = Machine.here(options)
    fitting = replace(options, cpus=min(options.cpus or machine.cpus, machine.cpus), gpus=None)
    placement = on_machine(fitting, machine, study.trial_bytes)

    def train(job: Job, epochs: int) -> Trainer:
        cached = job.needs and load_stage(options.cache, job.needs)
        pretrained = cached[1] if cached else job.needs and as_safetensors(train(job.needs, job.needs.epochs).best)
        trainer = group.add(Assignment.of(job, options, pretrained))
        while group.by_key and len(trainer.curve) < epochs:
            progress(job.name, len(trainer.curve) / epochs)
            group.advance()
        if trainer.update.state == "refused":
            raise InputError(trainer.update.error)
        if trainer.update.error or (job.is_stage and trainer.update.state != "complete"):
            raise StudyFailed(f"{job.name} {trainer.update.state}.\n\n{trainer.update.error}")
        return trainer

    # A run that was pruned or levelled off has its score from the epochs until then.
    stopped = run.state in ("pruned", "complete") and bool(run.curve)
    group = prepare_worker(placement.cpus, "cuda" if placement.gpus else "cpu")
    try:
        trainer = train(job, len(run.curve) if stopped else run.epochs)
    finally:
        torch.set_flush_denormal(False)
    if model and study.export:
        if not trainer.best:
            raise StudyFailed(f"The run {trainer.update.state} in its first epoch, so there is no model to save.")
        with TemporaryDirectory() as scratch, staging(model) as folder:
            weights = Path(scratch) / "weights.safetensors"
            weights.write_bytes(as_safetensors(trainer.best))
            study.export(run.settings, weights, folder, None)
            folder.rename(model)
    state = run.state if stopped and trainer.update.state in ("running", "complete") else trainer.update.state
    return state, trainer.best_valid() if trainer.curve else {}
