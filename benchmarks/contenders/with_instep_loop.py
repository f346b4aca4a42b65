"""One worker of a compiled custom loop, under `instep launch`. The last argument is "run" or "global"."""

import sys

import instep

import keras
import keras_models
import workload

run = workload.Run()
strategy = instep.MultiWorkerMirroredStrategy(batch_statistics="replica")
with strategy.scope():
    model = keras_models.build(keras, run.model)
step = keras_models.custom_step(instep, strategy, model, with_run=sys.argv[5] == "run")
x, y = run.data()
batches = strategy.distribute_dataset(
    instep.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(workload.BATCH)
)

float(step(next(iter(batches))))
run.first_step_done()
for _ in range(workload.EPOCHS):
    run.begin_epoch()
    loss = float([step(batch) for batch in batches][-1])
    run.end_epoch()
run.report(strategy.cluster_resolver.task_id, sum(weight.numpy().size for weight in model.trainable_weights), loss)
