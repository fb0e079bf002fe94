"""A client with oneDNN, as on most recent CPUs, renames and fuses a function's ops before a ps sees them.

TensorFlow settles that when it is imported, so this file is also the client, in a process of its own.
"""

import os
import subprocess
import sys

import numpy as np


def test_functions_give_on_a_ps_what_they_give_on_the_client(daemons):
    done = subprocess.run(
        [sys.executable, "-P", __file__, daemons.standalone().address],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "no_grpc_proxy": "127.0.0.1", "TF_ENABLE_ONEDNN_OPTS": "1"},
        capture_output=True,
        text=True,
        timeout=330,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "oneDNN custom operations are on" in done.stderr


def compare(address):
    import tensorflow as tf

    def results(device):
        random = np.random.RandomState(0)
        with tf.device(device):
            held = [tf.Variable(np.float32(random.randn(*shape))) for shape in [(8, 8), (8,), (2, 2, 8, 8)]]

        @tf.function(autograph=False)
        def compute():
            with tf.device(device):
                w, b, t = (each.read_value() for each in held)
                mean, variance = tf.nn.moments(t[0], [-1], keepdims=True)
                return [
                    tf.nn.softmax(tf.transpose(w @ w)),
                    tf.nn.relu(tf.nn.bias_add(w @ (w + 1), b)),
                    tf.nn.gelu(tf.nn.bias_add(w @ (w + 2), b)),
                    tf.nn.silu(tf.nn.bias_add(w @ (w + 3), b)),
                    tf.nn.bias_add(w @ (w + 4), b) + w,
                    t @ t * 0.5 + t[:, :1],
                    tf.einsum("abij,jk->abik", t, w),
                    w * tf.sigmoid(w),
                    w * tf.tanh(tf.nn.softplus(w)),
                    tf.nn.batch_normalization(t[0], mean, variance, b, b, 1e-3),
                ]

        return [each.numpy() for each in compute()]

    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"ps": [address]}), make_master_device_default=False)
    for remote, local in zip(results("/job:ps/task:0"), results("/job:localhost"), strict=True):
        np.testing.assert_allclose(remote, local, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    compare(sys.argv[1])
