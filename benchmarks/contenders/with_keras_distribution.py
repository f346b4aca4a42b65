"""Keras's own DataParallel on JAX. On one machine its users run one process with a device for each replica."""

import jax
import keras
import keras_models
import workload

run = workload.Run()
jax.config.update("jax_num_cpu_devices", run.workers)
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=jax.devices()))
x, y = run.data()
keras_models.measure(keras, keras_models.build(keras, run.model), run, 0, x=x, y=y, batch_size=workload.BATCH)
