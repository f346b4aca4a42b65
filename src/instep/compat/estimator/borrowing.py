"""Use a user's model for one call, and give it back as it was.

A copy would go through the model's config, which loses closures, frozen weights and the arguments of custom losses.
"""

import contextlib
from collections.abc import Iterator

from instep.base.adapters import keras_state, keras_trainer
from instep.checkpoint import kinds
from instep.state.sharding.keras_objects import adopt
from instep.state.sharding.policy import PLAIN
from instep.training.driver import ModelDriver
from instep.training.strategies.base import Strategy, distribute

import keras
import numpy as np


class Loan:
    """It keeps the steps that were compiled for each strategy."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._attachments: dict[Strategy, keras_trainer.Attachment] = {}

    @contextlib.contextmanager
    def under(self, strategy: Strategy) -> Iterator[keras.Model]:
        """A block in which the model, which must be built, is the strategy's. It may lie within another."""
        model = self.model
        keras_trainer.settle(model)
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        values = [(variable, np.array(keras_state.own_value(variable))) for variable in self._variables()]
        earlier = keras_trainer.exchange(model, self._attachments.get(strategy))
        try:
            yield distribute(model, strategy)
        finally:
            self._attachments[strategy] = keras_trainer.exchange(model, earlier)
            driver = keras_trainer.driver_of(model)
            adopt(model, (isinstance(driver, ModelDriver) and driver.group.policy) or PLAIN)
            for variable, value in values:
                variable.assign(value)
            kinds.refresh(model)

    def _variables(self) -> list[keras.Variable]:
        optimizers = kinds.optimizers_of(self.model).values()
        return [*self.model.variables, *self.model.metrics_variables, *(v for own in optimizers for v in own.variables)]
