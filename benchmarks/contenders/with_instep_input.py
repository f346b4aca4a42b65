"""The images through a distributed dataset: the imagenet recipe's, or one of the DataLoader's own rows."""

import functools
import sys

import instep
from instep.data import AUTOTUNE, Dataset
from instep.tools.zoo.loaders import Loading, RowLoader
from instep.tools.zoo.recipes import recipe_for
from instep.zoo import Config

import crops

strategy = instep.create_strategy()
size = crops.BATCH * strategy.num_workers
if sys.argv[2] == "recipe":
    recipe = recipe_for(config := Config("imagenet", sys.argv[1], skip_eval=True))
    loading = Loading(size, recipe.view.shape, functools.partial(recipe.augment, recipe.view), 0)
    batches = RowLoader(recipe.load(config).train, loading).dataset
else:
    rows = Dataset.from_source(crops.Crops(), AUTOTUNE)
    batches = rows.shuffle(len(rows)).batch(size).prefetch(AUTOTUNE)
crops.report(strategy.distribute_dataset(batches, instep.InputOptions(fetch_to_device=False)))
