"""What scenarios use to report results."""

import tensorflow as tf


def error_of(action, *args, **kwargs):
    """Only an error's class is compared, never its wording."""
    try:
        action(*args, **kwargs)
    except tf.errors.OpError as error:
        return {"error": type(error).__name__}
    return {"error": None}


def read_checkpoint(prefix):
    """Its numeric tensors, through TensorFlow's own reader."""
    reader = tf.train.load_checkpoint(str(prefix))
    return {
        name: reader.get_tensor(name)
        for name, dtype in sorted(reader.get_variable_to_dtype_map().items())
        if dtype != tf.string
    }
