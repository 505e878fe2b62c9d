"""What produced a run, as MLflow tags."""

import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

PACKAGES = ("ehr-studies", "torch", "numpy", "ray", "optuna", "mlflow", "duckdb", "transformers", "scikit-learn")
ROOT = Path(__file__).resolve().parents[3]
UPLOADED_SOURCE = "source.json"  # stands in for the repository in code that was sent to a cluster


def provenance() -> dict[str, str]:
    tags = {"version.python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            tags[f"version.{package}"] = metadata.version(package)
    return tags | source_tags()


def source_tags() -> dict[str, str]:
    if (ROOT / UPLOADED_SOURCE).exists():
        return json.loads((ROOT / UPLOADED_SOURCE).read_text())
    # An installed copy has no repository of its own, though it may lie inside someone else's.
    if (ROOT / ".git").exists():
        with suppress(FileNotFoundError, subprocess.CalledProcessError):
            described = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.check_output(described, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
            return {
                "mlflow.source.git.commit": commit.removesuffix("-dirty"),
                "git.uncommitted_changes": str(commit.endswith("-dirty")).lower(),
            }
    for installed in metadata.distributions(name="ehr-studies", path=[str(ROOT)]):
        if "vcs_info" in (origin := json.loads(installed.read_text("direct_url.json") or "{}")):
            return {"mlflow.source.git.commit": origin["vcs_info"]["commit_id"]}
    return {}
