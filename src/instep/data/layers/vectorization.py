"""From texts to the numbers of their words."""

import itertools
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, Self

from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.data.layers import adapting
from instep.data.layers.host_layer import counts_of
from instep.data.layers.lookup import Lookup, Vocabulary
from instep.data.layers.tokens import array_of

import keras
import numpy as np

# TensorFlow changes only ASCII's letters, and knows only its punctuation and its spaces.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_STRIP = str.maketrans("", "", string.punctuation)
_STANDARDS: dict[str, dict[int, Any]] = {
    "lower_and_strip_punctuation": {**_LOWER, **_STRIP},
    "lower": _LOWER,
    "strip_punctuation": _STRIP,
}
_SPLITS: dict[str, Callable[[str], list[str]]] = {"whitespace": re.compile(r"\S+", re.ASCII).findall, "character": list}
_Step = str | Callable[[np.ndarray], Any] | None


@keras.saving.register_keras_serializable(package="instep")
class TextVectorization(Lookup):
    """`keras.layers.TextVectorization`, without TensorFlow.

    It works on the host. A model that begins with it takes text, and an input of numbers counts as vectorized already.

    Args:
        max_tokens: The largest size of the vocabulary, with the padding "" and the unknown token "[UNK]".
        standardize: "lower_and_strip_punctuation", "lower", "strip_punctuation", None, or a function from a NumPy
            array of strings to another.
        split: "whitespace", "character", None, or a function from a NumPy array of strings to each one's tokens.
        ngrams: The most tokens that count as one, or a tuple of those lengths.
        output_mode: "int", "multi_hot", "count" or "tf_idf", and without `split` also "one_hot".
        output_sequence_length: In mode "int", the length of each row. Otherwise it is the longest in the batch.
        pad_to_max_tokens: Make the other modes `max_tokens` wide.
        vocabulary: The tokens, or a file with one on each line. Otherwise call `adapt` or `set_vocabulary`.
        idf_weights: For "tf_idf" with a vocabulary, each token's weight.
        sparse: It must be False, as in Keras on JAX.
        ragged: So must this.
        encoding: That of a vocabulary file, and of inputs that are bytes.
        name: The layer's name.
    """

    takes_text = True
    _SETTINGS = ("standardize", "split", "ngrams", "output_sequence_length", "encoding")

    def __init__(
        self,
        max_tokens: int | None = None,
        standardize: _Step = "lower_and_strip_punctuation",
        split: _Step = "whitespace",
        ngrams: int | Sequence[int] | None = None,
        output_mode: str = "int",
        output_sequence_length: int | None = None,
        pad_to_max_tokens: bool = False,
        vocabulary: Vocabulary | None = None,
        idf_weights: Sequence[float] | None = None,
        sparse: bool = False,
        ragged: bool = False,
        encoding: str = "utf-8",
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_tokens, 1, "", "[UNK]", output_mode, pad_to_max_tokens, sparse, name=name, **kwargs)
        for setting, value, known in (("standardize", standardize, _STANDARDS), ("split", split, _SPLITS)):
            if not (value is None or callable(value) or value in tuple(known)):
                raise InputError(f"{setting} is {value!r}. Use one of {tuple(known)}, None or a function.")
        if ragged:
            raise InputError("ragged=True needs Keras's TensorFlow backend. Leave it out: rows are padded with 0.")
        if (length := output_sequence_length) is not None and self.output_mode != "int":
            raise InputError(f'output_sequence_length is for output_mode="int". Leave it out for {output_mode!r}.')
        self.standardize, self.split, self.encoding = standardize, split, encoding
        self.output_sequence_length = None if length is None else whole_number("output_sequence_length", length, 1)
        if isinstance(ngrams, Sequence):
            self.ngrams: Any = tuple(whole_number("Each of ngrams", width, 1) for width in ngrams)
        else:
            self.ngrams = None if ngrams is None else whole_number("ngrams", ngrams, 1)
        self.is_elementwise = split is None and ngrams is None and length is None
        if self.output_mode == "one_hot" and not self.is_elementwise:
            raise InputError('output_mode="one_hot" is for one token in each row. Use "multi_hot", or split=None.')
        self.is_bulky = not self.is_elementwise and length is None
        self.is_ragged = self.is_bulky and self.output_mode == "int"
        self._begin(vocabulary, idf_weights)

    def adapt(self, data: Any, batch_size: int | None = None, steps: int | None = None) -> None:  # type: ignore[override]
        """Learn the vocabulary from `steps` batches of a dataset, or from `batch_size` texts of an array at a time.

        Of a distributed dataset each worker counts its own rows, and all must make the call.
        """
        reading = adapting.reading_of(data)
        if not reading.is_dataset:
            texts, size = np.atleast_1d(array_of(data)), whole_number("batch_size", batch_size or 1024, 1)
            reading.batches = (texts[start : start + size] for start in range(0, len(texts), size))
        elif batch_size is not None:
            raise InputError("batch_size is for arrays, and a dataset has its own batches. Leave it out.")
        adapting.adapt(reading, self.tally, steps)

    def find(self, tokens: Any) -> np.ndarray:
        """The numbers of each text's tokens, on the host. The padding is 0 in mode "int", and otherwise -1."""
        array = array_of(tokens)
        documents = self._tokenized(array)
        if self.output_sequence_length is not None:
            documents = [document[: self.output_sequence_length] for document in documents]
        numbers = self._numbers_of(list(itertools.chain.from_iterable(documents)))
        if self.is_elementwise:
            return numbers.reshape(array.shape)
        lengths = np.array(list(map(len, documents)), int)
        width = self.output_sequence_length or int(lengths.max(initial=0))
        padded = np.full((len(documents), width), 0 if self.output_mode == "int" else -1, "int32")
        padded[np.arange(width) < lengths[:, None]] = numbers
        return padded.reshape(*self._outer(array.shape), width)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        if self.is_elementwise:
            return super().compute_output_shape(input_shape)
        last = self.output_sequence_length if self.output_mode == "int" else self._width()
        return (*self._outer(tuple(input_shape)), last)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        packed = [name for name in ("standardize", "split") if isinstance(config.get(name), dict)]
        return super().from_config(config | {n: keras.saving.deserialize_keras_object(config[n]) for n in packed})

    def _outer(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dimensions of an input that run over its documents."""
        return shape if self.split is not None and len(shape) < 2 else shape[:-1]

    def _tokenized(self, array: np.ndarray) -> list[list[str]]:
        if self.split is not None and array.ndim > 1 and array.shape[-1] != 1:
            raise InputError(
                f"{self.name} got texts of shape {array.shape}. Give one text in each row, or for tokens, split=None."
            )
        texts = self._tokens(array)
        if callable(self.standardize) and texts:
            result = array_of(self.standardize(np.array(texts).reshape(array.shape)))
            if result.size != array.size:
                raise InputError(f"standardize of {self.name} gave shape {result.shape} for {array.shape}. Keep it.")
            texts = self._tokens(result)
        elif isinstance(self.standardize, str):
            texts = [text.translate(_STANDARDS[self.standardize]) for text in texts]
        if self.split is None:
            size = (array.shape or (1,))[-1] or 1
            documents = [texts[start : start + size] for start in range(0, len(texts), size)]
        elif isinstance(self.split, str):
            documents = list(map(_SPLITS[self.split], texts))
        else:
            documents = [self._tokens(array_of(row)) for row in self.split(np.array(texts))] if texts else []
            if len(documents) != len(texts):
                raise InputError(
                    f"split of {self.name} gave {len(documents)} rows for {len(texts)} texts. Give one each."
                )
        if self.ngrams is None:
            return documents
        widths = range(1, self.ngrams + 1) if isinstance(self.ngrams, int) else self.ngrams
        return [[" ".join(own[i : i + n]) for n in widths for i in range(len(own) - n + 1)] for own in documents]

    def _documents(self, batch: Any, is_whole: bool) -> tuple[list[list[Any]], bool]:
        array = array_of(batch)
        array = array[:, None] if is_whole and array.ndim == 1 else array
        return self._tokenized(array), self.split is None and array.ndim < 2

    def _from_tokens(self, tokens: Any) -> np.ndarray:
        """Counts have one shape for all batches, so a step is compiled once."""
        return counts_of(self.find(tokens), self._width()) if self._gives_counts else self.find(tokens)

    def _encoded(self, numbers: Any) -> Any:
        width = self._width() if self._gives_counts else self.output_sequence_length
        if width is not None and numbers.shape[-1:] != (width,):
            raise InputError(
                f"{self.name} takes text, and got numbers of shape {numbers.shape}, which are not its own. In a model, "
                "give it an input as it is."
            )
        return self._from_counts(numbers) if self._gives_counts else super()._encoded(numbers)

    def _shape_for_a_step(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        # A convolution needs rows of some length.
        return shape if self.is_elementwise else tuple(size or 256 for size in self.compute_output_shape(shape))

    @property
    def _gives_counts(self) -> bool:
        return not self.is_elementwise and self.output_mode != "int"
