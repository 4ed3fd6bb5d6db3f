"""The spaces inside composite spaces. Each has a separate random generator."""

from collections.abc import Iterator
from typing import Any

from gymnasium import Space, spaces

from envfactory.utils import private


def get_subspaces(space: Space) -> dict[Any, Space]:
    """Return the direct children of `space`, by key, index or role."""
    match space:
        case spaces.Dict():
            return dict(space.spaces)
        case spaces.Tuple() | spaces.OneOf():
            return dict(enumerate(space.spaces))
        case spaces.Sequence():
            return {"feature": space.feature_space}
        case spaces.Graph() if space.edge_space is None:
            return {"node": space.node_space}
        case spaces.Graph():
            return {"node": space.node_space, "edge": space.edge_space}  # type: ignore[dict-item]
    return {}


def iterate_descendants(space: Space, path: str) -> Iterator[tuple[str, Space]]:
    """Yield each space inside `space`, at any depth, with a path that extends `path`."""
    for key, subspace in get_subspaces(space).items():
        subspace_path = f"{path}[{key!r}]"
        yield subspace_path, subspace
        yield from iterate_descendants(subspace, subspace_path)


def create_missing_rng(space: Space) -> None:
    """Give an unseeded space its generator now. Reading `np_random` would also reseed the spaces inside it."""
    if not private.has_rng(space):
        Space.seed(space)
