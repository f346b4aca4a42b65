"""TensorFlow's estimators, for Keras models."""

from instep.compat.estimator.config import RunConfig
from instep.compat.estimator.estimator import Estimator, model_to_estimator
from instep.compat.estimator.inputs import ModeKeys
from instep.compat.estimator.schedule import EvalSpec, TrainSpec, train_and_evaluate

__all__ = ["Estimator", "EvalSpec", "ModeKeys", "RunConfig", "TrainSpec", "model_to_estimator", "train_and_evaluate"]
