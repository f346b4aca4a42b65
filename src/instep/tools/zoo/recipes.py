"""What sets one recipe apart from another: its data, its model, its augmentation and its schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from instep.base.errors import InputError
from instep.tools.zoo import datasets, models, resnet
from instep.tools.zoo.config import RECIPES, Config
from instep.tools.zoo.pretrained import Pretrained
from instep.tools.zoo.readers import cifar
from instep.tools.zoo.readers.images import Picture, Splits, imagenet_classes
from instep.tools.zoo.views import View

import keras
import numpy as np

_WARM_UP_STAIRS = 100


@dataclass(frozen=True)
class Recipe:
    load: Callable[[Config], Splits]
    classes: Sequence[str]  # unless the data names its own
    rows: int  # in the published training split
    view: View
    augment: Callable[[View, Picture, int], np.ndarray]
    model: Callable[[Sequence[str]], keras.Model]  # for these classes
    optimizer: Callable[[int, int, float | None], keras.Optimizer]  # for a batch size, a schedule's steps, a peak rate
    # With batch statistics and a rate that is scaled to the batch, a step on a few rows is a large random one.
    needs_full_batches: bool = False


def recipe_for(config: Config) -> Recipe:
    """With `--pretrained`, this fetches the weights."""
    size, layout = config.resnet_size or RECIPES[config.recipe].resnet_size or 0, config.data_format
    if config.recipe == "digits":
        view, model = View(8, 1, 8, white=16), lambda _: models.digits_cnn(layout)
        return Recipe(datasets.load_digits, datasets.DIGITS, 1437, view, View.middle, model, _adam)
    if config.recipe == "mnist":
        view, model = View(28, 1, 28), lambda _: models.mnist_cnn(layout)
        return Recipe(datasets.load_mnist, datasets.DIGITS, 60_000, view, View.middle, model, _adam)
    if config.recipe == "cifar10":
        view, model = View(32, 3, 32), lambda classes: resnet.cifar_resnet(size, len(classes), layout)
        return Recipe(datasets.load_cifar10, cifar.CLASSES, 50_000, view, View.shifted, model, _cifar_sgd, True)
    view, model = View(224, 3, 256, resizes_arrays=True), lambda c: resnet.imagenet_resnet(size, len(c), layout)
    names = list(imagenet_classes().values())
    recipe = Recipe(datasets.load_imagenet, names, 1_281_167, view, View.random_crop, model, _imagenet_sgd, True)
    if not config.pretrained:
        return recipe
    source = Pretrained(config.pretrained)
    if config.resnet_size not in (None, source.size):
        raise InputError(f"{source.name} has {source.size} layers, and --resnet-size is {size}. Leave that flag out.")
    return replace(recipe, view=source.view, model=lambda own: source.model(own, layout), optimizer=_fine_tuning)


def _adam(batch_size: int, steps: int, rate: float | None) -> keras.Optimizer:
    return keras.optimizers.Adam(_cosine(rate or 3e-3, steps))


def _fine_tuning(batch_size: int, steps: int, rate: float | None) -> keras.Optimizer:
    """Adam's steps do not depend on the scale of the gradients, which differs much between pretrained networks."""
    return keras.optimizers.Adam(_cosine(rate or 5e-4 * (batch_size / 32) ** 0.5, steps))


def _cosine(peak: float, steps: int) -> keras.optimizers.schedules.LearningRateSchedule:
    warm_up = steps // 10
    return keras.optimizers.schedules.CosineDecay(0.0, steps - warm_up, warmup_target=peak, warmup_steps=warm_up)


def _cifar_sgd(batch_size: int, steps: int, rate: float | None) -> keras.Optimizer:
    return _sgd(rate or 0.1 * batch_size / 128, 0, [steps * epoch / 182 for epoch in (91, 136)])


def _imagenet_sgd(batch_size: int, steps: int, rate: float | None) -> keras.Optimizer:
    return _sgd(rate or 0.1 * batch_size / 256, steps * 5 // 90, [steps * epoch / 90 for epoch in (30, 60, 80)])


def _sgd(peak: float, warm_up: int, drops: Sequence[float]) -> keras.Optimizer:
    """The warm-up climbs in stairs, so that the schedule is one of Keras's own and the saved model opens anywhere."""
    stairs = min(warm_up, _WARM_UP_STAIRS)
    ends = [warm_up * stair // stairs for stair in range(1, stairs + 1)] + [int(np.ceil(drop)) for drop in drops]
    rates = [peak * stair / stairs for stair in range(1, stairs + 1)] + [peak / 10**n for n in range(len(drops) + 1)]
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([end - 1 for end in ends], rates)
    return keras.optimizers.SGD(schedule, momentum=0.9)
