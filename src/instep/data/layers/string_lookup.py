"""From tokens to their numbers in a vocabulary."""

import collections
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from instep.base.adapters import jax_tracing, keras_text
from instep.base.errors import InputError

import jax.numpy as jnp
import keras
import numpy as np

_MODES = ("int", "one_hot", "multi_hot", "count", "tf_idf")
_Vocabulary = Sequence[str] | np.ndarray | str | os.PathLike[str]


def is_text(value: Any) -> bool:
    """Whether `value` is a string, or a list or an array of them."""
    while isinstance(value, list) and value:
        value = value[0]
        if not isinstance(value, list):
            return isinstance(value, str | bytes)
    if (
        not isinstance(value, jnp.ndarray | keras.KerasTensor)
        and hasattr(value, "dtype")
        and hasattr(value, "__array__")
    ):
        array = np.asarray(value)
        return array.dtype.kind in "UST" or (array.dtype == object and isinstance(next(array.flat, ""), str | bytes))
    return isinstance(value, str | bytes)


@keras.saving.register_keras_serializable(package="instep")
class StringLookup(keras.Layer):
    """`keras.layers.StringLookup`, without TensorFlow.

    The lookup itself runs on the host. A model that begins with it takes text in `fit`, `evaluate` and `predict`, and
    its compiled step gets the numbers. So an input of numbers counts as looked up already.

    Args:
        max_tokens: The largest size of the vocabulary, with the mask and the unknown tokens.
        num_oov_indices: How many numbers stand for unknown tokens, which are hashed onto them. 0 makes them an error.
        mask_token: The token, such as "", that gets number 0 in mode "int" and is left out in the other modes.
        oov_token: What `get_vocabulary` and `invert` give for an unknown token.
        vocabulary: The tokens, or a file with one on each line. Otherwise call `adapt` or `set_vocabulary`.
        idf_weights: For "tf_idf" with a vocabulary, each token's weight.
        invert: Turn numbers into tokens. That works only outside compiled code.
        output_mode: "int", or "one_hot", "multi_hot", "count" or "tf_idf" over the last dimension.
        pad_to_max_tokens: Make those encodings `max_tokens` wide.
        encoding: That of a vocabulary file, and of inputs that are bytes.
    """

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | None = None,
        oov_token: str = "[UNK]",
        vocabulary: _Vocabulary | None = None,
        idf_weights: Sequence[float] | None = None,
        invert: bool = False,
        output_mode: str = "int",
        pad_to_max_tokens: bool = False,
        *,
        encoding: str = "utf-8",
        **kwargs: Any,
    ) -> None:
        # A Sequential model gives its input this type, and no float type holds every number.
        super().__init__(**{**kwargs, "dtype": kwargs.get("dtype") or "int32"})
        if output_mode not in _MODES or (invert and output_mode != "int"):
            raise InputError(f'output_mode is {output_mode!r}. Use one of {_MODES}; with invert, only "int".')
        if num_oov_indices < 0 or (max_tokens is not None and max_tokens <= 1):
            raise InputError("num_oov_indices must be 0 or more, and max_tokens None or more than 1.")
        if pad_to_max_tokens and max_tokens is None:
            raise InputError("pad_to_max_tokens needs max_tokens. Give it.")
        if idf_weights is not None and vocabulary is None:
            raise InputError("idf_weights belong to a vocabulary. Give both, or call adapt.")
        keras_text.take_inputs_as_given(self)
        self.max_tokens, self.num_oov_indices, self.pad_to_max_tokens = max_tokens, num_oov_indices, pad_to_max_tokens
        self.mask_token, self.oov_token, self.encoding = mask_token, oov_token, encoding
        self.invert, self.output_mode = invert, output_mode
        self._table = _Table()
        if vocabulary is not None:
            self.set_vocabulary(vocabulary, idf_weights)

    @property
    def _special(self) -> list[str]:
        mask = [self.mask_token] if self.mask_token is not None and self.output_mode == "int" else []
        return mask + [self.oov_token] * self.num_oov_indices

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[str]:
        """The tokens in the order of their numbers."""
        return self._special * include_special_tokens + list(self._table.numbers or ())

    def vocabulary_size(self) -> int:
        """The number of tokens, with the mask and the unknown ones."""
        return len(self._special) + len(self._table.numbers or ())

    def set_vocabulary(self, vocabulary: _Vocabulary, idf_weights: Sequence[float] | None = None) -> None:
        """Use these tokens, or those of this file. They may begin with the special ones, as `get_vocabulary` does."""
        if (idf_weights is None) == (self.output_mode == "tf_idf"):
            raise InputError(
                'output_mode="tf_idf" needs idf_weights with its vocabulary, and the other modes take none.'
            )
        given = (
            self._read(vocabulary) if isinstance(vocabulary, str | os.PathLike) else list(map(self._text, vocabulary))
        )
        if idf_weights is not None and len(idf_weights) != len(given):
            raise InputError(f"There are {len(given)} tokens and {len(idf_weights)} idf_weights. Give one for each.")
        special = self._special
        tokens = given[len(special) :] if given[: len(special)] == special else given
        if not given:
            raise InputError("The vocabulary is empty. Give at least one token.")
        reserved = {self.mask_token, *special}
        for token, count in collections.Counter(tokens).items():
            if count > 1 or token in reserved:
                problem = f"appears {count} times" if count > 1 else "is the mask token or the unknown token"
                raise InputError(
                    f"{token!r} {problem}, and is in the vocabulary. Take it out, so that each has one number."
                )
        if self.max_tokens is not None and len(special) + len(tokens) > self.max_tokens:
            raise InputError(
                f"There are {len(special) + len(tokens)} tokens and max_tokens is {self.max_tokens}. Raise it."
            )
        self._table.numbers = {token: number for number, token in enumerate(tokens, len(special))}
        if idf_weights is not None:
            missing = len(special) + len(tokens) - len(given)
            self._table.weights = [float(np.mean(idf_weights))] * missing + list(map(float, idf_weights))

    def adapt(self, data: Any, steps: int | None = None) -> None:
        """Learn the vocabulary, commonest token first, from arrays, lists, or `steps` batches of a dataset."""
        counts: collections.Counter[str] = collections.Counter()
        in_documents: collections.Counter[str] = collections.Counter()
        documents = 0
        for document in self._documents(data, steps):
            counts.update(document)
            in_documents.update(set(document))
            documents += 1
        ranked = sorted(counts.keys() - {self.mask_token, self.oov_token}, key=lambda t: (counts[t], t), reverse=True)
        tokens = ranked[: self.max_tokens and self.max_tokens - len(self._special)]
        weights = [float(np.log1p(documents / (1 + in_documents[token]))) for token in tokens]
        self.set_vocabulary(tokens, weights if self.output_mode == "tf_idf" else None)

    def find(self, tokens: Any) -> np.ndarray:
        """The tokens' numbers, on the host. Outside mode "int" the mask token gets -1."""
        numbers, tokens = self._numbers(), np.asarray(tokens)
        first_unknown = len(self._special) - self.num_oov_indices

        def number(token: str) -> int:
            if token in numbers:
                return numbers[token]
            if token == self.mask_token:
                return 0 if self.output_mode == "int" else -1
            if not self.num_oov_indices:
                raise InputError(
                    f"{token!r} is not in the vocabulary of {self.name}. Add it, or set num_oov_indices=1."
                )
            return first_unknown + zlib.crc32(token.encode()) % self.num_oov_indices

        return np.array([number(self._text(token)) for token in tokens.ravel().tolist()], "int32").reshape(tokens.shape)

    def call(self, inputs: Any) -> Any:
        if self.invert:
            return self._tokens_of(inputs)
        numbers = jnp.asarray(self.find(inputs) if is_text(inputs) else inputs).astype("int32")
        if self.output_mode == "int":
            return numbers
        if self.output_mode == "one_hot":
            return self._one_hot(
                numbers[..., 0] if numbers.ndim > 1 and numbers.shape[-1] == 1 else jnp.atleast_1d(numbers)
            )
        counts = self._one_hot(jnp.atleast_1d(numbers)).sum(axis=-2)
        if self.output_mode == "tf_idf":
            return counts * jnp.asarray(self._table.weights + [0.0] * (self._width() - len(self._table.weights)))
        return counts if self.output_mode == "count" else jnp.minimum(counts, 1)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        shape = tuple(inputs.shape)
        if self.output_mode == "int":
            return keras.KerasTensor(shape, "string" if self.invert else "int32")
        keeps_last = self.output_mode == "one_hot" and (len(shape) < 2 or shape[-1] != 1)
        return keras.KerasTensor((*(shape if keeps_last else shape[:-1]), self._width()), keras.config.floatx())

    def get_config(self) -> dict[str, Any]:
        names = (
            "max_tokens",
            "num_oov_indices",
            "mask_token",
            "oov_token",
            "invert",
            "output_mode",
            "pad_to_max_tokens",
        )
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in (*names, "encoding")},
            "vocabulary": None if self._table.numbers is None else self.get_vocabulary(),
            "idf_weights": self._table.weights or None,
        }

    def _numbers(self) -> dict[str, int]:
        if self._table.numbers is None:
            raise RuntimeError(f"{self.name} has no vocabulary. Give it one, or call adapt or set_vocabulary first.")
        return self._table.numbers

    def _width(self) -> int:
        return (
            self.max_tokens if self.pad_to_max_tokens and self.max_tokens else len(self._special) + len(self._numbers())
        )

    def _one_hot(self, numbers: Any) -> Any:
        return (numbers[..., None] == jnp.arange(self._width())).astype(keras.config.floatx())

    def _tokens_of(self, numbers: Any) -> np.ndarray:
        if jax_tracing.is_traced(numbers):
            raise RuntimeError(
                f"{self.name} gives text, which compiled code cannot hold. Apply it to the model's results."
            )
        tokens, numbers = np.array([*self._special, *self._numbers(), self.oov_token]), np.asarray(numbers, "int64")
        return tokens[np.where((numbers >= 0) & (numbers < len(tokens)), numbers, -1)]

    def _text(self, token: Any) -> str:
        if not isinstance(token, str | bytes):
            raise InputError(f"{self.name} takes text, and got {token!r}. Fill in missing values, or convert with str.")
        return token.decode(self.encoding) if isinstance(token, bytes) else str(token)

    def _read(self, path: str | os.PathLike[str]) -> list[str]:
        try:
            text = Path(path).read_text("utf-8-sig" if self.encoding == "utf-8" else self.encoding)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"The vocabulary file {path} cannot be read: {error}. Check its path and encoding=."
            ) from None
        return text.rstrip("\n").split("\n") if text.strip("\n") else []

    def _documents(self, data: Any, steps: int | None) -> Iterator[list[str]]:
        """The tokens of each row. In a flat list, each token is a row."""
        in_memory = isinstance(data, list | tuple | str) or hasattr(data, "__array__")
        if in_memory and steps is not None:
            raise InputError("steps counts the batches of a dataset. For arrays, leave it out.")
        if not in_memory and steps is None and getattr(data, "cardinality", lambda: 0)() == -1:
            raise InputError("The dataset never ends. Give adapt a number of steps.")
        batches: Iterable[Any] = [data] if in_memory else data
        for _, batch in zip(iter(int, 1) if steps is None else range(steps), batches, strict=False):
            for row in batch if isinstance(batch, list | tuple) else np.atleast_1d(batch):
                yield list(map(self._text, np.ravel(row).tolist()))


class _Table:
    """The vocabulary, out of the way of Keras, which would search each dict and list of a layer for weights."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] | None = None
        self.weights: list[float] = []
