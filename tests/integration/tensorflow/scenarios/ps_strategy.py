"""ParameterServerStrategy with a custom loop: a sharded embedding, momentum and checkpoints."""

import numpy as np
import tensorflow as tf
import tf_keras as keras

from tests.integration.tensorflow.checks import read_checkpoint

JOBS = {"ps": 2, "worker": 1}  # One worker runs the steps in order, so the results are exact.

WORDS, WIDTH, CLASSES = 13, 4, 3


def dataset():
    words = np.random.RandomState(1).randint(WORDS, size=(64, 3))
    return tf.data.Dataset.from_tensor_slices((words, words[:, 0] % CLASSES)).batch(16).repeat()


class Model(tf.Module):
    def __init__(self):
        random = np.random.RandomState(0)
        self.table = tf.Variable(np.float32(random.randn(WORDS, WIDTH)), name="table")
        self.weights = tf.Variable(np.float32(random.randn(WIDTH, CLASSES)), name="weights")
        self.bias = tf.Variable(tf.zeros(CLASSES), name="bias")

    def __call__(self, words):
        features = tf.reduce_mean(tf.nn.embedding_lookup(self.table, words), axis=1)
        return tf.matmul(features, self.weights) + self.bias

    def values(self):
        return [each.numpy() for each in self.trainable_variables]


def run(cluster, work_dir):
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(cluster), rpc_layer="grpc")
    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(64, max_shards=2)
    strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        model = Model()
        optimizer = keras.optimizers.legacy.SGD(0.2, momentum=0.9)
        mean_loss = keras.metrics.Mean()
    yield "placement", [(each.shape.as_list(), each.device) for each in model.trainable_variables]
    yield "initial", model.values()

    def replica_step(words, labels):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(words))
            loss = tf.nn.compute_average_loss(losses)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        mean_loss.update_state(loss)
        return loss

    @tf.function
    def step(iterator):
        return strategy.reduce("SUM", strategy.run(replica_step, next(iterator)), axis=None)

    iterator = iter(coordinator.create_per_worker_dataset(dataset))

    def train(steps):
        losses = [coordinator.schedule(step, args=(iterator,)) for _ in range(steps)]
        coordinator.join()
        return np.array(coordinator.fetch(losses))

    yield "losses", train(12)
    yield "trained", [model.values(), optimizer.iterations.numpy(), mean_loss.result().numpy()]

    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
    path = tf.train.CheckpointManager(checkpoint, work_dir / "model", max_to_keep=1).save()
    yield "checkpoint", read_checkpoint(path)
    yield "later_losses", train(4)
    checkpoint.restore(path).expect_partial()  # TensorFlow never marks a sharded slot as consumed.
    yield "restored", [model.values(), optimizer.iterations.numpy()]
    yield "replayed_losses", train(4)

    # The table's two slices make one table outside the cluster, and the other way round.
    local = Model()
    tf.train.Checkpoint(model=local).restore(path).expect_partial()
    yield "restored_unsharded", local.values()
    local.table.assign(-local.table)
    path = tf.train.Checkpoint(model=local).write(str(work_dir / "stock"))
    tf.train.Checkpoint(model=model).read(path).expect_partial()
    yield "restored_from_stock_file", model.values()
