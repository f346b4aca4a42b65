"""TensorFlow's estimators, for Keras models."""

from instep.estimator.config import RunConfig
from instep.estimator.estimator import Estimator, model_to_estimator
from instep.estimator.inputs import ModeKeys
from instep.estimator.schedule import EvalSpec, TrainSpec, train_and_evaluate

__all__ = ["Estimator", "EvalSpec", "ModeKeys", "RunConfig", "TrainSpec", "model_to_estimator", "train_and_evaluate"]
