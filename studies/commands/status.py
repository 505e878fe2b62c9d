"""`ehr-study status`. It reads only small files, so it is quick, and safe beside a running study."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from studies.engine.command import command
from studies.engine.options import lasting
from studies.engine.storage.folder import Folder, folders_under


@dataclass(frozen=True)
class Options:
    """Show how far the studies under --out have come, whether they are running or not."""

    out: Path = Path("runs")
    """The folder that the studies were given as --out."""
    name: str | None = None
    """One study. Default: all."""


def show(options: Options) -> None:
    print("\n\n".join("\n".join(_lines(folder)) for folder in folders_under(lasting(options.out), options.name)))


def _lines(folder: Folder) -> Iterator[str]:
    live, status = folder.has_driver(), folder.read_status()
    if not status:
        yield f"{folder.name}: {'starting' if live else 'not running; no progress is noted'}"
        return
    ago, state = _since(status["time"]), status["state"]
    if live:
        state = f"running on {status['host']}" if state == "running" else "starting, or writing to MLflow"
        yield f"{folder.name}: {state}; workers: {status['workers']}; the driver wrote this {ago} ago"
    else:
        resumes = "" if state == "finished" else "; the same command resumes it"
        yield f"{folder.name}: {'killed' if state == 'running' else state} {ago} ago{resumes}"
    if doubt := folder.doubt_about_labels():
        yield f"  {doubt}"
    if state != "finished" and status["runs"]:
        yield f"  {status['stage']}: {status['ended']} of {status['runs']} ended"
    for run in status.get("training", []) if live else []:
        last = f"epoch {run['epoch']} of {run['epochs']}, {_since(run['time'])} ago" if run["epoch"] else "no epoch yet"
        yield f"  {run['name']}: {last}"
    yield "  All trials: " + ", ".join(f"{count} {end}" for end, count in status["trials"].items())
    for leader in status["leaders"]:
        score = "undefined" if leader["score"] is None else f"{leader['score']:.4f}"
        yield f"  validation {leader['objective']} {score}  {leader['name']}"
    if not live and (status.get("unsent") or state == "running"):
        yield "  MLflow is behind. The same command, or `ehr-study sync`, sends the rest."
    if state == "finished":
        yield from (f"  {path}" for path in (folder.summary, folder.report) if path.exists())


def _since(moment: float) -> timedelta:
    return timedelta(seconds=max(0, round(time.time() - moment)))


def main(argv: list[str] | None = None) -> None:
    command(Options, show, argv)
