"""Mirrors the record into MLflow from a background thread.

Training never waits for it. It holds no state that matters: it finds its runs by their tags, and a metric sent twice
has the same timestamp, which MLflow stores once. So after an outage, a kill, or on a new server, it simply catches up.
"""

import json
import logging
import math
import re
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record, Run, leaders
from studies.engine.tracking.client import Client, http_status
from studies.engine.tuning.search import KEPT_WEIGHTS

SECONDS_BETWEEN_ROUNDS = 3
WITH_DELETED = 3  # MLflow's ViewType.ALL
STATUSES = {
    "running": "RUNNING",
    "complete": "FINISHED",
    "pruned": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "cancelled": "KILLED",
}
STUDY_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, record: Record, folder: Folder, uri: str | None) -> None:
        self.record, self.folder = record, folder
        self.manifest, self.starts = folder.read_manifest(), record.starts
        self.client = Client(uri, folder.path.parent)
        self.private_weights = self.manifest["identity"].get("private_weights", False)  # they may hold patients' rows
        self.connected = False
        self.remote: dict[str, Any] = {}  # MLflow's `RunInfo` for each of our ids
        self.sent: dict[str, int] = {}  # epochs that MLflow has of each unfinished run
        self.opened: set[str] = set()  # since connecting
        self.closed: set[str] = set()
        self.deleted: set[str] = set()  # by a user, in MLflow
        self.with_weights: set[str] = set()
        self.files_sent: dict[Path, int] = {}
        self.leading_sent = 0
        self.problem = ""  # why the last round failed
        self.ever_failed = self.mentioned = False
        self.ending: str | None = None
        self.wake = threading.Event()
        self.thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        if self.thread.ident is None:
            self.thread.start()

    def close(self, status: str) -> str:
        """Send the rest and end the parent run with `status`. Returns what prevented it, if anything."""
        self.ending = status
        self.wake.set()
        self.start()
        while self.thread.is_alive():
            if time.monotonic() > self.client.answer_due:
                self.client.abandoned = True
                return "the server does not answer."
            self.thread.join(0.2)
        return self.problem

    def _follow(self) -> None:
        while not self.ending:
            self._round(None)
            self.wake.wait(SECONDS_BETWEEN_ROUNDS)
        # A request that timed out may have been carried out since, so look again.
        self.connected &= not self.ever_failed
        if not self._round(self.ending):
            self._round(self.ending)  # the connection may only have gone stale

    def _round(self, ending: str | None) -> bool:
        try:
            if not self.connected:
                self._connect()
            self._send_all(ending)
            self.connected, self.problem = True, ""
        except Exception as error:
            if not self.problem:
                log.warning("MLflow cannot be written.\n%s", self.client.without_password(traceback.format_exc()))
            self.connected, self.ever_failed, self.problem = False, True, self.client.explain(error)
        return self.connected

    def _connect(self) -> None:
        self.experiment = self.client.connect()
        self.remote, self.sent, self.leading_sent = {}, {}, 0
        self.opened, self.closed, self.deleted, self.with_weights = set(), set(), set(), set()
        ours, page, found = f"tags.study_id = '{self.manifest['id']}'", None, []
        while True:
            runs = self.client.search_runs([self.experiment], ours, WITH_DELETED, 500, page_token=page)
            found += runs
            if not (page := runs.token):
                break
        for run in sorted(found, key=lambda run: not run.data.params):
            self._adopt(run)
        self._open("study", self.folder.name, time.time(), self.starts[-1]["tags"] | {"kind": "study"})
        self._log("study", params={key: value for key, value in self.manifest["identity"].items() if key != "defaults"})

    def _adopt(self, run: Any) -> None:
        record_id, run_id = run.data.tags["record_id"], run.info.run_id
        if run.info.lifecycle_stage == "deleted":
            if run.data.params:
                self.deleted.add(record_id)
        elif record_id in self.remote:  # an empty twin, made by a request whose answer was lost
            self.client.set_terminated(run_id, "KILLED")
            _if_allowed(self.client.delete_run, run_id)
        else:
            self.remote[record_id] = run.info
            if "weights" in run.data.tags:
                self.with_weights.add(record_id)
            if run.info.status in ("FINISHED", "FAILED") or run.data.tags.get("state") == "cancelled":
                self.closed.add(record_id)
            elif "seconds" in run.data.metrics:
                # After a power cut MLflow may hold epochs that the record lost, and that are trained again.
                self.sent[record_id] = max(one.step for one in self.client.get_metric_history(run_id, "seconds"))

    def _open(self, record_id: str, name: str, started: float, tags: Mapping[str, str]) -> None:
        if record_id in self.remote:
            self.client.update_run(self.remote[record_id].run_id, "RUNNING")
        else:
            tags = {**tags, "study": self.folder.name, "study_id": self.manifest["id"], "record_id": record_id}
            run = self.client.create_run(self.experiment, int(started * 1000), tags, name)
            self.remote[record_id] = run.info
        self.opened.add(record_id)

    def _send_all(self, ending: str | None) -> None:
        runs = [run for run in list(self.record.runs) if run.id not in self.deleted]
        for run in runs:
            began = run.curve or run.state not in ("running", "cancelled") or run.id in self.remote
            if began and run.id not in self.closed:
                self._send(run, ending)
        self._send_best_so_far()
        self._send_files()
        if ending == "FINISHED" and not self.private_weights:  # only then is it settled whose weights are kept
            self._send_weights(runs)
        if ending:
            self._send_model()
            self.client.set_terminated(self.remote["study"].run_id, ending)

    def _send_model(self) -> None:
        """Log the winner once, as a model of the study's run. A former winner stays: it may have been registered."""
        from mlflow.entities import LoggedModelOutput, Metric

        origin, study = self.folder.model_origin(), self.remote["study"].run_id
        if not origin or self.private_weights:
            return
        (run,) = (run for run in self.record.runs if run.id == origin["record_id"])
        logged = self.client.search_logged_models([self.experiment], f"source_run_id = '{study}'")
        model = logged[0] if logged and logged[0].tags.get("record_id") == run.id else None  # the newest comes first
        if (model and model.status == "READY") or not (files := self.folder.model_files()):
            return
        if not model:
            params = {_plain(key): str(value) for key, value in run.settings.items()}
            tags = self.starts[-1]["tags"] | {
                "study": self.folder.name,
                "study_id": origin["study_id"],
                "record_id": run.id,
            }
            model = self.client.create_logged_model(self.experiment, "model", study, tags, params)
        self.client.upload_model(model.model_id, self.folder.model, files)
        scores = {f"winner_valid_{name}": value for name, value in run.valid.items() if math.isfinite(value)}
        at = int((run.ended or 0) * 1000)
        self.client.log_batch(
            study, [Metric(_plain(name), value, at, 0, model_id=model.model_id) for name, value in scores.items()]
        )
        self.client.log_outputs(study, [LoggedModelOutput(model.model_id, run.number)])
        self.client.finalize_logged_model(model.model_id, "READY")

    def _send_weights(self, runs: list[Run]) -> None:
        for run in runs:
            path = self.folder.weights(run.id)
            if run.state == "complete" and run.id not in self.with_weights and path.exists():
                self.client.upload(self.remote[run.id], path, "weights")
                self.client.set_tag(self.remote[run.id].run_id, "weights", f"weights/{path.name}")
            elif run.kind == "trial" and run.id in self.with_weights and not path.exists():
                # A leader's file may be gone because its user relies on MLflow's copy.
                rivals = leaders(other for other in self.record.runs if other.search == run.search)
                if run not in rivals[:KEPT_WEIGHTS]:
                    _if_allowed(self._delete_weights, run)

    def _delete_weights(self, run: Run) -> None:
        remote = self.remote[run.id]
        self.client.delete_artifacts(remote, f"weights/{self.folder.weights(run.id).name}")
        self.client.delete_tag(remote.run_id, "weights")

    def _send(self, run: Run, ending: str | None) -> None:
        state, curve = run.state, list(run.curve)  # in this order: a finished run's curve is whole
        params = {}
        if run.id not in self.opened:
            started = curve[0]["time"] - curve[0]["seconds"] if curve else run.ended
            tags = {"kind": run.kind, "trial_state": "running"} if run.kind == "trial" else {"kind": run.kind}
            tags |= {"fold": str(run.fold)} if run.fold else {}
            tags |= next(start["tags"] for start in reversed(self.starts) if start["from"] <= run.number)
            self._open(run.id, run.name, started or 0, tags | {"mlflow.parentRunId": self.remote["study"].run_id})
            params = {**run.settings, "seed": run.seed, "epochs": run.epochs}
        metrics = [
            (name, value, epoch["time"], number + 1)
            for number, epoch in list(enumerate(curve))[self.sent.get(run.id, 0) :]
            for name, value in epoch.items()
            if name != "time"
        ]
        tags = {}
        if state != "running":
            results = {f"best_valid_{name}": value for name, value in run.valid.items()}
            results |= {f"test_{name}": value for name, value in run.test.items()}
            results |= {"duration_seconds": run.seconds, "epochs_run": len(curve)}
            if run.best_epoch is not None:
                results["best_epoch"] = run.best_epoch + 1
            metrics += [(name, value, run.ended or 0, 0) for name, value in results.items()]
            # An error's text could quote a patient's values, so it stays in the study's folder.
            tags = {"trial_state" if run.kind == "trial" else "state": state}
        self._log(run.id, metrics, params, tags)
        self.sent[run.id] = max(len(curve), self.sent.get(run.id, 0))
        if state != "running":
            settings = {"settings": dict(run.settings), "seed": run.seed, "epochs": run.epochs}
            self.client.upload_text(self.remote[run.id], "settings.json", json.dumps(settings, indent=2))
            self.client.set_terminated(self.remote[run.id].run_id, STATUSES[state], int((run.ended or 0) * 1000))
            self.closed.add(run.id)
        elif ending:
            self.client.set_terminated(self.remote[run.id].run_id, "KILLED")

    def _send_files(self) -> None:
        for path in (*self.folder.published(), *self.folder.inventory.files(self.folder.verdict)):
            changed = path.stat().st_mtime_ns
            if self.files_sent.get(path) == changed:
                continue
            if path == self.folder.verdict:
                note = "\n\n".join(filter(None, (self.folder.doubt_about_labels(), path.read_text())))
                self._log("study", tags={"mlflow.note.content": note})
            else:
                within = path.parent.relative_to(self.folder.path)
                self.client.upload(self.remote["study"], path, within.as_posix() if within.parts else None)
            self.files_sent[path] = changed

    def _send_best_so_far(self) -> None:
        searched = [run for run in list(self.record.runs) if run.search == "search" and run.state != "running"]
        if len(searched) == self.leading_sent:
            return
        metrics = []
        best: list[Run] = []
        for count, run in enumerate(sorted(searched, key=lambda run: run.ended or 0), 1):
            best = leaders([*best, run])[:1]
            if best and count > self.leading_sent:
                metrics.append((f"best_valid_{run.objective}", best[0].valid[run.objective], run.ended or 0, count))
        self._log("study", metrics)
        self.leading_sent = len(searched)

    def _log(
        self,
        record_id: str,
        metrics: list[tuple[str, float, float, int]] | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        if metrics or params or tags:
            self.client.log_batch(
                self.remote[record_id].run_id,
                [
                    Metric(_plain(name), value, int(at * 1000), step)
                    for name, value, at, step in metrics or []
                    if math.isfinite(value)
                ],
                [Param(_plain(key), str(value)) for key, value in (params or {}).items()],
                [RunTag(key, value) for key, value in (tags or {}).items()],
            )


def _plain(name: str) -> str:
    """A name that MLflow accepts."""
    return re.sub(r"[^\w\- ]", "_", name)[:250]


def _if_allowed(delete: Callable[[Any], None], run: Any) -> None:
    """On a team server, a user who may add runs need not be allowed to delete."""
    try:
        delete(run)
    except Exception as error:
        if http_status(error) != 403:
            raise
