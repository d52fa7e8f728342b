"""Finds copies and near-copies among questions.

Near-copies are one template filled with other numbers or a few other words. Each set of them is a family.
A family stays in one split, and counts as one piece of evidence in the report.

Questions are compared by their word pairs. Two kinds of common text make no near-copies: wording that much of a
workload holds, and a passage such as a database schema that stands beside two different questions.
"""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

_WORD_OR_SIGN = re.compile(r"\w+|\S")
_LETTERS = re.compile(r"[^\W\d]+")
# Thai, Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[^\W\d\u0e00-\u0eff\u3040-\u9fff]+|[^\W\d]")
_SENTENCE_END = re.compile(r"[\n。？！：]|[.?!:]\s")
_NUMBER = re.compile(
    r"(?<![A-Za-z_(\d,.])\d"
)  # but not one in a name or a type, such as line2 or decimal(8,2)

OVERLAPS = (0.4, 0.6, 0.8, 1.0)
"""Two questions are linked if the Jaccard similarity of their word pairs reaches the first of these. Links can
form a long chain of questions that have little in common, which is then split at the next one."""
MIN_SHARED_PAIRS = 3
"""Short questions are not linked by an opening such as "What is" alone."""
MIN_COHESION = 0.45
"""Two members of a family share at least this much of their word pairs, on average."""
STANDING_SHARE = 0.15
"""Wording that more of a workload's questions hold is a standing instruction, like a system prompt."""
MIN_STANDING_QUESTIONS = 5
MIN_PASSAGE_WORDS = 10
"""Whole sentences that two questions share are a passage from this length on."""
MIN_QUESTION_WORDS = 4
"""A shorter sentence beside a passage is taken for a value that was filled in, as in "Item: red shoes"."""
MINHASH_BANDS = 24


def wording_of(text: str) -> str:
    """Equal for texts that differ only in case, spacing or Unicode form."""
    return " ".join(_WORD_OR_SIGN.findall(unicodedata.normalize("NFC", text).casefold()))


def template_of(text: str) -> str:
    """Equal for texts that differ only in numbers and punctuation. Bare sums share no template."""
    return " ".join(_LETTERS.findall(unicodedata.normalize("NFC", text).casefold())) or wording_of(text)


class NearCopies(NamedTuple):
    families: np.ndarray
    """A number for each question. Near-copies have the same one."""
    is_standing: np.ndarray
    """Whether the question fills a template that is too common to hold out. It is then a family of one."""


def _word_pairs(texts: Sequence[str]) -> tuple[Any, np.ndarray]:
    """A sparse texts × word pairs matrix of ones, and each pair's hash. Numbers and signs are left out."""
    from scipy import sparse

    word_hash = cache(lambda word: zlib.crc32(word.encode()))
    rows = []
    for text in texts:
        words = _WORD.findall(unicodedata.normalize("NFC", text).casefold())
        hashes = np.array([0, *map(word_hash, words), 0] if words else [], np.uint64)
        rows.append(hashes[:-1] << np.uint64(32) | hashes[1:])
    pair_hashes, columns = np.unique(np.concatenate(rows), return_inverse=True)
    entries = np.ones(len(columns), bool), columns, np.cumsum([0, *map(len, rows)])
    holds = sparse.csr_array(entries, (len(texts), len(pair_hashes)))
    holds.sum_duplicates()
    return holds, pair_hashes


def _are_similar(left: Any, right: Any, overlap: float) -> np.ndarray:
    """Compares two matrices of word pairs, row by row."""
    shared = left.multiply(right).sum(axis=1)
    either = left.sum(axis=1) + right.sum(axis=1) - shared
    return shared >= np.maximum(overlap * either, np.minimum(either, MIN_SHARED_PAIRS))


def _minhashes(holds: Any, pair_hashes: np.ndarray, multiplier: np.uint64) -> np.ndarray:
    """One number for each row, which is likelier to be equal the more pairs two rows share. No row may be empty."""
    return np.minimum.reduceat((pair_hashes * multiplier)[holds.indices], holds.indptr[:-1])


class _Sentences:
    """The sentences and lines of each text. Those that differ only in numbers and names count as one."""

    def __init__(self, texts: Sequence[str]) -> None:
        from scipy import sparse

        @cache
        def without_names(sentence: str) -> str:
            words = _WORD.findall(unicodedata.normalize("NFC", sentence))
            runs = ("_" if are_names else " ".join(run) for are_names, run in groupby(words, str.istitle))
            return " ".join(runs) or "_"

        columns: dict[str, int] = {}
        entries, with_numbers = [], set()
        for row, text in enumerate(texts):
            for sentence in list(filter(str.strip, _SENTENCE_END.split(text))) or [text]:
                column = columns.setdefault(without_names(sentence), len(columns))
                entries.append((row, column))
                if _NUMBER.search(sentence):
                    with_numbers.add(column)
        self._holds = sparse.csr_array(
            (np.ones(len(entries), bool), np.transpose(entries)), (len(texts), len(columns))
        )
        self._pairs, self._pair_hashes = _word_pairs(list(columns))
        self._words = np.array([len(sentence.split()) for sentence in columns])
        # Sentences with numbers are a word problem's story, and two questions about one story are near-copies.
        self._passage_words = np.where(np.isin(range(len(columns)), list(with_numbers)), 0, self._words)

        rarest = self._holds.copy()
        holders = self._holds.sum(axis=0)[rarest.indices]
        fewest_holders = np.minimum.reduceat(holders, rarest.indptr[:-1])
        rarest.data = holders == np.repeat(fewest_holders, np.diff(rarest.indptr))
        rarest.eliminate_zeros()
        self._rarest_pairs = rarest @ self._pairs

    def minhashes(self, rows: np.ndarray, multiplier: np.uint64) -> np.ndarray:
        """Of each text's rarest sentences, so that a long passage does not drown the question beside it."""
        return _minhashes(self._rarest_pairs[rows], self._pair_hashes, multiplier)

    def share_only_a_passage(self, left: np.ndarray, right: np.ndarray, overlap: float) -> np.ndarray:
        """For each two texts, whether they hold the same passage and ask different things beside it."""
        ours, theirs = self._holds[left], self._holds[right]
        only_ours, only_theirs = ours > theirs, theirs > ours
        has_passage = ours.multiply(theirs) @ self._passage_words >= MIN_PASSAGE_WORDS
        both_add_to_it = (only_ours.sum(axis=1) > 0) & (only_theirs.sum(axis=1) > 0)
        adds_a_question = (only_ours + only_theirs) @ (self._words >= MIN_QUESTION_WORDS)
        ask_alike = _are_similar(only_ours @ self._pairs, only_theirs @ self._pairs, overlap)
        return has_passage & both_add_to_it & adds_a_question & ~ask_alike


