"""Use a user's model for one call, and give it back as it was.

A copy would go through the model's config, which loses closures, frozen weights and the arguments of custom losses.
"""

import contextlib
from collections.abc import Iterator

from instep.adapters import keras_seam, keras_state
from instep.checkpoint import kinds
from instep.sharding.arrangement import PLAIN
from instep.sharding.keras_objects import adopt
from instep.strategies.base import Strategy, distribute
from instep.training.driver import ModelDriver

import keras
import numpy as np


class Loan:
    """It keeps the steps that were compiled for each strategy."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._attachments: dict[Strategy, keras_seam.Attachment] = {}

    @contextlib.contextmanager
    def under(self, strategy: Strategy) -> Iterator[keras.Model]:
        """A block in which the model, which must be built, is the strategy's. It may lie within another."""
        model = self.model
        keras_seam.settle(model)
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        values = [(variable, np.array(keras_state.own_value(variable))) for variable in self._variables()]
        earlier = keras_seam.exchange(model, self._attachments.get(strategy))
        try:
            yield distribute(model, strategy)
        finally:
            self._attachments[strategy] = keras_seam.exchange(model, earlier)
            driver = keras_seam.driver_of(model)
            adopt(model, driver.site.arrangement if isinstance(driver, ModelDriver) else PLAIN)
            for variable, value in values:
                variable.assign(value)
            kinds.refresh(model)

    def _variables(self) -> list[keras.Variable]:
        optimizers = kinds.optimizers_of(self.model).values()
        return [*self.model.variables, *self.model.metrics_variables, *(v for own in optimizers for v in own.variables)]
