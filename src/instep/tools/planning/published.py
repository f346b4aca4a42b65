"""Plan a published language model from its config alone, as `instep train lm` would train it."""

import functools
import os
from pathlib import Path
from typing import Any

from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.base.storage import in_bucket
from instep.tools.hub import language_model
from instep.tools.hub.downloads import is_hub_name
from instep.tools.hub.families import architecture_of
from instep.tools.hub.source import CONFIG, Source
from instep.tools.planning.blueprint import Blueprint, draw_up
from instep.tools.planning.machines import Machine

_TRACED_DEPTHS = (4, 8)  # Some models have two kinds of block in turn.
_USUAL_LENGTH = 2048
_DTYPES = {"fp32": "fp32", "float32": "fp32", "bf16": "bf16", "bfloat16": "bf16", "mixed_bfloat16": "bf16"}


def is_published(model: Any) -> bool:
    """Whether it is a hub's name, or the folder or the config of a model from transformers."""
    if not isinstance(model, str | os.PathLike):
        return False
    text = os.path.expanduser(os.fspath(model))
    if (path := in_bucket(text) or Path(text)).is_dir():
        return (path / CONFIG).is_file() and not (path / "metadata.json").exists()  # Keras's folders have that.
    is_name = is_hub_name(text) and not path.exists() and path.suffix not in (".keras", ".h5", ".py")
    return is_name or text.startswith("hf://") or path.suffix == ".json"


class Published:
    """Its blocks are alike, so a few of them show what each further one costs."""

    def __init__(self, name: Any, sequence_length: Any, lora_rank: Any, dtype: Any) -> None:
        if dtype is not None and str(dtype) not in _DTYPES:
            raise InputError(f"dtype is {dtype!r}. Use fp32, or bf16 for bfloat16 compute over float32 weights.")
        self.source = Source(name)
        self.architecture = own = architecture_of(self.source)
        self._rank = None if lora_rank is None else whole_number("lora_rank", lora_rank, 1)
        self._dtype = dtype and _DTYPES[str(dtype)]
        self._length = min(own.context, _USUAL_LENGTH)
        if sequence_length is not None:
            self._length = whole_number("sequence_length", sequence_length, 1)
        if self._length > own.context:
            raise InputError(
                f"sequence_length is {self._length}, and {name} takes at most {own.context} tokens. Give that or less."
            )

    def draw_up(self, rows: int, machine: Machine) -> tuple[list[Blueprint], float, list[str]]:
        """The blueprints and the reach that a `Search` takes, and notes."""
        config, dtype = self.architecture.config, self._dtype or ("fp32" if machine.platform == "cpu" else "bf16")
        depth, (few, more) = config.get("num_hidden_layers") or config["n_layer"], _TRACED_DEPTHS
        inputs = language_model.inputs_of(self._length)
        blueprints = [
            draw_up(
                functools.partial(language_model.build_model, self.source, dtype, self._rank, num_layers=layers),
                rows,
                None,
                (inputs, inputs["token_ids"]),
                machine,
            )
            for layers in (_TRACED_DEPTHS if depth > few + more else [depth])
        ]
        compute = "float32" if dtype == "fp32" else "bfloat16 over float32 weights"
        lora = f", and trains LoRA of rank {self._rank}" if self._rank else ""
        note = f"A row has {self._length:,} tokens. The model computes in {compute}{lora}."
        return blueprints, (depth - few) / (more - few), [note]