def _drop_standing_pairs(holds: Any, workloads: np.ndarray) -> None:
    workload_of_entry = np.repeat(workloads, np.diff(holds.indptr))
    keys = workload_of_entry * holds.shape[1] + holds.indices
    _, key_of_entry, holders = np.unique(keys, return_inverse=True, return_counts=True)
    limits = np.maximum(STANDING_SHARE * np.bincount(workloads), MIN_STANDING_QUESTIONS)
    holds.data = holders[key_of_entry] <= limits[workload_of_entry]
    holds.eliminate_zeros()


def _linked(
    all_holds: Any, pair_hashes: np.ndarray, sentences: _Sentences | None, rows: np.ndarray, overlap: float
) -> np.ndarray:
    """The connected components of similar texts among `rows`. MinHash proposes which to compare, in linear time."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    holds, families, rng = all_holds[rows], np.arange(len(rows)), np.random.default_rng(0)
    for _ in range(MINHASH_BANDS):
        multipliers = rng.integers(2**63, size=3, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
        first, second, third = (_minhashes(holds, pair_hashes, multiplier) for multiplier in multipliers)
        if sentences:
            third = sentences.minhashes(rows, multipliers[2])
        # Rows that share two minima end up side by side, and the third puts the most similar ones together.
        order = np.lexsort([third, second, first])
        in_one_bucket = (np.diff(first[order]) == 0) & (np.diff(second[order]) == 0)
        proposed = in_one_bucket & (np.diff(families[order]) != 0)
        if not proposed.any():
            continue
        left, right = order[:-1][proposed], order[1:][proposed]
        similar = _are_similar(holds[left], holds[right], overlap)
        if sentences:
            similar &= ~sentences.share_only_a_passage(rows[left], rows[right], overlap)
        links = np.ones(similar.sum(), bool), (families[left[similar]], families[right[similar]])
        _, merged = connected_components(sparse.coo_array(links, (len(rows), len(rows))), directed=False)
        families = merged[families]
    return families


def _cohesion(holds: Any, families: np.ndarray) -> np.ndarray:
    """For each family, the mean share of a member's word pairs that a random member holds too."""
    from scipy import sparse

    membership = sparse.csr_array((np.ones(len(families)), (families, np.arange(len(families)))))
    holders = membership @ holds
    return holders.power(2).sum(axis=1) / np.maximum(np.bincount(families) * holders.sum(axis=1), 1)


def _is_too_common(families: np.ndarray, workloads: np.ndarray, workload_sizes: np.ndarray) -> np.ndarray:
    keys = workloads * len(families) + families
    _, key_of_text, members = np.unique(keys, return_inverse=True, return_counts=True)
    return members[key_of_text] > np.maximum(STANDING_SHARE * workload_sizes[workloads], 1)


def near_copies(texts: Sequence[str], workloads: Sequence[str], ignore_passages: bool = True) -> NearCopies:
    """Groups the texts into families. The order of the texts changes nothing.

    Without `ignore_passages`, a shared passage is enough to link two texts, as it was when older runs were split.
    """
    if not texts:
        return NearCopies(np.zeros(0, int), np.zeros(0, bool))
    order = sorted(range(len(texts)), key=lambda index: (texts[index], workloads[index]))
    workload_numbers = np.unique([workloads[index] for index in order], return_inverse=True)[1]
    texts = [texts[index] for index in order]
    holds, pair_hashes = _word_pairs(texts)
    all_pairs = np.diff(holds.indptr)
    _drop_standing_pairs(holds, workload_numbers)
    has_own_words = np.diff(holds.indptr) > 0
    is_standing, workload_sizes = ~has_own_words & (all_pairs > 0), np.bincount(workload_numbers)

    families, unsettled = np.arange(len(texts)), np.flatnonzero(has_own_words)
    sentences = _Sentences(texts) if ignore_passages and len(unsettled) else None
    for attempt, overlap in enumerate(OVERLAPS, 1):
        if not len(unsettled):
            break
        linked = _linked(holds, pair_hashes, sentences, unsettled, overlap)
        settled = _cohesion(holds[unsettled], linked)[linked] >= MIN_COHESION
        settled &= ~_is_too_common(linked, workload_numbers[unsettled], workload_sizes)
        families[unsettled[settled]] = attempt * len(texts) + linked[settled]
        unsettled = unsettled[~settled]
    is_standing[unsettled] = True
    place = np.argsort(order)
    return NearCopies(families[place], is_standing[place])
