"""Records as tokens: [CLS] heart rate is 78.7, lactate is unknown. [SEP] task prompt [SEP]

Shapes: S samples, F features, L tokens, C classes, Q positions that a head reads.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ehr_models.data.tabular.encoding import LEVELS, Column
from ehr_models.data.tabular.records import Records
from ehr_models.errors import InputError
from ehr_models.ipdm.language_model import LanguageModel
from ehr_models.ipdm.templates import SLOT
from ehr_models.ragged import Ragged


def say(column: Column, value: float, wording: str) -> str:
    """One value in words. Numbers keep their whole part, and otherwise three significant digits."""
    if math.isnan(value) or not (column.cuts or column.common):
        return "unknown"
    if column.feature.categories is not None:
        return column.feature.categories[int(value)]
    level = LEVELS[column.levels(np.asarray(value))]
    digits = f"{value:.0f}" if abs(value) >= 100 else f"{value + 0.0:.3g}"
    return {"digits": digits, "levels": level, "both": f"{level} {digits}", "embedded": level}[
        wording.removeprefix("bare_")
    ]


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    # A category spelled "[SEP]" stays text.
    return tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]


@dataclass(frozen=True, eq=False)
class Clauses:
    """A split's input prompts. Each distinct clause is tokenised and stored once."""

    tokens: Ragged
    clause_SF: np.ndarray


@lru_cache(maxsize=32)
def tokenise(records: Records, columns: tuple[Column, ...], wording: str, tokenizer: Any) -> Clauses:
    numbers: dict[str, int] = {}
    clause_SF = np.empty(records.values.shape, np.int32)
    for place, column in enumerate(columns):
        opening = ", " * bool(place) + f"{column.feature.description} is " * (not wording.startswith("bare_"))
        distinct, which_S = np.unique(records.values[:, place], return_inverse=True)
        texts = (opening + say(column, value, wording) for value in distinct.tolist())
        clause_SF[:, place] = np.array([numbers.setdefault(text, len(numbers)) for text in texts])[which_S]
    return Clauses(Ragged.from_rows(encode(tokenizer, list(numbers)) if numbers else []), clause_SF)


@dataclass(frozen=True, eq=False)
class Frame:
    """What surrounds every record's clauses, and where in it the head reads."""

    start: int
    ending: list[int]
    from_end: list[int]  # each read position, counted back from the prompt's end; none for [CLS]
    class_pieces: list[list[int]]
    max_length: int

    @classmethod
    def of(cls, checkpoint: LanguageModel, template: str, classes: tuple[str, ...]) -> "Frame":
        tokenizer = checkpoint.tokenizer
        stem, _, suffix = template.partition(SLOT)
        # The space belongs to the word that follows it, as RoBERTa's vocabulary has it.
        stop, before, after, *words = encode(tokenizer, [".", stem.rstrip(), suffix, *(f" {c}" for c in classes)])
        class_pieces = [pieces or [tokenizer.unk_token_id] for pieces in words]
        ending = [*stop, tokenizer.sep_token_id]
        read: list[int] = []
        if checkpoint.head != "cls":
            ending += before
            for pieces in class_pieces if checkpoint.head == "discriminator" else [[tokenizer.mask_token_id]]:
                read += range(len(ending), len(ending) + len(pieces))
                ending += pieces + after
            ending.append(tokenizer.sep_token_id)
        if len(ending) + 1 >= checkpoint.max_length:
            raise InputError(
                f"The template {template!r} with {len(classes)} classes takes {len(ending) + 1} tokens, and the "
                f"language model reads only {checkpoint.max_length}. Shorten the template or the class names."
            )
        from_end = [len(ending) - position for position in read]
        return cls(tokenizer.cls_token_id, ending, from_end, class_pieces, checkpoint.max_length)


class Prompts:
    """A split's whole prompts. One that is too long loses its last clauses, never its class slots."""

    def __init__(self, clauses: Clauses, frame: Frame) -> None:
        self.clauses, self.frame = clauses, frame
        lengths_SF = clauses.tokens.lengths.astype(np.int32)[clauses.clause_SF]
        framing = 1 + len(frame.ending)
        self.kept_SF = lengths_SF.cumsum(1, dtype=np.int32) <= frame.max_length - framing
        self.lengths_S = framing + lengths_SF.sum(1, where=self.kept_SF, dtype=np.int64)

    def vocabulary(self) -> list[int]:
        """The tokens that occur."""
        in_clauses = self.clauses.tokens.take(np.unique(self.clauses.clause_SF[self.kept_SF])).values
        return np.union1d(in_clauses, [self.frame.start, *self.frame.ending]).tolist()

    def padded(self, samples: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of `samples`, S by `length`, and the positions to read, S by Q."""
        frame, ends_S1 = self.frame, self.lengths_S[samples, None]
        tokens_SL = np.full((len(samples), length), frame.start)  # padding is masked, so any token will do
        place_L, clauses_end_S1 = np.arange(length), ends_S1 - len(frame.ending)
        clauses = self.clauses.clause_SF[samples][self.kept_SF[samples]]
        tokens_SL[(place_L > 0) & (place_L < clauses_end_S1)] = self.clauses.tokens.take(clauses).values
        tokens_SL[(place_L >= clauses_end_S1) & (place_L < ends_S1)] = np.tile(frame.ending, len(samples))
        return tokens_SL, ends_S1 - frame.from_end if frame.from_end else np.zeros_like(ends_S1)
