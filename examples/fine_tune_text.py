"""Fine-tune DistilBERT with sharded state, to tell which of Python's modules a docstring comes from.

pip install ".[lm]"
instep launch --workers 2 examples/fine_tune_text.py

It downloads 270 MB of weights from Hugging Face. The text comes with Python.
"""

import argparse
import importlib
import inspect

import instep

import keras
import keras_hub
import numpy as np

MODULES = ("os", "decimal", "logging", "mailbox", "asyncio")


def docstrings(name):
    """The first paragraph for each function and method."""
    members = list(vars(importlib.import_module(name)).values())
    members += [member for owner in members if inspect.isclass(owner) for member in vars(owner).values()]
    texts = {inspect.getdoc(member) or "" for member in members if inspect.isroutine(member)}
    return sorted({" ".join(text.partition("\n\n")[0].split()) for text in texts if len(text) > 30})


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--preset", default="hf://distilbert/distilbert-base-uncased")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--output", default="fine-tuned.keras")
arguments = parser.parse_args()

strategy = instep.create_strategy(shard="parameters")
keras.utils.set_random_seed(0)
rows = [(text, label) for label, name in enumerate(MODULES) for text in docstrings(name)]
texts, labels = zip(*(rows[n] for n in np.random.permutation(len(rows))), strict=True)
texts, labels, held_out = list(texts), np.array(labels), len(rows) // 5

with strategy.scope():
    model = keras_hub.models.DistilBertTextClassifier.from_preset(arguments.preset, num_classes=len(MODULES))
    model.preprocessor.sequence_length = 32
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(5e-5), loss, metrics=["accuracy"])

model.fit(texts[held_out:], labels[held_out:], batch_size=32, epochs=arguments.epochs, shuffle=False, verbose=2)
_, accuracy = model.evaluate(texts[:held_out], labels[:held_out], batch_size=32, verbose=0)
model.save(arguments.output)
if strategy.is_chief:
    common = np.bincount(labels[:held_out]).max() / held_out
    print(f"accuracy {accuracy:.3f} on {held_out} held-out docstrings, of which the largest module has {common:.3f}")
