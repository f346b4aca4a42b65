"""Carry weights between a model's safetensors and its variables, by the steps of KerasHub's own converter."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from instep.base.adapters import hub_models
from instep.base.errors import InputError
from instep.cluster import progress
from instep.tools.hub.families import Architecture
from instep.tools.hub.source import CONFIG, Source
from instep.tools.hub.tensors import Stored, Wanted, list_tensors

import jax.numpy as jnp
import keras
import numpy as np

_HEAD = "lm_head.weight"
# Older files hold these constants beside the weights. The last are the heads of other tasks.
_NO_WEIGHTS = re.compile(r"(\.attn\.(masked_)?bias|\.inv_freq)$|^(score|classifier|qa_outputs|multiple_choice_head)\.")
_BANKS = 3  # in a block of experts
_Hook = Callable[[np.ndarray, list[int]], np.ndarray]


class _Unrounded(np.memmap):
    """Mistral's converter would round each tensor to float16, and copy the whole of it to do so."""

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return self


class _Port(NamedTuple):
    variable: keras.Variable
    key: str
    hook: _Hook | None
    place: tuple[int, ...] = ()  # of one expert in the variable

    @property
    def shape(self) -> tuple[int, ...]:
        """That of what it fills."""
        return tuple(self.variable.shape[len(self.place) :])

    def view(self, tensor: np.ndarray) -> np.ndarray:
        """The variable's part of a tensor, in the variable's shape and in the tensor's memory."""
        if self.hook is None:
            return tensor
        return self.hook(tensor.view(_Unrounded), list(self.shape)).view(type(tensor))


class Weights:
    """Which part of which tensor each variable is. Make it before LoRA hides the kernels."""

    def __init__(
        self, source: Source, architecture: Architecture, backbone: keras.Model, is_whole: bool = True
    ) -> None:
        """Unless `is_whole`, the backbone is meant to have less than the files do."""
        self._source = source
        self._stored = {name: own for path in source.weight_files for name, own in list_tensors(path).items()}
        self._ports: dict[str, list[_Port]] = {}
        self._experts = hub_models.experts_of(backbone)
        hub_models.converter_for(architecture.config).convert_weights(backbone, self, architecture.config)
        left = {name for name in self._stored.keys() - self._ports.keys() if not _NO_WEIGHTS.search(name)}
        if _HEAD in left and self._is_a_copy_of_the_embedding(self._stored[_HEAD]):
            left.remove(_HEAD)
        if left and is_whole:
            raise self._misfit(f"has the tensor {min(left)}, for which the model has no place")

    def port_weight(self, keras_variable: keras.Variable, hf_weight_key: str, hook_fn: _Hook | None = None) -> None:
        """The converter calls this for each variable."""
        self._add(keras_variable, hf_weight_key, hook_fn)

    def get_tensor(self, hf_weight_key: str) -> np.ndarray:
        """It calls this for each expert, and itself assigns a block's experts together."""
        variable, expert = self._experts[hf_weight_key]
        return self._stored[self._add(variable, hf_weight_key, lambda own, _: own.T, expert)].mapped()

    def _add(self, keras_variable: keras.Variable, hf_weight_key: str, hook_fn: _Hook | None, *place: int) -> str:
        bare = hf_weight_key.removeprefix("model.")
        key = next((own for own in (bare, f"model.{bare}", f"transformer.{bare}") if own in self._stored), None)
        if key is None:
            raise self._misfit(f"lacks the tensor {hf_weight_key}")
        port, stored = _Port(keras_variable, key, hook_fn, place), self._stored[key]
        tensor = stored.mapped()
        try:
            fits = port.view(tensor).shape == port.shape and "F" in stored.code
        except ValueError:
            fits = False
        if not fits:
            raise self._misfit(f"has {key} as {stored.code} of shape {stored.shape}, which does not fit the model")
        self._ports.setdefault(key, []).append(port)
        return key

    def load(self) -> None:
        """Each worker reads its own shards."""
        for key, ports in self._ports.items():
            for port in (own for own in ports if not own.place):
                port.variable.assign(port.view(self._stored[key].mapped()))
            progress.report_progress()

    def covers(self, backbone: keras.Model) -> bool:
        """Whether it still has the variables that were loaded, and no others but LoRA's."""
        factors = (own for _, *both in hub_models.lora_factors(backbone).values() for own in both)
        loaded = (port.variable for ports in self._ports.values() for port in ports)
        return {*map(id, loaded), *map(id, factors)} == set(map(id, backbone.weights))

    def as_tensors(self, backbone: keras.Model, dtype: str) -> dict[str, Wanted]:
        """The present values, with LoRA merged, under the names and in the shapes of the source."""
        factors = hub_models.lora_factors(backbone)

        latest: dict[int, np.ndarray] = {}  # of the variables with experts, which come in turns

        def read(port: _Port) -> np.ndarray:
            if not port.place:
                return np.asarray(port.variable)
            if id(port.variable) not in latest:
                if len(latest) == _BANKS:
                    latest.clear()
                latest[id(port.variable)] = np.asarray(port.variable)
            return np.asarray(latest[id(port.variable)][port.place])

        def make(key: str) -> np.ndarray:
            tensor = np.empty(self._stored[key].shape, jnp.dtype(dtype))
            for port in self._ports[key]:
                value = read(port)
                if id(port.variable) in factors:
                    scale, a, b = factors[id(port.variable)]
                    value = value + scale * (np.asarray(a) @ np.asarray(b))
                part = port.view(tensor)
                assert np.may_share_memory(part, tensor), f"KerasHub's converter copies {key}"
                part[...] = value
            return tensor

        return {key: Wanted(self._stored[key].shape, dtype, functools.partial(make, key)) for key in self._ports}

    def _is_a_copy_of_the_embedding(self, head: Stored) -> bool:
        embedding = self._stored[next(iter(self._ports))]
        starts = range(0, embedding.shape[0], 4096)
        return head.shape == embedding.shape and all(
            np.array_equal(head.mapped()[row : row + 4096], embedding.mapped()[row : row + 4096]) for row in starts
        )

    def _misfit(self, what: str) -> InputError:
        return InputError(f"{self._source.name} {what}. Use the weights that belong to its {CONFIG}.")
