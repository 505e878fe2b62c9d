"""Zero-shot answers from a chat model: a local one, or one behind an OpenAI-compatible endpoint that the user names."""

import os
import re
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ehr_models.data.tabular.encoding import fit_columns
from ehr_models.data.tabular.records import Records
from ehr_models.errors import InputError
from ehr_models.ipdm.language_model import from_pretrained
from ehr_models.ipdm.prompts import say
from ehr_models.nn.precision import has_bf16
from ehr_models.protocol import Setup
from ehr_models.training import Untrained

KEY_VARIABLE = "EHR_CHAT_API_KEY"  # not OPENAI_API_KEY, which must never reach another provider unasked
SPARE_TOKENS = 4  # beyond the longest class name


def parse(answer: str, classes: tuple[str, ...]) -> int | None:
    """The class that the answer is, but for case and the marks around it.

    >>> [parse(answer, ("live", "die")) for answer in (" **Die.**", "They will not die.", "live or die")]
    [1, None, None]
    """
    for text in (answer.strip(), re.sub(r"^[\W_]+|[\W_]+$", "", answer)):
        if matches := [place for place, name in enumerate(classes) if name.casefold() == text.casefold()]:
            return matches[0]
    return None


class ZeroShot(Untrained):
    """Settings: chat_model, and stem, such as "patient will". The seed orders the choices, which sways chat models."""

    def __init__(self, setup: Setup[Records]) -> None:
        self.setup, self.columns, self.classes = setup, fit_columns(setup.train), setup.train.targets.classes
        self.choices = np.roll(self.classes, setup.seed).tolist()

    @abstractmethod
    def answers(self, questions: list[str]) -> list[str]: ...

    def question(self, values: list[float]) -> str:
        pairs = zip(self.columns, values, strict=True)
        record = ", ".join(f"{column.feature.description} is {say(column, value, 'digits')}" for column, value in pairs)
        return (
            f"A patient's record: {record}.\n"
            f'Complete "{self.setup.settings["stem"]} ...". '
            f"Answer with exactly one of these and nothing else: {', '.join(self.choices)}."
        )

    def predict(self, split: Records) -> np.ndarray:
        """One-hot, or all zero for an answer that is not a class."""
        questions = [self.question(values) for values in split.values.tolist()]
        distinct = list(dict.fromkeys(questions))
        answers = dict(zip(distinct, self.answers(distinct), strict=True))
        chosen_S = np.array([parse(answers[question], self.classes) for question in questions])
        return (chosen_S[:, None] == np.arange(len(self.classes))).astype(float)


def load_chat_model(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    remedy = "Give --chat-model a hub name that this machine can download, or a folder."
    tokenizer = from_pretrained("AutoTokenizer", name, remedy, padding_side="left")
    if not tokenizer.chat_template:
        raise InputError(f"{name} has no chat template. Give --chat-model an instruction-tuned model.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, from_pretrained("AutoModelForCausalLM", name, remedy, weights_only=True, dtype=dtype)


class LocalChat(ZeroShot):
    AT_ONCE = 16

    def answers(self, questions: list[str]) -> list[str]:
        device = torch.device(self.setup.device)
        dtype = torch.bfloat16 if self.setup.fast and has_bf16(device) else torch.float32
        tokenizer, model = load_chat_model(self.setup.settings["chat_model"], dtype)
        model.to(device)
        longest = SPARE_TOKENS + max(len(tokenizer.tokenize(name)) for name in self.classes)
        answers = []
        for start in range(0, len(questions), self.AT_ONCE):
            chats = [[{"role": "user", "content": one}] for one in questions[start : start + self.AT_ONCE]]
            asked = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
            ).to(device)
            said = model.generate(**asked, do_sample=False, max_new_tokens=longest, pad_token_id=tokenizer.pad_token_id)
            answers += tokenizer.batch_decode(said[:, asked["input_ids"].shape[1] :], skip_special_tokens=True)
        return answers


class RemoteChat(ZeroShot):
    AT_ONCE = 4
    SECONDS = 120

    def __init__(self, endpoint: str, setup: Setup[Records]) -> None:
        super().__init__(setup)
        self.endpoint = endpoint

    def answers(self, questions: list[str]) -> list[str]:
        first = self._ask(questions[0])  # alone, so that a wrong address or key costs one record
        with ThreadPoolExecutor(self.AT_ONCE) as pool:
            return [first, *pool.map(self._ask, questions[1:])]

    def _ask(self, question: str) -> str:
        import requests
        from requests.adapters import HTTPAdapter, Retry

        key = os.environ.get(KEY_VARIABLE)
        chat = {"model": self.setup.settings["chat_model"], "messages": [{"role": "user", "content": question}]}
        retry = Retry(5, connect=1, status_forcelist=(429, 500, 502, 503), allowed_methods=None, backoff_factor=1)
        try:
            with requests.Session() as session:
                session.mount("http", HTTPAdapter(max_retries=retry))
                response = session.post(
                    f"{self.endpoint.rstrip('/')}/chat/completions",
                    json=chat | {"temperature": 0},
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    auth=lambda request: request,  # or a login in ~/.netrc would be sent in place of the key
                    timeout=self.SECONDS,
                    # A record goes to the named address alone: not where it redirects, nor past a proxy in plain text.
                    allow_redirects=False,
                    proxies={"http": "", "all": ""},
                )
            if response.status_code == 200:
                return response.json()["choices"][0]["message"]["content"] or ""
            problem = f"answered with status {response.status_code}"  # its text could quote the record
        except (ValueError, LookupError, TypeError):
            problem = "gave no chat completion"
        except requests.RequestException as error:
            problem = f"could not be asked ({type(error).__name__})"
        raise InputError(
            f"The chat endpoint {problem}. Check --chat-endpoint, --chat-model and {KEY_VARIABLE}; "
            "the same command then resumes."
        )
