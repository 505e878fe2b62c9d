"""What MPLite's studies share."""

from collections.abc import Callable, Mapping
from pathlib import Path

from ehr_models.data.visits.samples import LabPool
from ehr_models.errors import InputError
from ehr_models.mplite.pretraining import LabPretraining
from ehr_models.mplite.settings import PRETRAINING
from ehr_models.protocol import Settings
from ehr_models.trained.classes import class_facts
from studies.engine.space import Space
from studies.engine.study import Stage

NO_LABS = "Without labs nothing is pretrained: every score here is the backbone's alone, and none is MPLite's."


def lab_pretraining(pool: LabPool, epochs: int, seed: int) -> Callable[[Settings], Stage | None]:
    """One encoder for each hidden size, shared by every trial, task and backbone."""

    def stage(settings: Settings) -> Stage | None:
        if settings["lab_input"] != "pretrained":
            return None
        return Stage(
            kind="pretraining",
            name=f"Lab encoder of size {settings['hidden_size']}",
            build=LabPretraining,
            settings={"hidden_size": settings["hidden_size"], **PRETRAINING},
            train=pool,
            fingerprint=pool.fingerprint,
            epochs=epochs,
            seed=seed,
        )

    return stage


def without_labs(space: Space, file: Path | None) -> Space:
    """`space` for the backbone alone. The labs' settings leave the usual space, and are refused in a `file`."""
    named = space.fixed | space.dimensions
    of_labs = [key for key in named if key.rpartition(".")[2] in ("hidden_size", "lab_input") and named[key] != "none"]
    if file and of_labs:
        raise InputError(f"--space sets {of_labs[0]}, which has no effect because the data has no labs. Remove it.")
    searched = {key: domain for key, domain in named.items() if key not in of_labs}
    return Space(space.defaults | {"lab_input": "none"}, searched, space.identifying)


def code_facts(classes: Mapping[str, type]) -> dict[str, str]:
    """Facts that change with the classes' source, so that a study is not resumed with a model that was edited."""
    return {f"{name}_code": class_facts(one)["source"] for name, one in classes.items()}
