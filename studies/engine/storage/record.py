"""The record of a study: every run's settings, curve and state, kept as Optuna trials.

Searches are Optuna studies under their own names. Shared stages, finalists and final seeds are trials of the study
"supporting runs". Everything else, MLflow included, can be rebuilt from here.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.trial import TrialState

from ehr_models.errors import InputError
from ehr_models.metrics import sign
from ehr_models.protocol import Settings
from studies.engine.jobs import Epoch, Job, SortKey, State, sort_key
from studies.engine.storage import backends
from studies.engine.storage.folder import Folder
from studies.engine.storage.migration import with_label

SUPPORT = "supporting runs"
# Samplers ignore failed trials and would return to where training diverges, so divergence is stored as pruning.
STORED_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "diverged": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "cancelled": TrialState.FAIL,  # interrupted, and then no longer needed
}


@dataclass(kw_only=True, eq=False)
class Run:
    id: str  # unique in the study, and safe as a file's name
    key: str
    kind: str
    name: str
    label: str = ""
    fold: int = 0
    settings: Settings
    seed: int
    epochs: int
    objective: str
    search: str
    params: Settings  # the searched settings
    state: State = "running"
    curve: list[Epoch] = field(default_factory=list)
    best_epoch: int | None = None
    valid: dict[str, float] = field(default_factory=dict)
    test: dict[str, float] = field(default_factory=dict)
    error: str = ""  # never stored here, as the record may be in a shared database: see `Folder.error`
    ended: float | None = None
    timeout: float | None = None  # the seconds after which it failed for being silent

    @property
    def number(self) -> int:
        """Its place among all the study's runs."""
        return int(self.id.rpartition("-")[2])

    @property
    def sort_key(self) -> SortKey:
        return sort_key(self.valid, self.objective)

    @property
    def seconds(self) -> float:
        return sum(epoch["seconds"] for epoch in self.curve)


def leaders(runs: Iterable[Run]) -> list[Run]:
    """The runs that trained to their last epoch or to a plateau, best first."""
    return sorted((run for run in runs if run.state == "complete"), key=lambda run: run.sort_key, reverse=True)


def count_states(runs: Iterable[Run]) -> dict[str, int]:
    states: Counter[str] = Counter(run.state for run in runs)
    return {state: states[state] for state in ("complete", "pruned", "diverged", "failed")}


