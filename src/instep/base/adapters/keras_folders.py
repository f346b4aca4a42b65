"""Keras's split of a folder of classes, and its readers for Grain. None needs TensorFlow."""

from keras.src.utils.dataset_utils import check_validation_split_arg as check_split
from keras.src.utils.dataset_utils import get_training_or_validation_split as subset_of
from keras.src.utils.image_dataset_utils import ALLOWLIST_FORMATS as IMAGE_ENDINGS
from keras.src.utils.image_dataset_utils import image_dataset_from_directory as stock_images
from keras.src.utils.text_dataset_utils import text_dataset_from_directory as stock_texts

__all__ = ["IMAGE_ENDINGS", "check_split", "stock_images", "stock_texts", "subset_of"]
