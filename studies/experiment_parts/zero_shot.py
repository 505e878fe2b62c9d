"""Zero-shot: a chat model is asked about each test record, with no training."""

from dataclasses import replace
from functools import partial

import torch

from ehr_models.errors import InputError
from ehr_models.ipdm.rivals.chat import LocalChat, RemoteChat, load_chat_model
from ehr_models.ipdm.templates import STEMS
from ehr_models.protocol import Build
from ehr_models.storage import digest
from studies.engine import finals
from studies.engine.report.content import Figure, Section, Table
from studies.engine.report.words import metric_name, with_interval
from studies.engine.study import Baseline
from studies.experiment_parts.bench import Bench, NotRun
from studies.experiment_parts.charts import PAPER_METRICS, intervals, score
from studies.experiment_parts.models import Model, public_name


def zero_shot(bench: Bench) -> Section:
    name, endpoint, data = str(bench.options.chat_model), bench.options.chat_endpoint, bench.usual.data
    build: Build = partial(RemoteChat, endpoint) if endpoint else LocalChat
    if not endpoint:
        try:
            load_chat_model(name, torch.bfloat16)
        except InputError as error:
            bench.session.display.say(str(error))
            raise NotRun(f"{public_name(name)} could not be loaded as a chat model.") from None
    # The address stays out of MLflow, but answers from another one are not these.
    settings = {"chat_model": name, "stem": STEMS[bench.task][0]} | ({"endpoint": digest(endpoint)} if endpoint else {})
    model = Model(f"{public_name(name)}, zero-shot", build, settings, {})
    orders = list(range(min(bench.options.seeds or 1, len(data.test.targets.classes))))
    study, label = bench.study(model, bench.usual), bench.name(model, bench.usual)
    jobs = finals.final_jobs(study, label, settings, Baseline(), "loss", orders)
    (runs,) = bench.train([[replace(job, valid=None) for job in jobs]])

    results = [bench.result(model, bench.usual, settings, runs), *bench.score([(bench.models[0], bench.usual)])]
    answers = bench.arrays(runs, "test")
    unparsed = 1 - float(sum(one.mean(0).sum() for one in answers)) / len(answers)
    scores = {one.model.label: {metric_name(metric): score(one, metric) for metric in PAPER_METRICS} for one in results}
    chat, trained = (with_interval(score(one, "accuracy")) for one in results)
    return Section(
        "Zero-shot",
        f"Test accuracy is {chat} for {public_name(name)} and {trained} for {results[1].model.label}; "
        f"{unparsed:.0%} of the chat model's answers were not a class.",
        [Figure("zero_shot", [intervals("test score", scores)])],
        [
            Table(
                "zero_shot",
                ["model", *map(metric_name, PAPER_METRICS), "unparseable"],
                [[one, *scores[one].values(), share] for one, share in zip(scores, (unparsed, None), strict=True)],
            )
        ],
        "An answer that is not exactly a class name counts as an error. Each seed names the choices in another order.",
    )