class Record:
    def __init__(self, storage: optuna.storages.BaseStorage, prefix: str = "") -> None:
        """`prefix` sets this record's Optuna studies apart in a storage that many share."""
        self.storage, self.prefix = storage, prefix
        self.runs: list[Run] = []
        self.by_key: dict[str, Run] = {}
        self._open: dict[str, optuna.Trial] = {}
        self._studies: dict[str, optuna.Study] = {}
        runs = []
        for stored in optuna.get_all_study_names(storage):
            if stored.startswith(prefix):
                name = stored.removeprefix(prefix)
                study = self._studies[name] = optuna.load_study(study_name=stored, storage=storage)
                study_id = storage.get_study_id_from_name(stored)
                for trial in study.get_trials(deepcopy=False):
                    if "run" in trial.user_attrs:
                        runs.append(_restored(name, trial))
                        if trial.state == TrialState.RUNNING:
                            trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
                            self._open[runs[-1].id] = optuna.Trial(study, trial_id)
        for run in sorted(runs, key=lambda run: run.number):
            self._add(run)

    @classmethod
    def in_file(cls, path: Path) -> "Record":
        """A journal as it stands, to read."""
        return cls(optuna.storages.JournalStorage(backends.Journal(path, writing=False)))

    @classmethod
    @contextmanager
    def reading(cls, folder: Folder, manifest: dict[str, Any] | None = None) -> Iterator["Record"]:
        """A folder's record as it stands, wherever it is kept."""
        manifest = manifest or folder.read_manifest()
        if "storage" in manifest:
            with backends.postgres(manifest["storage"]) as storage:
                yield cls(storage, manifest["prefix"])
        else:
            yield cls.in_file(folder.journal) if folder.journal.exists() else cls(optuna.storages.InMemoryStorage())

    @classmethod
    @contextmanager
    def of(cls, folder: Folder, manifest: dict[str, Any], database: str | None = None) -> Iterator["Record"]:
        """Open or start the record of a locked folder. `database` may differ from the manifest's if it has moved."""
        manifest = _with_database(folder, manifest, database)
        database = manifest.get("storage")
        if not database:
            folder.journal.touch()
        with backends.postgres(database) if database else backends.journal(folder.journal) as storage:
            record = cls(storage, manifest.get("prefix", ""))
            record._require_whole(folder, manifest)
            record.study()
            if not folder.manifest.exists() or manifest != folder.read_manifest():
                folder.write_manifest(manifest)
            yield record

    @classmethod
    def check(cls, folder: Folder, manifest: dict[str, Any], database: str | None = None) -> None:
        """Refuse as `of` would, without starting a record."""
        manifest = _with_database(folder, manifest, database)
        with cls.reading(folder, manifest) as record:
            record._require_whole(folder, manifest)

    def _require_whole(self, folder: Folder, manifest: Mapping[str, Any]) -> None:
        """The manifest is written after the record is begun, so an empty record beside one is a lost one."""
        if folder.manifest.exists() and not self._studies:
            raise InputError(
                f"The record of {folder.name!r} is missing from {manifest.get('storage', folder.journal)}. "
                "Restore it, or start another study with --name."
            )

    def study(self, name: str = SUPPORT, direction: Literal["minimize", "maximize"] = "maximize") -> optuna.Study:
        if name not in self._studies:
            stored = self.prefix + name
            self._studies[name] = optuna.create_study(study_name=stored, storage=self.storage, direction=direction)
        return self._studies[name]

    def copy_of(self, name: str) -> optuna.Study:
        if name not in self._studies:
            raise InputError(
                f"The record holds no Optuna study {name!r}. A table and the experiments have many searches."
            )
        optuna.copy_study(
            from_study_name=self.prefix + name,
            from_storage=self.storage,
            to_storage=(copy := optuna.storages.InMemoryStorage()),
        )
        return optuna.load_study(study_name=self.prefix + name, storage=copy)

    @property
    def starts(self) -> list[dict[str, Any]]:
        """The "tags" that say what produced the runs numbered "from" onwards, oldest first."""
        return self.study().user_attrs.get("starts", [])

    def note_start(self, tags: Mapping[str, str]) -> None:
        starts = self.starts
        if not starts or starts[-1]["tags"] != tags:
            self.study().set_user_attr("starts", [*starts, {"from": len(self.runs), "tags": dict(tags)}])

    def tidy(self) -> None:
        """Close trials that were asked for, but whose driver ended before they became runs."""
        for study in self._studies.values():
            for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                if "run" not in trial.user_attrs:
                    study.tell(trial.number, state=TrialState.FAIL)

    def begin(self, job: Job, trial: optuna.Trial | None = None) -> Run:
        trial = trial or self.study().ask()
        facts = {name: getattr(job, name) for name in ("key", "kind", "name", "label", "seed", "epochs", "objective")}
        facts |= {"id": f"{job.kind}-{len(self.runs)}", "settings": dict(job.settings)}
        facts |= {"fold": job.fold} if job.fold else {}
        trial.set_user_attr("run", facts)
        self._open[facts["id"]] = trial
        return self._add(Run(**facts, search=trial.study.study_name.removeprefix(self.prefix), params=trial.params))

    def add_epoch(self, run: Run, epoch: Epoch) -> None:
        trial = self._open[run.id]
        trial.set_user_attr(f"epoch {len(run.curve) + 1}", _nulled(epoch))
        run.curve.append(epoch)

    def falls_behind(self, run: Run) -> bool:
        """Store the run's best score so far, which is its score if it stops now, and ask the pruner."""
        trial = self._open[run.id]
        trial.report(_value(run), len(run.curve))
        return trial.should_prune()

    def end(self, run: Run, state: State) -> None:
        trial, ended = self._open.pop(run.id), time.time()
        outcome = {"best_epoch": run.best_epoch, "valid": _nulled(run.valid), "test": _nulled(run.test)}
        trial.set_user_attr("outcome", outcome | {"state": state, "ended": ended, "timeout": run.timeout})
        trial.study.tell(trial, _value(run) if state == "complete" else None, STORED_STATES[state])
        run.ended, run.state = ended, state

    def _add(self, run: Run) -> Run:
        self.runs.append(run)
        self.by_key[run.key] = run
        return run


def _with_database(folder: Folder, manifest: dict[str, Any], database: str | None) -> dict[str, Any]:
    if not database:
        return manifest
    if folder.manifest.exists() and "storage" not in manifest:
        raise InputError(f"The record of {folder.name!r} is in its folder. Leave out --storage, or use a new --name.")
    return {"prefix": f"{folder.name}-{manifest['id'][:8]}/", **manifest, "storage": database}


def _value(run: Run) -> float:
    return sign(run.objective) * run.sort_key[0]


def _nulled(scores: dict[str, float]) -> dict[str, float | None]:
    """Undefined scores as JSON allows them."""
    return {name: None if value != value else value for name, value in scores.items()}


def _numbers(scores: dict[str, float | None]) -> dict[str, float]:
    return {name: float("nan") if value is None else value for name, value in scores.items()}


def _restored(search: str, trial: optuna.trial.FrozenTrial) -> Run:
    stored = trial.user_attrs
    run = Run(**with_label(stored["run"]), search=search, params=trial.params)
    while epoch := stored.get(f"epoch {len(run.curve) + 1}"):
        run.curve.append(_numbers(epoch))
    if trial.state.is_finished():
        outcome = stored["outcome"]
        run.state, run.best_epoch, run.ended = (outcome[key] for key in ("state", "best_epoch", "ended"))
        run.timeout = outcome.get("timeout")
        run.valid, run.test = _numbers(outcome["valid"]), _numbers(outcome["test"])
    return run
