"""Any task of TensorFlow's ParameterServerStrategy. The arguments are the model, a folder and the kind of optimizer."""

import sys

import async_workload as workload
import tensorflow as tf
import tf_keras

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if resolver.task_type != "chief":
    tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, protocol="grpc").join()
partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(1 << 20, 2)
strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
with strategy.scope():
    optimizers = tf_keras.optimizers.legacy if sys.argv[3] == "legacy" else tf_keras.optimizers
    model = workload.build(tf_keras, optimizers, sys.argv[1])
x, y = workload.data(sys.argv[1])


def batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).repeat().batch(workload.BATCH, True).prefetch(2)


workload.measure(tf_keras, model, x=tf_keras.utils.experimental.DatasetCreator(batches), steps_per_epoch=workload.STEPS)
