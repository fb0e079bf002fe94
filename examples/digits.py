"""Train a digit classifier with two trainers and two parameter servers, all on this machine.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak, from the UCI Machine Learning Repository: 1,797 images of 8 × 8 pixels.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

import momentumd as md

PIXELS, HIDDEN, CLASSES = 64, 128, 10
TRAINERS = 2
STEPS_PER_TRAINER = 800
BATCH_SIZE = 64
RULE = md.Momentum(lr=0.03, momentum=0.9)
REQUIRED_ACCURACY = 0.95

Arrays = dict[str, np.ndarray]


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def load_data() -> tuple[Digits, Digits]:
    """The training set, and a held-out fifth with the same mix of digits."""
    # Imported here because each trainer process imports this file, and needs none of it.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    training, held_out = train_test_split(range(len(labels)), test_size=0.2, stratify=labels, random_state=0)
    return Digits(images[training], labels[training]), Digits(images[held_out], labels[held_out])


def initial_weights() -> Arrays:
    random = np.random.default_rng(0)
    return {
        "hidden/weight": random.standard_normal((PIXELS, HIDDEN), np.float32) * (2 / PIXELS) ** 0.5,
        "hidden/bias": np.zeros(HIDDEN, np.float32),
        "output/weight": random.standard_normal((HIDDEN, CLASSES), np.float32) * (1 / HIDDEN) ** 0.5,
        "output/bias": np.zeros(CLASSES, np.float32),
    }


def forward(weights: Arrays, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hidden layer's activations, and a score for each digit."""
    hidden = np.maximum(images @ weights["hidden/weight"] + weights["hidden/bias"], 0)
    return hidden, hidden @ weights["output/weight"] + weights["output/bias"]


def cross_entropy_gradients(weights: Arrays, images: np.ndarray, labels: np.ndarray) -> Arrays:
    hidden, scores = forward(weights, images)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    score_error = (probabilities - np.eye(CLASSES, dtype=np.float32)[labels]) / len(labels)
    hidden_error = (score_error @ weights["output/weight"].T) * (hidden > 0)
    return {
        "hidden/weight": images.T @ hidden_error,
        "hidden/bias": hidden_error.sum(axis=0),
        "output/weight": hidden.T @ score_error,
        "output/bias": score_error.sum(axis=0),
    }


def train(target: str, data: Digits, trainer: int) -> None:
    """One trainer. It has no optimizer, and never waits for the other."""
    random = np.random.default_rng(trainer)
    images, labels = data.images[trainer::TRAINERS], data.labels[trainer::TRAINERS]
    with md.connect(target) as client:
        model = client.parameters("digits")  # Without initial values, this attaches to the group.
        weights = model.pull()
        for _ in range(STEPS_PER_TRAINER):
            batch = random.choice(len(labels), BATCH_SIZE, replace=False)
            weights = model.step(cross_entropy_gradients(weights, images[batch], labels[batch]))


def placement_table(placement: dict[str, list[str]], emulated: set[str]) -> Table:
    table = Table("variable", "device", title="Where the variables live")
    for name, devices in placement.items():
        labelled = [f"{device} (emulated)" if device in emulated else device for device in devices]
        table.add_row(name, "\n".join(labelled))
    return table


def main() -> int:
    console = Console()
    training, held_out = load_data()
    with md.LocalCluster({"ps": 2}, emulate={"tpu": 1}) as cluster, md.connect(cluster.target) as client:
        # A partial device name leaves it to the master to spread the group over both tasks' TPUs.
        model = client.parameters("digits", initial_weights(), rule=RULE, device="/tpu:0")
        emulated = {device.name for device in client.list_devices("tpu") if device.emulated}
        console.print(placement_table(model.devices, emulated))

        # Spawned, because a gRPC channel does not survive a fork.
        with (
            ProcessPoolExecutor(TRAINERS, multiprocessing.get_context("spawn")) as pool,
            Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress,
        ):
            bar = progress.add_task(f"{TRAINERS} trainers", total=TRAINERS * STEPS_PER_TRAINER)
            running = {pool.submit(train, cluster.target, training, trainer) for trainer in range(TRAINERS)}
            while running:
                finished, running = wait(running, timeout=0.1)
                for trainer in finished:
                    trainer.result()  # Raises what the trainer raised.
                model.pull()
                progress.update(bar, completed=model.version)

        _, scores = forward(model.pull(), held_out.images)
        accuracy = np.mean(scores.argmax(axis=1) == held_out.labels)
        console.print(f"Accuracy on {len(held_out.labels)} held-out digits: {accuracy:.1%}")

        released = client.shutdown_tpu_system()
        console.print(f"ShutdownTPUSystem: {released}")
    return 0 if accuracy >= REQUIRED_ACCURACY and released else 1


if __name__ == "__main__":
    sys.exit(main())
