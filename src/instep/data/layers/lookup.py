"""From tokens to their numbers in a vocabulary."""

import collections
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from instep.base import storage
from instep.base.adapters import jax_tracing, keras_text
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.base.frames import warn
from instep.base.host_arrays import check_values
from instep.data.layers import adapting, hashes
from instep.data.layers.counting import Counts, TokenTally
from instep.data.layers.host_layer import HostLayer, on_the_host
from instep.data.layers.tokens import array_of, integers_of, texts_of

import keras
import numpy as np

MODES = ("int", "one_hot", "multi_hot", "count", "tf_idf")
Vocabulary = Sequence[Any] | np.ndarray | str | os.PathLike[str]


class Lookup(HostLayer):
    """The vocabulary of a StringLookup, an IntegerLookup or a TextVectorization."""

    encoding, oov_method, invert = "utf-8", "farmhash", False
    salt: list[int] | None = None
    _SETTINGS: tuple[str, ...] = ()  # the subclass's own arguments, each in an attribute of its name

    def __init__(
        self,
        max_tokens: int | None,
        num_oov_indices: int,
        mask_token: Any,
        oov_token: Any,
        output_mode: str,
        pad_to_max_tokens: bool,
        sparse: bool,
        vocabulary_size: int | None = None,
        has_input_vocabulary: bool | None = None,
        **kwargs: Any,
    ) -> None:
        # A Sequential model gives its input this type, and no float type holds every number.
        super().__init__(output_mode, MODES, sparse, **{**kwargs, "dtype": kwargs.get("dtype") or "int32"})
        if pad_to_max_tokens and max_tokens is None:
            raise InputError("pad_to_max_tokens needs max_tokens. Give it.")
        self.max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens, 2)
        self.num_oov_indices = whole_number("num_oov_indices", num_oov_indices, 0)
        self.mask_token, self.oov_token, self.pad_to_max_tokens = mask_token, oov_token, pad_to_max_tokens
        self.has_input_vocabulary = has_input_vocabulary
        self._table = _Table(vocabulary_size)

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[Any]:
        """The tokens in the order of their numbers."""
        return self._special * include_special_tokens + list(self._table.numbers or ())

    def vocabulary_size(self) -> int:
        """The number of tokens, with the mask and the unknown ones."""
        if self._table.numbers is None:
            return self._table.saved_size or len(self._special)
        return len(self._special) + len(self._table.numbers)

    def set_vocabulary(self, vocabulary: Vocabulary, idf_weights: Sequence[float] | None = None) -> None:
        """Use these tokens, or those of this file. They may begin with the special ones, as `get_vocabulary` does."""
        if (idf_weights is None) == (self.output_mode == "tf_idf"):
            raise InputError(
                'output_mode="tf_idf" needs idf_weights with its vocabulary, and the other modes take none.'
            )
        is_file = isinstance(vocabulary, str | os.PathLike)
        if is_file and keras_text.is_loading_safely():
            raise InputError(
                f"The saved model names a file outside itself, {vocabulary}. If you trust it, pass safe_mode=False."
            )
        given = self._read(vocabulary) if is_file else self._tokens(array_of(list(vocabulary)))  # type: ignore[arg-type]
        if not given:
            raise InputError("The vocabulary is empty. Give at least one token.")
        if idf_weights is not None and len(idf_weights) != len(given):
            raise InputError(f"There are {len(given)} tokens and {len(idf_weights)} idf_weights. Give one for each.")
        special = self._special
        tokens = given[len(special) :] if given[: len(special)] == special else given
        self._check(tokens)
        self._table.weights = []
        if idf_weights is not None:
            missing = len(special) + len(tokens) - len(given)
            self._table.weights = [float(np.mean(idf_weights))] * missing + list(map(float, idf_weights))
        self._table.numbers = {token: number for number, token in enumerate(tokens, len(special))}
        self._table.is_adapted = False

    @property
    def idf_weights(self) -> np.ndarray:
        """In mode "tf_idf", the weight of each number."""
        return np.pad(np.array(self._table.weights, "float32"), (0, self._width() - len(self._table.weights)))

    def adapt(self, data: Any, steps: int | None = None) -> None:
        """Learn the vocabulary, commonest token first, from arrays, lists, or `steps` batches of a dataset.

        Of a distributed dataset each worker counts its own rows, and all must make the call.
        """
        adapting.adapt(adapting.reading_of(data), self.tally, steps)

    def tally(self, reading: adapting.Reading) -> TokenTally:
        """What counts the tokens of a pass, and then sets the vocabulary."""
        return TokenTally(reading, self._documents, self._learn, weighs=self.output_mode == "tf_idf")

    def update_state(self, data: Any) -> None:
        """Count the tokens of one batch, for `finalize_state`."""
        self._table.tally = self._table.tally or self.tally(adapting.Reading(()))
        self._table.tally.add(data)

    def finalize_state(self) -> None:
        """Make the vocabulary from what `update_state` has counted."""
        if self._table.tally is not None:
            self._table.tally.finish()
        self.reset_state()

    def reset_state(self) -> None:
        """Forget those counts."""
        self._table.tally = None

    def find(self, tokens: Any) -> np.ndarray:
        """The tokens' numbers, on the host. Outside mode "int" the mask token gets -1."""
        array = array_of(tokens)
        return self._numbers_of(self._tokens(array)).reshape(array.shape)

    def call(self, inputs: Any) -> Any:
        if not self.invert:
            return super().call(inputs)
        if not jax_tracing.is_traced(inputs):
            return self._tokens_of(inputs)
        if isinstance(self.oov_token, str):
            raise RuntimeError(
                f"{self.name} gives text, which compiled code cannot hold. Apply it to the model's results."
            )
        check_values(np.array([*self.get_vocabulary(), self.oov_token], "int64"))
        return on_the_host(lambda numbers: self._tokens_of(numbers).astype("int32"), inputs)

    def learned(self) -> dict[str, Any]:
        """For a checkpoint, what the program that makes the layer may not know."""
        return {"oov_method": self.oov_method} | (self._vocabulary_config() if self._table.is_adapted else {})

    def relearn(self, learned: dict[str, Any] | None) -> None:
        """Take that back. None is a checkpoint from before they held it."""
        if learned and learned.get("vocabulary"):
            self._restore(learned["vocabulary"], learned["idf_weights"], is_adapted=True)

    def get_config(self) -> dict[str, Any]:
        names = ("max_tokens", "output_mode", "pad_to_max_tokens", "sparse", "has_input_vocabulary", *self._SETTINGS)
        settings = {name: getattr(self, name) for name in names}
        plain = {name: list(own) if isinstance(own, list) else own for name, own in settings.items()}
        return {**super().get_config(), **plain, **self._vocabulary_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        vocabulary, weights = (_unpacked(config.get(name)) for name in ("vocabulary", "idf_weights"))
        is_given = config.get("has_input_vocabulary", vocabulary is not None)
        layer = cls(**{**config, "vocabulary": None, "idf_weights": None, "has_input_vocabulary": is_given})
        layer._table.is_loaded = True
        if vocabulary is not None:
            layer._restore(vocabulary, weights, is_adapted=not is_given)
        return layer

    def load_own_variables(self, store: Any) -> None:
        """Keras's own layers keep their weights there, and an adapted vocabulary among the assets."""
        if self._table.numbers is None and "idf_weights" in store:
            self._table.weights = np.asarray(store["idf_weights"]).tolist()

    def load_assets(self, dir_path: str | None) -> None:
        if self._table.numbers is None and dir_path and (path := Path(dir_path, "vocabulary.txt")).exists():
            tokens = self._read(path)
            if len(tokens) > len(self._special):
                self._restore(tokens, self._table.weights[: len(tokens)] or None, is_adapted=True)

    @property
    def _special(self) -> list[Any]:
        mask = [self.mask_token] if self.mask_token is not None and self.output_mode == "int" else []
        return mask + [self.oov_token] * self.num_oov_indices

    def _begin(self, vocabulary: Vocabulary | None, idf_weights: Sequence[float] | None, invert: bool = False) -> None:
        """The end of a subclass's constructor."""
        if invert and self.output_mode != "int":
            raise InputError(f'output_mode is {self.output_mode!r}. With invert, use "int".')
        if idf_weights is not None and vocabulary is None:
            raise InputError("idf_weights belong to a vocabulary. Give both, or call adapt.")
        if invert:
            self.invert, self.takes_text, self.takes_integers = True, False, False
        if self.has_input_vocabulary is None:
            self.has_input_vocabulary = vocabulary is not None
        if vocabulary is not None:
            self.set_vocabulary(vocabulary, idf_weights)

    def _tokens(self, array: np.ndarray) -> list[Any]:
        return texts_of(array, self.encoding, self.name)

    def _numbers(self) -> dict[Any, int]:
        if self._table.numbers is None:
            raise RuntimeError(f"{self.name} has no vocabulary. Give it one, or call adapt or set_vocabulary first.")
        return self._table.numbers

    def _numbers_of(self, tokens: list[Any]) -> np.ndarray:
        known, mask, masked = self._numbers(), self.mask_token, 0 if self.output_mode == "int" else -1
        numbers = np.array([masked if token == mask else known.get(token, -2) for token in tokens], "int32")
        places = np.flatnonzero(numbers == -2)
        if places.size and not self.num_oov_indices:
            raise InputError(
                f"{tokens[places[0]]!r} is not in the vocabulary of {self.name}. Add it, or set num_oov_indices=1."
            )
        buckets = self._buckets([tokens[place] for place in places]) if self.num_oov_indices > 1 else 0
        numbers[places] = len(self._special) - self.num_oov_indices + buckets
        return numbers

    def _buckets(self, tokens: list[Any]) -> Any:
        if self.oov_method == "farmhash":
            return hashes.hashes_of(tokens, self.salt) % np.uint64(self.num_oov_indices)
        values = tokens if self.oov_method == "floormod" else [zlib.crc32(token.encode()) for token in tokens]
        return np.array(values, "int64") % self.num_oov_indices

    def _tokens_of(self, numbers: Any) -> np.ndarray:
        tokens, numbers = [*self._special, *self._numbers(), self.oov_token], np.asarray(numbers, "int64")
        places = np.where((numbers >= 0) & (numbers < len(tokens)), numbers, -1).ravel().tolist()
        return np.array([tokens[place] for place in places], type(self.oov_token)).reshape(numbers.shape)

    def _width(self) -> int:
        if self.pad_to_max_tokens and self.max_tokens:
            return self.max_tokens
        if self._table.numbers is None and self._table.saved_size:
            return self._table.saved_size
        return len(self._special) + len(self._numbers())

    def _result_type(self) -> str:
        return "string" if self.invert and isinstance(self.oov_token, str) else super()._result_type()

    def _from_counts(self, counts: Any) -> Any:
        return super()._from_counts(counts * self.idf_weights if self.output_mode == "tf_idf" else counts)

    def _documents(self, batch: Any, is_whole: bool) -> tuple[list[list[Any]], bool]:
        """As in Keras, a flat array has a document for each token, and a flat batch is one."""
        if is_whole and isinstance(batch, list | tuple):
            return [self._tokens(array_of(row)) for row in batch], False
        array = np.atleast_1d(array_of(batch))
        tokens, size = self._tokens(array), array[:1].size or 1
        return [tokens[start : start + size] for start in range(0, len(tokens), size)], array.ndim == 1 and not is_whole

    def _learn(self, counts: Counts, holders: Counts, documents: int) -> None:
        ranked = sorted(counts.keys() - {self.mask_token, self.oov_token}, key=lambda t: (counts[t], t), reverse=True)
        tokens = ranked[: self.max_tokens and max(self.max_tokens - len(self._special), 0)]
        weights = [float(np.log1p(documents / (1 + holders[token]))) for token in tokens]
        self.set_vocabulary(tokens, weights if self.output_mode == "tf_idf" else None)
        self._table.is_adapted = True

    def _restore(self, vocabulary: Vocabulary, weights: Sequence[float] | None, is_adapted: bool) -> None:
        self.set_vocabulary(vocabulary, weights)
        self._table.is_adapted = is_adapted

    def _vocabulary_config(self) -> dict[str, Any]:
        vocabulary = None if self._table.numbers is None else self.get_vocabulary()
        return {"vocabulary": vocabulary, "idf_weights": list(self._table.weights) or None}

    def _reserved(self) -> set[Any]:
        return {self.mask_token, *[self.oov_token] * self.invert}

    def _check(self, tokens: list[Any]) -> None:
        reserved, size = self._reserved(), len(self._special) + len(tokens)
        for token, count in collections.Counter(tokens).items():
            if count > 1 or token in reserved:
                problem = f"appears {count} times" if count > 1 else "is the mask token or the unknown token"
                raise InputError(
                    f"{token!r} {problem}, and is in the vocabulary. Take it out, so that each has one number."
                )
        if self.max_tokens is not None and size > self.max_tokens:
            raise InputError(f"There are {size} tokens and max_tokens is {self.max_tokens}. Raise it.")
        has_width = self.output_mode != "int" and not self.pad_to_max_tokens and self._table.numbers is not None
        if self.built and has_width and size != self._width():
            raise InputError(
                f"{self.name} gives a model {self._width()} columns, and the new vocabulary has {size} tokens. Set it "
                "before the model is built, or use max_tokens with pad_to_max_tokens=True."
            )

    def _read(self, path: str | os.PathLike[str]) -> list[Any]:
        try:
            text = storage.local_copy(storage.as_path(path)).read_text(
                "utf-8-sig" if self.encoding == "utf-8" else self.encoding
            )
            lines = text.rstrip("\n").split("\n") if text.strip("\n") else []
            return lines if isinstance(self.oov_token, str) else self._tokens(array_of(list(map(int, lines))))
        except (OSError, ValueError) as error:
            raise InputError(
                f"The vocabulary file {path} cannot be read: {error}. Check its path, its lines and encoding=."
            ) from None


@keras.saving.register_keras_serializable(package="instep")
class StringLookup(Lookup):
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
        sparse: It must be False, as in Keras on JAX.
        encoding: That of a vocabulary file, and of inputs that are bytes.
        name: The layer's name.
        salt: One or two integers, with which unknown tokens are hashed by SipHash.
        oov_method: "farmhash", which is TensorFlow's and the default, or "crc32", which instep 0.1 used.
    """

    takes_text = True
    _SETTINGS = ("num_oov_indices", "mask_token", "oov_token", "invert", "encoding", "salt", "oov_method")

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | None = None,
        oov_token: str = "[UNK]",
        vocabulary: Vocabulary | None = None,
        idf_weights: Sequence[float] | None = None,
        invert: bool = False,
        output_mode: str = "int",
        pad_to_max_tokens: bool = False,
        sparse: bool = False,
        encoding: str = "utf-8",
        name: str | None = None,
        salt: hashes.Salt = None,
        *,
        oov_method: str | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs["name"] = name
        super().__init__(
            max_tokens, num_oov_indices, mask_token, oov_token, output_mode, pad_to_max_tokens, sparse, **kwargs
        )
        if oov_method not in (None, "farmhash", "crc32") or (oov_method == "crc32" and salt is not None):
            raise InputError(f'oov_method is {oov_method!r}. Use "farmhash", or without a salt, "crc32".')
        self.encoding, self.salt, self.oov_method = encoding, hashes.checked_salt(salt), oov_method or "farmhash"
        self._has_chosen_hash = oov_method is not None or salt is not None
        self._begin(vocabulary, idf_weights, invert)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if "encoding" in config and "sparse" not in config:  # Keras's configs have both, and instep 0.1's had one.
            return super().from_config({"oov_method": "crc32", **config})
        # Keras saves IntegerLookup's default, which means nothing for text.
        return super().from_config({**config, "oov_method": None} if config.get("oov_method") == "floormod" else config)

    def relearn(self, learned: dict[str, Any] | None) -> None:
        super().relearn(learned)
        self._take_hash(learned["oov_method"] if learned else "crc32")

    def save_own_variables(self, store: Any) -> None:
        if self.num_oov_indices > 1:
            store["has_crc32"] = self.oov_method == "crc32"

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if "has_crc32" in store:
            self._take_hash("crc32" if np.asarray(store["has_crc32"]) else "farmhash")
        elif self.num_oov_indices > 1 and not (self._has_chosen_hash or self._table.is_loaded):
            warn(
                f"The weights do not say how {self.name} hashed its unknown tokens. If instep 0.1 saved them, give the "
                'layer oov_method="crc32". If Keras with TensorFlow did, give it oov_method="farmhash".'
            )

    def _take_hash(self, method: str) -> None:
        """The weights were trained on those buckets."""
        if not self._has_chosen_hash:
            self.oov_method = method

    def _reserved(self) -> set[Any]:
        """Keras lets the unknown token stand among the others, so a saved layer may have it there."""
        return super()._reserved() if self._table.is_loaded else {self.mask_token, *self._special}


@keras.saving.register_keras_serializable(package="instep")
class IntegerLookup(Lookup):
    """`keras.layers.IntegerLookup`, without TensorFlow. Its tokens may have 64 bits.

    Integers that it gets are always tokens, never its own results. The other arguments are those of `StringLookup`.

    Args:
        vocabulary_dtype: It must be "int64", as in Keras.
        oov_method: How unknown tokens are spread over several numbers: "floormod", or "farmhash" of their digits.
        salt: For "farmhash", one or two integers that make the hash SipHash.
    """

    takes_integers, vocabulary_dtype = True, "int64"
    _SETTINGS = ("num_oov_indices", "mask_token", "oov_token", "invert", "salt", "oov_method")

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: int | None = None,
        oov_token: int = -1,
        vocabulary: Vocabulary | None = None,
        vocabulary_dtype: str = "int64",
        idf_weights: Sequence[float] | None = None,
        invert: bool = False,
        output_mode: str = "int",
        sparse: bool = False,
        pad_to_max_tokens: bool = False,
        oov_method: str = "floormod",
        salt: hashes.Salt = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        mask = None if mask_token is None else whole_number("mask_token", mask_token, -(2**63))
        unknown, kwargs["name"] = whole_number("oov_token", oov_token, -(2**63)), name
        super().__init__(max_tokens, num_oov_indices, mask, unknown, output_mode, pad_to_max_tokens, sparse, **kwargs)
        if vocabulary_dtype != "int64":
            raise InputError(f'vocabulary_dtype is {vocabulary_dtype!r}. Use "int64", which holds smaller types too.')
        if oov_method not in ("floormod", "farmhash") or (oov_method == "floormod" and salt is not None):
            raise InputError(f'oov_method is {oov_method!r}. Use "farmhash", or without a salt, "floormod".')
        self.salt, self.oov_method = hashes.checked_salt(salt), oov_method
        self._begin(vocabulary, idf_weights, invert)

    def _tokens(self, array: np.ndarray) -> list[int]:
        """As in TensorFlow, an unsigned token is the signed one with its bits."""
        tokens = integers_of(array, self.name)
        return tokens if array.dtype.kind == "i" else [token - 2**64 * (token >= 2**63) for token in tokens]


class _Table:
    """The vocabulary, out of the way of Keras, which would search each dict and list of a layer for weights."""

    def __init__(self, saved_size: int | None) -> None:
        self.numbers: dict[Any, int] | None = None
        self.weights: list[float] = []
        self.saved_size = saved_size  # Keras builds a saved model before it reads the vocabulary.
        self.is_adapted = self.is_loaded = False
        self.tally: TokenTally | None = None


def _unpacked(value: Any) -> Any:
    return keras.saving.deserialize_keras_object(value) if isinstance(value, dict) else value
