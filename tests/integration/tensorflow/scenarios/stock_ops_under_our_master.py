"""A ps is the master of a graph whose input pipeline and convolution name no device, and it summarizes a variable."""

import numpy as np
import tensorflow.compat.v1 as tf

JOBS = {"ps": 1, "worker": 1}


def run(cluster, work_dir):
    tf.disable_eager_execution()
    random = np.random.RandomState(0)
    with tf.device("/job:ps/task:0"):
        kernel = tf.Variable(np.float32(random.randn(2, 2, 1, 1)))
        summary = tf.summary.merge([tf.summary.histogram("kernel", kernel), tf.summary.text("note", tf.constant("a"))])
    images = tf.data.Dataset.from_tensor_slices(np.float32(random.randn(4, 3, 3, 1)))
    batches = images.map(tf.function(lambda image: image * 2, autograph=False)).batch(2).repeat()
    features = tf.nn.conv2d(tf.data.make_one_shot_iterator(batches).get_next(), kernel, 1, "SAME")
    train = tf.train.MomentumOptimizer(0.01, 0.9).minimize(tf.reduce_mean(features**2))

    with tf.Session(f"grpc://{cluster['ps'][0]}") as session:
        session.run(tf.global_variables_initializer())
        histogram, note = tf.Summary.FromString(session.run(summary)).value
        yield "summaries", [list(histogram.histo.bucket_limit), list(histogram.histo.bucket), str(note)]
        for _ in range(3):
            session.run(train)
        yield "trained", session.run(kernel)
