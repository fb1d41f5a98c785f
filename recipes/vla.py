"""A vision-language-action model, after VITRA (Li et al. 2025, arXiv:2510.21571).

A vision-language backbone reads the cameras and the instruction and sums them up in one "cognition" token, z. A small
diffusion transformer (DiT) turns noise into the robot's next T actions, given z and the robot's state.

    images -> tower -> | image tokens | instruction | field of view | cognition | -> decoder -> z
                                              | z | state | T noisy actions | -> causal DiT -> T actions

Objective: noise a recorded chunk a to x = sqrt(alpha_bar_t) a + sqrt(1 - alpha_bar_t) noise, for a random t, and
minimise the squared error of the DiT's guess of a (or of the noise) on the entries that the robot really has.

    torchrun recipes/vla.py                                   # the tabletop demo, minutes on a CPU
    torchrun recipes/vla.py data=path/to/lerobot_dataset      # your robot
    torchrun --nproc_per_node=gpu recipes/vla.py configs/vla_smolvlm.py data=path/to/lerobot_dataset
    python recipes/vla.py mode=predict init_from=out/vla input=observation.npz

Departures from the paper: robot data in place of human hands; several cameras; statistics for each robot and each step
of the chunk; and, by default, a tiny backbone that predicts the clean actions. configs/vla_paligemma.py has the
paper's settings.

Shapes: B batch, C cameras, P pixels a side, L tokens, D backbone width, T chunk length, A action size, S state size,
R noisy copies of each chunk, W head width, N frames.
"""

import importlib
import io
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or __package__ != "nanorecipes.recipes":
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # finds common.py, unless a copy lies beside this file
    import common
    from common import Batch, Config, Json, check
else:  # installed by pip
    from .. import common
    from ..common import Batch, Config, Json, check

config = {
    # Data
    "data": "demo",  # demo, an episode folder, a LeRobot dataset, or {path: repeats per epoch}
    "val_data": "",  # a path or {name: path}; by default a tenth of the episodes, 50 at most, is held out
    "max_samples": 0,  # use only the first N frames of each training set; 0: all
    "val_max_samples": 0,  # the same for each validation set
    "demo_episodes": 4000,  # the size of data=demo
    "cameras": [],  # which cameras, in order; by default all
    "state_keys": [],  # columns or arrays to join into the state; by default observation.state or state
    "action_keys": [],  # the same for the action; by default action, or else every action.*
    "relative": "auto",  # actions relative to the state, or none; auto: state, if the two are alike
    "relative_dims": [],  # names or numbers of the dimensions that are relative; by default all
    "min_std": 0.01,  # a floor for each standard deviation, in the robot's units, for dimensions that barely move
    "crop": 0.0,  # cut up to this share off each image's side, at random
    "jitter": 0.0,  # change brightness, contrast and saturation by up to this share
    "state_noise": 0.0,  # noise on the normalised state, against learning a few episodes by heart
    "state_dropout": 0.0,  # chance of hiding the state
    "instruction_dropout": 0.0,  # chance of a blank instruction
    # Model
    "backbone": "tiny",  # tiny (from scratch), or a SmolVLM or PaliGemma 2 by hub name or folder
    "image_size": 48,  # P: frames are resized to this square
    "patch_size": 16,  # of the tiny backbone
    "width": 64,  # D, of the tiny backbone
    "layers": 2,  # of the tiny backbone's decoder; its tower has one
    "fov": [],  # [horizontal, vertical] degrees, for episodes that give none; setting it adds the field-of-view token
    "head_width": 64,  # W
    "head_layers": 2,  # DiT blocks
    "head_heads": 2,  # attention heads in each
    "chunk": 8,  # T
    "action_dim": 0,  # A: pad actions to at least this, to leave room for fine-tuning on a wider robot
    "state_dim": 0,  # S: the same for the state
    "target": "action",  # what the head predicts: action or noise
    "lora_rank": 0,  # above 0: freeze the decoder and train adapters of this rank on its linear layers
    "lora_alpha": 16.0,  # an adapter's output is scaled by lora_alpha / lora_rank
    # Training
    "steps": 4000,  # optimizer steps
    "epochs": 0.0,  # or passes over the data; the one set later wins
    "batch_size": 32,  # samples in one optimizer step, over all processes
    "lr": 2e-3,  # peak rate of the backbone
    "head_lr": 0.0,  # peak rate of the head and the two new tokens; 0: the same as lr
    "min_lr_ratio": 0.02,  # where the schedule ends, as a share of the peak
    "warmup_steps": 0.03,  # steps, or below 1 a share of the run
    "schedule": "linear",  # cosine, linear or constant
    "weight_decay": 0.01,  # on matrices, and on the cognition token
    "betas": [0.9, 0.95],  # AdamW's
    "grad_clip": 1.0,  # the largest gradient norm; 0: no clipping
    "seed": 0,  # for the weights, the sample order and all noise
    "freeze_steps": 0,  # hold the backbone still for this many steps, while the new head settles
    "freeze_vision": False,  # never train the vision tower
    "diffusion_repeats": 2,  # R: the backbone runs once for R draws of noise
    "noise_bias": 4.0,  # t ~ Beta(noise_bias, 1): 1 is uniform; more favours the noisy steps, where z matters most
    "cognition_dropout": 0.05,  # chance of replacing z with a learned null vector, which guidance needs
    # Evaluation and use
    "eval_every": 5000,  # steps between evaluations, which also run first and last; 0: none
    "best_metric": {"val/action_mse": "min"},  # what keep_best goes by
    "guidance": 1.0,  # 1: plain sampling; above 1: push away from the guess made without z
    "ddim_steps": 5,  # denoising steps for one chunk
    "execute": 2,  # actions of a chunk that are carried out before the next is sampled
    "env": "",  # module:factory of a simulator for closed-loop scores; data=demo brings its own
    "eval_scenes": 200,  # closed-loop episodes, each run with the right and with a wrong instruction
    "robot": 0,  # which robot of a mixture env, or a lone observation, belongs to
    **common.RUN_KEYS,  # out_dir, init_from, strategy, logging, checkpoints: see --help
}
KEYS = common.Keys(
    method="vla",
    base="backbone image_size patch_size width layers head_width head_layers head_heads chunk".split(),
    model="relative relative_dims min_std fov action_dim state_dim target lora_rank lora_alpha".split(),
    carried="cameras state_keys action_keys demo_episodes guidance ddim_steps execute".split(),
    free="guidance ddim_steps execute env eval_scenes robot".split(),
    rules={
        "relative": common.one_of("auto", "state", "none"),
        "target": common.one_of("action", "noise"),
        "fov": (lambda v: not v or (len(v) == 2 and all(0 < angle < 180 for angle in v)), "two angles in degrees"),
        **dict.fromkeys(["ddim_steps", "noise_bias"], (lambda v: 1 <= v <= 100, "from 1 to 100")),
        "crop": (lambda v: v < 0.9, "below 0.9"),
        "width": (lambda v: v > 0 and v % 8 == 0, "a multiple of 8"),
        **dict.fromkeys(["cameras", "state_keys", "action_keys"], (lambda v: all(type(x) is str for x in v), "names")),
        **dict.fromkeys("jitter state_dropout instruction_dropout cognition_dropout".split(), common.FRACTION),
        **dict.fromkeys("demo_episodes min_std image_size patch_size layers head_width".split(), common.POSITIVE),
        **dict.fromkeys("head_layers head_heads chunk diffusion_repeats execute".split(), common.POSITIVE),
    },
)

# -------------------------------------------------------------------------------------------------------- data: on disk


@dataclass
class Episode:
    """What a reader yields. To add a data format, write a generator of these."""

    source: str  # for messages
    group: str  # episodes of one group stay on one side of the held-out split
    tasks: list[str]  # the instruction at each frame
    state: np.ndarray  # (N, S)
    action: np.ndarray  # (N, A)
    frames: dict[str, Iterable[np.ndarray]]  # camera: N images of (height, width, 3) uint8
    fps: float | None = None
    state_names: list[str] | None = None
    action_names: list[str] | None = None
    action_mask: np.ndarray | None = None  # (N, A): 0 where a dimension was not tracked
    fov: list[float] | None = None


