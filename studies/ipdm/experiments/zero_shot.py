"""Zero-shot: a chat model is asked about each test record, with no training."""

from dataclasses import replace
from functools import partial

import torch

from ehr_models.errors import InputError
from ehr_models.ipdm.rivals.chat import LocalChat, RemoteChat, load_chat_model
from ehr_models.ipdm.templates import STEMS
from ehr_models.protocol import Build
from ehr_models.storage import digest
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Figure, Section, Table
from studies.engine.report.words import metric_name, with_interval
from studies.ipdm.experiments.cells import PAPER_METRICS, Comparisons, NotRun
from studies.ipdm.experiments.methods import Method, public_name


def zero_shot(task: Comparisons) -> Section:
    name, endpoint, data = str(task.options.chat_model), task.options.chat_endpoint, task.usual.data
    build: Build = partial(RemoteChat, endpoint) if endpoint else LocalChat
    if not endpoint:
        try:
            load_chat_model(name, torch.bfloat16)
        except InputError as error:
            task.session.display.say(str(error))
            raise NotRun(f"{public_name(name)} could not be loaded as a chat model.") from None
    # The address stays out of MLflow, but answers from another one are not these.
    settings = {"chat_model": name, "stem": STEMS[task.name][0]} | ({"endpoint": digest(endpoint)} if endpoint else {})
    model = Method(f"{public_name(name)}, zero-shot", build, settings, {})
    orders = list(range(min(task.options.seeds or 1, len(data.test.targets.classes))))
    cell = replace(task.cell(model, task.usual), objective="loss")
    (asked,) = task.train([(cell, [replace(job, valid=None) for job in cell.jobs(orders)])])

    results, answers = [task.results.setdefault(cell.name, asked), *task.score(task.methods[:1])], asked.predictions()
    unparsed = 1 - float(sum(one.mean(0).sum() for one in answers)) / len(answers)
    scores = {
        one.arm.method.label: {metric_name(metric): one.score(metric) for metric in PAPER_METRICS} for one in results
    }
    chat, trained = (with_interval(one.score("accuracy")) for one in results)
    return Section(
        "Zero-shot",
        f"Test accuracy is {chat} for {public_name(name)} and {trained} for {results[1].arm.method.label}; "
        f"{unparsed:.0%} of the chat model's answers were not a class.",
        [Figure("zero_shot", [interval_panel("test score", scores)])],
        [
            Table(
                "zero_shot",
                ["model", *map(metric_name, PAPER_METRICS), "unparseable"],
                [[one, *scores[one].values(), share] for one, share in zip(scores, (unparsed, None), strict=True)],
            )
        ],
        "An answer that is not exactly a class name counts as an error. Each seed names the choices in another order.",
    )
