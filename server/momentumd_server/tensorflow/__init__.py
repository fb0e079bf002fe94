"""TensorFlow's Master, Worker and Eager services, with no TensorFlow. Loaded at the first call to one of them."""
