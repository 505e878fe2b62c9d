"""A bench for each task: its data, and the language models that load."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ehr_models.data.adni import DIAGNOSTIC_CRITERIA
from ehr_models.data.headers import column_key
from ehr_models.data.subsets import with_features
from ehr_models.errors import InputError
from ehr_models.ipdm.settings import PAPER
from ehr_models.ipdm.templates import templates
from ehr_models.storage import digest
from studies.engine.needs import Needs
from studies.engine.session import Session
from studies.engine.space import Space
from studies.experiment_parts.bench import Bench, Condition
from studies.experiment_parts.models import Model, public_name, text_ipdm
from studies.ipdm_data import OWN_FLAGS, RecordOptions, Task, load_records
from studies.ipdm_outlook import Outlook, look_ahead

if TYPE_CHECKING:
    from studies.ipdm_experiments import Options

FEATURE_SETS = ("all", "sel", "easy", "bio")
READ_FEATURE_SETS = {"few_features", "stability", "tsne", "unknown_features"}


def prepare(session: Session, options: "Options", task: Task, path: Path | None) -> Bench:
    others = {flag for one in options.task for flag in OWN_FLAGS[one]} - set(OWN_FLAGS[task])
    shared = {one.name for one in fields(RecordOptions)} & {one.name for one in fields(options)} - others
    reading = RecordOptions(
        **{name: getattr(options, name) for name in shared - {"task", "data"}}, task=task, data=path
    )
    usual = Condition("all the data", [load_records(reading, session.display.progress)])

    feature_sets = {}
    if task.startswith("ad_") and READ_FEATURE_SETS & set(options.experiment):
        for name in FEATURE_SETS:
            data = load_records(replace(reading, features=name), session.display.progress)
            feature_sets[name] = Condition(f"{name.title()} features", [data])
        whole = feature_sets["all"].data
        if task == "ad_diagnosis":
            names = [one.name for one in whole.train.features if column_key(one.name) not in DIAGNOSTIC_CRITERIA]
            feature_sets["no criteria"] = Condition("All but the defining scales", [with_features(whole, names)])

    template, outlooks = options.template or templates(task)[0], list[Outlook]()

    def surveyed(plm: str) -> Model:
        plm = str(Path(plm).resolve()) if Path(plm).is_dir() else plm
        space = Space(PAPER | {"plm": plm, "template": template}, {})
        widest = feature_sets.get("all", usual) if not outlooks else usual
        outlooks.append(look_ahead(space, widest.data, options, options.epochs or 1))
        return text_ipdm(plm, outlooks[-1].size, template)

    text, language_models = surveyed(str(options.plm)), dict[str, Model | None]()
    for place, name in enumerate(
        dict.fromkeys(options.language_models) if "language_models" in options.experiment else (), 1
    ):
        label = public_name(name) + f" ({place})" * (public_name(name) in language_models)
        try:
            language_models[label] = surveyed(name)
        except InputError as error:
            language_models[label] = None
            session.display.say_once(str(error).partition(" Give --plm")[0])
    return Bench(
        session=session,
        options=options,
        task=task,
        usual=usual,
        text=text,
        feature_sets=feature_sets,
        language_models=language_models,
        outlooks=outlooks,
        notes=[*usual.data.notes, *(note for outlook in outlooks for note in outlook.notes)],
    )


def begin(session: Session, benches: list[Bench]) -> None:
    """Each run is keyed by its data and settings, so the experiments and budgets may change under one name."""
    options, outlooks = benches[0].options, [outlook for bench in benches for outlook in bench.outlooks]
    identity = {
        "model": "IPDM's experiments",
        **{one: getattr(options, one) for one in ("protocol", "split_seed", "seed")},
    }
    sources = ", ".join(dict.fromkeys(bench.usual.data.source for bench in benches))
    synthetic = any(bench.usual.data.synthetic for bench in benches)
    trial_bytes, weight_bytes = max((outlook.trial_bytes, outlook.weight_bytes) for outlook in outlooks)
    needs = Needs(trial_bytes=trial_bytes, weight_bytes=weight_bytes)
    session.begin(identity, {"data": sources, "synthetic": str(synthetic).lower()}, needs)
    choices = options.trials, options.epochs, options.objective, options.plm, options.template
    for bench in benches:
        session.note_test_look(f"{bench.task} {digest(bench.usual.data.fingerprint, *choices)}")
    session.display.say(f"IPDM's experiments on {sources}{' (SYNTHETIC data)' * synthetic}. {outlooks[0].forecast}")
    if options.chat_endpoint and "zero_shot" in options.experiment:
        session.display.say(f"The test records will be sent to {options.chat_endpoint}.")
