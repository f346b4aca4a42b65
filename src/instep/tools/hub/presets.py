"""KerasHub's own `from_preset`, `generate` and exports, for a model that no device could hold.

It loads as soon as KerasHub has.
"""

import contextlib
import functools
import json
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from instep.base import storage
from instep.base.adapters import hub_hooks, keras_trainer
from instep.base.adapters.hub_hooks import intercept
from instep.base.adapters.jaxprs import Slot, flatten, prune
from instep.engine.function import function
from instep.state.sharding.policy import loading, sharding_of
from instep.tools.hub.backbones import load_backbone, make_backbone
from instep.tools.hub.families import FAMILIES, architecture_of
from instep.tools.hub.source import CONFIG, WEIGHTS, Source
from instep.tools.hub.tensors import Wanted, list_tensors, write_tensors
from instep.tools.hub.weights import Weights

import jax
import keras
import numpy as np

_Stock = Callable[..., Any]
_origins: weakref.WeakKeyDictionary[keras.Model, tuple[Source, Weights]] = weakref.WeakKeyDictionary()


@intercept("convert_backbone")
def _convert_backbone(stock: _Stock, loader: Any, cls: type, load_weights: bool, **changes: Any) -> Any:
    is_reachable = loader.preset.startswith("hf://") or os.path.isdir(loader.preset)
    if loader.config["model_type"] not in FAMILIES or not is_reachable:
        return _load_saved(stock, loader, cls, load_weights, **changes)
    source = Source(loader.preset)
    if not load_weights:
        return make_backbone(architecture_of(source), cls, **changes)
    backbone, weights = load_backbone(source, architecture_of(source), cls, **changes)
    if changes.keys() <= {"dtype", "dropout", "name", "trainable"}:
        _origins[backbone] = source, weights
    return backbone


@intercept("load_saved")
def _load_saved(stock: _Stock, loader: Any, cls: type, load_weights: bool, *args: Any, **kwargs: Any) -> Any:
    with loading() if load_weights else contextlib.nullcontext():
        return stock(loader, cls, load_weights, *args, **kwargs)


@intercept("free_first_values")
def _keep_first_values(stock: _Stock, layer: keras.Layer) -> None:
    """KerasHub's function frees no JAX array, and would run each initializer to find that out."""


@intercept("read_tensor")
def _read_tensor(stock: _Stock, reader: Any, key: str) -> Any:
    tensors_in = vars(reader).setdefault("_instep_tensors", functools.cache(lambda path: list_tensors(Path(path))))
    path, name = hub_hooks.find_tensor(reader, key, tensors_in)
    stored = tensors_in(path).get(name)
    return stored.mapped() if stored is not None and stored.is_mappable else stock(reader, key)


@intercept("make_generate_function")
def _make_generate_function(stock: _Stock, model: keras.Model) -> Any:
    """KerasHub's compiled function would read each weight whole."""
    if model.run_eagerly or not any(map(sharding_of, model.weights)):
        return stock(model)
    if not hasattr(model.generate_function, "is_sharded"):
        # Behind a weak reference, the tokenizer's vocabulary is not compared at each call.
        method = weakref.WeakMethod(model.generate_step)
        step = function(lambda inputs, stops, _: method()(inputs, stops))  # type: ignore[misc]

        def generate(inputs: Any, stop_token_ids: Any = None) -> Any:
            stops = None if stop_token_ids is None else tuple(map(int, stop_token_ids))
            which = tuple(weight.path for weight in model.weights)  # LoRA may have added some.
            return step(keras.tree.map_structure(keras.ops.convert_to_tensor, inputs), stops, which)

        vars(generate)["is_sharded"], model.generate_function = True, generate
    return model.generate_function


@intercept("write_folder")
def _write_once(stock: _Stock, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    write, driver = functools.partial(stock, model, *args, **kwargs), keras_trainer.driver_of(model)
    folder = args[0] if args else kwargs.get("path", kwargs.get("preset_dir"))
    if (target := storage.in_bucket(folder)) is not None:
        rest = {name: value for name, value in kwargs.items() if name not in ("path", "preset_dir")}
        write = functools.partial(_upload, target, lambda local: stock(model, local, *args[1:], **rest))
    if driver is None or folder is None:
        write()
    else:
        driver.write(os.fspath(folder), write)


def _upload(target: storage.BucketPath, write: Callable[[str], None]) -> None:
    with contextlib.closing(storage.Mirror(target)) as mirror:
        write(str(mirror.path))
        mirror.push_in_turn(is_last=lambda file: file.name == CONFIG)


@intercept("export_backbone")
def _export(
    stock: _Stock, backbone: keras.Model, path: Any, include_lm_head: bool = False, tokenizer: Any = None
) -> Any:
    """A model goes back into the form that it came in. KerasHub's own configs leave out some of its settings."""
    if backbone in _origins and _origins[backbone][1].covers(backbone):
        source, weights = _origins[backbone]
        config, tensors = (
            source.config_for(backbone.variable_dtype),
            weights.as_tensors(backbone, backbone.variable_dtype),
        )
    elif hub_hooks.can_export(backbone) and any(map(sharding_of, backbone.weights)):
        config, tensors = hub_hooks.exported_config(backbone, tokenizer), _one_at_a_time(backbone, include_lm_head)
    else:
        return stock(backbone, path, include_lm_head, tokenizer)
    Path(path).mkdir(parents=True, exist_ok=True)
    write_tensors(Path(path, WEIGHTS), tensors)
    Path(path, CONFIG).write_text(json.dumps(config, indent=2))
    return None


def _one_at_a_time(backbone: keras.Model, has_head: bool) -> dict[str, Wanted]:
    """KerasHub's exporter makes all tensors before it writes one. So it is traced, and run for each by itself."""
    variables = {Slot(weight.shape, np.dtype(weight.dtype)): weight for weight in backbone.weights}

    def tensors(*values: Any) -> dict[str, Any]:
        with keras.StatelessScope(zip(variables.values(), values, strict=True)):
            return hub_hooks.exported_tensors(backbone, has_head)

    shapes = (jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in variables)
    traced, named = jax.make_jaxpr(tensors, return_shape=True)(*shapes)
    operations, outputs = flatten(traced, list(variables))

    def make(output: Slot) -> np.ndarray:
        needed = prune(operations, [output])
        used = {output, *(slot for operation in needed for slot in operation.inputs)}
        read = [slot for slot in variables if slot in used]
        for slot in read:
            slot.value = np.asarray(variables[slot])
        for operation in needed:
            operation.run()
        value = np.asarray(output.value)
        for slot in (*read, *(own for operation in needed for own in operation.outputs)):
            slot.value = None
        return value

    return {
        name: Wanted(slot.shape, slot.dtype, functools.partial(make, slot))
        for name, slot in zip(sorted(named), outputs, strict=True)
    }
