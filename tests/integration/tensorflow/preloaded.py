"""What every stock process needs, imported once. Nothing here may start TensorFlow's runtime, which cannot fork."""

import importlib
import os

from tests.integration.tensorflow.clusters import ENVIRONMENT

os.environ.update(ENVIRONMENT)
for name in ("tensorflow", "tensorflow.compat.v1", "tf_keras"):
    importlib.import_module(name)
