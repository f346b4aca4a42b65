"""Datasets with the meanings of tf.data."""

from instep.base.adapters import grain_threads
from instep.data import keras_input
from instep.data.dataset import AUTOTUNE, INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Dataset
from instep.data.file_datasets import TextLineDataset, TFRecordDataset
from instep.data.files.examples import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature, parse_example
from instep.data.files.sources import read_file
from instep.data.options import AutoShardPolicy, Options

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "AutoShardPolicy",
    "Dataset",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "Options",
    "TFRecordDataset",
    "TextLineDataset",
    "VarLenFeature",
    "parse_example",
    "read_file",
]

keras_input.install()
grain_threads.keep_layers_on_this_worker()
