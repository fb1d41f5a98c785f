"""A table seen from above: a suction gripper, coloured objects, a goal, and an instruction that names one object.

    python demos/tabletop.py out/table                   # an episode folder
    python demos/tabletop.py out/table --lerobot         # a LeRobot v3.0 dataset, two cameras, with video
    python demos/tabletop.py out/attempts --attempts     # good, poor and failed episodes, for the reward model
    python demos/tabletop.py out/clouds --clouds         # one object, seen as a point cloud

Everything lies at a random place, and the target is drawn last, so nothing but the instruction tells which it is.
The table spans -1 to 1. The state is (x, y, holding); an action is (x, y, suction): where to go, and whether to grip.
"""

import argparse
import html
import json
import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

Json = dict[str, Any]

COLOURS = {
    "red": (230, 50, 40),
    "green": (40, 200, 70),
    "blue": (50, 90, 240),
    "yellow": (240, 220, 40),
    "purple": (170, 60, 220),
}
PHRASES = ["put the {} block on the goal", "move the {} block to the goal", "bring the {} one to the goal"]
TABLE, GOAL, GRIPPER = (128, 128, 128), (0, 0, 0), (255, 255, 255)
PIXELS, FPS = 48, 10
SPEED = 0.16  # the gripper's longest move in one step
REACH = 0.13  # an object's radius: the gripper must be over it to pick it up
GOAL_RADIUS = 0.18
TIME_LIMIT = 60  # the expert takes about 15 steps


