"""`--dry-run`: what a search would do, with the real run's checks. It reads the data, but starts no study."""

from collections.abc import Callable
from typing import TypeVar

from ehr_models.protocol import Progress
from studies.engine.evaluation.budget import Budget
from studies.engine.evaluation.folds import budgets_of, needs_of
from studies.engine.execution import cluster
from studies.engine.options import SearchOptions
from studies.engine.report.words import counted
from studies.engine.run import introduction, read_study, search_identity
from studies.engine.session.display import Display
from studies.engine.space import Range
from studies.engine.storage import checkpoints
from studies.engine.storage.folder import Folder
from studies.engine.storage.needs import size
from studies.engine.storage.record import Record
from studies.engine.study import Study
from studies.engine.tracking.client import Client
from studies.engine.tuning.search import objective_of

Options = TypeVar("Options", bound=SearchOptions)


def show_plan(options: Options, describe: Callable[[Options, Progress], Study], display: Display | None = None) -> None:
    options.check()
    cluster.prepare_environment(options)
    folder = Folder(options.folder)
    folder.check()
    folder.check_idle()
    cluster.check(options)
    options.make_cache()
    with display or Display() as display:
        study = read_study(options, describe, display.progress)
        space, budgets = study.space, budgets_of(study, options)
        manifest = folder.claim(search_identity(study, options))
        Record.check(folder, manifest, options.storage)
        checkpoints.check(options.checkpoints)
        Client(options.mlflow_uri, folder.path.parent).check()
        placement, needs = cluster.plan(options, study.trial_bytes), needs_of(study, options, budgets)
        disk = needs.check_disk(options, placement.jobs_at_once(options, needs.weight_bytes))
        fixed = {key: value for key, value in (space.defaults | space.fixed).items() if key not in space.dimensions}
        lines = [
            f"{introduction(study)}.",
            *study.notes,
            "Space:",
            *(f"  {key}: {_domain(domain)}" for key, domain in space.dimensions.items()),
            "  fixed: " + (", ".join(f"{key}={value}" for key, value in fixed.items()) or "nothing"),
            f"Trials are proposed by {options.sampler_name}, {'pruned, ' * options.prune}and ranked by validation "
            f"{objective_of(study, options.objective)}.",
            f"No trial starts after {options.timeout:g} s." if options.timeout is not None else "",
            *_budget_lines(*budgets),
            study.forecast,
            placement.note,
            f"Placement on {cluster.cluster_address(options) or 'this machine'}: {placement}.",
            f"Memory: about {size(needs.trial_bytes)} for each trial." * bool(needs.trial_bytes),
            disk,
            f"Folder: {folder.path}" + (", whose study would be resumed." if folder.manifest.exists() else ""),
            "This was a dry run: nothing was trained.",
        ]
        display.say("\n".join(filter(None, lines)))


def _budget_lines(main: Budget, *folds: Budget) -> list[str]:
    def parts(budget: Budget, indent: str, *, tested: bool) -> list[str]:
        return [
            f"{indent}{work.name}{', on test' * (tested and work in budget.finals)}: "
            f"{counted(work.runs, 'run')} of up to {counted(work.epochs, 'epoch')}"
            for work in budget.parts
        ]

    total = f"Budget: at most {sum(budget.epochs for budget in (main, *folds)):,} epochs."
    if not folds:
        return [total + " The test split is left alone." * (not main.finals), *parts(main, "  ", tested=True)]
    each = [f"  In each of {len(folds)} folds:", *parts(folds[0], "    ", tested=True)]
    return [total, "  On everyone:", *parts(main, "    ", tested=False), *each]


def _domain(domain: list[object] | Range) -> str:
    if isinstance(domain, Range):
        return f"{domain.low:g} to {domain.high:g}" + ", on a log scale" * domain.log
    return ", ".join(map(str, domain))
