"""Kills a study's driver at seeded random moments, and audits the result. Needs Linux and root, for a private network.

    python -m benchmarks.soak --kills 50

Each study is killed once in each phase that it still has to go through, and then left to finish. Studies alternate
between a grid, whose every score must equal that of an undisturbed run, and TPE with pruning.
"""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import tyro

from tests.studies import faults

PAUSE = 0.04  # seconds an epoch
TRIALS = 6
# For each phase, the most seconds between its first sign and the kill.
WINDOWS = {
    "caching": 0.45,
    "starting Ray": 4.0,
    "pretraining": 0.15,
    "trial": 0.8,
    "finalist": 1.0,
    "final": 0.4,
    "writing to MLflow": 0.3,
}


def kill_in(phase: str, delay: float, driver: faults.Driver, witness: faults.Witness) -> bool:
    """False if the study finished first."""

    def begun() -> bool:
        return phase.lower() in driver.output.lower() if " " in phase else bool(witness.seen(phase, since=driver.began))

    faults.wait_for(lambda: begun() or driver.process.poll() is not None, phase)
    time.sleep(delay)
    family = driver.family()
    driver.process.kill()
    status = driver.process.wait()
    assert status in (0, -9), driver.output
    workers = {one["pid"] for one in witness.seen(since=driver.began)}
    faults.wait_for(lambda: not any(map(faults.alive, workers)), "the workers to end with their driver")
    for pid in filter(faults.alive, family):  # Ray's two agents would idle for another minute
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return status == -9


def soak(kills: int = 50, seed: int = 0, phases: Sequence[str] = tuple(WINDOWS)) -> Counter[str]:
    chance, done, studies = random.Random(seed), Counter[str](), 0
    with faults.no_route(), tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        root = Path(scratch)
        expected = faults.undisturbed(root / "grid", pause=PAUSE)
        while done.total() < kills:
            out, witness = root / f"out{studies}", faults.Witness(root / f"witness{studies}")
            exhaustive = studies % 2 == 0
            flags = ["--pause", PAUSE, "--checkpoint-seconds", 0.1]
            flags += ["--space", root / "grid/grid.toml", *faults.EXHAUSTIVE] * exhaustive
            audit, environment = faults.Audit(out, witness), {"RAY_TMPDIR": scratch}
            for phase in phases[: kills - done.total()]:
                with faults.driver(out, witness, *flags, environment=environment) as driver:
                    done[phase] += kill_in(phase, chance.uniform(0, WINDOWS[phase]), driver, witness)
                audit.note()
            with faults.driver(out, witness, *flags, environment=environment) as driver:
                driver.ends_with(0)
            audit.check(TRIALS)
            assert not exhaustive or faults.results(audit.record) == expected
            assert not list(root.glob("ehr-*")), "a killed driver's scratch folder was left"
            studies += 1
            print(f"{done.total()} kills survived in {studies} studies: {dict(done)}", flush=True)
    return done


if __name__ == "__main__":
    tyro.cli(soak)