def read_jsonl(path: Path) -> Iterator[tuple[str, Json]]:
    """Each row with its place, for messages. Blank lines and a title above the rows are passed over."""
    started = False
    with common.reading(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(map(str.strip, common.lines(file)), 1):
            is_list = not started and re.match(r"\[\s*({|$)", line)
            check(not is_list, f"{path} is one JSON list; it needs one object a line, without [ ] or commas between")
            started = started or "{" in line or line.endswith("}")
            if started and line:
                with common.reading(f"{path} line {number} as one JSON object"):
                    row = {key.strip().lower(): value for key, value in json.loads(line).items()}
                yield f"{path} line {number}", row
    check(started, f"{path} has no rows; it needs one JSON object a line")


def read_video(path: Path, start: float = 0.0) -> Iterator[np.ndarray]:
    """The frames from `start` seconds on."""
    with common.reading(path), common.need("av", "data").open(str(path)) as video:
        stream = video.streams.video[0]
        check(max(stream.width, stream.height) <= 8192, f"{path} has over 8,192 pixels a side; scale it down")
        stream.thread_type = "AUTO"
        if start:
            video.seek(int(start / stream.time_base), stream=stream)  # to the keyframe before
        for frame in video.decode(stream):
            if not start or frame.time >= start - 0.5 / stream.average_rate:
                yield frame.to_ndarray(format="rgb24")


def choose(wanted: list[str], available: Iterable[str], key: str, where: Any) -> list[str]:
    names = list(available)
    found = wanted and set(wanted) <= set(names)
    check(found, f"{where} has {names}, not {wanted or 'the usual names'}; set {key}=[...]")
    return wanted


def columns(arrays: Iterable[Any]) -> np.ndarray:
    """Join arrays over time side by side: (N, total width)."""
    return np.concatenate([np.asarray(a, np.float32).reshape(len(a), -1) for a in arrays], axis=1)


def read_episode_folder(listing: Path, cfg: Config) -> Iterator[Episode]:
    for where, row in read_jsonl(listing):
        check(isinstance(row.get("task"), str) and row.get("frames"), f'{where} needs a "task" and its "frames"')
        with common.reading(where):
            files = row["frames"] if isinstance(row["frames"], dict) else {"frames": row["frames"]}
            cameras = choose(cfg.cameras or sorted(files), files, "cameras", where)
            name = row.get("arrays") or files[cameras[0]]
            check(name.lower().endswith(".npz"), f'{where} needs "arrays": an .npz with the state and the action')
            arrays = dict(np.load(listing.parent / name))
            frames: dict[str, Iterable[np.ndarray]] = {}
            for camera in cameras:
                path = listing.parent / files[camera]
                if path.suffix.lower() == ".npz":
                    held = arrays if files[camera] == name else np.load(path)
                    frames[camera] = held[camera if camera in held else "frames"]
                else:
                    frames[camera] = read_video(path)
            state = columns(arrays[k] for k in choose(cfg.state_keys or ["state"], arrays, "state_keys", where))
            action = columns(arrays[k] for k in choose(cfg.action_keys or ["action"], arrays, "action_keys", where))
        yield Episode(
            source=f"{where} ({name})",
            group=str(row.get("episode", name)),
            tasks=[row["task"]] * len(action),
            state=state,
            action=action,
            frames=frames,
            fps=row.get("fps"),
            state_names=row.get("state_names"),
            action_names=row.get("action_names"),
            action_mask=arrays.get("action_mask"),
            fov=row.get("fov"),
        )


def read_parquet(path: Path, wanted: list[str] | None = None) -> Any:
    with common.reading(path):
        return common.need("pyarrow.parquet", "data").read_table(path, columns=wanted)


def lerobot_lists(root: Path, info: Json) -> tuple[list[Json], list[Json]]:
    """The rows that list the episodes and the tasks. Each episode gets the numbers of its data file, as in v3.0."""
    if not (root / "meta/episodes").is_dir():  # v2: a file for each episode
        rows, tasks = ([row for _, row in read_jsonl(root / f"meta/{name}.jsonl")] for name in ("episodes", "tasks"))
        places = {r["episode_index"]: (r["episode_index"] // info.get("chunks_size", 1000), 0) for r in rows}
    else:
        rows = [r for path in sorted(root.glob("meta/episodes/*/*.parquet")) for r in read_parquet(path).to_pylist()]
        tasks, places = read_parquet(root / "meta/tasks.parquet").to_pylist(), {}
        for path in root.glob("data/*/*.parquet"):  # some lists leave the numbers out, so look
            chunk, file = (int(re.sub(r"\D", "", name)) for name in (path.parent.name, path.stem))
            places |= dict.fromkeys(read_parquet(path, ["episode_index"])[0].unique().to_pylist(), (chunk, file))
    for row in rows:
        check(row["episode_index"] in places, f"{root}: episode {row['episode_index']} has no rows; download all data")
        row["chunk_index"], row["file_index"] = places[row["episode_index"]]
    return rows, tasks


def read_lerobot(root: Path, cfg: Config) -> Iterator[Episode]:
    """LeRobot v2.0, v2.1 and v3.0. Totals, splits, timestamps and statistics are often stale, so none is used."""
    info = common.read_json(root / "meta/info.json")
    check({"features", "fps", "data_path"} <= set(info), f"{root}/meta/info.json needs features, fps and data_path")
    features, (rows, tasks) = info["features"], lerobot_lists(root, info)
    texts = {task["task_index"]: task.get("task", task.get("__index_level_0__")) for task in tasks}

    def inside(name: str) -> Path:
        check(not (Path(name).anchor or ".." in Path(name).parts), f"{root} names {name}, outside itself; mend that")
        return root / name

    def find(row: Json, key: str = "") -> Path:
        """An episode's data file, or a camera's video. Datasets differ in what their templates call the fields."""
        template = info["video_path" if key else "data_path"]
        values = {part: row.get(f"videos/{key}/{part}_index", row[f"{part}_index"]) for part in ("chunk", "file")}
        values["episode"] = row["episode_index"]
        fields = re.findall(r"{(\w+)", template)
        return inside(template.format(**{f: next((v for k, v in values.items() if k in f), key) for f in fields}))

    def family(key: str) -> list[str]:
        return [key] if key in features else [k for k in features if k.startswith(key + ".")]

    def joint_names(keys: list[str]) -> list[str]:
        listed = [features[key].get("names") or [key] for key in keys]  # a list, a nested list, or {"motors": list}
        return [str(n) for names in listed for n in np.ravel(list(names.values()) if type(names) is dict else names)]

    state_keys = choose(cfg.state_keys or family("observation.state"), features, "state_keys", root)
    action_keys = choose(cfg.action_keys or family("action"), features, "action_keys", root)
    visual = sorted(key for key in features if features[key]["dtype"] in ("video", "image"))
    lost = [key for key in visual if features[key]["dtype"] == "video" and not any(find(r, key).exists() for r in rows)]
    check(len(lost) < len(visual), f"{root} has no camera with files ({visual} declared); download its videos too")
    if lost and not cfg.cameras:
        common.say(f"{root}: left out {lost}, declared but without files")
    present = {key.removeprefix("observation.images."): key for key in visual if key not in lost}
    wanted = [name.removeprefix("observation.images.") for name in cfg.cameras]
    cameras = choose(wanted or list(present), present, "cameras", root)

    data_file = lru_cache(maxsize=1)(read_parquet)  # in v3.0, many episodes share one
    used: Counter[Path] = Counter()  # each video's frames so far: the offset, where the list gives none
    for row in rows:
        table = data_file(find(row))
        if (root / "meta/episodes").is_dir():
            table = table.filter(table["episode_index"].to_numpy() == row["episode_index"])
        frames: dict[str, Iterable[np.ndarray]] = {}
        for name, key in ((name, present[name]) for name in cameras):
            if features[key]["dtype"] == "image":
                files = [io.BytesIO(c["bytes"]) if c["bytes"] else inside(c["path"]) for c in table[key].to_pylist()]
                frames[name] = (np.array(common.need("PIL.Image", "data").open(file).convert("RGB")) for file in files)
            else:  # each camera has its own file, and its own offset in it
                path = find(row, key)
                start = row.get(f"videos/{key}/from_timestamp", used[path] / info["fps"])
                frames[name] = islice(read_video(path, start), len(table))
                used[path] += len(table)
        indices = table["task_index"].to_pylist() if "task_index" in table.column_names else [None] * len(table)
        yield Episode(
            source=f"{root} episode {row['episode_index']}",
            group=str(row["episode_index"]),
            tasks=[texts.get(index) or (row.get("tasks") or [""])[0] or "" for index in indices],
            state=columns(table[key].to_pylist() for key in state_keys),
            action=columns(table[key].to_pylist() for key in action_keys),
            frames=frames,
            fps=info["fps"],
            state_names=joint_names(state_keys),
            action_names=joint_names(action_keys),
        )


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """(height, width, 3) uint8 -> (P, P, 3). Training and the robot both see their frames through this."""
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not 0 < min(image.shape) <= max(image.shape) <= 8192:
        raise ValueError(f"{image.dtype} {image.shape} is not uint8 (height, width, 3), of at most 8,192 a side")
    if image.shape[:2] == (size, size):
        return image
    pixels = torch.from_numpy(image.copy()).permute(2, 0, 1)[None]
    return F.interpolate(pixels, (size, size), mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


def write_cache(episodes: Iterable[Episode], size: int, folder: Path) -> None:
    """Decode everything once, into flat arrays that can be memory-mapped. An untracked action is stored as NaN."""
    index: Json = {"episodes": [], "tasks": {}}
    with (
        (folder / "images").open("wb") as images,
        (folder / "state").open("wb") as states,
        (folder / "action").open("wb") as actions,
        (folder / "task").open("wb") as tasks,
    ):
        for e in common.progress(episodes, "reading episodes"):
            layout: Json = {"fps": e.fps, "cameras": list(e.frames)}
            for key, names, array in (("state", e.state_names, e.state), ("action", e.action_names, e.action)):
                named = names and len(set(names)) == len(names) == array.shape[1]
                layout[f"{key}_names"] = names if named else [str(i) for i in range(array.shape[1])]
            changed = common.differences(index.setdefault("layout", layout), layout, layout)
            check(not changed, f"{e.source} is unlike the first episode ({changed}); give each robot its own folder")
            length = 0
            with common.reading(e.source):
                action = e.action if e.action_mask is None else np.where(e.action_mask, e.action, 0)
                check(np.isfinite(action).all() and np.isfinite(e.state).all(), f"{e.source} has NaN or inf; mend it")
                actions.write((action if e.action_mask is None else np.where(e.action_mask, action, np.nan)).tobytes())
                for views in zip(*e.frames.values(), strict=True):
                    images.write(np.stack([resize(view, size) for view in views]).tobytes())
                    length += 1
            lengths = f"{length} frames, {len(e.state)} states and {len(e.action)} actions"
            check(length == len(e.state) == len(e.action), f"{e.source} has {lengths}; they must be equally many")
            check(not e.fov or KEYS.rules["fov"][0](e.fov), f"{e.source}: fov must be two angles in degrees")
            states.write(e.state.tobytes())
            numbers = [index["tasks"].setdefault(task.strip(), len(index["tasks"])) for task in e.tasks]
            tasks.write(np.array(numbers, np.int32).tobytes())
            index["episodes"].append({"length": length, "group": e.group, "fov": e.fov})
    check(index["episodes"], "the dataset lists no episodes; name one that does")
    common.write_json(folder / "index.json", index)


def cache_of(name: str, cfg: Config) -> Path:
    path = Path(name).expanduser()
    if name == "demo":
        path = common.demo_data(cfg, "tabletop", "write_episodes", count=cfg.demo_episodes)
    listing = path if path.is_file() else path / "episodes.jsonl"
    if (path / "meta/info.json").is_file():
        episodes = read_lerobot(path, cfg)
        files = sorted(file for part in ("meta", "data", "videos", "images") for file in path.glob(f"{part}/**/*.*"))
    else:
        check(listing.is_file(), f"{path} has neither episodes.jsonl nor LeRobot's meta/info.json; see docs/vla.md")
        episodes, files = read_episode_folder(listing, cfg), [listing]
        for where, row in read_jsonl(listing):
            frames = row.get("frames")
            for file in filter(None, [*(frames.values() if isinstance(frames, dict) else [frames]), row.get("arrays")]):
                files.append(listing.parent / str(file))
                check(files[-1].is_file(), f"{where}: {files[-1]} does not exist; paths start at the list's folder")
    settings = [cfg.image_size, cfg.cameras, cfg.state_keys, cfg.action_keys]
    with common.reading(path):
        return common.cached(cfg, "vla", files, settings, partial(write_cache, episodes, cfg.image_size))


# -------------------------------------------------------------------------------------------------------- data: samples

Seen = tuple[np.ndarray, str, np.ndarray, Any]  # images (C, P, P, 3), instruction, state (S,), field of view


class Frames:
    """Some episodes of one cache. An index is a frame; a sample is what the robot saw there and did next."""

    robot: "Robot"  # set once the statistics and the vocabulary are known

    def __init__(self, cfg: Config, source: str, part: str, limit: int) -> None:
        self.cfg, self.folder = cfg, cache_of(source, cfg)
        self.fingerprint = (self.folder / "fingerprint").read_text()
        index = common.read_json(self.folder / "index.json")
        self.layout, self.episodes, self.tasks = index["layout"], index["episodes"], list(index["tasks"])
        lengths = [episode["length"] for episode in self.episodes]
        groups = sorted({episode["group"] for episode in self.episodes}, key=common.stable_hash)
        held_out = set(groups[: min(math.ceil(len(groups) / 10), 50, len(groups) - 1)] if part != "all" else [])
        wanted = [(episode["group"] in held_out) == (part == "held out") for episode in self.episodes]
        self.ends, self.rows = np.cumsum(lengths), np.flatnonzero(np.repeat(wanted, lengths))[: limit or None]

    def __len__(self) -> int:
        return len(self.rows)

    def array(self, name: str) -> np.ndarray:
        dtype = {"images": "uint8", "task": "int32"}.get(name, "float32")
        return common.mapped(self.folder / name, dtype).reshape(self.ends[-1], -1)

    def chunks(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states (N, S) at these frames, and the next T actions (N, T, A), NaN past the episode's end."""
        steps = rows[:, None] + np.arange(self.cfg.chunk)
        inside = steps < self.ends[self.ends.searchsorted(rows, side="right"), None]
        return self.array("state")[rows], np.where(inside[..., None], self.array("action")[steps * inside], np.nan)

    def seen(self, index: int) -> Seen:
        row, size = self.rows[index], self.cfg.image_size
        images, task = self.array("images")[row].reshape(-1, size, size, 3), self.tasks[self.array("task")[row, 0]]
        fov = self.episodes[self.ends.searchsorted(row, side="right")]["fov"] or self.cfg.fov
        return images, task, self.array("state")[row], fov

    def sample(self, index: int, rng: np.random.Generator) -> Json:
        cfg, (images, task, state, fov) = self.cfg, self.seen(index)
        if cfg.crop or cfg.jitter:
            images, fov = augment(images, fov, cfg, rng)
        sample = self.robot.inputs(images, "" if rng.random() < cfg.instruction_dropout else task, state, fov, rng)
        sample["state"] += rng.normal(0, cfg.state_noise, sample["state"].shape)
        sample["state_mask"] *= rng.random() >= cfg.state_dropout
        target = self.robot.encode(*self.chunks(self.rows[[index]]))[0]
        return sample | {
            "action": np.where(np.isfinite(target), target, 0),  # (T, A)
            "action_mask": np.isfinite(target),
            "noise": rng.standard_normal((cfg.diffusion_repeats, *target.shape), np.float32),
            "t": (rng.beta(cfg.noise_bias, 1, cfg.diffusion_repeats) * len(ALPHA_BAR)).astype(np.int64),
            "drop_z": rng.random(cfg.diffusion_repeats) < cfg.cognition_dropout,
        }


def augment(images: np.ndarray, fov: list[float], cfg: Config, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
    """Crop and colour jitter for (C, P, P, 3). Hue stays, since instructions name colours."""
    size = images.shape[1]
    side = math.ceil(size * (1 - cfg.crop * rng.random()))
    top, left = rng.integers(size - side + 1, size=2)
    x = np.stack([resize(image[top : top + side, left : left + side], size) for image in images]).astype(np.float32)
    brightness, contrast, saturation = (1 + rng.uniform(-cfg.jitter, cfg.jitter, 3)).tolist()
    grey = x @ np.array([[0.299], [0.587], [0.114]], np.float32)
    x = brightness * (grey.mean() + contrast * (grey - grey.mean() + saturation * (x - grey)))
    narrowed = np.degrees(2 * np.arctan(np.tan(np.radians(fov) / 2) * side / size))
    return x.clip(0, 255).round().astype(np.uint8), narrowed


def padded(x: np.ndarray, width: int, value: float = 0.0) -> np.ndarray:
    """The last axis, filled up or cut to `width`."""
    out = np.full((*x.shape[:-1], width), value, np.float32)
    out[..., : x.shape[-1]] = x[..., :width]
    return out


def origin(state: np.ndarray, relative: Any) -> np.ndarray:
    """What a chunk is counted from, (N, 1, A): the state where `relative` (A,) is true, and elsewhere 0."""
    return padded(state[:, None], len(relative)) * np.array(relative, bool)


def measure_robot(sets: list[Frames], cfg: Config) -> Json:
    """Statistics of training sets that share a layout, from up to 20,000 evenly spaced frames of each."""
    parts = [frames.chunks(frames.rows[:: math.ceil(len(frames) / 20_000)]) for frames in sets]
    state, actions = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    check(np.isfinite(actions).any(), f"every action in {cfg.data} is masked; there is nothing to learn")
    names, now = sets[0].layout["action_names"], np.ma.masked_invalid(actions[:, 0])
    # The two have one layout if the state says more about the action than the mean action does.
    alike = state.shape == now.shape and bool(((now - state) ** 2).mean() < now.var(axis=0).mean())
    chosen = cfg.relative_dims or (names if alike or cfg.relative == "state" else [])
    unknown = [dim for dim in chosen if dim not in [*names, *range(len(names))]]
    check(not unknown, f"relative_dims names {unknown}, which the data lacks; use numbers from 0, or some of {names}")
    relative = [cfg.relative != "none" and (i in chosen or name in chosen) for i, name in enumerate(names)]
    check(not any(relative[state.shape[1] :]), "the state is shorter than the action; name fewer relative_dims")
    stats = {}
    for key, values in {"state": state, "action": now, "target": actions - origin(state, relative)}.items():
        known = np.ma.masked_invalid(values).astype(np.float64)
        stats[f"{key}_mean"] = known.mean(axis=0).filled(0).tolist()
        stats[f"{key}_std"] = known.std(axis=0).filled(1).clip(cfg.min_std).tolist()
    return sets[0].layout | {"alike": alike, "relative": relative, "stats": stats}


IMAGE, FOV, COGNITION, PAD = -1, -2, -3, -4  # places in the sequence that hold no word
TINY_VOCABULARY = 1024


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


class Prompt:
    """Lays out an instruction as the backbone's tokens, in the form that it was pretrained on."""

    def __init__(self, cfg: Config, assets: Json) -> None:
        self.cfg, self.vocabulary = cfg, {word: number for number, word in enumerate(assets["words"], 1)}  # 0: unknown
        self.before, self.after = [IMAGE] * assets["image_tokens"] * assets["cameras"], []
        if cfg.backbone != "tiny":
            path = common.find_model(cfg.backbone, assets["revision"])[0] / "tokenizer.json"
            with common.reading(path):
                self.tokenizer = common.need("tokenizers", "hub").Tokenizer.from_file(str(path))
        if assets["family"] == "paligemma":
            self.before, self.after = self.before + self.encode("<bos>", True), self.encode("\n")
        elif cfg.backbone != "tiny":
            fence = self.encode("<fake_token_around_image>", True)
            image = fence + self.encode("<global-img>", True) + [IMAGE] * assets["image_tokens"] + fence
            self.before = self.encode("<|im_start|>User:", True) + image * assets["cameras"]
            self.after = self.encode("<end_of_utterance>\nAssistant:", True)

    def encode(self, text: str, control_tokens: bool = False) -> list[int]:
        if self.cfg.backbone == "tiny":
            return [self.vocabulary.get(word, 0) for word in words(text)]
        self.tokenizer.encode_special_tokens = not control_tokens  # "<image>" in an instruction is only text
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def __call__(self, task: str) -> list[int]:
        return self.before + self.encode(" ".join(task.split())) + self.after + [FOV] * bool(self.cfg.fov) + [COGNITION]


class Robot:
    """Turns one robot's units into the model's and back, in the same way for training, evaluation and use."""

    def __init__(self, cfg: Config, assets: Json, layout: Json) -> None:
        known = [robot for robot in assets["robots"] if not common.differences(robot, layout, layout)]
        changed = common.differences(assets["robots"][0], layout, layout)
        check(known, f"the weights were trained on another robot ({changed}); use its data, or another out_dir")
        self.cfg, self.assets, self.info, self.prompt = cfg, assets, known[0], Prompt(cfg, assets)
        self.stats = {key: np.array(value, np.float32) for key, value in self.info["stats"].items()}

    def inputs(self, images: np.ndarray, task: str, state: np.ndarray, fov: Any, rng: np.random.Generator) -> Json:
        cfg, assets, stats = self.cfg, self.assets, self.stats
        black = np.zeros((assets["cameras"] - len(images), *images.shape[1:]), np.uint8)  # cameras this robot lacks
        normalised = ((state - stats["state_mean"]) / stats["state_std"]).clip(-3, 3)  # new episodes stray further
        return {
            "images": np.concatenate([images, black]),  # (C, P, P, 3) uint8
            "ids": self.prompt(task),  # (L,)
            "fov": np.radians(fov if cfg.fov else [0, 0], dtype=np.float32),
            "state": padded(normalised, assets["state_dim"]),
            "state_mask": padded(np.ones_like(state), assets["state_dim"]),
            "action_mask": padded(np.ones_like(stats["target_std"]), assets["action_dim"]),  # (T, A)
            "noise": rng.standard_normal((cfg.chunk, assets["action_dim"]), np.float32),
        }

    def encode(self, state: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(N, S) and the robot's (N, T, its action size) -> the model's (N, T, A), padded with NaN"""
        target = (actions - origin(state, self.info["relative"]) - self.stats["target_mean"]) / self.stats["target_std"]
        return padded(target, self.assets["action_dim"], np.nan)

    def decode(self, state: np.ndarray, target: np.ndarray) -> np.ndarray:
        moves = target[..., : len(self.info["relative"])] * self.stats["target_std"] + self.stats["target_mean"]
        return moves + origin(state, self.info["relative"])


def collate(samples: list[Json]) -> Batch:
    batch: Batch = {key: torch.from_numpy(np.stack([s[key] for s in samples])) for key in samples[0] if key != "ids"}
    longest = max(len(sample["ids"]) for sample in samples)
    batch["ids"] = torch.tensor([sample["ids"] + [PAD] * (longest - len(sample["ids"])) for sample in samples])
    return batch | {"counts": {"diffusion": int(batch["action_mask"].sum())}}


def load_data(cfg: Config, run: common.Run) -> tuple[list[Frames], dict[str, Frames], Json]:
    """The training sets, the validation sets by name, and the assets: all that the weights need beside them."""
    assets = run.saved.assets if run.saved else describe_model(cfg)
    train_sets, val_sets = common.data_sets(cfg, partial(Frames, cfg))
    if train_sets and not run.own:  # sets of one layout are one robot
        layouts = {str(frames.layout): frames.layout for frames in train_sets}.values()
        alike = ([frames for frames in train_sets if frames.layout == layout] for layout in layouts)
        robots = assets["robots"] if run.resuming else [measure_robot(sets, cfg) for sets in alike]
        assets |= {"robots": robots, "cameras": max(len(robot["cameras"]) for robot in robots)}
        for key, names in (("state_dim", "state_names"), ("action_dim", "action_names")):
            assets[key] = max(getattr(cfg, key), assets.get(key, 0), *(len(robot[names]) for robot in robots))
        found = Counter(words(" ".join(f.tasks[i] for f in train_sets for i in np.unique(f.array("task")[f.rows]))))
        new = [word for word, _ in found.most_common() if word not in assets["words"]]
        assets["words"] = (assets["words"] + new)[: TINY_VOCABULARY - 1]  # after those that the weights know
    for frames in [*train_sets, *val_sets.values()]:
        frames.robot = Robot(cfg, assets, frames.layout)
    return train_sets, val_sets, assets


# ---------------------------------------------------------------------------------------------------------------- model


def describe_model(cfg: Config) -> Json:
    """The first assets: the backbone's sizes, under the names that transformers gives them, and its revision."""
    sizes = {"hidden_size": cfg.width, "intermediate_size": 2 * cfg.width, "num_attention_heads": cfg.width // 8}
    vision: Json = sizes | {"num_hidden_layers": 1, "image_size": cfg.image_size, "patch_size": cfg.patch_size}
    text: Json = sizes | {"num_hidden_layers": cfg.layers, "vocab_size": TINY_VOCABULARY}
    public: Json = {"model_type": "tiny"}
    revision = None
    if cfg.backbone != "tiny":
        folder, revision = common.find_model(cfg.backbone)
        public = common.read_config(folder)
        vision, text = public.get("vision_config", {}), public.get("text_config", {})
        kind = f"{public.get('model_type')}/{text.get('model_type', 'llama')}"
        known = kind in ("idefics3/llama", "smolvlm/llama", "paligemma/gemma2")
        check(known, f"{cfg.backbone} is a {kind} model; backbone takes SmolVLM or PaliGemma 2")
    # A hub config may leave out what equals transformers' defaults.
    vision = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224} | vision
    vision = {"num_attention_heads": 16, "layer_norm_eps": 1e-6, "scale_factor": public.get("scale_factor", 1)} | vision
    if public["model_type"] == "paligemma":
        text = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256} | text
        text = {"query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0} | text
    text = {"num_attention_heads": 32, "rms_norm_eps": 1e-6, "rope_theta": 1e4} | text | text.get("rope_parameters", {})
    foreign = list(filter(text.get, ["attention_bias", "mlp_bias", "rope_scaling"]))
    foreign += {text.get("rope_type", "default")} - {"default"}
    check(not foreign, f"{cfg.backbone} has {foreign}, which this recipe lacks; use the model as first released")
    text.setdefault("head_dim", text["hidden_size"] // text["num_attention_heads"])
    text.setdefault("num_key_value_heads", text["num_attention_heads"])
    side = vision["patch_size"] * vision["scale_factor"]
    check(cfg.image_size % side == 0, f"image_size={cfg.image_size} must be a multiple of {side} for this backbone")
    assets = {"family": public["model_type"], "revision": revision, "vision": vision, "text": text}
    return assets | {"image_tokens": (cfg.image_size // side) ** 2, "words": []}


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, offset: float = 0.0) -> None:
        super().__init__()
        self.weight, self.eps, self.offset = nn.Parameter(torch.empty(width)), eps, offset  # Gemma stores gain - 1

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weight.float() + self.offset, self.eps).type_as(x)


class LoRALinear(nn.Linear):
    """A linear layer, plus a low-rank update B A if rank > 0 (Hu et al. 2021)."""

    def __init__(self, inputs: int, outputs: int, bias: bool, rank: int, alpha: float) -> None:
        super().__init__(inputs, outputs, bias)
        self.scale = alpha / rank if rank else 0.0
        if rank:
            self.lora_a = nn.Parameter(torch.empty(rank, inputs))
            self.lora_b = nn.Parameter(torch.empty(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y + F.linear(F.linear(x, self.lora_a) * self.scale, self.lora_b) if self.scale else y


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + half) of a head by an angle that grows with the position (Su et al. 2021).

    (a, b) becomes (a cos - b sin, b cos + a sin). The minus comes with the angles: those of the first half are negated.
    """
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).type_as(x)


def splice(x: Tensor, places: Tensor, vectors: Tensor) -> Tensor:
    """x (B, L, D), with `vectors` (..., D) in turn where `places` (B, L) is true. masked_scatter would stall a GPU."""
    turn = (places.flatten().cumsum(dim=0) - 1).clamp(min=0).view_as(places)
    return torch.where(places[..., None], F.embedding(turn, vectors.flatten(0, -2).type_as(x)), x)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)  # (B, L, width) -> (B, heads, L, head size)


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """(B, heads, L, head size) three times -> (B, L, width)"""
    if q.is_cpu and q.requires_grad:  # a CPU's backward pass is several times faster in fp32
        q, k, v = q.float(), k.float(), v.float()
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


class TowerBlock(nn.Module):
    def __init__(self, vision: Config) -> None:
        super().__init__()
        width, self.heads = vision.hidden_size, vision.num_attention_heads
        self.layer_norm1, self.layer_norm2 = (nn.LayerNorm(width, vision.layer_norm_eps) for _ in range(2))
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, vision.intermediate_size), nn.Linear(vision.intermediate_size, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.layer_norm1(x)
        q, k, v = (split_heads(proj(h), self.heads) for proj in (self.q_proj, self.k_proj, self.v_proj))
        x = x + self.out_proj(attention(q, k, v))
        return x + self.fc2(F.gelu(self.fc1(self.layer_norm2(x)), approximate="tanh"))


class Tower(nn.Module):
    """SigLIP's vision transformer (Zhai et al. 2023), then SmolVLM's shuffle of s x s patches into one token."""

    def __init__(self, vision: Config) -> None:
        super().__init__()
        self.grid, self.shuffle = vision.image_size // vision.patch_size, vision.scale_factor
        self.patch_embedding = nn.Conv2d(3, vision.hidden_size, vision.patch_size, stride=vision.patch_size)
        self.position_embedding = nn.Embedding(self.grid**2, vision.hidden_size)
        self.layers = nn.ModuleList(TowerBlock(vision) for _ in range(vision.num_hidden_layers))
        self.post_layernorm = nn.LayerNorm(vision.hidden_size, vision.layer_norm_eps)

    def forward(self, images: Tensor) -> Tensor:
        """(B, P, P, 3) uint8 -> (B, tokens, shuffle^2 * vision width)"""
        x = self.patch_embedding(images.permute(0, 3, 1, 2) / 127.5 - 1)
        n, s = x.shape[-1], self.shuffle
        nearest = torch.arange(n, device=x.device) * self.grid // n  # a smaller image uses some rows of the table
        x = x.flatten(2).transpose(1, 2) + self.position_embedding((nearest[:, None] * self.grid + nearest).flatten())
        for layer in self.layers:
            x = layer(x)
        blocks = self.post_layernorm(x).reshape(len(x), n // s, s, n // s, s, -1).transpose(2, 3)
        return blocks.reshape(len(x), (n // s) ** 2, -1)


class DecoderBlock(nn.Module):
    """Llama's block. Gemma 2's also normalises what each branch adds, gates with GELU, and caps attention scores."""

    def __init__(self, text: Config, cfg: Config, gemma: bool) -> None:
        super().__init__()
        width, self.heads, self.kv_heads = text.hidden_size, text.num_attention_heads, text.num_key_value_heads
        self.scale = (text.query_pre_attn_scalar if gemma else text.head_dim) ** -0.5
        self.cap = text.attn_logit_softcapping if gemma else None
        self.activation = nn.GELU("tanh") if gemma else nn.SiLU()
        linear = partial(LoRALinear, bias=False, rank=cfg.lora_rank, alpha=cfg.lora_alpha)
        norm = partial(RMSNorm, width, text.rms_norm_eps, offset=gemma)
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.attention_out_norm, self.mlp_out_norm = (norm() if gemma else nn.Identity() for _ in range(2))
        self.q_proj, self.o_proj = linear(width, self.heads * text.head_dim), linear(self.heads * text.head_dim, width)
        self.k_proj, self.v_proj = (linear(width, self.kv_heads * text.head_dim) for _ in range(2))
        self.gate_proj, self.up_proj = (linear(width, text.intermediate_size) for _ in range(2))
        self.down_proj = linear(text.intermediate_size, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, visible: Tensor | None) -> Tensor:
        """x is (B, L, D). `visible` (B, 1, 1, L) marks the keys that all may see; without it, attention is causal."""
        h = self.attention_norm(x)
        q = rotary(split_heads(self.q_proj(h), self.heads), cos, sin)
        k = rotary(split_heads(self.k_proj(h), self.kv_heads), cos, sin)
        v = split_heads(self.v_proj(h), self.kv_heads)
        if self.cap and visible is not None:  # the fused kernels cannot cap the scores
            k, v = (t.repeat_interleave(self.heads // self.kv_heads, dim=1) for t in (k, v))
            scores = self.cap * torch.tanh((q @ k.mT).float() * self.scale / self.cap)
            h = (scores.masked_fill(~visible, -math.inf).softmax(dim=-1).type_as(v) @ v).transpose(1, 2).flatten(2)
        else:
            h = attention(q, k, v, attn_mask=visible, is_causal=visible is None, scale=self.scale, enable_gqa=True)
        x = x + self.attention_out_norm(self.o_proj(h))
        h = self.mlp_norm(x)
        return x + self.mlp_out_norm(self.down_proj(self.activation(self.gate_proj(h)) * self.up_proj(h)))


class Backbone(nn.Module):
    def __init__(self, cfg: Config, assets: Json) -> None:
        super().__init__()
        text, vision, self.family = Config(**assets["text"]), Config(**assets["vision"]), assets["family"]
        self.text, self.gemma = text, self.family == "paligemma"
        self.tower = Tower(vision)
        self.projector = nn.Linear(vision.hidden_size * vision.scale_factor**2, text.hidden_size, bias=self.gemma)
        self.embed_tokens = nn.Embedding(text.vocab_size, text.hidden_size)
        self.layers = nn.ModuleList(DecoderBlock(text, cfg, self.gemma) for _ in range(text.num_hidden_layers))
        self.norm = RMSNorm(text.hidden_size, text.rms_norm_eps, offset=self.gemma)

    def forward(self, images: Tensor, ids: Tensor, own_tokens: dict[int, Tensor]) -> Tensor:
        """(B, C, P, P, 3) and (B, L) -> (B, L, D). `own_tokens` gives the vectors of the places that hold no word."""
        text, x = self.text, self.embed_tokens(ids.clamp(min=0))
        for place, vector in own_tokens.items():
            x = torch.where(ids[..., None] == place, vector, x)
        x = x * text.hidden_size**0.5 if self.gemma else x
        x = splice(x, ids == IMAGE, self.projector(self.tower(images.flatten(0, 1))))
        frequencies = text.rope_theta ** -(torch.arange(0, text.head_dim, 2, device=x.device) / text.head_dim)
        angles = torch.arange(ids.shape[1], device=x.device)[:, None] * torch.cat([-frequencies, frequencies])
        cos, sin = angles.cos(), angles.sin()  # (L, head size)
        # SmolVLM was trained causally, which also hides the padding; the others look both ways.
        visible = (ids != PAD)[:, None, None] if self.family in ("tiny", "paligemma") else None
        for layer in self.layers:
            x = layer(x, cos, sin, visible)
        return self.norm(x)


def cosine_schedule(steps: int = 100) -> np.ndarray:
    """alpha_bar: the share of the signal's variance that is left at each step (Nichol and Dhariwal 2021)."""
    signal = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.cumprod(np.maximum(signal[1:] / signal[:-1], 0.001))


ALPHA_BAR = cosine_schedule()


def mlp(*sizes: int, activation: Callable[[], nn.Module] = nn.GELU) -> nn.Sequential:
    layers = [layer for a, b in zip(sizes, sizes[1:], strict=False) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


class HeadBlock(nn.Module):
    """A DiT block (Peebles and Xie 2023): the condition shifts, scales and gates both branches."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = RMSNorm(width // heads, 1e-6), RMSNorm(width // heads, 1e-6)
        self.mlp = mlp(width, 4 * width, width, activation=partial(nn.GELU, "tanh"))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, dim=-1)
        q, k, v = split_heads(self.qkv(modulate(x, shift, scale)), 3 * self.heads).chunk(3, dim=1)
        # Causal, so that masked steps past an episode's end cannot change the steps before them.
        h = attention(self.q_norm(q), self.k_norm(k), v, is_causal=True)
        x = x + gate * self.out(h)
        return x + mlp_gate * self.mlp(modulate(x, mlp_shift, mlp_scale))


class Head(nn.Module):
    def __init__(self, cfg: Config, z_width: int, state_dim: int, action_dim: int) -> None:
        super().__init__()
        width = cfg.head_width
        check(width % cfg.head_heads == 0, f"head_width={width} must be a multiple of head_heads={cfg.head_heads}")
        self.null_z = nn.Parameter(torch.empty(z_width))
        self.embed_z = nn.Linear(z_width, width)
        self.embed_t = mlp(256, width, width, activation=nn.SiLU)
        self.embed_state = mlp(2 * state_dim, 4 * width, width, width)
        self.embed_action = mlp(2 * action_dim, width, width)
        self.positions = nn.Parameter(torch.empty(cfg.chunk + 2, width))
        self.layers = nn.ModuleList(HeadBlock(width, cfg.head_heads) for _ in range(cfg.head_layers))
        self.modulation, self.output = nn.Linear(width, 2 * width), nn.Linear(width, action_dim)

    def forward(self, x: Tensor, t: Tensor, z: Tensor, drop_z: Tensor, batch: Batch) -> Tensor:
        """R noisy chunks for each sample: x (B, R, T, A), t and drop_z (B, R), z (B, D) -> (B, R, T, A)"""
        with torch.autocast(x.device.type, enabled=False):  # bf16 would round an action to 1 part in 256
            z = self.embed_z(torch.where(drop_z[..., None], self.null_z, z.float()[:, None]))  # (B, R, W)
            angles = t[..., None] * 10_000 ** -(torch.arange(128, device=x.device) / 128)
            condition = F.silu(z + self.embed_t(torch.cat([angles.cos(), angles.sin()], dim=-1))).flatten(0, 1)[:, None]
            state = self.embed_state(torch.cat([batch["state"] * batch["state_mask"], batch["state_mask"]], dim=-1))
            mask = batch["action_mask"][:, None].expand_as(x).float()
            actions = self.embed_action(torch.cat([x * mask, mask], dim=-1))
            h = torch.cat([z[:, :, None], state[:, None].expand_as(z)[:, :, None], actions], dim=2)
            h = h.flatten(0, 1) + self.positions  # (B * R, T + 2, W)
            for layer in self.layers:
                h = layer(h, condition)
            return self.output(modulate(h[:, 2:], *self.modulation(condition).chunk(2, dim=-1))).view_as(x)


class Model(nn.Module):
    def __init__(self, cfg: Config, assets: Json, bf16: bool = False) -> None:
        super().__init__()
        self.cfg, self.assets, width = cfg, assets, assets["text"]["hidden_size"]
        self.backbone = Backbone(cfg, assets)
        self.cognition = nn.Parameter(torch.empty(width))
        self.embed_fov = mlp(2, width, width) if cfg.fov else None
        self.head = Head(cfg, width, assets["state_dim"], assets["action_dim"])
        self.blocks = [*self.backbone.tower.layers, *self.backbone.layers, *self.head.layers]  # what FSDP shards by
        for name, parameter in self.backbone.named_parameters():
            if name.startswith("tower"):
                parameter.requires_grad = not cfg.freeze_vision
            elif cfg.lora_rank:
                parameter.requires_grad = "lora" in name or name.startswith("projector")
            # Autocast would round these in every pass, so they may as well take half the room.
            if bf16 and cfg.backbone != "tiny" and not parameter.requires_grad and re.search(r"(proj|fc\d)\.w", name):
                parameter.data = parameter.data.bfloat16()

    def think(self, batch: Batch) -> Tensor:
        """z (B, D): the backbone's output at the cognition token, and all that the head learns of the scene."""
        own_tokens: dict[int, Tensor] = {COGNITION: self.cognition}
        if self.embed_fov is not None:
            own_tokens[FOV] = self.embed_fov(batch["fov"])[:, None]
        hidden = self.backbone(batch["images"], batch["ids"], own_tokens)
        return (hidden * (batch["ids"] == COGNITION)[..., None]).sum(dim=1)

    def forward(self, batch: Batch) -> Tensor:
        """The head's guess (B, R, T, A) for each noisy copy of each recorded chunk."""
        alpha_bar = torch.from_numpy(ALPHA_BAR).to(batch["noise"], non_blocking=True)[batch["t"], None, None]
        noisy = alpha_bar.sqrt() * batch["action"][:, None] + (1 - alpha_bar).sqrt() * batch["noise"]
        return self.head(noisy, batch["t"], self.think(batch), batch["drop_z"], batch)

    def generate(self, batch: Batch) -> Tensor:
        """Normalised chunks (B, T, A), from batch["noise"] by DDIM (Song et al. 2021)."""
        cfg, z, x = self.cfg, self.think(batch), batch["noise"]
        drop_z = torch.tensor([[False] if cfg.guidance == 1 else [False, True]] * len(x), device=x.device)
        # Ten steps are 90, 80, ..., 0. At 99 so little signal is left that errors in the noise grow 2,000 times.
        times = [i * len(ALPHA_BAR) // cfg.ddim_steps for i in reversed(range(cfg.ddim_steps))]
        levels = [*ALPHA_BAR[times], 1.0]
        for t, now, then in zip(times, levels, levels[1:], strict=False):
            copies = x[:, None].expand(-1, drop_z.shape[1], -1, -1)
            guesses = self.head(copies, torch.full_like(drop_z, t, dtype=torch.long), z, drop_z, batch)
            guess = guesses[:, -1] + cfg.guidance * (guesses[:, 0] - guesses[:, -1])
            clean = guess if cfg.target == "action" else (x - (1 - now) ** 0.5 * guess) / now**0.5
            noise = (x - now**0.5 * clean) / (1 - now) ** 0.5
            x = then**0.5 * clean + (1 - then) ** 0.5 * noise
        return x * batch["action_mask"]


def public_weights(model: Model) -> common.Weights:
    """The backbone's public tensors, under our names."""
    if model.cfg.backbone == "tiny":
        return {}
    renames = {
        r".*(vision_model|vision_tower)\.(embeddings\.|encoder\.)?": "backbone.tower.",
        r".*(modality_projection\.proj|multi_modal_projector\.linear)": "backbone.projector",
        r".*(text_model|language_model)\.(model\.)?": "backbone.",
        r"self_attn\.|mlp\.": "",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "attention_out_norm" if model.backbone.gemma else "mlp_norm",
        "pre_feedforward_layernorm": "mlp_norm",
        "post_feedforward_layernorm": "mlp_out_norm",
    }
    needed = model.backbone.state_dict(prefix="backbone.")
    base = common.read_public(model.cfg.backbone, model.assets["revision"], renames, needed)
    token = base["backbone.embed_tokens.weight"].read(10)  # as in VITRA, cognition starts as a copy of a real token
    return base | {"cognition": common.Stored(list(token.shape), token.__getitem__)}


def init_tensor(name: str, shape: torch.Size) -> Tensor:
    """A fresh value for a parameter that no checkpoint or public model provides."""
    fan_in = math.prod(shape[1:])
    # The next three let a backbone from scratch find things in minutes. Its first features change smoothly as an
    # object moves (with white-noise filters it learns the scenes by heart), and attention passes on what it finds.
    if name.endswith("patch_embedding.weight"):
        corners = (3 * torch.randn(shape[0], 3, 2, 2) + 2 * torch.randn(shape[0], 3, 1, 1)) / math.sqrt(fan_in)
        return F.interpolate(corners, shape[2:], mode="bilinear", align_corners=True)
    if name.endswith("position_embedding.weight"):
        side = math.isqrt(shape[0])
        places = torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * 2)
        angles = (places[..., None] * torch.linspace(0.5, side, shape[1] // 4)).flatten(1)
        return 2 * torch.cat([angles.sin(), angles.cos()], dim=1)
    if re.fullmatch(r"backbone\.layers\.\d+\.[vo]_proj\.weight", name):
        return 2 * torch.eye(shape[0])
    if re.search(r"norm\d?\.weight", name):
        return torch.ones(shape)
    if re.search(r"bias|lora_b|(out_proj|fc2|down_proj|modulation|output)\.weight", name):  # new branches add nothing
        return torch.zeros(shape)
    if len(shape) == 1 or name.startswith("embed_fov"):
        return torch.randn(shape) * 0.02
    return torch.randn(shape) * (1.5 if re.search("embed_(state|action)", name) else 1) / math.sqrt(fan_in)


# ----------------------------------------------------------------------------------------------------------------- loss


def loss_sums(guess: Tensor, batch: Batch, cfg: Config) -> dict[str, Tensor]:
    """A sum, never a mean: main divides by the number of real action entries in the whole batch."""
    target = batch["noise"] if cfg.target == "noise" else batch["action"][:, None]
    return {"diffusion": ((guess - target).square().mean(dim=1) * batch["action_mask"]).sum()}


# ----------------------------------------------------------------------------------------------------------- evaluation


@torch.no_grad()
def sample_actions(model: Model, robot: Robot, seen: list[Seen], rngs: Iterable[np.random.Generator]) -> np.ndarray:
    """One chunk for each observation, in the robot's units: (B, T, its action size)."""
    batch = collate([robot.inputs(*one, rng) for one, rng in zip(seen, rngs, strict=True)])
    chunks = model.generate(common.to_device(batch, model.cognition.device))
    return robot.decode(np.stack([state for _, _, state, _ in seen]), chunks.cpu().numpy())


def chunks_for(model: Model, frames: Frames, run: common.Run) -> np.ndarray:
    def work(indices: range) -> np.ndarray:
        return sample_actions(model, frames.robot, [*map(frames.seen, indices)], map(np.random.default_rng, indices))

    return np.stack(common.in_batches(run, range(len(frames)), "sampling actions", work))


def score_set(model: Model, frames: Frames, run: common.Run) -> Json:
    """Open loop: sampled against recorded chunks, in standard deviations of the training actions."""
    stats, (state, recorded) = frames.robot.stats, frames.chunks(frames.rows)
    guesses = {"action_mse": chunks_for(model, frames, run), "action_mse_mean": stats["action_mean"]}
    guesses |= {"action_mse_hold": state[:, None]} if frames.robot.info["alike"] else {}
    errors = {key: ((x - recorded) / stats["action_std"])[np.isfinite(recorded)] for key, x in guesses.items()}
    return {key: float(np.square(x).mean(dtype=float)) for key, x in errors.items()} | {"samples": len(frames)}


def simulator(env: str) -> Callable[[], Any]:
    sys.path.append(".")
    module, _, factory = env.partition(":")
    with common.reading(f"env={env} as module:factory"):
        return getattr(importlib.import_module(module), factory)


def rollouts(policy: "Policy", make_env: Callable[[], Any], wrong: bool, scenes: range) -> list[Json]:
    """Run scenes side by side. With `wrong`, the policy hears info["wrong_task"], and success keeps its meaning."""
    episodes = [Config(env=make_env(), rng=np.random.default_rng(scene), success=None) for scene in scenes]
    for e, scene in zip(episodes, scenes, strict=True):
        e.seen, info = e.env.reset(seed=1_000_000 + scene)  # far from the seeds of the demonstrations
        e.told, e.wrong_task = {"task": info["wrong_task"]} if wrong else {}, info.get("wrong_task")
    while running := [e for e in episodes if e.success is None]:
        rngs = [e.rng for e in running]
        for e, chunk in zip(running, policy.chunks([e.seen | e.told for e in running], rngs), strict=True):
            for action in chunk[: policy.cfg.execute]:
                e.seen, _, terminated, truncated, info = e.env.step(action)
                if terminated or truncated or info.get("success"):
                    e.success = bool(info.get("success"))
                    break
    for e in episodes:
        outcome = "wrong instruction: " * wrong + ("success" if e.success else "no success")
        e.svg = e.env.svg(f"{(e.seen | e.told)['task']}\n{outcome}") if hasattr(e.env, "svg") else ""
        getattr(e.env, "close", lambda: None)()
    return [{"success": e.success, "svg": e.svg, "wrong_task": e.wrong_task} for e in episodes]


def evaluate(model: Model, val_sets: dict[str, Frames], run: common.Run) -> dict[str, Json]:
    cfg, scores = run.cfg, {name: score_set(model, frames, run) for name, frames in val_sets.items()}
    if not cfg.eval_scenes or not (cfg.env or (cfg.data == "demo" and not cfg.val_data)):
        return scores
    make_env = simulator(cfg.env) if cfg.env else partial(common.demo("tabletop").Tabletop, cameras=("top",))
    policy, cells = Policy(model), []
    for key, wrong in (("success", False), ("success_wrong_instruction", True)):
        play = partial(rollouts, policy, make_env, wrong)
        episodes = common.in_batches(run, range(cfg.eval_scenes), "rollouts", play)
        scores.setdefault("", {})[key] = sum(e["success"] for e in episodes) / len(episodes)
        cells += [f'<svg x="{210 * i}" y="{245 * wrong}">{e["svg"]}</svg>' for i, e in enumerate(episodes[:6])]
        if not all(e["wrong_task"] for e in episodes):  # this simulator offers no control
            break
    if episodes[0]["svg"] and common.RANK == 0:
        page = f'<svg xmlns="http://www.w3.org/2000/svg" width="1260" height="490">{"".join(cells)}</svg>'
        run.path("rollouts", ".svg").write_text(page, encoding="utf-8")
    return scores


# ----------------------------------------------------------------------------------------------------------- prediction


class Policy:
    """A trained model behind the robot's own units.

    An observation is a dict: "task" (text), "state" (S,), one (height, width, 3) uint8 image under each camera's name,
    and optionally "fov".
    """

    def __init__(self, model: Model) -> None:
        self.model, self.cfg, self.rng, robots = model, model.cfg, np.random.default_rng(0), model.assets["robots"]
        check(self.cfg.robot < len(robots), f"robot must be below {len(robots)} for these weights")
        self.robot = Robot(self.cfg, model.assets, robots[self.cfg.robot])

    @classmethod
    def load(cls, path: str | Path, device: str = "cpu", **settings: Any) -> "Policy":
        """From final/, a run folder or a hub name. `settings` are keys such as guidance, ddim_steps and robot."""
        return cls(common.load_model(__name__, path, device, settings))

    def chunks(self, observations: list[Json], rngs: list[np.random.Generator]) -> np.ndarray:
        cameras, size, checked = self.robot.info["cameras"], len(self.robot.info["state_names"]), []
        for seen in observations:
            missing = [key for key in ("task", "state", *cameras) if key not in seen]
            check(not missing, f"the observation lacks {missing}; this robot needs task, state and {cameras}")
            state = np.asarray(seen["state"], np.float32)
            check(state.shape == (size,) and np.isfinite(state).all(), f"the state must be {size} finite numbers")
            with common.reading("the observation's images"):
                images = np.stack([resize(np.asarray(seen[camera]), self.cfg.image_size) for camera in cameras])
            checked.append((images, str(seen["task"]), state, seen.get("fov", self.cfg.fov)))
        return sample_actions(self.model, self.robot, checked, rngs)

    def __call__(self, observation: Json) -> np.ndarray:
        """The next T actions: (T, the robot's action size)."""
        return self.chunks([observation], [self.rng])[0]


def predict(model: Model, run: common.Run) -> None:
    """One chunk for an observation in an .npz, or one for every frame of a dataset."""
    cfg, path = run.cfg, run.input("an .npz with one observation, or a dataset")
    if path.suffix.lower() == ".npz":
        with common.reading(path):
            policy, observation = Policy(model), dict(np.load(path))
        robot, arrays = policy.robot, {"actions": policy(observation)}
    else:
        frames = Frames(cfg, cfg.input, "all", cfg.max_samples)
        robot = frames.robot = Robot(cfg, model.assets, frames.layout)
        arrays = {"actions": chunks_for(model, frames, run), "episode": frames.ends.searchsorted(frames.rows, "right")}
    if common.RANK == 0:
        with (output := run.output("actions.npz")).open("wb") as file:
            np.savez(file, action_names=robot.info["action_names"], **arrays)  # type: ignore[arg-type]
        common.say(f"wrote actions of shape {arrays['actions'].shape}, in the robot's units, to {output}")


# ----------------------------------------------------------------------------------------------------------------- main


def param_groups(model: Model, cfg: Config) -> list[Json]:
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            lr = cfg.lr if name.startswith("backbone") else cfg.head_lr or cfg.lr
            decay = cfg.weight_decay if parameter.ndim > 1 or name == "cognition" else 0.0
            groups.setdefault((lr, decay), []).append(parameter)
    return [{"params": params, "peak_lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]


def main(cfg: Config, run: common.Run) -> None:
    train_sets, val_sets, assets = load_data(cfg, run)
    if cfg.mode == "prepare":
        return common.say(f"ready: {sum(map(len, train_sets)):,} training frames, cached in {cfg.cache_dir}")
    with torch.device("meta"):  # shapes only: each rank then fills in its own rows
        model = Model(cfg, assets, run.bf16)
    net = common.distribute(run, model, init_tensor, public_weights(model))
    if cfg.mode != "train":
        with common.evaluating(run, model):
            return predict(model, run) if cfg.mode == "predict" else run.log_eval(0, evaluate(model, val_sets, run))

    optimizer = torch.optim.AdamW(param_groups(model, cfg), betas=tuple(cfg.betas), fused=True)
    stream = common.Stream(cfg, train_sets, collate)
    step = run.resume(model, optimizer, stream)
    loader = common.train_loader(run, stream, step)
    while not run.stopping(step):
        if run.eval_due(step):
            with common.evaluating(run, model):
                run.log_eval(step, evaluate(model, val_sets, run))
        if step == run.steps:
            return run.finish(try_next="mode=eval guidance=2")

        batches, counts = next(loader)
        for batch in batches:
            with common.sync_gradients(net, batch is batches[-1]):
                with run.autocast():
                    sums = loss_sums(net(batch), batch, cfg)
                terms = {key: batch["weight"] * sums[key] / max(counts[key], 1) for key in sums}
                loss = torch.stack(list(terms.values())).sum()
                (loss * common.WORLD_SIZE).backward()  # DDP and FSDP average over the ranks, and we want the sum
            run.add_losses(terms)
        if step < cfg.freeze_steps:
            model.backbone.zero_grad()  # AdamW passes over a parameter that has no gradient
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * common.lr_factor(run, step)
        optimizer.step()
        optimizer.zero_grad()
        step += 1

        run.log_train(step, grad_norm)
        if run.save_due(step):
            run.save(step)


if __name__ == "__main__":
    common.launch(main, config, KEYS)
