"""TensorFlow's tensor bundles: an index file, which is a sorted table, and data files of raw elements."""
