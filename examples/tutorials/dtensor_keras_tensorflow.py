"""A Keras model whose kernels are split over a mesh of all devices, trained by a loop of one's own."""

import bars
import tensorflow as tf

dtensor = tf.experimental.dtensor
tf.keras.backend.experimental.enable_tf_random_generator()
tf.keras.utils.set_random_seed(0)
mesh = dtensor.create_mesh([("batch", 1), ("model", dtensor.num_global_devices("CPU"))], device_type="CPU")
layout_map = tf.keras.dtensor.experimental.LayoutMap(mesh=mesh)
layout_map["up.kernel"] = dtensor.Layout([dtensor.UNSHARDED, "model"], mesh)
layout_map["down.kernel"] = dtensor.Layout(["model", dtensor.UNSHARDED], mesh)

with layout_map.scope():
    inputs = tf.keras.Input((144,))
    hidden = tf.keras.layers.Dense(48, "relu", name="up")(inputs)
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(10, name="down")(hidden))
optimizer = tf.keras.optimizers.Adam(0.01, mesh=mesh)
accuracy = tf.keras.metrics.SparseCategoricalAccuracy(mesh=mesh)


def loss_fn(images, labels):
    logits = model(images, training=True)
    accuracy.update_state(labels, logits)
    return tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, logits)


@tf.function
def train_step(images, labels):
    with tf.GradientTape() as tape:
        loss = loss_fn(images, labels)
    grads = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    return loss


def on_mesh(array):
    whole = dtensor.copy_to_mesh(array, dtensor.Layout.replicated(mesh, array.ndim))
    return dtensor.relayout(whole, dtensor.Layout.batch_sharded(mesh, "batch", array.ndim))


images, labels = bars.scaled(960, seed=0)
for _ in range(4):
    accuracy.reset_state()
    for start in range(0, len(images), 64):
        train_step(on_mesh(images[start : start + 64].reshape(64, -1)), on_mesh(labels[start : start + 64]))
print(f"accuracy {float(accuracy.result()):.3f}")
