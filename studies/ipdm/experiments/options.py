"""The experiments' flags. Nothing heavy is imported here, so that --help is quick."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from ehr_models.errors import InputError
from ehr_models.ipdm.settings import check_settings
from studies.engine.options import MOST_RUNS, MOST_SEEDS, RunOptions, limited, refuse_password
from studies.ipdm.data import DEMO_PLM, ReadingFlags, Task

Experiment = Literal[
    "baselines", "radar", "ablations", "language_models", "templates", "few_features", "few_samples", "stability",
    "tsne", "unknown_features", "zero_shot",
]  # fmt: skip
ModelName = Literal[
    "ipdm", "ipdm_text", "logistic_regression", "svm", "decision_tree", "random_forest", "boosted_trees",
    "mlp", "cnn", "lstm",
]  # fmt: skip

FULL: dict[str, Any] = {
    "trials": 14,
    "epochs": 10,
    "seeds": 5,
    "plm": "google/electra-base-discriminator",
    "language_models": (
        "google/electra-base-discriminator",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "dmis-lab/biobert-base-cased-v1.2",
        "allenai/scibert_scivocab_uncased",
    ),
    "chat_model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
REDUCED: dict[str, Any] = {
    "trials": 2,
    "epochs": 2,
    "seeds": 2,
    "templates": 4,
    "plm": DEMO_PLM,
    "language_models": (DEMO_PLM, "sentence-transformers/all-MiniLM-L6-v2"),
    "chat_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@dataclass(frozen=True, kw_only=True)
class Options(ReadingFlags, RunOptions):
    """Run the IPDM paper's experiments, and write one report of them. A larger run reuses a smaller."""

    data: tuple[Path, ...] = ()
    """The data as downloaded: one path, or one for each task. Without any: a reduced run on a synthetic demo."""
    task: tuple[Task, ...] = ()
    """What to predict. Default: table with --label, else ad_diagnosis."""
    experiment: tuple[Experiment, ...] = get_args(Experiment)
    """Default: all."""
    model: tuple[ModelName, ...] = get_args(ModelName)
    """What the baselines, few features and few samples compare, each with the first. ipdm_text is the paper's IPDM."""
    trials: int | None = limited(None, 1, MOST_RUNS)
    """Trials for each model in each condition. Default: 14, or 2 on the demo."""
    seeds: int | None = limited(None, 1, MOST_SEEDS)
    """Seeds for each score. Default: 5, or 2 on the demo."""
    objective: str | None = None
    """The validation metric to tune by, or loss. Default: auroc."""
    plm: str | None = None
    """IPDM's language model: a hub name or a folder. Default: ELECTRA, or a tiny BERT on the demo."""
    template: str | None = None
    """IPDM's task prompt, such as "patient will : {class}". Default: the task's first."""
    templates: int | None = limited(None, 1)
    """How many of the task's 54 templates to rank. Default: all, or 4 on the demo."""
    language_models: tuple[str, ...] = ()
    """Those to compare. Default: ELECTRA, BERT, RoBERTa, BioBERT and SciBERT, or two small ones on the demo."""
    chat_model: str | None = None
    """For zero-shot: a hub name or a folder, or a name at --chat-endpoint. Default: SmolLM2, run on your machines."""
    chat_endpoint: str | None = None
    """SENDS THE TEST RECORDS to this OpenAI-compatible address, such as http://localhost:8000/v1."""

    @property
    def default_name(self) -> str:
        return "ipdm-experiments" + ("" if self.data else "-demo")

    def check(self) -> None:
        super().check()
        if not (self.experiment and self.model):
            raise InputError("--experiment and --model each need a value. Give one, or leave the flag out.")
        if len(set(self.task)) < len(self.task) or len(self.data) not in (0, 1, len(self.task)):
            raise InputError("Name each --task once, and give --data one path, or one for each task in their order.")
        if self.template is not None:
            check_settings({"template": self.template})
        if self.chat_endpoint is not None:
            refuse_password("--chat-endpoint", self.chat_endpoint, "set EHR_CHAT_API_KEY")
            if not (self.chat_endpoint.startswith(("http://", "https://")) and self.chat_model):
                raise InputError("--chat-endpoint must look like https://HOST/v1, and needs --chat-model.")

    def with_defaults(self) -> Options:
        usual: dict[str, Any] = (FULL if self.data else REDUCED) | {
            "task": ("table" if self.label else "ad_diagnosis",)
        }
        return replace(self, **{flag: value for flag, value in usual.items() if not getattr(self, flag)})