class Tabletop:
    """The simulator, with Gymnasium's reset and step. An episode ends when any object is put down on the goal."""

    def __init__(self, objects: int = 3, cameras: tuple[str, ...] = ("top", "wrist")) -> None:
        self.colours, self.cameras = list(COLOURS)[:objects], cameras

    def reset(self, *, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
        rng = np.random.default_rng(seed)
        places: list[np.ndarray] = []
        while len(places) < len(self.colours) + 2:
            place = rng.uniform(-0.8, 0.8, 2)
            if all(math.dist(place, other) > 0.4 for other in places):
                places.append(place)
        self.gripper, self.goal, self.objects = places[0], places[1], np.array(places[2:])
        self.target, other = np.resize(rng.permutation(len(self.colours)), 2)
        phrase = PHRASES[rng.integers(len(PHRASES))]
        self.task = phrase.format(self.colours[self.target])
        self.held: int | None = None
        self.start, self.path = self.objects.copy(), [self.gripper]
        return self.observe(), {"wrong_task": phrase.format(self.colours[other])}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self.gripper = np.clip(towards(self.gripper, action[:2]), -1, 1)
        self.path.append(self.gripper)
        placed = None
        if self.held is None:
            distances = np.linalg.norm(self.objects - self.gripper, axis=1)
            if action[2] > 0.5 and distances.min() < REACH:
                self.held = int(distances.argmin())
        if self.held is not None:
            self.objects[self.held] = self.gripper
            if action[2] <= 0.5:
                placed = self.held if math.dist(self.gripper, self.goal) < GOAL_RADIUS else None
                self.held = None
        success = bool(placed == self.target)
        return self.observe(), float(success), placed is not None, len(self.path) > TIME_LIMIT, {"success": success}

    def expert(self) -> np.ndarray:
        """Head for the object, then for the goal; the suction rises on the way to the one, and falls to the other."""
        holding = self.held == self.target
        aim = self.goal if holding else self.objects[self.target]
        near = max(0.0, 1 - math.dist(aim, self.gripper) / 0.3)
        return np.array([*towards(self.gripper, aim), 1 - near if holding else near], np.float32)

    def observe(self) -> dict[str, Any]:
        views = {"top": (np.zeros(2), 1.0), "wrist": (self.gripper, 0.5)}
        state = np.array([*self.gripper, self.held is not None], np.float32)
        return {"task": self.task, "state": state, **{name: self.picture(*views[name]) for name in self.cameras}}

    def picture(self, centre: np.ndarray, half_width: float) -> np.ndarray:
        """(PIXELS, PIXELS, 3) uint8. Edges are soft, so that a place shows to a fraction of a pixel."""
        pixel = 2 * half_width / PIXELS
        axis = ((np.arange(PIXELS) + 0.5) * pixel - half_width + centre[:, None]).astype(np.float32)  # x and y
        image = np.array(TABLE, np.float32)[:, None, None]
        for (x, y), radius, colour in self.discs(self.objects) + [(self.gripper, 0.05, GRIPPER)]:
            distance = np.sqrt((axis[0] - float(x)) ** 2 + (axis[1, :, None] - float(y)) ** 2)
            cover = ((radius - distance) / pixel + 0.5).clip(0, 1)
            image = image + cover * (np.array(colour, np.float32)[:, None, None] - image)
        return image.round().astype(np.uint8).transpose(1, 2, 0).copy()

    def discs(self, objects: np.ndarray) -> list[tuple[np.ndarray, float, tuple[int, int, int]]]:
        blocks = [(place, REACH, COLOURS[name]) for place, name in zip(objects, self.colours, strict=True)]
        return [(self.goal, GOAL_RADIUS, GOAL), *blocks]

    def svg(self, caption: str) -> str:
        """210 by 245 pixels: the scene as it began, and the gripper's path so far, from the white dot."""
        shapes = [f'<rect x="-1" y="-1" width="2" height="2" fill="rgb{TABLE}"/>']
        for (x, y), radius, colour in self.discs(self.start) + [(self.path[0], 0.04, GRIPPER)]:
            shapes.append(f'<circle cx="{x:.3f}" cy="{y:.3f}" r="{radius}" fill="rgb{colour}"/>')
        points = " ".join(f"{x:.3f},{y:.3f}" for x, y in self.path)
        shapes.append(f'<polyline points="{points}" fill="none" stroke="white" stroke-width="0.02"/>')
        scene = f'<svg x="5" y="5" width="200" height="200" viewBox="-1 -1 2 2">{"".join(shapes)}</svg>'
        lines = [
            f'<text x="5" y="{220 + 15 * i}">{html.escape(text)}</text>' for i, text in enumerate(caption.split("\n"))
        ]
        paper = '<rect width="210" height="245" fill="white"/>'
        return f'<g font-size="11" font-family="sans-serif">{paper}{scene}{"".join(lines)}</g>'


class CloudTabletop(Tabletop):
    """One object and no instruction, seen as coloured points: a flat goal, the object's top, the gripper above them."""

    def __init__(self) -> None:
        super().__init__(objects=1, cameras=())

    def observe(self) -> dict[str, Any]:
        rng = np.random.default_rng(np.abs(self.gripper * 1e3).astype(int))  # a sensor never hits the same points twice
        discs, parts = [*self.discs(self.objects), (self.gripper, 0.05, GRIPPER)], []
        for (place, radius, colour), height in zip(discs, (0.0, 0.15 if self.held is None else 0.2, 0.3), strict=True):
            x, y = (radius * np.sqrt(rng.random(64)) * np.exp(2j * np.pi * rng.random(64)))[:, None].view(float).T
            xyz = np.stack([x + place[0], y + place[1], rng.normal(height, 0.003, 64)], axis=1)
            parts.append(np.hstack([xyz, np.tile(colour, (64, 1)) / 255]))
        return super().observe() | {"point_cloud": np.vstack(parts, dtype=np.float32)}


def towards(start: np.ndarray, aim: np.ndarray, speed: float = SPEED) -> np.ndarray:
    return start + (aim - start) * speed / max(math.dist(aim, start), speed)


def demonstrations(env: Tabletop, count: int) -> Iterable[tuple[str, Json]]:
    """The instruction and arrays of each episode, on the scenes with seeds 0 to count - 1.

    The executed moves are noisy and the recorded ones are not, so the data also shows how to recover.
    """
    for seed in tqdm(range(count), "demonstrations", leave=False, disable=None):
        rng = np.random.default_rng([seed, 1])
        observation, _ = env.reset(seed=seed)
        steps, done = [], False
        while not done:
            action = env.expert()
            steps.append(observation | {"action": action})
            executed = action + [*rng.normal(0, 0.04, 2), 0]
            if env.held is None and rng.random() < 0.15:  # a stumble: a step in any direction, and no grip
                executed = np.array([*rng.uniform(-1, 1, 2), 0])
            observation, _, terminated, truncated, _ = env.step(executed)
            done = terminated or truncated
        yield env.task, {key: np.stack([step[key] for step in steps]) for key in steps[0] if key != "task"}


def write_folder(folder: Path, episodes: Iterable[tuple[Json, Json]], listed: Callable[[str], Json]) -> None:
    """An episode folder, from each episode's row and arrays. `listed` gives the fields that name its file."""
    (folder / "episodes").mkdir(parents=True)
    with (folder / "episodes.jsonl").open("w") as listing:
        for number, (row, arrays) in enumerate(episodes):
            name = f"episodes/{number:05d}.npz"
            np.savez_compressed(folder / name, **arrays)
            print(json.dumps(row | listed(name) | {"fps": FPS}), file=listing)


def write_episodes(folder: Path, count: int, objects: int = 3) -> None:
    episodes = demonstrations(Tabletop(objects, ("top",)), count)
    write_folder(
        folder, (({"task": task}, arrays) for task, arrays in episodes), lambda name: {"frames": {"top": name}}
    )


def write_clouds(folder: Path, count: int) -> None:
    episodes = demonstrations(CloudTabletop(), count)
    write_folder(folder, (({"task": task}, arrays) for task, arrays in episodes), lambda name: {"arrays": name})


def attempt(env: Tabletop, seed: int) -> tuple[Json, Json]:
    """An episode's row and arrays, with its true progress: the share of the shortest way that lies behind.

    A suboptimal one puts the right object down too early. A failure moves another, or goes to the goal empty-handed.
    All have a random speed and random pauses, and end standing still, so that the clock tells little.
    """
    rng = np.random.default_rng([seed, 2])
    label = rng.choice(["successful", "suboptimal", "failure"], p=[0.6, 0.2, 0.2])
    env.reset(seed=seed)
    chosen = env.target if label != "failure" else (env.target + rng.integers(1, len(env.colours))) % len(env.colours)
    place, short = env.objects[chosen].copy(), env.goal - env.objects[chosen]
    if label == "suboptimal":
        short *= max(rng.uniform(0.3, 0.6), (GOAL_RADIUS + 0.07) / np.linalg.norm(short))
    legs = [(place, 0), (place, 1), (env.goal - short * (label == "suboptimal"), 1)]  # where to, and the suction
    legs = [(env.goal, 0)] if label == "failure" and rng.random() < 0.25 else legs
    speed, frames, to_go = rng.uniform(0.6, 1) * SPEED, [], []

    def record() -> None:
        repeats = 1 + (rng.random() < 0.08) * rng.integers(1, 4)
        frames.extend([env.picture(np.zeros(2), 1.0)] * repeats)
        target = env.objects[env.target]
        to_go.extend([math.dist(env.gripper, target) + math.dist(target, env.goal)] * repeats)

    record()
    for aim, suction in legs:
        arrived = False
        while not arrived:
            arrived = math.dist(aim, env.gripper) <= speed
            env.step(np.array([*towards(env.gripper, aim, speed), suction]))
            record()
    record()
    row = {"task": PHRASES[0].format(env.colours[env.target]), "quality_label": str(label)}  # one text for each task
    return row, {"frames": np.stack(frames), "progress": (1 - np.array(to_go) / to_go[0]).clip(0, 1).round(6)}


def write_attempts(folder: Path, count: int, objects: int = 3) -> None:
    env = Tabletop(objects, cameras=())
    seeds = tqdm(range(count), "attempts", leave=False, disable=None)
    write_folder(folder, (attempt(env, seed) for seed in seeds), lambda name: {"frames": name})


def write_lerobot(folder: Path, count: int, objects: int = 3) -> None:
    """One table and one video a camera hold all the episodes, as in LeRobot v3.0."""
    import av
    import pyarrow as pa
    import pyarrow.parquet as pq

    def place(name: str) -> Path:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    cameras = {name: f"observation.images.{name}" for name in ("top", "wrist")}
    tasks, episodes = zip(*demonstrations(Tabletop(objects, tuple(cameras)), count), strict=True)
    texts = sorted(set(tasks))
    lengths = np.array([len(episode["action"]) for episode in episodes])
    ends, zeros = lengths.cumsum(), [0] * count
    frame_index = np.concatenate([np.arange(length) for length in lengths])
    counters: dict[str, np.ndarray] = {
        "timestamp": (frame_index / FPS).astype(np.float32),
        "frame_index": frame_index,
        "episode_index": np.repeat(np.arange(count), lengths),
        "index": np.arange(ends[-1]),
        "task_index": np.repeat([texts.index(task) for task in tasks], lengths),
    }
    features: dict[str, Any] = {k: {"dtype": str(v.dtype), "shape": [1], "names": None} for k, v in counters.items()}
    columns = {}
    for key, name, last in (("observation.state", "state", "holding"), ("action", "action", "suction")):
        columns[key] = [row for episode in episodes for row in episode[name]]
        features[key] = {"dtype": "float32", "shape": [3], "names": ["x", "y", last]}
    pq.write_table(pa.table(columns | counters), place("data/chunk-000/file-000.parquet"))

    table = {"episode_index": range(count), "tasks": [[task] for task in tasks], "length": lengths}
    table |= {"data/chunk_index": zeros, "data/file_index": zeros}
    table |= {"dataset_from_index": ends - lengths, "dataset_to_index": ends}
    for name, key in cameras.items():
        features[key] = {"dtype": "video", "shape": [PIXELS, PIXELS, 3], "names": ["height", "width", "channel"]}
        table |= {f"videos/{key}/chunk_index": zeros, f"videos/{key}/file_index": zeros}
        table |= {f"videos/{key}/from_timestamp": (ends - lengths) / FPS, f"videos/{key}/to_timestamp": ends / FPS}
        with av.open(place(f"videos/{key}/chunk-000/file-000.mp4"), "w") as video:
            # Full colour resolution: at 48 pixels, 4:2:0 would make the videos unlike what the simulator shows.
            stream = video.add_stream("libx264", FPS, {"crf": "10", "g": "2"})
            stream.width, stream.height, stream.pix_fmt = PIXELS, PIXELS, "yuv444p"
            for image in (image for episode in episodes for image in episode[name]):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
            video.mux(stream.encode())
    pq.write_table(pa.table(table), place("meta/episodes/chunk-000/file-000.parquet"))
    pq.write_table(pa.table({"task_index": range(len(texts)), "task": texts}), place("meta/tasks.parquet"))
    info = {
        "codebase_version": "v3.0",
        "robot_type": "tabletop",
        "fps": FPS,
        "total_episodes": count,
        "total_frames": int(ends[-1]),
        "total_tasks": len(texts),
        "chunks_size": 1000,
        "splits": {"train": f"0:{count}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": features,
    }
    place("meta/info.json").write_text(json.dumps(info, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder to write")
    parser.add_argument("--episodes", type=int, default=4000)
    parser.add_argument("--objects", type=int, default=3, choices=range(3, len(COLOURS) + 1))
    parser.set_defaults(write=write_episodes)
    form = partial(parser.add_mutually_exclusive_group().add_argument, dest="write", action="store_const")
    form("--lerobot", const=write_lerobot, help="write LeRobot v3.0; needs the data extra")
    form("--attempts", const=write_attempts, help="write episodes of mixed quality")
    form(
        "--clouds", const=lambda folder, count, _: write_clouds(folder, count), help="write point clouds of one object"
    )
    args = parser.parse_args()
    if args.folder.exists() or args.episodes < 1:
        parser.error("name a folder that does not exist yet, and at least one episode")
    try:
        args.write(args.folder, args.episodes, args.objects)
    except ImportError as error:
        parser.error(f'{error}. In the nanorecipes folder, run: pip install -e ".[data]"')
