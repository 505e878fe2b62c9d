"""Generated records and random-weight language models, which need no download."""

import string

import numpy as np
import torch
import transformers

from ehr_models.data.tabular.encoding import LEVELS
from ehr_models.data.tabular.records import Feature, Records
from ehr_models.ipdm.model import IPDM
from ehr_models.ipdm.templates import STEMS
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Setup

VITALS = ("heart rate", "systolic pressure", "diastolic pressure", "mean pressure", "breathing rate", "oxygen level")
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}


def vocabulary():
    stems = [stem for task in STEMS.values() for stem in task]
    words = " ".join([*VITALS, *LEVELS, *stems, "unknown live die"]).split()
    characters = [*string.ascii_lowercase, *string.digits]
    pieces = [*characters, *(f"##{one}" for one in characters), *string.punctuation, *map(str, range(200)), *words]
    return ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(pieces)]


def save_model(folder, kind="ElectraForPreTraining", **sizes):
    """Save a model of a transformers class with a word-piece tokenizer, and return its name for `plm`."""
    words = vocabulary()
    model = getattr(transformers, kind)
    torch.manual_seed(0)
    model(model.config_class(**{"vocab_size": len(words), "pad_token_id": 0} | sizes)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return str(folder)


def records(samples=64, features=3, seed=0, classes=("live", "die"), missing=0.1):
    """The class is the band in which the first feature lies."""
    random = np.random.default_rng(seed)
    values = random.normal(90, 20, (samples, features))
    labels = np.digitize(values[:, 0], np.linspace(60, 120, len(classes) + 1)[1:-1])
    values[:, 1:][random.random((samples, features - 1)) < missing] = np.nan
    names = [VITALS[place % 6] + (f" {place // 6}" if features > 6 else "") for place in range(features)]
    return Records(
        patients=np.arange(samples),
        values=values,
        features=tuple(Feature(name, name) for name in names),
        targets=ClassTargets(labels, classes),
        groups={},
    )


def build(plm, train, *, epochs=1, seed=0, device="cpu", fast_gpu=True, prunable=False, **settings):
    settings = {"plm": plm, "lr": 1e-3, "dropout": 0.0} | settings
    return IPDM(
        Setup(
            settings=settings,
            train=train,
            epochs=epochs,
            seed=seed,
            device=device,
            fast_gpu=fast_gpu,
            prunable=prunable,
        )
    )


def trained(plm, train, *, epochs=1, **options):
    model = build(plm, train, epochs=epochs, **options)
    for epoch in range(epochs):
        model.train_epoch(epoch)
    return model


def copied(tensors):
    return {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}
