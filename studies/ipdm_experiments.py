"""Does IPDM beat simpler models, which of its parts matter, and does it need less data? The paper's experiments."""

from dataclasses import replace
from typing import Any, get_args

from studies.engine.command import command
from studies.ipdm.experiments.options import Experiment, Options


def run_experiments(options: Options) -> dict[str, Any]:
    """Run or resume the experiments, and return their summary."""
    options.check()
    options = options.with_defaults()
    # Imported here so that --help need not wait for PyTorch.
    from studies.engine.session.session import opened
    from studies.ipdm.experiments import preparation, report
    from studies.ipdm.experiments.catalogue import section_of

    with opened(options) as session:
        wanted = {*options.experiment, *report.reported(session.folder, options)}
        options = replace(options, experiment=tuple(one for one in get_args(Experiment) if one in wanted))
        paths = options.data * len(options.task) or [None] * len(options.task)
        tasks = [preparation.prepare(session, options, *pair) for pair in zip(options.task, paths, strict=False)]
        preparation.begin(session, tasks)
        sections = {}
        for task in tasks:
            for experiment in options.experiment:
                session.display.say(f"\n{task.name}: {experiment}")
                sections[task.name, experiment] = section_of(experiment, task)
                session.display.say(sections[task.name, experiment].finding)
        session.release_workers()
        summary = report.write(session, tasks, sections)
    session.display.say("\n" + "\n".join(summary["notes"]))
    session.display.say(f"Report: {session.folder.report}\nLaTeX, CSV and PDF: {session.folder.exports}")
    return summary


def main(argv: list[str] | None = None) -> None:
    command(Options, run_experiments, argv)


if __name__ == "__main__":
    main()
