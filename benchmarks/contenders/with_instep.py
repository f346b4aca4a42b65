"""A worker of `instep launch`. The last arguments are the strategy's options, in order or as name=JSON, or "mesh"."""

import sys

import instep

import keras
import keras_models
import workload

run = workload.Run()
if sys.argv[5] == "mesh":
    strategy = instep.MeshStrategy(instep.dtensor.create_mesh({"batch": -1, "model": 1}))
else:
    options = zip(("batch_statistics", "shard", "gradient_dtype"), sys.argv[5:], strict=False)
    strategy = instep.MultiWorkerMirroredStrategy(**workload.options() or dict(options))
with strategy.scope():
    model = keras_models.build(keras, run.model)
x, y = run.data()
keras_models.measure(keras, model, run, strategy.cluster_resolver.task_id, x=x, y=y, batch_size=workload.BATCH)
