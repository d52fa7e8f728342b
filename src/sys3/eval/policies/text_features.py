"""Turns questions into vectors for the router: n-grams, or a frozen sentence encoder."""

import re
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from sys3.core.errors import UserError

VOCABULARY = 1000
MIN_HOLDERS = 3
HASH_SLOTS = 1 << 20
ENCODER_BATCH = 64
# Chinese and Japanese have no spaces, so each of their characters is a piece.
_PIECE = re.compile(r"[^\W\d\u3040-\u9fff]+|\d+|\S")
_NUMBER = re.compile(r"\d+")


def _shape(question: str) -> list[int]:
    digits = [len(number) for number in _NUMBER.findall(question)]
    sizes = [len(question), question.count(" "), len(digits), sum(digits), max(digits, default=0)]
    return sizes + [question.count(sign) for sign in "+-*/^(%.,"]


def _ngram_slots(question: str) -> np.ndarray:
    pieces = _PIECE.findall(question.lower())
    hashes = np.array([zlib.crc32(piece.encode(errors="replace")) for piece in pieces], np.int64)
    return (np.append(hashes, 1_000_003 * hashes[:-1] + hashes[1:]) % HASH_SLOTS).astype(np.int32)


class TextReader:
    """Reads each question once. Copies share the caches, which hold nothing about outcomes."""

    def __init__(self) -> None:
        self._shape, self._ngram_slots = cache(_shape), cache(_ngram_slots)
        self._encoded: Callable[[str], dict[str, np.ndarray]] = cache(lambda encoder: {})

    def shape_counts(self, questions: Sequence[str]) -> np.ndarray:
        """Sizes that n-grams blur: length, the count and length of numbers, and each arithmetic sign."""
        return np.array([self._shape(question) for question in questions], float)

    def _ngram_counts(self, questions: Sequence[str]) -> Any:
        slots = [self._ngram_slots(question) for question in questions]
        ends = np.cumsum([0, *map(len, slots)])
        entries = np.ones(ends[-1], np.float32), np.concatenate(slots), ends
        counts = sparse.csr_matrix(entries, (len(questions), HASH_SLOTS))
        counts.sum_duplicates()
        return counts

    def common_ngrams(self, questions: Sequence[str]) -> np.ndarray:
        """Words, numbers, signs and their pairs: those that the most questions hold."""
        slots, holders = np.unique(self._ngram_counts(questions).indices, return_counts=True)
        count = min(max((holders >= MIN_HOLDERS).sum(), 1), VOCABULARY)
        return slots[np.argsort(-holders, kind="stable")[:count]] if len(slots) else np.zeros(1, int)

    def ngram_vectors(self, questions: Sequence[str], ngrams: np.ndarray) -> Any:
        vectors = self._ngram_counts(questions)[:, ngrams]
        vectors.data = np.sqrt(vectors.data, dtype=float)
        return normalize(vectors, copy=False)

    def encoder_vectors(self, questions: Sequence[str], encoder: str) -> np.ndarray:
        known = self._encoded(encoder)
        new = sorted(set(questions) - known.keys(), key=lambda text: (len(text), text))
        for start in range(0, len(new), ENCODER_BATCH):
            texts = new[start : start + ENCODER_BATCH]
            known.update(zip(texts, load_encoder(encoder)(texts), strict=True))
        return np.array([known[question] for question in questions])


@cache
def load_encoder(name: str) -> Callable[[Sequence[str]], np.ndarray]:
    """Mean-pooled states of a Hugging Face encoder."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    try:
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the sentence encoder '{name}': {str(error).splitlines()[0]}") from None

    def encode(texts: Sequence[str]) -> np.ndarray:
        readable = [text.encode(errors="replace").decode() for text in texts]
        limit = min(tokenizer.model_max_length, 512)
        batch = tokenizer(readable, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        with torch.inference_mode():
            states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return normalize(states.sum(dim=1).double().numpy())

    return encode
