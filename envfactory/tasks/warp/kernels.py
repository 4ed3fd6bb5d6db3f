"""The Warp kernels for the fields of `MjData` that MuJoCo Warp does not compute."""

from envfactory.tasks.warp.runtime import import_warp

import_warp()

import warp as wp  # noqa: E402

wp.set_module_options({"enable_backward": False})


@wp.func
def _to_warp_order(quaternion: wp.quat) -> wp.quat:
    """Move the real part, which MuJoCo stores first, to the end."""
    return wp.quat(quaternion[1], quaternion[2], quaternion[3], quaternion[0])


@wp.kernel
def convert_to_matrices(quaternions: wp.array2d[wp.quat], matrices: wp.array2d[wp.mat33]) -> None:
    world, index = wp.tid()
    matrices[world, index] = wp.quat_to_matrix(_to_warp_order(quaternions[world, index]))


@wp.kernel
def count_contacts(total_count: wp.array[int], contact_worlds: wp.array[int], counts: wp.array[int]) -> None:
    """All worlds share one list of contacts."""
    contact = wp.tid()
    if contact < total_count[0]:
        wp.atomic_add(counts, contact_worlds[contact], 1)


@wp.kernel
def place_geoms(
    body_ids: wp.array[int],
    local_positions: wp.array2d[wp.vec3],
    local_quaternions: wp.array2d[wp.quat],
    body_positions: wp.array2d[wp.vec3],
    body_quaternions: wp.array2d[wp.quat],
    positions: wp.array2d[wp.vec3],
    quaternions: wp.array2d[wp.quat],
) -> None:
    """MuJoCo Warp computes the pose of a static geom only once, and so ignores later changes of the model."""
    world, geom = wp.tid()
    body_rotation = _to_warp_order(body_quaternions[world, body_ids[geom]])
    offset = wp.quat_rotate(body_rotation, local_positions[world % local_positions.shape[0], geom])
    positions[world, geom] = body_positions[world, body_ids[geom]] + offset
    rotation = body_rotation * _to_warp_order(local_quaternions[world % local_quaternions.shape[0], geom])
    quaternions[world, geom] = wp.quat(rotation[3], rotation[0], rotation[1], rotation[2])
