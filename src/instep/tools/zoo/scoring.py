"""Pass a split through a model, and keep five numbers for each row in place of all its probabilities."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from instep.tools.zoo.loaders import Loader
from instep.training.strategies.base import Strategy

import keras
import numpy as np
from keras import ops


class Scores(NamedTuple):
    """A vector each, in the order of the rows."""

    label: np.ndarray
    guess: np.ndarray  # the most probable class
    confidence: np.ndarray  # its probability
    chance: np.ndarray  # the label's probability
    rank: np.ndarray  # the classes that are more probable than the label

    @property
    def is_right(self) -> np.ndarray:
        return (self.guess == self.label) & np.isfinite(self.confidence)  # type: ignore[no-any-return]


class Scorer:
    """Every worker must make its calls."""

    def __init__(self, model: keras.Model, strategy: Strategy, batches: Loader, run_eagerly: bool = False) -> None:
        self._model, self.batches = model, batches
        with strategy.scope():
            self._summary = _Summary(model)
            self._summary.run_eagerly = run_eagerly

    def scores(self, callbacks: Sequence[keras.callbacks.Callback] = ()) -> Scores:
        """One pass over the batches."""
        columns = self._summary.predict(self.batches.dataset, verbose=0, callbacks=list(callbacks))
        return Scores(*(np.asarray(column)[: self.batches.rows] for column in columns))

    def figures(self, scores: Scores) -> dict[str, float]:
        """What Keras's `evaluate` would give. So the loss includes the weight decay's penalty."""
        decayed = [variable for variable in self._model.weights if variable.regularizer]
        penalty = sum(v.regularizer.l2 * np.square(np.asarray(v.value)).sum(dtype="float64") for v in decayed)
        return {
            "loss": float(penalty - np.log(scores.chance.clip(1e-7, 1 - 1e-7)).mean(dtype="float64")),
            "accuracy": float(scores.is_right.mean()),
            "top_5_accuracy": float(((scores.rank < 5) & np.isfinite(scores.chance)).mean()),
        }


class _Summary(keras.Model):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.model = model
        self.built = True

    def call(self, inputs: Any) -> tuple[Any, ...]:
        images, labels = inputs
        chances = self.model(images, training=False)
        own = ops.take_along_axis(chances, ops.maximum(labels, 0)[:, None], axis=1)
        return labels, ops.argmax(chances, 1), ops.max(chances, 1), own[:, 0], ops.sum(chances > own, 1)
