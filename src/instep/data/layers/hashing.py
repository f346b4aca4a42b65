"""Put tokens in buckets without a vocabulary."""

from collections.abc import Sequence
from typing import Any

from instep.base.adapters import jax_tracing
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.data.layers import hashes
from instep.data.layers.host_layer import MOST_BINS, HostLayer, on_the_host
from instep.data.layers.tokens import array_of, integers_of, is_text

import jax
import keras
import numpy as np


class _Bins(HostLayer):
    def __init__(self, num_bins: int, output_mode: str, modes: Sequence[str], sparse: bool, **kwargs: Any) -> None:
        dtype = kwargs.pop("dtype", None) or ("int32" if output_mode == "int" else keras.config.floatx())
        super().__init__(output_mode, modes, sparse, dtype=dtype, **kwargs)
        self.num_bins = whole_number("num_bins", num_bins, 1, MOST_BINS)
        if output_mode == "int" and self.dtype not in ("int32", "int64"):
            raise InputError(f'dtype is {self.dtype}, and output_mode="int" gives integers. Leave dtype out.')

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_bins": self.num_bins, "output_mode": self.output_mode, "sparse": False}

    def _width(self) -> int:
        return self.num_bins

    def _result_type(self) -> str:
        return "int32" if self.output_mode == "int" else str(jax.dtypes.canonicalize_dtype(self.dtype))

    def _texts(self, array: np.ndarray) -> list[Any]:
        tokens: list[Any] = array.ravel().tolist()
        for token in tokens:
            if not isinstance(token, str | bytes):
                raise InputError(f"{self.name} got {token!r} among text. Fill in missing values, or convert with str.")
        return tokens


@keras.saving.register_keras_serializable(package="instep")
class Hashing(_Bins):
    """`keras.layers.Hashing`, with TensorFlow's buckets and without TensorFlow. It takes text and integers.

    Args:
        num_bins: The number of buckets, with that of the mask.
        mask_value: The token that gets bucket 0, which then takes no other.
        salt: One or two integers, the key of SipHash. Without it the hash is FarmHash.
        output_mode: "int", or "one_hot", "multi_hot" or "count" over the last dimension.
        sparse: It must be False, as in Keras on JAX.
    """

    takes_text = takes_integers = True

    def __init__(
        self,
        num_bins: int,
        mask_value: Any = None,
        salt: hashes.Salt = None,
        output_mode: str = "int",
        sparse: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_bins, output_mode, ("int", "one_hot", "multi_hot", "count"), sparse, **kwargs)
        self.mask_value = keras.saving.deserialize_keras_object(mask_value) if type(mask_value) is dict else mask_value
        self.salt = hashes.checked_salt(salt)

    def find(self, tokens: Any) -> np.ndarray:
        """The tokens' buckets, on the host."""
        array, mask = array_of(tokens), self.mask_value
        if has_text := is_text(array):
            values = self._texts(array)
        elif array.size and isinstance(array.flat[0], bool | np.bool_):
            values = [str(value).lower() for value in array.ravel().tolist()]
        else:
            values = integers_of(array, self.name)
        found = hashes.hashes_of(values, self.salt).reshape(array.shape)
        if mask is None or self.num_bins == 1:
            return np.asarray(found % np.uint64(self.num_bins), "int32")
        if array.size and has_text != isinstance(mask, str | bytes):
            raise InputError(f"{self.name} got {values[0]!r}, and its mask_value is {mask!r}. Give them one type.")
        forms = {mask, mask.encode() if isinstance(mask, str) else mask.decode() if isinstance(mask, bytes) else mask}
        masked = np.array([value in forms for value in array.ravel().tolist()], bool).reshape(array.shape)
        return np.where(masked, 0, found % np.uint64(self.num_bins - 1) + 1).astype("int32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mask_value": self.mask_value, "salt": self.salt and list(self.salt)}


@keras.saving.register_keras_serializable(package="instep")
class HashedCrossing(_Bins):
    """`keras.layers.HashedCrossing`: one of TensorFlow's buckets for each row of several features.

    It takes a list of arrays of text or integers. In a model it takes integers alone, such as those of a lookup.

    Args:
        num_bins: The number of buckets.
        output_mode: "int" or "one_hot".
        sparse: It must be False, as in Keras on JAX.
    """

    def __init__(self, num_bins: int, output_mode: str = "int", sparse: bool = False, **kwargs: Any) -> None:
        super().__init__(num_bins, output_mode, ("int", "one_hot"), sparse, **kwargs)

    def call(self, inputs: Any) -> Any:
        if not isinstance(inputs, list | tuple) or len(inputs) < 2:
            raise InputError(f"{self.name} crosses several features. Give it a list of two or more arrays.")
        arrays = [own if isinstance(own, jax.Array) else array_of(own) for own in inputs]
        shapes = [own.shape for own in arrays]
        if len(set(shapes)) > 1 or shapes[0][1:] not in ((), (1,)):
            raise InputError(f"{self.name} got shapes {shapes}. Give all of them one of (), (rows,) and (rows, 1).")
        if wrong := [own.dtype for own in arrays if own.dtype.kind not in "iuOUST"]:
            raise InputError(f"{self.name} got {wrong[0]} values. Give text or integers, as from a Discretization.")
        if not any(map(jax_tracing.is_traced, arrays)):
            return self._encoded(on_the_host(self._crossed, *arrays))
        return self._encoded(hashes.crossed(list(map(hashes.Wide.of, arrays)), self.num_bins))

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        if any(own.dtype == "string" for own in inputs):
            raise InputError(
                f"In a model {self.name} takes only integers. Cross the results of lookups, or call it in dataset.map."
            )
        return super().compute_output_spec(inputs)

    def _crossed(self, *features: Any) -> np.ndarray:
        def words(array: np.ndarray) -> np.ndarray:
            if is_text(array):
                return hashes.hashes_of(self._texts(array))
            return np.array([value % 2**64 for value in integers_of(array, self.name)], "uint64")

        columns = [words(np.asarray(feature)) for feature in features]
        return np.reshape(hashes.crossed(columns, self.num_bins), features[0].shape)
