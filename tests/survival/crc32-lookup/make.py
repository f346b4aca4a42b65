"""instep 0.1.0 ran this in this folder. Each row of the embedding holds its own number."""

import json
from pathlib import Path

import instep

import keras
import numpy as np

lookup = instep.layers.StringLookup(vocabulary=["earth", "wind"], num_oov_indices=5, mask_token="")
model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, keras.layers.Embedding(8, 1)])
model.set_weights([np.arange(8.0)[:, None]])
tokens = ["", "earth", "wind", "fire", "water", "Zürich", "aether", "metal", "wood"]
numbers = model.predict(np.array(tokens)[:, None], verbose=0).ravel().tolist()
Path("predictions.json").write_text(json.dumps(dict(zip(tokens, numbers, strict=True))) + "\n")
model.save("model.keras")
model.save_weights("model.weights.h5")
instep.Checkpoint("checkpoint", model=model).save(1)
