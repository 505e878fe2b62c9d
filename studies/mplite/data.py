"""The data of MPLite's studies: its flags, and its reader. Nothing here imports PyTorch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from studies.engine.options import SearchOptions

if TYPE_CHECKING:
    from ehr_models.data.visits.samples import NextVisitData
    from ehr_models.protocol import Progress


@dataclass(frozen=True, kw_only=True)
class CohortOptions(SearchOptions):
    task: Literal["diagnosis", "heart_failure"] = "diagnosis"
    """What to predict of the next admission."""
    outcome: tuple[str, ...] = ()
    """In place of --task: whether it has a code that starts with one of these, such as 250 or 584.9."""

    @property
    def chosen_task(self) -> str:
        """The same for every way of typing one outcome, and fit for a folder's name."""
        starts = {
            re.sub(r"^\s*(9|10):|[\W_]", "", part).upper() for prefix in self.outcome for part in prefix.split(",")
        }
        return "_".join(["outcome", *sorted(starts)]) if starts else self.task


def load_cohort(options: CohortOptions, progress: Progress) -> NextVisitData:
    from ehr_models.data.next_visit import load_next_visit
    from ehr_models.data.synthetic import demo_folder

    return load_next_visit(
        options.data or demo_folder(options.cache),
        task=options.task,
        outcome=options.outcome,
        protocol=options.protocol,
        split_seed=options.split_seed,
        split_file=options.split_file,
        design=options.design,
        cache=options.cache,
        cpus=options.cpus,
        progress=progress,
    )
