"""A small Habitat dataset: generated floor plans as scenes, and episodes sampled from Habitat's navmesh."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

from envfactory.simulators.navigation.indoor.floor_plans import generate_floor_plan
from envfactory.utils import system

SCENES = ["alder", "birch", "cedar", "held_out"]


def make_dataset(directory, episodes_per_scene=30):
    """Write three training scenes and one for validation, and return `env_specific_kwargs` for Habitat_PointNav."""
    directory = Path(directory).absolute()
    (directory / "scenes").mkdir(parents=True, exist_ok=True)
    episodes = []
    for seed, name in enumerate(SCENES):
        rng = np.random.default_rng(seed)
        path = directory / "scenes" / f"{name}.glb"
        write_scene(path, generate_floor_plan(rng))
        episodes += _sample_episodes(path, episodes_per_scene, rng)
    write_episodes(directory / "episodes.json.gz", episodes)
    return {
        "scenes_dir": str(directory / "scenes"),
        "episodes_file": str(directory / "episodes.json.gz"),
        "val_scenes": SCENES[-1:],
    }


def write_scene(path, meshes):
    """Export a scene. Habitat requires a material on every mesh, so face colours become a one-row texture."""
    for mesh in meshes:
        if mesh.visual.kind != "texture":
            mesh.unmerge_vertices()
            palette, index = np.unique(mesh.visual.face_colors[:, :3], axis=0, return_inverse=True)
            uv = np.stack([(index.ravel() + 0.5) / len(palette), np.full(index.size, 0.5)], 1).repeat(3, 0)
            material = trimesh.visual.material.PBRMaterial(baseColorTexture=Image.fromarray(palette[None]))
            mesh.visual = trimesh.visual.TextureVisuals(uv, material)
    trimesh.Scene(meshes).export(path)


def write_episodes(path, episodes, **fields):
    Path(path).write_bytes(gzip.compress(json.dumps({"episodes": episodes, **fields}).encode()))


def read_episodes(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))["episodes"]


def skip_image_based_lighting(working_directory):
    """Write a config that Habitat reads from the working directory. It cuts a software scene load from 7 s to 0.1 s."""
    path = Path(working_directory, "data", "default.pbr_config.json")
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"enable_ibl": False, "ibl_envmap_filename": "none.hdr"}))


def _sample_episodes(path, count, rng):
    with system.set_environ_defaults(MAGNUM_LOG="quiet", HABITAT_SIM_LOG="quiet"):
        import habitat_sim

        config = habitat_sim.SimulatorConfiguration()
        config.scene_id = str(path)
        config.create_renderer = False
        sim = habitat_sim.Simulator(
            habitat_sim.Configuration(config, [habitat_sim.AgentConfiguration(sensor_specifications=[])])
        )
    with sim:
        settings = habitat_sim.NavMeshSettings()
        settings.set_defaults()
        sim.recompute_navmesh(sim.pathfinder, settings)
        sim.pathfinder.seed(1)
        episodes = []
        while len(episodes) < count:
            start, goal = (list(map(float, sim.pathfinder.get_random_navigable_point())) for _ in range(2))
            shortest_path = habitat_sim.ShortestPath()
            half_yaw = rng.uniform(0, math.pi)
            shortest_path.requested_start = start
            shortest_path.requested_end = goal
            is_on_floor = max(start[1], goal[1]) < 0.25  # The navmesh also covers the roof and the beds.
            if is_on_floor and sim.pathfinder.find_path(shortest_path) and shortest_path.geodesic_distance > 1:
                episodes.append(
                    {
                        "episode_id": f"{path.stem}-{len(episodes)}",
                        "scene_id": path.name,
                        "start_position": start,
                        "start_rotation": [0, math.sin(half_yaw), 0, math.cos(half_yaw)],
                        "goals": [{"position": goal, "radius": 0.2}],
                        "info": {"geodesic_distance": shortest_path.geodesic_distance},
                    }
                )
    return episodes
