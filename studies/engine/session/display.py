"""What the user sees: live bars on a terminal or in a notebook, a line now and then in a log."""

import sys
import time
from datetime import timedelta
from importlib import import_module
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from studies.engine.jobs import KINDS

SECONDS_BETWEEN_LINES = 15


class Display:
    def __init__(self) -> None:
        # No markup, since names come from users.
        plain: dict[str, Any] = dict.fromkeys(("markup", "highlight", "emoji", "force_jupyter"), False)
        self.in_notebook = Console().is_jupyter
        self.console = Console(
            file=sys.stdout, soft_wrap=True, force_terminal=False if self.in_notebook else None, **plain
        )
        self.output: Any = None  # in a notebook: the one that shows progress
        self.live = Live(
            console=self.console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self.starts: dict[str, tuple[float, float]] = {}
        self.last_lines: dict[str, float] = {}
        self.said: list[RenderableType] = []

    def __enter__(self) -> "Display":
        if self.console.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *details: object) -> None:
        self.live.stop()
        self._show_in_notebook("")

    def say(self, *parts: RenderableType) -> None:
        self.live.update("")
        self.said += parts
        self.console.print(*parts)

    def say_once(self, text: str) -> None:
        if text and text not in self.said:
            self.say(text)

    def progress(self, doing: str, share: float) -> None:
        self.draw([(doing, share, f"{share:.0%}" if share else "")])

    def show(self, status: dict[str, Any], *, done: bool) -> None:
        states = ", ".join(f"{count} {state}" for state, count in status["states"].items() if count)
        if done:
            self.say(f"{status['stage']}: {states}.")
            return
        bars = [
            (one["name"], one["epoch"] / one["epochs"], f"epoch {one['epoch']} of {one['epochs']}")
            for one in status["training"]
            if one["kind"] not in KINDS
        ]
        ended = f"{status['ended']} of {status['runs']} ended" + (f" ({states})" if states else "")
        ended += "; waiting for a worker" * (not status["workers"])
        leaders = [f"  {one['objective']} {one['score']:.4f}  {one['name']}" for one in status["leaders"]]
        self.draw([*bars, (status["stage"], status["done"] / status["runs"], ended)], leaders)

    def draw(self, bars: list[tuple[str, float, str]], leaders: list[str] | None = None) -> None:
        rows = [(name, share, detail + self._time_left(name, share)) for name, share, detail in bars]
        if self.in_notebook:
            lines = [f"{name}  {'█' * round(20 * share):░<20}  {detail}" for name, share, detail in rows]
            self._show_in_notebook("\n".join([*lines, *(leaders or [])]))
            return
        if self.console.is_terminal:
            grid = Table.grid(padding=(0, 2))
            for name, share, detail in rows:
                grid.add_row(Text(name), ProgressBar(1, share, width=24), Text(detail))
            best = [Text(line, no_wrap=True, overflow="ellipsis") for line in leaders or []]
            self.live.update(Group(grid, *([Text("Leaders on validation"), *best] if best else [])), refresh=True)
            return
        for name, _, detail in rows:
            if time.monotonic() - self.last_lines.get(name, -SECONDS_BETWEEN_LINES) >= SECONDS_BETWEEN_LINES:
                self.last_lines[name] = time.monotonic()
                leader = f"; leader:{leaders[0]}" if leaders else ""
                self.console.print(f"{name}: {detail}{leader}" if detail else name)

    def _show_in_notebook(self, text: str) -> None:
        if self.output:
            self.output.update({"text/plain": text}, raw=True)
        elif text:
            self.output = import_module("IPython.display").display({"text/plain": text}, raw=True, display_id=True)

    def _time_left(self, name: str, share: float) -> str:
        """Judged by the pace since the work first moved, so that start-up and resumed work do not count."""
        if not share:
            return ""
        since, first_share = self.starts.setdefault(name, (time.monotonic(), share))
        if share <= first_share:
            return ""
        return (
            f", about {timedelta(seconds=round((time.monotonic() - since) * (1 - share) / (share - first_share)))} left"
        )
