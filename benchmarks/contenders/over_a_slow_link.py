"""The small language model of examples/, for local_steps.py. Arguments: `sync_every` or 0, and the steps."""

import json
import sys
import sysconfig
from pathlib import Path

import instep

import keras
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
from language_model import BATCH, LENGTH, make_model

EVERY, STEPS, HELD_OUT = *map(int, sys.argv[1:3]), 1024

strategy = instep.create_strategy(sync_every=EVERY or None)
# Python's own library has bytes enough that none is seen twice.
text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
rows = np.frombuffer(text[: len(text) - len(text) % (LENGTH + 1)], np.uint8).reshape(-1, LENGTH + 1).astype("int32")
rows = np.random.default_rng(0).permutation(rows)
held_out, rest = rows[:HELD_OUT], rows[HELD_OUT:][: STEPS * BATCH]
assert len(rest) == STEPS * BATCH, f"The text has rows for {len(rest) // BATCH} steps."
keras.utils.set_random_seed(0)
with strategy.scope():
    model = make_model()
    rate = keras.optimizers.schedules.CosineDecay(0.0, STEPS - 50, warmup_target=0.003, warmup_steps=50)
    model.compile(keras.optimizers.AdamW(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(rest[:, :-1], rest[:, 1:], batch_size=BATCH, shuffle=False, verbose=0)
loss = model.evaluate(held_out[:, :-1], held_out[:, 1:], batch_size=128, verbose=0)
if strategy.is_chief:
    Path("result").write_text(json.dumps(loss))
