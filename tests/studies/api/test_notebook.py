"""The manual's notebooks, cell by cell in a real Jupyter kernel."""

import ast
import contextlib
import html
import re

import pytest
from jupyter_client.manager import start_new_kernel

from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record
from tests import servers
from tests.studies import faults

pytestmark = pytest.mark.slow
PROCESS_STATE = """
import gc, logging, os, random, signal, sys, numpy, torch
def process_state():
    handlers = [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    seeds = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    logs = logging.getLogger().level, list(logging.getLogger().handlers)
    return dict(os.environ), handlers, logs, sys.stdout, sys.excepthook, gc.get_threshold(), seeds
"""


def cells_of(page):
    blocks = re.findall(r"```python\n(.*?)```", (servers.ROOT / "docs" / page).read_text(), re.S)
    return [block for block in blocks if not block.startswith('"""')]  # those are scripts


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, *, interrupt_at=None, raises=None):
        """The cell's outputs, by the type of their message."""
        outputs = {}

        def note(message):
            nonlocal interrupt_at
            outputs.setdefault(message["msg_type"], []).append(message["content"])
            if interrupt_at and re.search(interrupt_at, str(message["content"])):
                interrupt_at = self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=note, timeout=faults.PATIENCE, stop_on_error=False)
        assert reply["content"].get("ename") == raises, outputs.get("error")
        return outputs

    def value(self, expression):
        return ast.literal_eval(self.run(expression)["execute_result"][0]["data"]["text/plain"])


@contextlib.contextmanager
def notebook(folder):
    with faults.no_route():
        environment = servers.clean_environment() | {"PYTHONPATH": str(servers.ROOT), "IPYTHONDIR": str(folder / ".i")}
        manager, client = start_new_kernel(cwd=folder, env=environment | {"HF_HUB_OFFLINE": "1"})
        try:
            yield Notebook(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def test_a_model_from_a_cell_is_tuned_interrupted_resumed_and_used(tmp_path, real_data):
    (tmp_path / "icu_stays.csv").symlink_to(real_data / "physionet-challenge-2012/icu_stays.csv")
    define, tune, predict, estimator = cells_of("own-models.md")
    estimator = estimator.replace("trials=6", "trials=6, confirm=False")
    folder = Folder(tmp_path / "runs/net")
    with notebook(tmp_path) as kernel:
        kernel.run(define + PROCESS_STATE + "before = process_state()")
        endless = tune.replace("trials=16", "trials=5000")  # 16 may all end between two refreshes
        kernel.run(endless, interrupt_at=r"([3-9]|\d\d) of 5000 ended", raises="KeyboardInterrupt")
        assert folder.read_status()["state"] == "stopped" and not folder.has_driver()
        ended = {run.id: repr(run) for run in Record.in_file(folder.journal).runs if run.state != "running"}
        assert len(ended) >= 3

        trials = max(16, len(ended) + 4)
        outputs = kernel.run(tune.replace("trials=16", f"trials={trials}, confirm=False"))
        assert {run.id: repr(run) for run in Record.in_file(folder.journal).runs}.items() > ended.items()
        assert any("Finalists" in str(update) for update in outputs["update_display_data"])
        auroc = kernel.value("result.test['auroc']['mean']")
        assert 0.78 < auroc < 0.9  # logistic regression has about 0.82
        report = html.unescape(outputs["execute_result"][0]["data"]["text/html"])
        assert f"Tuned Net scores AUROC {auroc:.3f} on test" in report and "default setting" in report
        assert kernel.value(f"len(result.trials), len(result.optuna_study.trials) >= {trials}") == (trials, True)
        assert folder.read_manifest()["identity"]["sampler"] == "GPSampler"

        kernel.run(predict)
        kernel.run("import numpy as np; private = result.path / 'private'")
        kernel.run(
            "trained = np.load(private / f\"predictions/{result.summary['final_runs']['winner'][0]}.npz\")['test']"
        )
        kernel.run("tested = stays.set_index('stay_id').loc[np.load(private / 'test_answers.npz')['patients']]")
        assert (
            kernel.value("float(abs(studies.load('runs/net').predict(tested).probability_die - trained[:, 1]).max())")
            < 1e-6
        )
        assert kernel.value("process_state() == before")

        assert 0.78 < ast.literal_eval(kernel.run(estimator)["execute_result"][0]["data"]["text/plain"])["mean"] < 0.9
        kernel.run(define.replace("nn.ReLU", "nn.Tanh"))
        kernel.run(tune, raises="InputError")
        kernel.run("studies.load('runs/net').predict(stays)", raises="InputError")
    assert not list(tmp_path.glob("runs/cache/frames-*"))


def test_the_tutorial(tmp_path, real_data):
    (tmp_path / "mimic-iv-clinical-database-demo-2.2").symlink_to(real_data / "mimic-iv-clinical-database-demo-2.2")
    with notebook(tmp_path) as kernel:
        for cell in cells_of("tutorial.md"):
            kernel.run(cell.replace("trials=8", "trials=8, confirm=False"))
        assert kernel.value("result.summary['gains']['history']['auroc']['low'], len(risks)") == (None, 71)
        assert kernel.value("any('smoke test' in note for note in result.summary['notes'])")
        gain = kernel.value("days.summary['gains']['mean']['rmse']")
        assert gain["low"] < 0


def test_the_references_example_and_fields(tmp_path, real_data):
    from ehr_models.ipdm.language_model import load_language_model
    from studies.ipdm.data import DEMO_PLM

    load_language_model(DEMO_PLM, "auto")  # the kernel has no network
    rows = (real_data / "physionet-challenge-2012/icu_stays.csv").read_text().splitlines()[:200]
    (tmp_path / "stays.csv").write_text("\n".join(rows))
    (example,) = cells_of("api.md")
    with notebook(tmp_path) as kernel:
        kernel.run(example.replace("trials=30", "trials=2, epochs=1, finalists=1, final_seeds=1, confirm=False"))
        assert kernel.value("list(result.predict(frame[7:9]).index)") == [7, 8]
        fields = kernel.value("list(result.summary)")
    table = (servers.ROOT / "docs/api.md").read_text().partition("| Field | Value |")[2].partition("\n\n")[0]
    documented = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert documented - {"folds", "split_by", "findings", "confirmation"} == set(fields) - {"task"}
