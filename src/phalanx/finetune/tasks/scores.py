"""A number for each document, which a task needs of the starting model: DPO's reference log-probabilities.

A document is found by a digest of its tokens, so no order, layout or packing can give it another's score.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from phalanx.finetune.data.tokens import Example

SCORE = np.dtype([("digest", "<i8"), ("value", "<f8")])


def digest_of(document: Example) -> int:
    content = document.ids.astype("<i4").tobytes() + document.trained.tobytes() + document.attachment
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def as_scores(metrics: Mapping[str, float]) -> np.ndarray:
    """Reads the result of an evaluation inside `ScoreTable.scoring`."""
    return np.array([(int(name), value) for name, value in metrics.items()], SCORE)


class ScoreTable:
    def __init__(self) -> None:
        self.is_scoring = False
        self.fill(np.empty(0, SCORE))

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """The loss of a batch that is collated in this block returns each score as a metric, named by its digest.

        The engine gives every rank all metrics in any layout, so the scores need no way of their own.
        """
        self.is_scoring = True
        try:
            yield
        finally:
            self.is_scoring = False

    def fill(self, scores: np.ndarray) -> None:
        """Replaces the table. A document that occurs twice keeps its first score."""
        self._digests, firsts = np.unique(scores["digest"], return_index=True)
        self._values = scores["value"][firsts]

    def look_up(self, documents: Sequence[Example]) -> np.ndarray:
        digests = np.array([digest_of(document) for document in documents], np.int64)
        places = np.searchsorted(self._digests, digests)
        if (places == len(self._digests)).any() or (self._digests[places] != digests).any():
            raise LookupError("a document was not scored before training")
        return self._values[places]
