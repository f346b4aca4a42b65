"""One worker of Keras's own DataParallel on JAX. Each worker feeds its own rows."""

import os

import jax
import keras
import keras_models
import workload

run = workload.Run()
worker, coordinator = int(os.environ["RANK"]), f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
# What keras.distribution.initialize does, but on loopback and without asking cloud metadata servers.
jax.distributed.initialize(
    coordinator, run.workers, worker, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
)
keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
keras.utils.set_random_seed(0)
x, y = (array[worker :: run.workers].copy() for array in run.data())
model = keras_models.build(keras, run.model)
keras_models.measure(keras, model, run, worker, x=x, y=y, batch_size=workload.BATCH // run.workers)
