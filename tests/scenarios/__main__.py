"""Play a group and save each result or traceback: python -m scenarios KIND GROUP FOLDER

KIND is "stock" for Keras alone, and else the workers' kind of sharding: "none", "optimizer", "parameters" or "mesh".
"""

import os
import pickle
import sys
import traceback
from pathlib import Path

mode, group, folder = sys.argv[1:]
strategy, worker = None, 0
if mode != "stock":
    from scenarios.spreads import spread

    strategy = spread(mode)
    worker = strategy.cluster_resolver.task_id
os.environ["KERAS_BACKEND"] = "jax"

from scenarios.parts import Stage, scenarios_in  # noqa: E402

results = {}
for name, scenario in scenarios_in(group).items():
    try:
        results[name] = Stage(strategy, Path(folder, name)).play(scenario)
    except Exception:
        results[name] = RuntimeError(traceback.format_exc())
assert strategy or "instep" not in sys.modules
Path(folder, f"{worker}.pickle").write_bytes(pickle.dumps(results))
