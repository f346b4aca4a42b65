"""One worker's share of the images through tf.data, which decodes only the part of a JPEG that the crop needs."""

import os
import sys

import crops
import tensorflow as tf


def crop(path, label):
    content = tf.io.read_file(path)
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        tf.image.extract_jpeg_shape(content),
        tf.zeros([1, 0, 4]),
        min_object_covered=0.0,
        area_range=[0.08, 1],
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    image = tf.io.decode_and_crop_jpeg(content, tf.concat([corner[:2], size[:2]], 0), channels=3)
    image = tf.image.resize(image, [224, 224], antialias=sys.argv[2] == "antialias")
    return tf.image.random_flip_left_right(tf.cast(image, "uint8")), label


paths = list(map(str, crops.Crops().paths))
rows = tf.data.Dataset.from_tensor_slices((paths, [index % 2 for index in range(len(paths))]))
rows = rows.shard(int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])).shuffle(len(paths))
crops.report(rows.map(crop, tf.data.AUTOTUNE).batch(crops.BATCH).prefetch(tf.data.AUTOTUNE))
