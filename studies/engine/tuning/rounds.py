"""A search in rounds, each around the leader of those before it."""

import itertools
import math
from collections.abc import Callable

from ehr_models.protocol import Settings
from studies.engine.storage.record import Run, leaders
from studies.engine.study import Study


def due_points(study: Study, trials: int, run_of: Callable[[Settings], Run | None]) -> list[Settings] | None:
    """The untried points of the first unfinished round, or None if all have finished.

    They follow from the record alone, so a resumed search goes on where it was. `run_of` takes a point's settings.
    """
    space, earlier = study.space, list[Run]()
    weights = list(itertools.accumulate(one.weight for one in study.rounds))
    for stage, weight in zip(study.rounds, weights, strict=True):
        scored = sorted((run for run in earlier if run.valid), key=lambda run: run.sort_key, reverse=True)
        if earlier and not scored:
            return None  # there is nothing to search around
        leader = (leaders(earlier) or scored)[0].params if earlier else {}
        points: dict[str, Settings] = {}
        for change in stage.changes(leader):
            wanted = {**leader, **change}
            point = space.draw(lambda key, domain, wanted=wanted: wanted[key])  # type: ignore[misc]
            within = all(value in space.dimensions[key] for key, value in point.items())
            if within and run_of(space.settings(point)) not in earlier:
                points.setdefault(repr(point), point)
        room = math.ceil(trials * weight / weights[-1]) - len(earlier)
        runs = [(point, run_of(space.settings(point))) for point in list(points.values())[: max(room, 0)]]
        if any(run is None or run.state == "running" for _, run in runs):
            return [point for point, run in runs if run is None]
        earlier += [run for _, run in runs if run]
    return None
