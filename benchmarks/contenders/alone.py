"""A process that talks to no other. The last arguments are "instep" or "keras", and "whole" or "share".

Options of the strategy may follow. A share is the part of each batch that one worker of a job would take.
"""

import contextlib
import os
import sys

if sys.argv[5] == "instep":
    import instep

import keras
import keras_models
import workload

run = workload.Run()
shares = run.workers if sys.argv[6] == "share" else 1
with instep.create_strategy(**workload.options()).scope() if sys.argv[5] == "instep" else contextlib.nullcontext():
    model = keras_models.build(keras, run.model)
x, y = (array[: len(array) // shares] for array in run.data())
keras_models.measure(keras, model, run, int(os.environ.get("RANK", 0)), x=x, y=y, batch_size=workload.BATCH // shares)
