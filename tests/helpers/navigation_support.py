"""Small meshes with known answers, and an agent that follows the shortest path."""

import numpy as np
import trimesh
from PIL import Image

RED = (220, 30, 30)
GREEN = (30, 220, 30)
BLUE = (30, 30, 220)
YELLOW = (220, 220, 30)


def make_box(low, high):
    return trimesh.creation.box(bounds=[low, high])


def make_quad(corners, image):
    """Return a textured rectangle. `corners` are anticlockwise from the bottom left, as seen from the front."""
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=Image.fromarray(np.array(image, np.uint8)))
    visual = trimesh.visual.TextureVisuals([[0, 0], [1, 0], [1, 1], [0, 1]], material)
    return trimesh.Trimesh(corners, [[0, 1, 2], [0, 2, 3]], visual=visual, process=False)


def make_wall(left, right, image=((RED,),), height=2.5):
    """Return a vertical rectangle without thickness between the points `left` and `right`."""
    return make_quad([(*left, 0), (*right, 0), (*right, height), (*left, height)], image)


def make_room_meshes(width=6, length=6):
    """Return a floor and four walls. The wall at x = `width` is red and green above blue and yellow."""
    corners = [(0, 0), (0, length), (width, length), (width, 0)]
    images = [[[BLUE]], [[GREEN]], np.array([[RED, GREEN], [BLUE, YELLOW]]).repeat(16, 0).repeat(16, 1), [[YELLOW]]]
    walls = [make_wall(corners[side], corners[(side + 1) % 4], images[side]) for side in range(4)]
    return [make_quad([(*corner, 0) for corner in corners[::-1]], [[(120, 120, 120)]]), *walls]


def save_scene(path, meshes):
    path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.Scene(meshes).export(path)
    return path


def get_lit_channels(pixel):
    """Return which RGB channels exceed a threshold, to compare colours independently of lighting."""
    return tuple(np.greater(pixel, 80).tolist())


def collect_attribute_after_resets(envs, name, reset_count):
    """Reset `envs` repeatedly, and return `envs.get_attr(name)` after each reset."""
    values = []
    for _ in range(reset_count):
        envs.reset()
        values.append(envs.get_attr(name))
    return values


def run_expert_episodes(envs, count):
    """Return the metrics of each env's first episodes, `count` in total, and the scenes that each env visited."""
    _, info = envs.reset()
    shortest_distances = info["distance_to_goal"]
    episodes = [[] for _ in range(envs.num_envs)]
    visited_scenes = {}
    episodes_per_env = count // envs.num_envs
    while min(map(len, episodes)) < episodes_per_env:
        *_, info = envs.step(np.array(envs.call("shortest_path_action")))
        for env_id in np.flatnonzero(info.get("_episode", [])):
            final_metrics = {key: info["final_info"][key][env_id] for key in ("success", "spl", "distance_to_goal")}
            episodes[env_id].append(
                final_metrics
                | {key: info["episode"][key][env_id] for key in "rl"}
                | {"shortest": shortest_distances[env_id]}
            )
            shortest_distances[env_id] = info["distance_to_goal"][env_id]
            visited_scenes.setdefault(env_id, set()).add(envs.get_attr("scene")[env_id])
    selected_episodes = [episode for env_episodes in episodes for episode in env_episodes[:episodes_per_env]]
    return {
        key: np.array([episode[key] for episode in selected_episodes]) for key in selected_episodes[0]
    }, visited_scenes


def assert_expert_level(metrics):
    print(
        f"{metrics['success'].sum():.0f} of {len(metrics['success'])} succeeded, mean SPL {metrics['spl'].mean():.3f}"
    )
    assert metrics["success"].mean() >= 0.95
    assert metrics["spl"].mean() > 0.9
    progress = metrics["shortest"] - metrics["distance_to_goal"]
    np.testing.assert_allclose(metrics["r"], progress - 0.01 * metrics["l"] + 10 * metrics["success"], atol=1e-4)
