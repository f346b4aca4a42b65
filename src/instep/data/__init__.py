"""Datasets with the meanings of tf.data."""

from instep.data import keras_input
from instep.data.dataset import AUTOTUNE, INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Dataset
from instep.data.options import AutoShardPolicy, Options

__all__ = ["AUTOTUNE", "INFINITE_CARDINALITY", "UNKNOWN_CARDINALITY", "AutoShardPolicy", "Dataset", "Options"]

keras_input.install()
