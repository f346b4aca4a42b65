"""Each kind of input, and the arguments that say how to read it."""

import itertools

from scenarios.parts import exercised, in_batches, normal, table, trained

import grain
import keras
import numpy as np
import pandas


class _Batches(keras.utils.PyDataset):
    def __init__(self, batches, turning=False, **options):
        super().__init__(**options)
        self.batches, self.turning = batches, turning

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]

    def on_epoch_end(self):
        if self.turning:
            self.batches = self.batches[1:] + self.batches[:1]


def _through(model, data, **options):
    return {
        **trained(model, data, validation_data=data, **options),
        "scores": model.evaluate(data, verbose=0),
        "predictions": model.predict(data, verbose=0),
    }


def shuffled_arrays_with_a_validation_split(stage):
    return exercised(stage.compiled(metrics=["mae"]), *table(26), 7, validation_split=0.25)


def several_inputs_and_outputs_in_dicts_and_tuples(stage):
    with stage.scope():
        inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((), dtype="int32", name="b")}
        both = keras.layers.Concatenate()([inputs["a"], keras.layers.Embedding(5, 2)(inputs["b"])])
        model = keras.Model(inputs, [keras.layers.Dense(2, name="p")(both), keras.layers.Dense(1, name="q")(both)])
        model.compile("adam", ["mse", "mae"], loss_weights=[1.0, 0.3], metrics=[["mae"], ["mse"]])
    x, y = {"b": np.arange(14) % 5, "a": normal(14, 3)}, (normal(14, 2), normal(14, 1))
    return exercised(model, x, y, 7, validation_data=(x, y))


def steps_and_validation_arguments(stage):
    model, (x, y) = stage.compiled(), table(40)
    validation = {"validation_steps": 2, "validation_batch_size": 5, "validation_freq": 2}
    return {
        **trained(
            model,
            x,
            y,
            batch_size=5,
            steps_per_epoch=3,
            initial_epoch=1,
            epochs=5,
            validation_data=(x, y),
            **validation,
        ),
        "scores": model.evaluate(x, y, batch_size=5, steps=2, verbose=0),
        "predictions": model.predict(x, batch_size=5, steps=3, verbose=0),
    }


def batch_size_is_global_and_inferred_as_in_keras(stage):
    model, (x, y) = stage.compiled(), table(64)
    inferred = trained(model, x, y, steps_per_epoch=3, epochs=1)
    by_default = trained(model, x, y, epochs=1, shuffle="batch")
    assert (inferred["optimizer"][0], by_default["optimizer"][0]) == (3, 3 + 2)
    return inferred, by_default


def a_short_last_batch_counts_in_full(stage):
    model = stage.compiled(keras.Input((1,)), keras.layers.Dense(1), optimizer=keras.optimizers.SGD(0.001))
    slopes = []
    for rows in (8, 9, 10):
        model.set_weights([np.ones((1, 1)), np.zeros(1)])
        x = np.arange(rows, dtype="float32")[:, None]
        model.fit(x, 0 * x, batch_size=4, shuffle=False, verbose=0)
        slopes.append(model.get_weights()[0].item())
    np.testing.assert_allclose(slopes, [0.93047, 0.81160, 0.79579], atol=1e-5)
    return slopes


def every_row_count_around_the_batch(stage):
    model = stage.compiled(metrics=["mae"])
    return [exercised(model, *table(rows), batch) for batch in (4, 1) for rows in range(1, 2 * batch + 2)]


def data_frames_and_wide_types(stage):
    x, y = table(14)
    return exercised(stage.compiled(), pandas.DataFrame(x.astype("float64")), (4 * y).astype("int64"), 7)


def py_dataset_that_changes_each_epoch(stage):
    return _through(stage.compiled(), _Batches(in_batches(7, *table(21)), turning=True), shuffle=False)


def shuffled_py_dataset_on_threads(stage):
    return trained(stage.compiled(), _Batches(in_batches(7, *table(28)), workers=2), epochs=1)


def generators_with_and_without_an_end(stage):
    model, batches = stage.compiled(), in_batches(7, *table(19))
    return {
        "endless": trained(model, (batch for batch in itertools.cycle(batches)), steps_per_epoch=4),
        "one pass": trained(model, (batch for batch in batches), epochs=1),
        "scores": model.evaluate((batch for batch in batches), verbose=0),
        "predictions": model.predict((batch[:1] for batch in batches), verbose=0),
    }


def grain_datasets(stage):
    model, rows = stage.compiled(), list(zip(*table(19), strict=True))
    mapped = grain.MapDataset.source(rows).shuffle(seed=3).batch(7)
    sampler = grain.samplers.IndexSampler(len(rows), grain.sharding.NoSharding(), num_epochs=1)
    loader = grain.DataLoader(data_source=rows, sampler=sampler, operations=[grain.transforms.Batch(7)])
    return [_through(model, data) for data in (mapped, mapped.to_iter_dataset(), loader)]


def instep_datasets(stage):
    model, (x, y) = stage.compiled(), table(19)
    datasets = [_Batches(in_batches(7, x, y))] * 3
    if stage.strategy:
        from instep.data import Dataset

        datasets = [
            Dataset.from_tensor_slices((x, y)).batch(7),
            Dataset.range(19).map(lambda row: (x[row], y[row]), num_parallel_calls=2).batch(7).prefetch(2),
            Dataset.from_generator(lambda: zip(x, y, strict=True)).batch(7),
        ]
    return [_through(model, data, shuffle=False) for data in datasets]


def single_batches(stage):
    model, (x, y) = stage.compiled(metrics=["mae"]), table(7)
    return [
        model.train_on_batch(x, y),
        model.train_on_batch(x, y, sample_weight=np.arange(7.0), return_dict=True),
        model.test_on_batch(x, y),
        model.predict_on_batch(x),
        np.asarray(model(x)),
        model.get_weights(),
    ]


def several_steps_in_an_execution(stage):
    return exercised(stage.compiled(steps_per_execution=3), *table(22), 5)


def eager_steps(stage):
    return exercised(stage.compiled(run_eagerly=True), *table(10), 5)


def uncompiled_steps(stage):
    return exercised(stage.compiled(jit_compile=False), *table(10), 5)
