"""A small transformer learns English, byte by byte, on a mesh: with hand-written layouts, and with the planner's.

python examples/language_model.py                      # on this machine's devices
python examples/language_model.py --logical-cpus 4     # on a 2x2 mesh, without accelerators
instep launch --workers 4 examples/language_model.py   # on 4 processes

The text is the Python language reference, which comes with Python. --text takes any other file.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import instep
from instep import dtensor

import keras
import numpy as np
from keras import layers

LENGTH, WIDTH, HEADS, BLOCKS, BATCH = 64, 128, 4, 2, 32


def make_model(length=LENGTH, width=WIDTH, heads=HEADS, blocks=BLOCKS, vocabulary=256):
    tokens = keras.Input((length,), dtype="int32")
    x = Positions()(layers.Embedding(vocabulary, width, name="tokens")(tokens))
    for n in range(blocks):
        attention = layers.MultiHeadAttention(heads, width // heads, name=f"attention_{n}")
        normal = layers.LayerNormalization()(x)
        x = x + attention(normal, normal, use_causal_mask=True)
        hidden = layers.Dense(4 * width, "gelu", name=f"up_{n}")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width, name=f"down_{n}")(hidden)
    model = keras.Model(tokens, layers.Dense(vocabulary, name="logits")(layers.LayerNormalization()(x)), name="lm")
    model.compile(keras.optimizers.Adam(0.003), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal", name="table")

    def call(self, x):
        return x + self.table


def by_hand(mesh):
    """Each device of a pair has half of the heads, and half of each hidden layer."""
    layout_map = dtensor.LayoutMap(mesh)
    layout_map["(query|key|value)/kernel"] = (None, "model", None)
    layout_map["(query|key|value)/bias"] = ("model", None)
    layout_map["attention_output/kernel"] = ("model", None, None)
    layout_map["up_.*/kernel"] = (None, "model")
    layout_map["up_.*/bias"] = ("model",)
    layout_map["down_.*/kernel"] = ("model", None)
    return instep.MeshStrategy(mesh, layout_map)


def by_the_planner(mesh):
    """So small a model fits anywhere, and `plan.strategy()` would replicate it. This takes the plan for the mesh."""
    plan, name = instep.plan(make_model, BATCH, devices=mesh.size, memory="1GiB"), "mesh {}x{}".format(*mesh.shape())
    return next((option for option in plan.options if option.name == name), plan).strategy()


def train(name, strategy, text, steps):
    rows = np.frombuffer(text[: len(text) - len(text) % (LENGTH + 1)], np.uint8).reshape(-1, LENGTH + 1).astype("int32")
    rows = np.random.default_rng(0).permutation(rows)
    held_out, rest = rows[:BATCH], np.resize(rows[BATCH:], (steps * BATCH, LENGTH + 1))
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = make_model()
    model.fit(rest[:, :-1], rest[:, 1:], batch_size=BATCH, shuffle=False, verbose=0)
    bits = model.evaluate(held_out[:, :-1], held_out[:, 1:], verbose=0) / np.log(2)
    share = sum(weight.value.addressable_data(0).size for weight in model.weights) / model.count_params()
    if strategy.is_chief:
        print(f"{name}: {bits:.3f} bits a byte on held-out text; a device holds {share:.0%} of the weights")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="A file of at least 5 kB.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--logical-cpus", type=int)
    arguments = parser.parse_args()
    if arguments.logical_cpus:
        instep.set_logical_cpus(arguments.logical_cpus)
    text = arguments.text.read_bytes() if arguments.text else "\n".join(topics.values()).encode()
    if len(text) < 5000:
        parser.error(f"--text has {len(text)} bytes. Give a file of at least 5 kB.")
    pairs = 1 if dtensor.create_mesh({"all": -1}).size % 2 else 2
    mesh = dtensor.create_mesh({"batch": -1, "model": pairs})
    train("by hand", by_hand(mesh), text, arguments.steps)
    train("by the planner", by_the_planner(mesh), text, arguments.steps)
