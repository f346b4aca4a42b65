"""Count tokens, to make a vocabulary."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.data.layers.adapting import NO_ROWS, Reading, one_feature

Counts = collections.Counter[Any]
# From a batch, and whether that is a whole array: its documents, and whether they are parts of one.
Documents = Callable[[Any, bool], tuple[Sequence[Sequence[Any]], bool]]


class TokenTally:
    """`learn` gets each token's count, the number of documents that hold it, and the number of documents."""

    def __init__(
        self, reading: Reading, documents_of: Documents, learn: Callable[[Counts, Counts, int], None], weighs: bool
    ) -> None:
        self._reading, self._documents_of, self._learn, self._weighs = reading, documents_of, learn, weighs
        self._counts: Counts = collections.Counter()
        self._holders: Counts = collections.Counter()
        self._documents = 0

    def add(self, batch: Any) -> None:
        documents, is_one = self._documents_of(one_feature(batch), not self._reading.is_dataset)
        self._counts.update(itertools.chain.from_iterable(documents))
        if not self._weighs:
            return
        if is_one:
            parts = self._reading.share("the tokens of a batch", list(set(itertools.chain(*documents))))
            documents = [list(itertools.chain(*parts))] * self._reading.workers.is_chief
        self._holders.update(itertools.chain.from_iterable(map(set, documents)))
        self._documents += len(documents)

    def finish(self) -> None:
        own = [list(self._counts.items()), list(self._holders.items()), self._documents]
        counts: Counts = collections.Counter()
        holders: Counts = collections.Counter()
        shares = self._reading.share("the end of adapt", own)
        for their_counts, their_holders, _ in shares:
            counts.update(dict(their_counts))
            holders.update(dict(their_holders))
        if not counts:
            raise InputError(NO_ROWS)
        self._learn(counts, holders, sum(documents for _, _, documents in shares))
