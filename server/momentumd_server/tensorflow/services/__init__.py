"""TensorFlow's three services. A handler takes a request's bytes, and gives the reply's."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

Handler: TypeAlias = Callable[[bytes], Awaitable[bytes]]
