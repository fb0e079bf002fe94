"""momentumd for JAX: pytrees in and out. Call it between jitted functions, not inside them."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import momentumd as md
from momentumd._adapting import change_as_gradient, step_or_rejoin
from momentumd_protos.dtypes import Array

__all__ = ["Parameters", "gather", "push"]

PyTree: TypeAlias = Any


class Parameters:
    """A parameter group with the structure of the pytree `initial`.

    A leaf's name is its path, such as `layers/0/kernel`, and is what `rules` patterns match. Options go to
    `client.parameters`. Another trainer may have created the group, so start from `pull()`, not from `initial`.
    Leaves come back with the dtype and the sharding that they have in `initial`.
    """

    def __init__(self, client: md.Client, name: str, initial: PyTree, **options: Any) -> None:
        leaves = {path: jnp.asarray(leaf) for path, leaf in _by_path(initial).items()}
        self._structure = jax.tree.structure(initial)
        self._dtypes = {path: leaf.dtype for path, leaf in leaves.items()}
        self._shardings = [leaf.sharding if leaf.committed else None for leaf in leaves.values()]
        self._received: md.Values | None = None
        self.group = client.parameters(name, {path: _as_float(leaf) for path, leaf in leaves.items()}, **options)

    def pull(self, **options: Any) -> PyTree:
        """The current values. Options go to `group.pull`."""
        return self._as_tree(self.group.pull(**options))

    def step(self, grads: PyTree = None, *, local: PyTree = None, **options: Any) -> PyTree:
        """Applies an update, and returns the new values. Options, such as `lr` and `weight`, go to `group.step`.

        `local` holds values that this trainer has moved by itself; their gradient is `last received − local`.
        Both trees may be partial, and a leaf that is in neither is not updated.
        """
        return self._as_tree(step_or_rejoin(self.group, self._gradients(grads, local), **options))

    def push(self, grads: PyTree = None, *, local: PyTree = None, **options: Any) -> None:
        """The first half of `step`. Options, such as `trainer_id` and `wait`, go to `group.push`."""
        self.group.push(self._gradients(grads, local), **options)

    def _gradients(self, grads: PyTree, local: PyTree) -> dict[str, Array]:
        # One call, so that the copies from an accelerator overlap.
        sent, moved = jax.device_get((_by_path(grads), _by_path(local)))
        # The gradient of an integer has the empty dtype float0.
        gradients = {path: leaf for path, leaf in sent.items() if getattr(leaf, "dtype", None) != jax.dtypes.float0}
        for path, leaf in moved.items():
            if self._received is None:
                raise md.FailedPrecondition("`local` must start from the cluster's values; pull() first", "PULL_NEEDED")
            if path not in self._received:
                raise md.InvalidArgument(f"{self.group.name!r} has no leaf at {path!r}", "UNKNOWN_TENSOR")
            if path in gradients:
                raise md.InvalidArgument(f"{path!r} is in both `grads` and `local`", "BAD_GRADIENTS")
            received = self._received[path]
            value = np.asarray(leaf, received.dtype)
            if value.shape != received.shape:
                raise md.InvalidArgument(
                    f"{path!r} has shape {value.shape} in `local`; expected {received.shape}", "SHAPE_MISMATCH"
                )
            gradients[path] = change_as_gradient(received, value)
        return gradients

    def _as_tree(self, values: md.Values) -> PyTree:
        self._received = values
        leaves = [
            values[path] if values[path].dtype == dtype else np.rint(values[path]).astype(dtype)
            for path, dtype in self._dtypes.items()
        ]
        return jax.tree.unflatten(self._structure, jax.device_put(leaves, self._shardings))


def gather(client: md.Client, tables: PyTree, ids: PyTree) -> PyTree:
    """The rows for a pytree of tables and a like one of ids, in one exchange."""
    structure: Any
    leaves, structure = jax.tree.flatten(tables)
    rows = client.gather(list(zip(leaves, jax.device_get(structure.flatten_up_to(ids)), strict=True)))
    return jax.tree.unflatten(structure, jax.device_put(rows))


def push(client: md.Client, tables: PyTree, ids: PyTree, grads: PyTree, *, lr: float | None = None) -> None:
    """Applies the gradients of what `gather` gave, in one exchange."""
    structure: Any
    leaves, structure = jax.tree.flatten(tables)
    each_ids, each_grads = jax.device_get((structure.flatten_up_to(ids), structure.flatten_up_to(grads)))
    client.push(list(zip(leaves, each_ids, each_grads, strict=True)), lr=lr)


def _by_path(tree: PyTree) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for keys, leaf in jax.tree.flatten_with_path(tree)[0]:
        path = jax.tree_util.keystr(keys, simple=True, separator="/") or "value"
        if path in leaves:
            raise md.InvalidArgument(f"two leaves have the path {path!r}; rename one", "BAD_NAME")
        if isinstance(leaf, jax.core.Tracer):
            raise md.InvalidArgument(f"{path!r} is being traced; call momentumd outside jit and grad", "BAD_GRADIENTS")
        leaves[path] = leaf
    return leaves


def _as_float(leaf: jax.Array) -> Array:
    """Rules need floats, so counters are stored as float32."""
    return np.asarray(leaf, None if jnp.issubdtype(leaf.dtype, jnp.inexact) else np.float32)
