"""One worker of TensorFlow's MultiWorkerMirroredStrategy. It uses tf_keras, since `fit` crashes there on Keras 3."""

import keras_models
import tensorflow as tf
import tf_keras
import workload

run = workload.Run()
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = keras_models.build(tf_keras, run.model)
x, y = run.data()


def own_rows(context: tf.distribute.InputContext) -> tf.data.Dataset:
    own = slice(context.input_pipeline_id, None, context.num_input_pipelines)
    rows = tf.data.Dataset.from_tensor_slices((x[own], y[own])).shuffle(len(x)).repeat()
    return rows.batch(context.get_per_replica_batch_size(workload.BATCH), drop_remainder=True).prefetch(2)


batches = strategy.distribute_datasets_from_function(own_rows)
keras_models.measure(tf_keras, model, run, strategy.cluster_resolver.task_id, x=batches, steps_per_epoch=run.steps)
