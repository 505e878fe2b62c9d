"""Each task's data, and the language models that load."""

from dataclasses import fields, replace
from pathlib import Path

from ehr_models.data.adni import DIAGNOSTIC_CRITERIA
from ehr_models.data.files.headers import column_key
from ehr_models.data.tabular.subsets import with_features
from ehr_models.errors import InputError
from ehr_models.ipdm.settings import PAPER
from ehr_models.ipdm.templates import templates
from ehr_models.storage import digest
from studies.engine.session.identity import identity_of
from studies.engine.session.session import Session
from studies.engine.space import Space
from studies.engine.storage.needs import Needs
from studies.ipdm.costs import Costs, estimate_costs
from studies.ipdm.data import OWN_FLAGS, RecordOptions, Task, as_begun, load_records
from studies.ipdm.experiments.cells import Comparisons, Condition
from studies.ipdm.experiments.methods import Method, public_name, text_ipdm
from studies.ipdm.experiments.options import Options

FEATURE_SETS = ("all", "sel", "easy", "bio")
READ_FEATURE_SETS = {"few_features", "stability", "tsne", "unknown_features"}


def prepare(session: Session, options: Options, task: Task, path: Path | None) -> Comparisons:
    others = {flag for one in options.task for flag in OWN_FLAGS[one]} - set(OWN_FLAGS[task])
    shared = {one.name for one in fields(RecordOptions)} & {one.name for one in fields(options)} - others
    reading = RecordOptions(
        **{name: getattr(options, name) for name in shared - {"task", "data"}}, task=task, data=path
    )
    reading = as_begun(reading, session.folder)
    # The experiments report no risks, and their decisions at 0.5 rely on the undersampling, as the paper's do.
    usual = Condition("all the data", [load_records(reading, session.display.progress, corrected=False)])

    feature_sets = {}
    if task.startswith("ad_") and READ_FEATURE_SETS & set(options.experiment):
        for name in FEATURE_SETS:
            data = load_records(replace(reading, features=name), session.display.progress)
            feature_sets[name] = Condition(f"{name.title()} features", [data])
        whole = feature_sets["all"].data
        names = [one.name for one in whole.train.features if column_key(one.name) not in DIAGNOSTIC_CRITERIA]
        if task == "ad_diagnosis" and len(names) < len(whole.train.features):
            feature_sets["no criteria"] = Condition("All but the defining scales", [with_features(whole, names)])

    template, costs = options.template or templates(task)[0], list[Costs]()

    def surveyed(plm: str) -> Method:
        plm = str(Path(plm).resolve()) if Path(plm).is_dir() else plm
        space = Space(PAPER | {"plm": plm, "template": template}, {})
        widest = feature_sets.get("all", usual) if not costs else usual
        costs.append(estimate_costs(space, widest.data, options, options.epochs or 1))
        return text_ipdm(plm, costs[-1].size, template)

    text, language_models = surveyed(str(options.plm)), dict[str, Method | None]()
    for place, name in enumerate(
        dict.fromkeys(options.language_models) if "language_models" in options.experiment else (), 1
    ):
        label = public_name(name) + f" ({place})" * (public_name(name) in language_models)
        try:
            language_models[label] = surveyed(name)
        except InputError as error:
            language_models[label] = None
            session.display.say_once(str(error).partition(" Give --plm")[0])
    return Comparisons(
        session=session,
        options=options,
        name=task,
        usual=usual,
        text=text,
        feature_sets=feature_sets,
        language_models=language_models,
        costs=costs,
        notes=[*usual.data.notes, *(note for one in costs for note in one.notes)],
    )


def begin(session: Session, tasks: list[Comparisons]) -> None:
    """Each run is keyed by its data and settings, so the experiments and budgets may change under one name."""
    options, costs = tasks[0].options, [one for task in tasks for one in task.costs]
    datasets = [task.usual.data for task in tasks]
    trial_bytes, weight_bytes = max((one.trial_bytes, one.weight_bytes) for one in costs)
    session.begin(
        identity_of("IPDM's experiments", options), datasets, Needs(trial_bytes=trial_bytes, weight_bytes=weight_bytes)
    )
    sources = ", ".join(dict.fromkeys(data.source for data in datasets))
    synthetic = any(data.synthetic for data in datasets)
    choices = options.trials, options.epochs, options.objective, options.plm, options.template
    for task in tasks:
        session.note_test_look(f"{task.name} {digest(task.usual.data.fingerprint, *choices)}")
    session.display.say(f"IPDM's experiments on {sources}{' (SYNTHETIC data)' * synthetic}. {costs[0].forecast}")
    if options.chat_endpoint and "zero_shot" in options.experiment:
        session.display.say(f"The test records will be sent to {options.chat_endpoint}.")
