"""The messages of TensorFlow's own services, as far as momentumd reads them."""
