"""The baseline for IPDM: transformers' Trainer under Ray Tune with Tune's MLflow callback, written competently.

Prompts are tokenised once and padded by batch, only the class words' logits are computed, and workers are reused. It
is given the product's patients, and says the same prompts. It prints each trial's best AUROC as JSON.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from benchmarks.hand_wired import run_under_tune

LEVELS = ("lowest", "low", "medium", "high", "highest")
CLASSES, STEM, BATCH_SIZE, EXPERTS = ("live", "die"), "the outcome is :", 16, 2
Samples = list[dict[str, Any]]


def read_samples(path: Path, split_file: Path, plm: str) -> dict[str, Samples]:
    table = pd.read_csv(path, index_col="stay_id")
    split, labels = pd.read_csv(split_file, index_col="patient").split[table.index], table.pop("outcome") == CLASSES[1]
    train, numbers, clauses = table[split == "train"], table.select_dtypes("number"), []
    for name, column in table.items():
        if name in numbers:
            levels = np.array(LEVELS)[train[name].quantile([0.2, 0.4, 0.6, 0.8]).searchsorted(column.fillna(0))]
            column = pd.Series(levels, column.index).where(column.notna())
        clauses.append(f"{str(name).replace('_', ' ')} is " + column.fillna("unknown"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(plm)
    texts = [f"{', '.join(row)}. [SEP] {STEM} [MASK]" for row in zip(*clauses, strict=True)]
    standard = (numbers - train[numbers.columns].mean()) / train[numbers.columns].std()
    parts = standard.fillna(0), numbers.isna(), pd.get_dummies(table.drop(columns=numbers.columns))
    columns = tokenizer(texts)["input_ids"], np.hstack(parts).astype(float).tolist(), labels.astype(int).tolist()
    rows = [{"input_ids": ids, "record": record, "labels": label} for ids, record, label in zip(*columns, strict=True)]
    return {name: [rows[place] for place in np.flatnonzero(split == name)] for name in ("train", "valid")}


class Mixture(nn.Module):
    def __init__(self, plm: str, class_words: list[int], inputs: int) -> None:
        super().__init__()
        self.class_words = class_words
        self.experts = nn.ModuleList(transformers.BertForMaskedLM.from_pretrained(plm) for _ in range(EXPERTS))
        self.gate = nn.Parameter(torch.zeros(2, inputs, EXPERTS))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, record: Tensor, labels: Tensor) -> dict[str, Tensor]:
        clean, spread = record @ self.gate
        routing = (clean + self.training * torch.randn_like(clean) * nn.functional.softplus(spread)).softmax(1)
        weight, chosen = routing.max(1)
        logits = record.new_zeros(len(record), len(CLASSES))
        for place, expert in enumerate(self.experts):
            if (rows := chosen == place).any():
                hidden = expert.bert(input_ids[rows], attention_mask[rows]).last_hidden_state
                head = expert.cls.predictions
                masks = head.transform(hidden[torch.arange(len(hidden)), attention_mask[rows].sum(1) - 2])
                scores = masks @ head.decoder.weight[self.class_words].T + head.bias[self.class_words]
                logits[rows] = scores.float()
        logits, usage = weight[:, None] * logits, routing.mean(0)
        balance = (usage * (EXPERTS * usage).log()).sum()
        return {"loss": nn.functional.cross_entropy(logits, labels) + 0.01 * balance, "logits": logits}


def trial(config: dict, samples: dict[str, Samples], plm: str, epochs: int, bf16: bool) -> None:
    from ray import tune

    class Reporting(transformers.TrainerCallback):
        def on_evaluate(self, *arguments: Any, metrics: dict, **more: Any) -> None:
            tune.report({"score": metrics["eval_auroc"]})

    def auroc(evaluated: Any) -> dict[str, float]:
        return {"auroc": roc_auc_score(evaluated.label_ids, np.nan_to_num(evaluated.predictions @ [-1, 1]))}

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(plm)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            bf16=bf16,
            num_train_epochs=epochs,
            learning_rate=config["lr"],
            warmup_steps=0.1,
            weight_decay=0.01,
            max_grad_norm=0,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=64,
            eval_strategy="epoch",
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        transformers.Trainer(
            Mixture(plm, tokenizer.convert_tokens_to_ids(CLASSES), len(samples["train"][0]["record"])),
            arguments,
            transformers.DataCollatorWithPadding(tokenizer),
            samples["train"],
            samples["valid"],
            compute_metrics=auroc,
            callbacks=[Reporting()],
        ).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="icu_stays.csv")
    parser.add_argument("split_file", type=Path, help="a study's private/split.csv")
    parser.add_argument("--plm", required=True, help="the folder of a BERT")
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    flags = parser.parse_args()

    given = {"samples": read_samples(flags.data, flags.split_file, flags.plm), "plm": flags.plm}
    with tempfile.TemporaryDirectory() as scratch:
        scores = run_under_tune(trial, {"lr": flags.rates}, scratch, **given, epochs=flags.epochs, bf16=flags.bf16)
    print(json.dumps({"scores": scores}))


if __name__ == "__main__":
    main()
