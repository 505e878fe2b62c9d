"""`ehr-study fetch`."""

from dataclasses import dataclass

import tyro

from studies.engine.command import command


@dataclass(frozen=True)
class Options:
    """Download language models into the Hugging Face cache (HF_HOME), for studies that will run with no network."""

    models: tyro.conf.Positional[tuple[str, ...]]
    """Hub names, as you would give them to --plm, --language-models or --chat-model."""


def fetch(options: Options) -> None:
    import torch
    from huggingface_hub.constants import HF_HUB_CACHE

    from ehr_models.ipdm.language_model import from_pretrained, load_language_model
    from ehr_models.ipdm.rivals.chat import load_chat_model

    for name in options.models:
        print(f"Fetching {name}", flush=True)
        # Each is loaded as a study loads it, so exactly its files are fetched, and they are known to work.
        if from_pretrained("AutoTokenizer", name, "Give a hub name that this machine can download.").chat_template:
            load_chat_model(name, torch.bfloat16)
        else:
            load_language_model(name, "auto")
    print(f"Kept in {HF_HUB_CACHE}. Where there is no network, set HF_HUB_OFFLINE=1 and the same HF_HOME.")


def main(argv: list[str] | None = None) -> None:
    command(Options, fetch, argv)
