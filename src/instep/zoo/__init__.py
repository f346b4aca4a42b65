"""Ready-made recipes: a dataset, a model and a schedule. `run` and the models load Keras on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
