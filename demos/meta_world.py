"""Meta-World (Yu et al. 2019) with point clouds, on any CPU: rays are cast in MuJoCo, so there is no OpenGL.

    python demos/meta_world.py out/drawer.zarr --task drawer-open --demos 10       # a zarr store in DP3's layout

The state is the robot's alone: the hand's place and the gripper's opening. Objects and the goal are only in the cloud.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING or __package__ != "nanorecipes.demos":
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
else:  # installed by pip
    from .. import common

CAMERA, LOOK_AT, VIEW, RAYS = np.array([0.6, 0.295, 0.8]), np.array([0, 0.72, 0.1]), np.radians(50), 64
WORKSPACE = np.array([[-0.5, 0.35, 0.008], [0.5, 1.0, 0.5]])  # above the table
POINTS = 1024  # in a stored cloud, as in DP3; a smaller cloud repeats some
GOAL_BALL = 0.015 * np.vstack([np.eye(3), -np.eye(3)])  # rays pass through MuJoCo's own marker
TIME_LIMIT = 200


def ray_directions() -> np.ndarray:
    forward = (LOOK_AT - CAMERA) / np.linalg.norm(LOOK_AT - CAMERA)
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right)
    across = np.linspace(-1, 1, RAYS)[:, None] * np.tan(VIEW / 2)
    rays = (forward + across * right + across[:, None] * np.cross(right, forward)).reshape(-1, 3)
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


class MetaWorld:
    """One task, with Gymnasium's reset and step. Each seed is another layout."""

    def __init__(self, task: str, wide: bool = False) -> None:
        os.environ.setdefault("MUJOCO_GL", "disable")
        self.mujoco, kinds = common.need("mujoco", "sim"), common.need("metaworld.env_dict", "sim").ALL_V3_ENVIRONMENTS
        names = ", ".join(name.removesuffix("-v3") for name in kinds)
        common.check(f"{task}-v3" in kinds, f"Meta-World has no task {task!r}; choose from {names}")
        self.env = env = kinds[f"{task}-v3"]()
        self.script = common.need("metaworld.policies", "sim").ENV_POLICY_MAP[f"{task}-v3"]()
        # Left alone, it ignores reset's seed, repeats one layout, and hides the goal from its own expert.
        env._set_task_called, env.seeded_rand_vec = True, True
        env._freeze_rand_vec, env._partially_observable = False, False
        env.__dict__.pop("sawyer_observation_space", None)
        if wide:
            box = env._random_reset_space
            box.low[::3], box.high[::3] = box.low[::3].clip(max=-0.25), box.high[::3].clip(min=0.25)  # each x
        self.rays = ray_directions()

    def reset(self, *, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
        self.env.seed(seed)
        self.everything, self.steps = self.env.reset()[0], 0
        self.mujoco.mj_forward(self.env.model, self.env.data)  # or the first cloud shows the layout before
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self.everything, reward, _, _, info = self.env.step(np.clip(action, -1, 1))
        self.steps += 1
        return self.observe(), reward, False, self.steps >= TIME_LIMIT, {"success": bool(info["success"])}

    def observe(self) -> dict[str, Any]:
        return {"state": self.everything[:4].astype(np.float32), "point_cloud": self.cloud}  # cast only if it is used

    def expert(self) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # that its actions are too large, which we clip
            return self.script.get_action(self.everything.copy()).clip(-1, 1).astype(np.float32)

    def cloud(self) -> np.ndarray:
        """(POINTS, 6): places in metres, and colours from 0 to 1. The goal is a small magenta ball."""
        model, count = self.env.model, len(self.rays)
        hit, distance, visible = np.empty(count, np.int32), np.empty(count), np.array([1, 1, 1, 0, 0, 0], np.uint8)
        self.mujoco.mj_multiRay(
            model, self.env.data, CAMERA, self.rays.ravel(), visible, 1, -1, hit, distance, count, 3
        )
        places = CAMERA + distance[:, None] * self.rays
        colours = np.where(model.geom_matid[:, None] < 0, model.geom_rgba, model.mat_rgba[model.geom_matid])[hit, :3]
        kept = (hit >= 0) & ((WORKSPACE[0] < places) & (places < WORKSPACE[1])).all(axis=1)
        scene = np.hstack([places, colours])[kept]
        goal = np.hstack([self.env._target_pos + GOAL_BALL, [[1, 0, 1]] * len(GOAL_BALL)])
        return np.vstack([goal, scene[np.linspace(0, len(scene) - 1, POINTS - len(goal), dtype=int)]], dtype=np.float32)


def write_demonstrations(folder: Path, task: str, count: int, wide: bool) -> None:
    """The scripted expert's first `count` successes, from seed 0 on, each cut five steps after it succeeds."""
    env, episodes = MetaWorld(task, wide), []
    for seed in common.progress(range(3 * count + 10), "demonstrations", count):
        observation, steps, after, over = env.reset(seed=seed)[0], [], 0, False
        while after <= 5 and not over:
            steps.append({"point_cloud": env.cloud(), "state": observation["state"], "action": env.expert()})
            observation, _, _, over, info = env.step(steps[-1]["action"])
            after += bool(after or info["success"])
        episodes += [steps] if after else []
        if len(episodes) == count:
            break
    common.check(len(episodes) == count, f"the scripted expert mostly fails at {task} here; try wide=false")
    if seed >= count:
        common.say(f"{task}: left out {seed + 1 - count} layouts on which the scripted expert failed")
    store = common.need("zarr", "sim").open_group(folder, mode="a", zarr_format=2)
    store.create_array("meta/episode_ends", data=np.cumsum([len(steps) for steps in episodes]))
    for key in episodes[0][0]:
        rows = np.stack([step[key] for steps in episodes for step in steps])
        store.create_array(f"data/{key}", data=rows, chunks=(100, *rows.shape[1:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new store to write")
    parser.add_argument("--task", default="button-press")
    parser.add_argument("--demos", type=int, default=10)
    parser.add_argument("--wide", action="store_true", help="spread the object over 50 cm")
    args = parser.parse_args()
    if args.folder.exists() or args.demos < 1:
        parser.error("name a folder that does not exist yet, and at least one demonstration")
    try:
        write_demonstrations(args.folder, args.task, args.demos, args.wide)
    except common.UserError as error:
        parser.error(str(error))
