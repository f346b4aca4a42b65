"""The coordinator under `instep launch --ps`. Its arguments are the model and a folder."""

import sys

import instep

import async_workload as workload
import keras

strategy = instep.ParameterServerStrategy(variable_partitioner=instep.partitioners.MinSizePartitioner(1 << 20, 2))
with strategy.scope():
    model = workload.build(keras, keras.optimizers, sys.argv[1])
x, y = workload.data(sys.argv[1])
workload.measure(keras, model, x=x, y=y, batch_size=workload.BATCH)
