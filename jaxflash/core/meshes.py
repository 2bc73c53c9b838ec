"""What JAX's types say about meshes: varying manual axes, and explicit shardings."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def vary_alike(tree: Tree) -> Tree:
    """Inside `shard_map`, marks every array as varying over each mesh axis that any of them varies over."""

    def varying(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    union = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    if not union:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(sorted(union - varying(x), key=str)), to="varying"), tree)


def mesh_of(types: Any) -> jax.sharding.AbstractMesh:
    """The mesh that these abstract values lie on, which may be empty."""
    meshes = (aval.sharding.mesh for aval in jax.tree.leaves(types))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
