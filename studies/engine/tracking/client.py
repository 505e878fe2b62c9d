"""Reaching MLflow: which store, with whose login, how long an answer may take, and what to say when it fails."""

import fcntl
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ehr_models.errors import InputError
from studies.engine.storage.folder import nearest_existing

EXPERIMENT = "ehr-studies"
PATIENCE_SECONDS = 15  # how long the end of a study waits for a server's answer
SLOWEST_UPLOAD = 1e6  # bytes a second
FILE_OVERHEAD = 250_000  # as many bytes as take the time of a slow request


def prepare_mlflow() -> None:
    """Call this before importing MLflow."""
    # A request that MLflow retried by itself could create a run twice.
    os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_DISABLE_TELEMETRY="true")
    os.environ.update(MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true", MLFLOW_CONFIGURE_LOGGING="false")
    os.environ.update(MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false")
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")


class Client:
    """An `MlflowClient` that knows when a server's answer is overdue."""

    def __init__(self, uri: str | None, out: Path) -> None:
        self.uri, self.out = uri, out
        self.experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
        self.answer_due = math.inf
        self.abandoned = False
        address = urlsplit(uri or "")
        self.password = address.password
        if self.password and address.scheme in ("http", "https"):  # MLflow quotes addresses in its errors
            os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(address.username or "")
            os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(self.password)
            self.uri = address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._ask, getattr(vars(self)["client"], method), 0)

    def connect(self) -> str:
        """Returns the experiment's id."""
        prepare_mlflow()
        from mlflow import MlflowClient

        if self.uri:
            self.client = MlflowClient(self.uri)
            return self._experiment(None)
        with (self.out / ".mlflow.lock").open("a") as lock:  # studies that share --out start one at a time
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.client = MlflowClient(_local_store(self.out))
            return self._experiment((self.out / "artifacts").as_uri())

    def check(self) -> None:
        """Refuse a --tracking-uri that does not work now. No store or experiment is made."""
        if not self.uri:
            return
        if self.uri.startswith("sqlite:///"):
            store = Path(unquote(self.uri.removeprefix("sqlite:///"))).absolute()
            existing = nearest_existing(store)
            if not os.access(existing, os.W_OK) or existing.is_dir() == (existing == store):
                raise InputError(f"MLflow cannot be written: {store} is no file that you may write to.")
            return
        prepare_mlflow()
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", str(PATIENCE_SECONDS))
        from mlflow import MlflowClient

        try:
            MlflowClient(self.uri).get_experiment_by_name(self.experiment_name)
        except Exception as error:
            raise InputError(
                f"MLflow cannot be written: {self.explain(error)} Check --tracking-uri or MLFLOW_TRACKING_URI."
            ) from None

    @contextmanager
    def reading(self) -> Iterator["Client"]:
        """For a command that only reads: nothing is created, and a failure ends in one message."""
        store = self.out.resolve() / "mlflow.db"
        if not self.uri and not store.exists():
            raise InputError(f"There is no {store}. Name the studies' folder, or give --tracking-uri.")
        prepare_mlflow()
        from mlflow import MlflowClient, MlflowException

        try:
            self.client = MlflowClient(self.uri or _local_store(store.parent))
            yield self
        except MlflowException as error:
            raise InputError(f"MLflow could not be read: {self.explain(error)} Check the id and the address.") from None

    def download(self, model_uri: str, folder: Path) -> Path:
        import mlflow

        # MLflow looks models up in its global store, whichever it is passed, and would create one here.
        before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        mlflow.set_tracking_uri(self.client.tracking_uri)
        try:
            return Path(mlflow.artifacts.download_artifacts(model_uri, dst_path=str(folder)))
        finally:
            mlflow.set_tracking_uri(before)

    def upload(self, run: Any, path: Path, within: str | None = None) -> None:
        """`run` is MLflow's `RunInfo`. Given only an id, the client would first fetch the whole run."""
        self._ask(self._artifacts(run).log_artifact, path.stat().st_size, str(path), within)

    def upload_text(self, run: Any, name: str, text: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_text(text)
            self.upload(run, Path(folder, name))

    def upload_model(self, model_id: str, folder: Path, files: list[Path]) -> None:
        """MLflow takes a whole folder, so it is given one of links to just these `files`."""
        with tempfile.TemporaryDirectory() as links:
            for path in files:
                link = Path(links, path.relative_to(folder))
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
            size = sum(path.stat().st_size + FILE_OVERHEAD for path in files)
            self._ask(self.client.log_model_artifacts, size, model_id, links)

    def delete_artifacts(self, run: Any, within: str) -> None:
        self._ask(self._artifacts(run).delete_artifacts, 0, within)

    def _artifacts(self, run: Any) -> Any:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(run.artifact_uri, self.client.tracking_uri)

    def explain(self, error: Exception) -> str:
        status = http_status(error)
        if status == 401:
            return "it refused the login. Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        if status == 403:
            return (
                f"it denied access. Another user may own the experiment {self.experiment_name!r}: ask for EDIT "
                "permission, or set MLFLOW_EXPERIMENT_NAME to a name of your own. If it is yours, the server may not "
                "list this address in --allowed-hosts."
            )
        return self.without_password(str(error).partition("\n")[0])[:300].rstrip(". ") + "."

    def without_password(self, text: str) -> str:
        return text.replace(f":{self.password}@", ":***@") if self.password else text

    def _experiment(self, artifacts: str | None) -> str:
        found = self.get_experiment_by_name(self.experiment_name)
        return found.experiment_id if found else self.create_experiment(self.experiment_name, artifacts)

    def _ask(self, request: Callable[..., Any], size: int, *arguments: Any, **options: Any) -> Any:
        if self.abandoned:
            raise TimeoutError("the server did not answer")
        if self.uri:
            self.answer_due = time.monotonic() + PATIENCE_SECONDS + size / SLOWEST_UPLOAD
        try:
            return request(*arguments, **options)
        finally:
            self.answer_due = math.inf


def http_status(error: Exception) -> int | None:
    """From MLflow's errors, or from those of `requests`, which artifacts raise."""
    if hasattr(error, "get_http_status_code"):
        return error.get_http_status_code()
    return getattr(getattr(error, "response", None), "status_code", None)


def _local_store(out: Path) -> str:
    """The SQLite store under --out. It is made under another name, so that a kill cannot leave half a schema."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    store, unfinished = out / "mlflow.db", out / ".mlflow.db.partial"
    if not store.exists():
        for leftover in out.glob(f"{unfinished.name}*"):
            leftover.unlink()
        SqlAlchemyStore(f"sqlite:///{quote(str(unfinished))}", (out / "artifacts").as_uri()).engine.dispose()
        unfinished.replace(store)
    return f"sqlite:///{quote(str(store))}"
