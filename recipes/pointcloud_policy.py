"""A point-cloud policy, after ppt_learning, HPT (Wang et al. 2024) and DP3 (Ze et al. 2024, arXiv:2403.03954).

Each domain (a robot, or a task) has its own stems, which turn its cloud and its state into a few tokens, and its own
head, which turns noise into the next T actions. One transformer trunk between them is shared by all the domains.

    cloud -> crop -> farthest points -> cloud stem -> tokens \\
                                                              trunk -> mean -> c -> U-Net over time -> T actions
    state ----------------------------> state stem -> tokens /

Objective: noise a recorded chunk a to x = sqrt(alpha_bar_t) a + sqrt(1 - alpha_bar_t) noise, for a random t, and
minimise the squared error of the U-Net's guess of a (or of the noise). head=mlp guesses a from c alone.

    torchrun recipes/pointcloud_policy.py                               # the tabletop demo, minutes on a CPU
    torchrun recipes/pointcloud_policy.py configs/pointcloud_policy_metaworld.py task=drawer-open
    torchrun recipes/pointcloud_policy.py data=new.zarr init_from=out/pointcloud_policy freeze_trunk=true

Departures from ppt_learning: DP3's cloud encoder, target and average of the weights; clouds keep their place in the
world; a batch mixes domains; statistics come from the training episodes only.

Shapes: B batch, H frames of history, P points, C numbers a point (3, or 6 with colour), S state size, T chunk length,
A action size, Q past actions at the chunk's start, D token width, N frames.
"""

import copy
import importlib
import json
import math
import re
import sys
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or __package__ != "nanorecipes.recipes":
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # finds common.py, unless a copy lies beside this file
    import common
    from common import Batch, Config, Json, UserError, check
else:  # installed by pip
    from .. import common
    from ..common import Batch, Config, Json, UserError, check

config = {
    # Data
    "data": "demo",  # demo, an episode folder, a zarr store, or {path: repeats per epoch}
    "val_data": "",  # a path or {name: path}; by default a tenth of the episodes, 50 at most, is held out
    "max_samples": 0,  # use only the first N frames of each training set; 0: all
    "val_max_samples": 0,  # the same for each validation set
    "task": "",  # with data=demo: a Meta-World task in place of the tabletop, or several with commas between
    "demos": 500,  # the demonstrations in data=demo, of each task
    "wide": False,  # spread Meta-World's objects over 50 cm, where a blind policy can no longer do well
    "domains": {},  # {path: name}: stores with one name share stems and a head; by default each has its folder's name
    "cloud_keys": [],  # the array of points, and one of colours if they lie apart; by default the layout's own
    "state_keys": [],  # arrays to join into the state; by default the layout's own
    "action_keys": [],  # the same for the action
    "crop": [],  # [[x, y, z], [x, y, z]]: the lowest and highest corner of the box to keep; by default everything
    "points": 48,  # P
    "colour": False,  # also read each point's colour
    "jitter": 0.0,  # noise on each point's place, in the cloud's units
    "point_dropout": 0.0,  # drop up to this share of a cloud's points
    "state_noise": 0.0,  # noise on the normalised state, against learning a few episodes by heart
    # Model
    "history": 1,  # H
    "chunk": 8,  # T
    "past_actions": False,  # start the chunk with the Q = H - 1 actions that were just taken, which are given
    "cloud_widths": [32, 64, 64],  # of the layers that each point goes through
    "tokens": 1,  # for each frame's cloud, and for its state
    "width": 64,  # D
    "layers": 2,  # trunk blocks
    "heads": 4,  # attention heads in the trunk, and of 32 numbers each in the tokenisers
    "head": "diffusion",  # diffusion or mlp
    "head_widths": [32, 64],  # of the U-Net's levels, or of the MLP's hidden layers
    "target": "action",  # what the U-Net predicts: action or noise
    # Training
    "freeze_trunk": False,  # train only stems and heads: with init_from, this adds a domain and leaves the others be
    "ema": 0.999,  # the most that the average of the weights keeps of itself in a step; 0: no average
    "steps": 1500,  # optimizer steps
    "epochs": 0.0,  # or passes over the data; the one set later wins
    "batch_size": 32,  # samples in one optimizer step, over all processes
    "lr": 2e-3,  # peak rate
    "min_lr_ratio": 0.02,  # where the schedule ends, as a share of the peak
    "warmup_steps": 0.03,  # steps, or below 1 a share of the run
    "schedule": "cosine",  # cosine, linear or constant
    "weight_decay": 0.01,  # on matrices only
    "betas": [0.9, 0.95],  # AdamW's
    "grad_clip": 1.0,  # the largest gradient norm; 0: no clipping
    "seed": 0,  # for the weights, the sample order and all noise
    # Evaluation and use
    "eval_every": 100_000,  # steps between evaluations, which also run first and last; 0: none
    "best_metric": {"val/action_mse": "min"},  # what keep_best goes by
    "ddim_steps": 5,  # denoising steps for one chunk
    "execute": 2,  # actions of a chunk that are carried out before the next is sampled
    "env": "",  # module:factory of a simulator for closed-loop scores; data=demo brings its own
    "eval_scenes": 100,  # new layouts, each run with its own cloud, with another's, and by blind replay
    "domain": "",  # which domain env, input or an unnamed val_data belongs to; needed only where several were trained
    **common.RUN_KEYS,  # out_dir, init_from, strategy, logging, checkpoints: see --help
}
NAMES: common.Rule = (lambda v: all(type(name) is str for name in v), "a list of names")
KEYS = common.Keys(
    method="pointcloud_policy",
    base="colour cloud_widths tokens width layers heads head head_widths".split(),
    model="history chunk past_actions target".split(),
    carried="task demos wide domains cloud_keys state_keys action_keys crop points ddim_steps execute".split(),
    free="ddim_steps execute env eval_scenes domain".split(),
    rules={
        "head": common.one_of("diffusion", "mlp"),
        "target": common.one_of("action", "noise"),
        "crop": (
            lambda v: not v or (np.shape(v) == (2, 3) and np.less(*v).all()),
            "two corners, the lower first, like [[0, -1, 0], [1, 1, 0.5]]",
        ),
        "ddim_steps": (lambda v: 1 <= v <= 100, "from 1 to 100"),
        "domains": (lambda v: NAMES[0](v.values()), "like {'a.zarr': 'arm', 'b.zarr': 'arm'}"),
        **dict.fromkeys(["cloud_keys", "state_keys", "action_keys"], NAMES),
        **dict.fromkeys(
            ["cloud_widths", "head_widths"],
            (lambda v: v and all(type(w) is int and w > 0 and w % 8 == 0 for w in v), "a list of multiples of 8"),
        ),
        **dict.fromkeys(["point_dropout", "ema"], (lambda v: v < 1, "below 1")),
        **dict.fromkeys("demos points history chunk tokens width layers heads execute".split(), common.POSITIVE),
    },
    named_by="task",
)

# -------------------------------------------------------------------------------------------------------- data: on disk

USUAL_KEYS = {  # in the episode folder and the stores of DP3, ppt_learning and Diffusion Policy
    "cloud": [["point_cloud"], ["obs/pointcloud/pos", "obs/pointcloud/color"], ["obs/pointcloud/pos"]],
    "state": [["state"], ["obs/state"], ["obs/eef_pos", "obs/eef_quat", "obs/joint_pos", "obs/normalized_gripper_pos"]],
    "action": [["action"], ["actions"]],
}
META_WORLD = "metaworld:"  # a source that starts so is that task's demonstrations
Episode = tuple[str, str, dict[str, list[np.ndarray]]]  # its place, for messages; its group, for the split; its arrays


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


def choose(arrays: Mapping[str, Any], cfg: Config, where: Any) -> dict[str, list[Any]]:
    """The arrays that make up the cloud, the state and the action."""
    chosen = {}
    for part, usual in USUAL_KEYS.items():
        options = [named] if (named := getattr(cfg, f"{part}_keys")) else usual
        keys = next((keys for keys in options if all(key in arrays for key in keys)), [])
        check(keys, f"{where} has {sorted(arrays)}, not {options[0]}; set {part}_keys=[...]")
        chosen[part] = [arrays[key] for key in keys]
    return chosen


def list_episodes(listing: Path) -> Iterator[tuple[str, str, Path]]:
    for where, row in read_jsonl(listing):
        frames = row.get("frames")
        name = str(row.get("arrays") or (min(frames.values(), default="") if isinstance(frames, dict) else frames))
        check(name.lower().endswith(".npz"), f'{where} needs "arrays": an .npz with the cloud, state and action')
        check((listing.parent / name).is_file(), f"{where}: {name} does not exist; paths start at the list's folder")
        yield f"{where} ({name})", str(row.get("episode", name)), listing.parent / name


def read_episode_folder(listing: Path, cfg: Config) -> Iterator[Episode]:
    for where, group, path in list_episodes(listing):
        with common.reading(where), np.load(path) as arrays:
            chosen = choose(arrays, cfg, where)
        yield where, group, chosen


def read_zarr(path: Path, cfg: Config) -> Iterator[Episode]:
    """Formats 2 and 3. The episodes lie end to end in each array under data/. zarr 3.1 refuses pickled arrays."""
    root, data = common.need("zarr", "data").open_group(path, mode="r"), path / "data"
    names = [file.parent.relative_to(data).as_posix() for name in (".zarray", "zarr.json") for file in data.rglob(name)]
    keys = choose({name: f"data/{name}" for name in names}, cfg, path)  # the others may need codecs that we lack
    chosen = {part: [root[key] for key in found] for part, found in keys.items()}
    ends = [0, *root["meta/episode_ends"][:].tolist()]
    rows = {x.shape[0] for found in chosen.values() for x in found}
    check(rows == {ends[-1]} and ends == sorted(ends), f"{path}: episode_ends must rise to the arrays' length, {rows}")
    for i, (start, end) in enumerate(pairwise(ends)):
        yield f"{path} episode {i}", str(i), {part: [x[start:end] for x in found] for part, found in chosen.items()}


def farthest_points(cloud: np.ndarray, count: int) -> np.ndarray:
    """Take, each time, the point that is farthest from all those taken, so that a small object keeps some points.

    A cloud with fewer than `count` repeats one, which a maximum over the points does not notice.
    """
    cloud = cloud[cloud[:, 0].argsort(kind="stable")]
    xyz, xs = cloud[:, :3].T.copy(), cloud[:, 0].tolist()
    nearest, taken = np.full(len(cloud), np.inf, np.float32), []  # each point's squared distance from those taken
    for _ in range(count):
        taken.append(far := nearest.argmax())
        reach = math.sqrt(nearest[far])  # no gap is wider, so points that are further off along x keep theirs
        near = slice(bisect_left(xs, xs[far] - reach), bisect_right(xs, xs[far] + reach))
        nearest[near] = np.minimum(nearest[near], np.square(xyz[:, near] - xyz[:, far, None]).sum(axis=0))
    return cloud[taken]


def preprocess(cloud: np.ndarray, cfg: Config, where: str, dropped: Counter[str]) -> np.ndarray:
    """(any number of points, 2 or more) -> (P, C). Training and the robot both see their clouds through this."""
    shape, (low, high) = cloud.shape, cfg.crop or (-np.inf, np.inf)
    check(len(shape) == 2 and 2 <= shape[1] <= 16, f"{where}: a cloud must be (points, 3 or 6), not {shape}")
    check(not cfg.colour or shape[1] >= 6, f"{where} has no colours; name them in cloud_keys, or set colour=false")
    check(shape[0] <= 5_000_000, f"{where} has clouds of over 5 million points; thin them first")
    cloud = np.pad(cloud[:, : 6 if cfg.colour else 3].astype(np.float32), ((0, 0), (0, int(shape[1] == 2))))
    finite = cloud[np.isfinite(cloud).all(axis=1)]
    kept = finite[((low <= finite[:, :3]) & (finite[:, :3] <= high)).all(axis=1)]
    dropped.update({"points": len(cloud), "NaN or inf": len(cloud) - len(finite), "cropped": len(finite) - len(kept)})
    check(len(finite), f"{where} has a cloud without one finite point; mend it or leave it out")
    if not len(kept):
        span = np.array([finite.min(axis=0), finite.max(axis=0)], float)[:, :3].round(3).tolist()
        raise UserError(f"{where} has a cloud that spans {span}, and crop={cfg.crop} leaves none; widen the crop")
    return farthest_points(kept, cfg.points)


def write_cache(episodes: Iterator[Episode], cfg: Config, folder: Path) -> None:
    """Crop and sample every cloud once, into flat arrays that can be memory-mapped."""
    index: Json = {"lengths": [], "groups": [], "dropped": Counter()}
    for where, group, parts in common.progress(episodes, "reading episodes"):
        lengths = [len(x) for found in parts.values() for x in found]
        check(len(set(lengths)) == 1, f"{where} has arrays of {lengths} frames; they must be equally long")
        if not lengths[0]:
            index["dropped"]["empty episodes"] += 1
            continue
        with common.reading(where):
            arrays = {k: np.hstack([x.reshape(len(x), -1) for x in parts[k]], dtype="f4") for k in ("state", "action")}
            raw = np.concatenate(parts["cloud"], axis=-1)
        check(np.isfinite(np.hstack([*arrays.values()])).all(), f"{where} has NaN or inf in a state or action; mend it")
        arrays["cloud"] = np.stack([preprocess(cloud, cfg, where, index["dropped"]) for cloud in raw])
        shapes = {key: list(x.shape[1:]) for key, x in arrays.items()}
        changed = common.differences(index.setdefault("shapes", shapes), shapes, shapes)
        check(not changed, f"{where} is unlike the first episode ({changed}); give each robot its own folder")
        for key, x in arrays.items():
            with (folder / key).open("ab") as file:
                file.write(x.tobytes())
        index["lengths"].append(len(raw))
        index["groups"].append(group)
    check(index["lengths"], "the dataset has no frames; name one that does")
    common.write_json(folder / "index.json", index)


def sources_of(cfg: Config) -> dict[str, float]:
    tasks = [META_WORLD + name.removesuffix("-v3") for name in cfg.task.lower().replace(",", " ").split()]
    given = common.sources(cfg.data).items()
    return {source: weight for path, weight in given for source in (tasks if tasks and path == "demo" else [path])}


def cache_of(source: str, cfg: Config) -> Path:
    path = Path(source).expanduser()
    if source == "demo":
        path = common.demo_data(cfg, "tabletop", "write_clouds", count=cfg.demos)
    elif source.startswith(META_WORLD):
        task = source.removeprefix(META_WORLD)
        path = common.demo_data(cfg, "meta_world", "write_demonstrations", task=task, count=cfg.demos, wide=cfg.wide)
    listing = path if path.is_file() else path / "episodes.jsonl"
    if listing.is_file():
        episodes, files = read_episode_folder(listing, cfg), [listing, *(file for *_, file in list_episodes(listing))]
    else:
        found = (path / "meta/episode_ends").is_dir()
        check(found, f"{path} has neither episodes.jsonl nor a zarr store's meta/episode_ends; name a folder that has")
        episodes, files = read_zarr(path, cfg), sorted(file for file in path.rglob("*") if file.is_file())
    settings = [cfg.cloud_keys, cfg.state_keys, cfg.action_keys, cfg.crop, cfg.points, cfg.colour]
    with common.reading(path):
        return common.cached(cfg, "pointcloud_policy", files, settings, partial(write_cache, episodes, cfg))


# -------------------------------------------------------------------------------------------------------- data: samples


def past_rows(cfg: Config) -> int:
    return cfg.history - 1 if cfg.past_actions else 0


class Domain:
    """Brings one domain's numbers to -1..1, and builds the model's input. `info` is what final/ stores of it."""

    def __init__(self, name: str, info: Json, cfg: Config, **own_settings: Any) -> None:
        self.name, self.info, self.middle, self.radius = name, info, {}, {}
        self.cfg = Config(**vars(cfg) | own_settings)
        for key, (low, high) in ((key, np.array(span, np.float32)) for key, span in info["spans"].items()):
            self.middle[key], self.radius[key] = (low + high) / 2, np.where(high - low < 1e-4, 1, (high - low) / 2)

    def encode(self, key: str, x: np.ndarray) -> np.ndarray:
        return ((x - self.middle[key]) / self.radius[key]).astype(np.float32)

    def decode(self, chunk: np.ndarray) -> np.ndarray:
        return chunk * self.radius["action"] + self.middle["action"]

    def inputs(self, rng: np.random.Generator, clouds: np.ndarray, states: np.ndarray, taken: np.ndarray) -> Json:
        """`taken` is up to Q latest actions. Before an episode's start there are zeros: repeating its first action, as
        we do its first frame, would give that action away."""
        past = np.zeros((past_rows(self.cfg), len(self.middle["action"])), np.float32)
        past[len(past) - len(taken) :] = self.encode("action", taken.reshape(-1, past.shape[1]))
        return {
            "domain": self.name,
            "cloud": self.encode("cloud", clouds),  # (H, P, C)
            "state": self.encode("state", states),  # (H, S)
            "past": past,  # (Q, A)
            "noise": rng.standard_normal((self.cfg.chunk, past.shape[1]), np.float32),
        }


class Frames:
    """Some episodes of one cache. An index is a frame; a sample is what the robot saw up to there and did next."""

    domain: Domain  # set once the statistics are known

    def __init__(self, cfg: Config, source: str, part: str, limit: int) -> None:
        self.source, self.cfg, self.folder = source, cfg, cache_of(source, cfg)
        index = common.read_json(self.folder / "index.json")
        self.shapes, self.fingerprint = index["shapes"], (self.folder / "fingerprint").read_text()
        self.bounds, groups = np.cumsum([0, *index["lengths"]]), sorted(set(index["groups"]), key=common.stable_hash)
        held_out = set(groups[: min(math.ceil(len(groups) / 10), 50, len(groups) - 1)] if part != "all" else [])
        self.wanted = [(group in held_out) == (part == "held out") for group in index["groups"]]
        self.rows = np.flatnonzero(np.repeat(self.wanted, index["lengths"]))[: limit or None]
        points = index["dropped"].pop("points")
        if part != "held out" and (report := ", ".join(f"{n:,} ({why})" for why, n in index["dropped"].items() if n)):
            common.say(f"{source} has {points:,} points; left out {report}")

    def __len__(self) -> int:
        return len(self.rows)

    def array(self, key: str) -> np.ndarray:
        return common.mapped(self.folder / key, "float32", *self.shapes[key])

    def window(self, index: int) -> Json:
        """A sample in the robot's own units. The episode's first frame and last action repeat beyond its ends."""
        cfg, row, actions = self.cfg, self.rows[index], self.array("action")
        start, end = self.bounds[np.searchsorted(self.bounds, row, side="right") - 1 :][:2]
        seen, ahead = np.maximum(row + np.arange(1 - cfg.history, 1), start), row + np.arange(cfg.chunk)
        taken = actions[max(row - past_rows(cfg), start) : row]
        return {
            "seen": (self.array("cloud")[seen], self.array("state")[seen], taken),
            "actions": actions[np.minimum(ahead, end - 1)],  # (T, A)
            "inside": ahead < end,
            "last": actions[max(row - 1, start)],  # for a baseline; at the start, to its advantage
        }

    def sample(self, index: int, rng: np.random.Generator) -> Json:
        cfg, window = self.cfg, self.window(index)
        clouds, states, taken = window["seen"]
        if cfg.jitter:
            clouds[..., :3] += cfg.jitter * rng.standard_normal(clouds[..., :3].shape, np.float32)
        if cfg.point_dropout:  # a dropped point becomes a copy of one that stays
            dropped = rng.random((*clouds.shape[:2], 1)) < rng.uniform(0, cfg.point_dropout)
            clouds = np.where(dropped, clouds[:, [rng.integers(cfg.points)]], clouds)
        sample = self.domain.inputs(rng, clouds, states, taken)
        sample["state"] += cfg.state_noise * rng.standard_normal(states.shape, np.float32)
        return sample | {"action": self.domain.encode("action", window["actions"]), "t": rng.integers(len(ALPHA_BAR))}


def measure_domain(sets: list[Frames]) -> Json:
    """The span of each number in the training frames; their mean action; and some episodes' actions, for replay."""
    blocks = [(frames, frames.rows[i : i + 4096]) for frames in sets for i in range(0, len(frames), 4096)]
    spans, replays, room = {}, [], 20_000
    for key, shape in sets[0].shapes.items():
        values = (frames.array(key)[rows].reshape(-1, shape[-1]) for frames, rows in blocks)
        lows, highs = zip(*((x.min(axis=0), x.max(axis=0)) for x in values), strict=True)
        spans[key] = [np.min(lows, axis=0).tolist(), np.max(highs, axis=0).tolist()]
    for i in np.flatnonzero(sets[0].wanted)[:30]:
        if room > 0:
            replays.append(sets[0].array("action")[slice(*sets[0].bounds[i : i + 2])].astype(float).round(5).tolist())
            room -= np.size(replays[-1])
    total = sum(frames.array("action")[rows].sum(axis=0, dtype=float) for frames, rows in blocks)
    return {"spans": spans, "mean_action": np.divide(total, sum(map(len, sets))).tolist(), "replays": replays}


def collate(samples: list[Json]) -> Batch:
    """Domains differ in their sizes, so each has its own part of the batch."""
    parts = {}
    for name in sorted({sample["domain"] for sample in samples}):
        own = [sample for sample in samples if sample["domain"] == name]
        parts[name] = {key: torch.from_numpy(np.stack([s[key] for s in own])) for key in own[0] if key != "domain"}
    return {"domains": parts, "counts": {"action": sum(sample["noise"].size for sample in samples)}}


def given_domain(source: str, cfg: Config) -> str:
    given = {Path(path).expanduser().resolve(): name for path, name in cfg.domains.items()}
    return given.get(Path(source).expanduser().resolve(), "")


def domain_of(source: str, cfg: Config) -> str:
    folder = Path(source).resolve().parent if source.endswith(".jsonl") else Path(source).resolve()
    name = given_domain(source, cfg) or folder.name.removeprefix(META_WORLD).removesuffix(".zarr")
    return re.sub(r"[^\w-]", "_", name)


def pick_domain(cfg: Config, assets: Json, *guesses: str) -> Domain:
    """The first of these names that the weights know; or else cfg.domain, or the only one that was last trained."""
    known, trained = assets["domains"], assets["trained"]
    name = next((guess for guess in guesses if guess in known), cfg.domain or trained[0] * (len(set(trained)) == 1))
    check(name in known, f"which of the domains {list(known)} is meant? Set domain=, or name it in domains=")
    return Domain(name, known[name], cfg, **{} if name in trained else known[name]["settings"])


def attach(frames: Frames, domain: Domain) -> Frames:
    sizes = {key: len(span[0]) for key, span in domain.info["spans"].items()}
    changed = common.differences(sizes, {key: shape[-1] for key, shape in frames.shapes.items()}, sizes)
    check(not changed, f"{frames.source} does not fit the domain {domain.name} ({changed}); name another in domains=")
    frames.domain = domain
    return frames


def load_data(cfg: Config, run: common.Run) -> tuple[list[Frames], dict[str, Frames], Json]:
    """The training sets, the validation sets by name, and the assets: all that the weights need beside them."""
    training, sources = cfg.mode in ("train", "prepare"), list(sources_of(cfg))
    assets = run.saved.assets if run.saved else {"domains": {}}
    if cfg.mode == "predict":
        return [], {}, assets
    split = [source for source in sources if not cfg.val_data and not source.startswith(META_WORLD)]
    train_sets = [Frames(cfg, s, "train" if s in split else "all", cfg.max_samples) for s in sources if training]
    if training and not (run.own and len(sources) == len(assets["trained"])):  # a store that was moved keeps its domain
        assets["trained"] = [domain_of(source, cfg) for source in sources]
        unnamed = [domain_of(source, cfg) for source in sources if not given_domain(source, cfg)]
        check(len(set(unnamed)) == len(unnamed), f"two folders in {sources} have one name; name theirs in domains=")
    for frames, name in zip(train_sets, assets["trained"], strict=False):
        common.say(f"{frames.source}: {'known' if name in assets['domains'] else 'new'} domain {name}")
        if name not in assets["domains"]:  # one that the weights know keeps its statistics
            own = [other for other, its in zip(train_sets, assets["trained"], strict=True) if its == name]
            assets["domains"][name] = measure_domain([other for other in own if other.shapes == frames.shapes])
        # For later runs, which may crop and sample otherwise for the domains that they add.
        own_keys = ("cloud_keys", "state_keys", "action_keys", "crop", "points")
        assets["domains"][name]["settings"] = {key: getattr(cfg, key) for key in own_keys}
        attach(frames, pick_domain(cfg, assets, name))

    val_sets = {}
    for name, source in common.val_sources(cfg.val_data).items():
        domain = pick_domain(cfg, assets, name, domain_of(source, cfg))
        val_sets[name] = attach(Frames(domain.cfg, source, "all", cfg.val_max_samples), domain)
    for i, (name, source) in enumerate(zip(score_names(sources), sources, strict=True)):
        if source in split and (training or not cfg.env):  # to score in a simulator needs no data
            domain = pick_domain(cfg, assets, assets["trained"][i] if training else domain_of(source, cfg))
            val_sets[name] = attach(Frames(domain.cfg, source, "held out", cfg.val_max_samples), domain)
    return train_sets, {name: frames for name, frames in val_sets.items() if len(frames)}, assets


def score_names(sources: list[str]) -> list[str]:
    return common.set_names([source.removeprefix(META_WORLD) for source in sources])


# ---------------------------------------------------------------------------------------------------------------- model


def sinusoids(places: Tensor, width: int) -> Tensor:
    angles = places[..., None] * 10_000 ** -torch.linspace(0, 1, width // 2, device=places.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def layers(*sizes: int) -> list[nn.Module]:
    return [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.LayerNorm(b), nn.ReLU())]


def mlp(inputs: int, hidden: list[int], outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden[0]), nn.ReLU(), *layers(*hidden), nn.Linear(hidden[-1], outputs))


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)  # (B, L, width) -> (B, heads, L, head size)


class Tokeniser(nn.Module):
    """Learned queries attend to a stem's vectors, so that the trunk gets equally many tokens from every domain.

    While a stem gives one vector, as here and upstream, the softmax is always 1 and this is only a linear map.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.heads, self.queries = cfg.heads, nn.Parameter(torch.empty(cfg.tokens, cfg.width))
        self.q, self.k, self.v = (nn.Linear(cfg.width, 32 * cfg.heads, bias=False) for _ in range(3))
        self.out = nn.Linear(32 * cfg.heads, cfg.width)

    def forward(self, x: Tensor) -> Tensor:
        """(B * H, vectors, D) -> (B * H, tokens, D)"""
        q, k, v = (split_heads(t, self.heads) for t in (self.q(self.queries[None]), self.k(x), self.v(x)))
        return self.out((((q @ k.mT) / 32**0.5).softmax(dim=-1) @ v).transpose(1, 2).flatten(2))


class Stems(nn.Module):
    def __init__(self, cfg: Config, state_size: int) -> None:
        super().__init__()
        self.per_point = nn.Sequential(*layers(6 if cfg.colour else 3, *cfg.cloud_widths))
        self.cloud = nn.Linear(cfg.cloud_widths[-1], cfg.width)
        self.state = mlp(state_size, [cfg.width, 2 * cfg.width], cfg.width)
        self.cloud_tokens, self.state_tokens = Tokeniser(cfg), Tokeniser(cfg)

    def forward(self, part: Batch) -> Tensor:
        """(B, H, P, C) and (B, H, S) -> (B, 2, H, tokens, D)"""
        points = part["cloud"].flatten(0, 1)
        if self.training and points.shape[1] > 4 * self.cloud.in_features:
            # Only the points that win a maximum get a gradient. In a large cloud it pays to find those first.
            with torch.no_grad():  # a few clouds at a time, for the memory's sake
                few = points.split(64 if points.is_cuda else 1)
                winners = torch.cat([self.per_point(clouds).max(dim=1).indices for clouds in few])
            points = points.take_along_dim(winners[..., None], dim=1)
        cloud = self.cloud(self.per_point(points).max(dim=1, keepdim=True).values)  # the points' order does not matter
        state = self.state(part["state"].flatten(0, 1)[:, None])
        tokens = (self.cloud_tokens(cloud), self.state_tokens(state))
        return torch.stack([x.unflatten(0, part["state"].shape[:2]) for x in tokens], dim=1)


class TrunkBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attention = nn.MultiheadAttention(width, heads, add_bias_kv=True, batch_first=True)  # a key to rest on
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        x = x + self.attention(h, h, h)[0]
        return x + self.mlp(self.mlp_norm(x))


class Trunk(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        check(cfg.width % (2 * cfg.heads) == 0, f"width={cfg.width} must be a multiple of twice heads={cfg.heads}")
        self.modalities = nn.Parameter(torch.empty(2, cfg.width))
        self.layers = nn.ModuleList(TrunkBlock(cfg.width, cfg.heads) for _ in range(cfg.layers))

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, 2, H, tokens, D) -> c (B, D)"""
        code = sinusoids(torch.arange(tokens.shape[1:4].numel(), device=tokens.device), tokens.shape[-1])
        x = (tokens + self.modalities[:, None, None] + code[: tokens.shape[2], None]).flatten(1, 3) + code
        for layer in self.layers:
            x = layer(x)
        return x.mean(dim=1)


def cosine_schedule(steps: int = 100) -> np.ndarray:
    """alpha_bar: the share of the signal's variance that is left at each step (Nichol and Dhariwal 2021)."""
    signal = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.cumprod(np.maximum(signal[1:] / signal[:-1], 0.001))


ALPHA_BAR = cosine_schedule()


def unit(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv1d(inputs, outputs, 5, padding=2), nn.GroupNorm(8, outputs), nn.Mish())


class Residual(nn.Module):
    """Two convolutions over time; between them, the condition scales and shifts each channel (FiLM)."""

    def __init__(self, inputs: int, outputs: int, condition: int) -> None:
        super().__init__()
        self.first, self.second = unit(inputs, outputs), unit(outputs, outputs)
        self.film = nn.Linear(condition, 2 * outputs)
        self.skip = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(condition)[..., None].chunk(2, dim=1)
        return self.second(scale * self.first(x) + shift) + self.skip(x)


class UNet(nn.Module):
    """Diffusion Policy's (Chi et al. 2023): each level down halves the time axis, and each level up restores it."""

    def __init__(self, cfg: Config, action_size: int) -> None:
        super().__init__()
        widths, width = cfg.head_widths, cfg.width
        self.embed_t = nn.Sequential(nn.Linear(width, 4 * width), nn.Mish(), nn.Linear(4 * width, width))

        def level(inputs: int, outputs: int, resample: nn.Module) -> nn.ModuleList:
            blocks = [Residual(inputs, outputs, 2 * width), Residual(outputs, outputs, 2 * width)]
            return nn.ModuleList([*blocks, resample])

        halves = [*(nn.Conv1d(w, w, 3, stride=2, padding=1) for w in widths[:-1]), nn.Identity()]
        self.down = nn.ModuleList(map(level, [action_size, *widths], widths, halves))
        self.middle = level(widths[-1], widths[-1], nn.Identity())
        self.up = nn.ModuleList(level(2 * a, b, nn.ConvTranspose1d(b, b, 4, 2, 1)) for a, b in pairwise(widths[::-1]))
        self.output = nn.Sequential(unit(widths[0], widths[0]), nn.Conv1d(widths[0], action_size, 1))

    def forward(self, x: Tensor, t: Tensor, c: Tensor, past: Tensor) -> Tensor:
        """A guess (B, T, A) from the noisy chunk x. The past actions stand before it, clean, at every step."""
        condition = F.mish(torch.cat([self.embed_t(sinusoids(t, c.shape[1])), c], dim=-1))
        length = past.shape[1] + x.shape[1]
        skips: list[Tensor] = []
        h = F.pad(torch.cat([past, x], dim=1).mT, (0, -length % 2 ** len(self.up)))  # so that any length halves evenly
        levels: list[Any] = [*self.down, self.middle, *self.up]
        for depth, (first, second, resample) in enumerate(levels):
            if depth > len(self.down):
                h = torch.cat([h, skips.pop()], dim=1)
            h = second(first(h, condition), condition)
            if depth < len(self.down):
                skips.append(h)
            h = resample(h)
        return self.output(h).mT[:, past.shape[1] : length]


class MLPHead(nn.Module):
    """One guess for each observation: where the demonstrations take two routes, it is their mean."""

    def __init__(self, cfg: Config, action_size: int) -> None:
        super().__init__()
        self.mlp = mlp(cfg.width + past_rows(cfg) * action_size, cfg.head_widths, cfg.chunk * action_size)

    def forward(self, x: Tensor, t: Tensor, c: Tensor, past: Tensor) -> Tensor:
        return self.mlp(torch.cat([c, past.flatten(1)], dim=1)).tanh().view_as(x)


class Model(nn.Module):
    def __init__(self, cfg: Config, assets: Json) -> None:
        super().__init__()
        check(cfg.head == "diffusion" or cfg.target == "action", "head=mlp sees no noise; set target=action")
        self.cfg, self.assets, self.trunk = cfg, assets, Trunk(cfg).requires_grad_(not cfg.freeze_trunk)
        self.stems, self.heads, self.places = nn.ModuleList(), nn.ModuleList(), list(assets["domains"])
        for name, info in assets["domains"].items():
            state_size, action_size = (len(info["spans"][key][0]) for key in ("state", "action"))
            head = (UNet if cfg.head == "diffusion" else MLPHead)(cfg, action_size)
            self.stems.append(Stems(cfg, state_size).requires_grad_(name in assets["trained"]))
            self.heads.append(head.requires_grad_(name in assets["trained"]))
        self.blocks = list(self.trunk.layers)  # what FSDP shards by: it needs every rank to run each of them

    def conditions(self, parts: dict[str, Batch]) -> list[tuple[Batch, nn.Module, Tensor]]:
        """Each domain's part of the batch, its head, and its c. The trunk runs once, on all of them."""
        places = [self.places.index(name) for name in parts]
        tokens = [self.stems[i](part) for i, part in zip(places, parts.values(), strict=True)]
        c = self.trunk(torch.cat(tokens)).split([len(x) for x in tokens])
        return list(zip(parts.values(), (self.heads[i] for i in places), c, strict=True))

    def forward(self, batch: Batch) -> list[Tensor]:
        """For each domain in the batch, the head's guess (B, T, A) from a noisy copy of each recorded chunk."""
        # A domain that this batch lacks gets a gradient of zero, not none: FSDP needs the same gradients on all ranks.
        absent = [i for i, name in enumerate(self.places) if name not in batch["domains"]]
        zero = sum(0 * p.flatten()[0] for i in absent for net in (self.stems, self.heads) for p in net[i].parameters())
        guesses = []
        for part, head, c in self.conditions(batch["domains"]):
            alpha_bar = torch.from_numpy(ALPHA_BAR).to(part["noise"], non_blocking=True)[part["t"], None, None]
            noisy = alpha_bar.sqrt() * part["action"] + (1 - alpha_bar).sqrt() * part["noise"]
            guesses.append(head(noisy, part["t"], c, part["past"]).float() + zero)
        return guesses

    def generate(self, batch: Batch) -> Tensor:
        """Normalised chunks (B, T, A) for a batch of one domain, from its noise by DDIM (Song et al. 2021)."""
        cfg, ((part, head, c),) = self.cfg, self.conditions(batch["domains"])
        x, steps = part["noise"], cfg.ddim_steps if cfg.head == "diffusion" else 1
        # Ten steps are 90, 80, ..., 0. However few there are, the first must be one that pure noise looks like.
        times = np.linspace(max(100 - 100 // steps, 80), 0, steps).round().astype(int).tolist()
        for t, (now, then) in zip(times, pairwise([*ALPHA_BAR[times], 1.0]), strict=True):
            guess = head(x, torch.full((len(x),), t, device=x.device), c, part["past"]).float()
            clean = ((x - (1 - now) ** 0.5 * guess) / now**0.5 if cfg.target == "noise" else guess).clamp(-1, 1)
            x = then**0.5 * clean + (1 - then) ** 0.5 * (x - now**0.5 * clean) / (1 - now) ** 0.5
        return x


def public_weights(model: Model) -> common.Weights:
    """There are none: every part is trained from scratch."""
    return {}


def init_tensor(name: str, shape: torch.Size) -> Tensor:
    """A fresh value for a parameter that no checkpoint provides."""
    if name.endswith("film.bias"):
        return (torch.arange(shape[0]) < shape[0] // 2).float()  # a scale of 1 and a shift of 0
    if re.search(r"(per_point|state)\.0\.bias", name):  # at 0, the norm after it would hide how far a point is
        return torch.randn(shape) * 0.5
    if "bias" in name or name.endswith("modalities"):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    small = name.startswith("trunk") or name.endswith("output.1.weight")
    return torch.randn(shape) * (0.02 if small else 1 / math.sqrt(math.prod(shape[1:])))


# ----------------------------------------------------------------------------------------------------------------- loss


def loss_sums(guesses: list[Tensor], batch: Batch, cfg: Config) -> dict[str, Tensor]:
    """A sum, never a mean: main divides by the number of action entries in the whole batch."""
    targets = [part[cfg.target] for part in batch["domains"].values()]
    return {"action": torch.stack([(x - y).square().sum() for x, y in zip(guesses, targets, strict=True)]).sum()}


@torch.no_grad()
def update_average(optimizer: torch.optim.Optimizer, step: int, most: float) -> None:
    """An exponential moving average of the weights. It lives beside Adam's moments, so it is sharded and saved as they
    are. Its memory grows with the step, so that the random start is soon forgotten."""
    for parameter, state in optimizer.state.items():
        if "ema" not in state:
            state["ema"] = parameter.detach().clone()
    averages = [state["ema"] for state in optimizer.state.values()]
    torch._foreach_lerp_(averages, list(optimizer.state), 1 - min(most, 1 - step**-0.75))


@contextmanager
def averaged(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """The model holds the average for a while."""
    own = {parameter: parameter.detach().clone() for parameter in optimizer.state}
    for parameter in own:
        parameter.detach().copy_(optimizer.state[parameter]["ema"])
    yield
    for parameter, value in own.items():
        parameter.detach().copy_(value)


# ----------------------------------------------------------------------------------------------------------- evaluation


@torch.no_grad()
def sample_actions(model: Model, domain: Domain, samples: list[Json]) -> np.ndarray:
    """One chunk for each sample, in the robot's units: (B, T, A)."""
    batch = common.to_device(collate(samples), model.trunk.modalities.device)
    return domain.decode(model.generate(batch).cpu().numpy())


def chunks_for(model: Model, frames: Frames, run: common.Run) -> np.ndarray:
    def work(indices: range) -> np.ndarray:
        samples = [frames.domain.inputs(np.random.default_rng(i), *frames.window(i)["seen"]) for i in indices]
        return sample_actions(model, frames.domain, samples)

    return np.stack(common.in_batches(run, range(len(frames)), "sampling actions", work))


def score_set(model: Model, frames: Frames, run: common.Run) -> Json:
    """Open loop: sampled against recorded chunks, with each action scaled to -1..1, and padding left out."""
    windows = map(itemgetter("actions", "inside", "last"), map(frames.window, range(len(frames))))
    recorded, inside, last = map(np.stack, zip(*windows, strict=True))
    guesses = {"action_mse": chunks_for(model, frames, run), "action_mse_mean": frames.domain.info["mean_action"]}
    guesses["action_mse_repeat"] = last[:, None]
    errors = {key: ((x - recorded) / frames.domain.radius["action"])[inside] for key, x in guesses.items()}
    return {key: float(np.square(x).mean(dtype=float)) for key, x in errors.items()} | {"samples": len(frames)}


def simulators(cfg: Config) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """For each: the name that its scores get, its domain, and what makes one."""
    if cfg.env:
        sys.path.append(".")
        module, _, factory = cfg.env.partition(":")
        with common.reading(f"env={cfg.env} as module:factory"):
            make_env = getattr(importlib.import_module(module), factory)
        yield "", "", make_env
        return
    for name, source in zip(score_names(sources := list(sources_of(cfg))), sources, strict=True):
        if source.startswith(META_WORLD):
            task = source.removeprefix(META_WORLD)
            yield name, domain_of(source, cfg), partial(common.demo("meta_world").MetaWorld, task, cfg.wide)
        elif source == "demo" and not cfg.val_data:
            yield name, domain_of(source, cfg), common.demo("tabletop").CloudTabletop


FIRST_SCENE = 1_000_000  # far from the seeds of the demonstrations


class Rollout:
    """One episode in a simulator. With a twin, the cloud comes from that: another layout, given the same actions."""

    def __init__(self, policy: "Policy", scene: int, env: Any, twin: Any = None) -> None:
        self.policy, self.env, self.twin = copy.copy(policy), env, twin
        self.policy.reset(seed=scene)
        self.seen = env.reset(seed=FIRST_SCENE + scene)[0]
        self.other = twin.reset(seed=2 * FIRST_SCENE + scene)[0] if twin else {}
        self.success: bool | None = None
        self.film: list[np.ndarray] = []

    def look(self) -> None:
        self.policy.look(self.seen | {"point_cloud": (self.other or self.seen).get("point_cloud")})
        if not self.policy.queue:
            self.film.append(self.policy.clouds[-1])

    def act(self) -> None:
        action = self.policy.next_action()
        self.seen, _, terminated, truncated, info = self.env.step(action)
        if self.twin:
            self.other, _, *over, _ = self.twin.step(action)
            self.twin = None if any(over) else self.twin  # its last cloud stays
        if terminated or truncated or info.get("success"):
            check("success" in info, f'the simulator must end an episode with info["success"], not {list(info)}')
            self.success = bool(info["success"])


def side_by_side(rollouts: list[Rollout]) -> list[Rollout]:
    """Play them to their ends. They run out of actions together, so their chunks are sampled in one batch."""
    while running := [rollout for rollout in rollouts if rollout.success is None]:
        for rollout in running:
            rollout.look()
        if not running[0].policy.queue:
            plan([rollout.policy for rollout in running])
        for rollout in running:
            rollout.act()
    return rollouts


def replay(env: Any, scene: int, recorded: list[Any]) -> bool:
    """A demonstration's actions, on a new layout, without looking."""
    env.reset(seed=FIRST_SCENE + scene)
    for action in np.array(recorded[scene % len(recorded)], np.float32):
        *_, terminated, truncated, info = env.step(action)
        if terminated or truncated or info.get("success"):
            break
    return bool(info.get("success"))


def wilson(share: float, count: int) -> tuple[float, float]:
    """The 95% confidence interval of a success rate. Unlike mean ± 2 sd, it has some width at 0 and 1."""
    pull = 1.959964**2 / count
    spread = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (share + pull / 2 - spread) / (1 + pull), (share + pull / 2 + spread) / (1 + pull)


def closed_loop(policy: "Policy", make_env: Callable[[], Any], run: common.Run, name: str) -> Json:
    envs: list[Any] = []

    def work(scenes: range) -> Iterator[Json]:
        envs.extend(make_env() for _ in range(2 * len(scenes) - len(envs)))
        own = side_by_side([Rollout(policy, scene, envs[2 * i]) for i, scene in enumerate(scenes)])
        wrong = side_by_side([Rollout(policy, scene, *envs[2 * i : 2 * i + 2]) for i, scene in enumerate(scenes)])
        for scene, a, b in zip(scenes, own, wrong, strict=True):
            blind, film = replay(envs[0], scene, policy.domain.info["replays"]), a.film if scene < 3 else []
            yield {"success": a.success, "success_wrong_cloud": b.success, "success_replay": blind, "film": film}

    episodes = common.in_batches(run, range(run.cfg.eval_scenes), "rollouts", work, most=10)  # simulators can be large
    for env in envs:
        getattr(env, "close", lambda: None)()
    cells = [("success" if e["success"] else "no success", np.stack(e["film"])) for e in episodes[:3]]
    common.figure(run.path(f"rollouts {name}", ".png"), 10, 3.4, partial(draw_clouds, cells))
    rates = {key: sum(e[key] for e in episodes) / len(episodes) for key in episodes[0] if key != "film"}
    return rates | dict(zip(["success_low", "success_high"], wilson(rates["success"], len(episodes)), strict=True))


def draw_clouds(cells: list[tuple[str, np.ndarray]], figure: Any) -> None:
    """Titled series of clouds (N, P, C), as the policy sees them. Time runs from blue to red."""
    for i, (title, clouds) in enumerate(cells):
        shown = clouds[np.unique(np.linspace(0, len(clouds) - 1, 8, dtype=int)), :512, :3]
        axes = figure.add_subplot(1, len(cells), i + 1, projection="3d", xlabel="x", ylabel="y")
        axes.scatter(*shown.reshape(-1, 3).T, s=5, c=np.arange(len(shown)).repeat(shown.shape[1]), cmap="coolwarm")
        axes.set_title(title, parse_math=False)
        axes.locator_params(nbins=3)


def evaluate(model: Model, val_sets: dict[str, Frames], run: common.Run) -> dict[str, Json]:
    cfg, scores = run.cfg, {name: score_set(model, frames, run) for name, frames in val_sets.items()}
    known = list(model.assets["domains"])
    for name, domain, make_env in simulators(cfg) if cfg.eval_scenes else []:
        check(not domain or cfg.domain or domain in known, f"the weights know {known}, not {domain}; set domain=")
        scores[name] = scores.get(name, {}) | closed_loop(Policy(model, domain), make_env, run, name)
    return scores


# ----------------------------------------------------------------------------------------------------------- prediction


class Policy:
    """A trained model in a robot's loop: reset(), then call it with every observation, and carry out what it returns.

    An observation is a dict with "state" (S,) and "point_cloud" (any number of points, 3 or 6), in the units of the
    data. Most clouds are never looked at, so "point_cloud" may be a function that returns one.
    """

    def __init__(self, model: Model, domain: str = "") -> None:
        self.domain = pick_domain(model.cfg, model.assets, domain)
        self.model, self.cfg = model, self.domain.cfg
        self.reset()

    @classmethod
    def load(cls, path: str | Path, device: str = "cpu", **settings: Any) -> "Policy":
        """From final/, a run folder or a hub name. `settings` are keys such as domain, execute and ddim_steps."""
        return cls(common.load_model(__name__, path, device, settings))

    def reset(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        self.clouds: deque[np.ndarray] = deque(maxlen=self.cfg.history)
        self.states: deque[np.ndarray] = deque(maxlen=self.cfg.history)
        self.taken: deque[np.ndarray] = deque(maxlen=past_rows(self.cfg))
        self.queue: list[np.ndarray] = []

    def look(self, observation: Json) -> None:
        if len(self.queue) >= self.cfg.history:  # it would be forgotten before the next chunk
            return
        cloud, size = observation.get("point_cloud"), len(self.domain.middle["state"])
        check(cloud is not None and "state" in observation, 'an observation needs "point_cloud" and "state"')
        cloud, state = np.asarray(cloud() if callable(cloud) else cloud), np.array(observation["state"], np.float32)
        check(state.shape == (size,) and np.isfinite(state).all(), f"the state must be {size} finite numbers")
        copies = 1 if self.clouds else self.cfg.history
        self.clouds.extend([preprocess(cloud, self.cfg, "the observation", Counter())] * copies)
        self.states.extend([state] * copies)

    def next_action(self) -> np.ndarray:
        self.taken.append(action := self.queue.pop(0))
        return action.copy()

    def __call__(self, observation: Json) -> np.ndarray:
        """The action (A,) to take now."""
        self.look(observation)
        if not self.queue:
            plan([self])
        return self.next_action()


def plan(policies: list[Policy]) -> np.ndarray:
    """Sample the next chunk for copies of one policy, in one batch."""
    samples = [p.domain.inputs(p.rng, np.array(p.clouds), np.array(p.states), np.array(p.taken)) for p in policies]
    chunks = sample_actions(policies[0].model, policies[0].domain, samples)
    for policy, chunk in zip(policies, chunks, strict=True):
        policy.queue = list(chunk[: policy.cfg.execute])
    return chunks


def predict(model: Model, run: common.Run) -> None:
    """One chunk for an observation in an .npz, or one for every frame of a dataset."""
    cfg, path = run.cfg, run.input("an .npz with one observation, or a dataset")
    if path.suffix.lower() == ".npz":
        policy = Policy(model)
        with common.reading(path):
            policy.look(dict(np.load(path)))
        arrays = {"actions": plan([policy])[0]}
    else:
        domain = pick_domain(cfg, model.assets, cfg.domain or domain_of(cfg.input, cfg))
        frames = attach(Frames(domain.cfg, cfg.input, "all", cfg.max_samples), domain)
        episodes = frames.bounds[1:].searchsorted(frames.rows, side="right")
        arrays = {"actions": chunks_for(model, frames, run), "episode": episodes}
    if common.RANK == 0:
        with (output := run.output("actions.npz")).open("wb") as file:
            np.savez(file, **arrays)
        common.say(f"wrote actions of shape {arrays['actions'].shape}, in the robot's units, to {output}")


# ----------------------------------------------------------------------------------------------------------------- main


def param_groups(model: Model, cfg: Config) -> list[Json]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "peak_lr": cfg.lr, "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "peak_lr": cfg.lr, "weight_decay": 0.0},
    ]


def main(cfg: Config, run: common.Run) -> None:
    train_sets, val_sets, assets = load_data(cfg, run)
    if cfg.mode == "prepare":
        return common.say(f"ready: {sum(map(len, train_sets)):,} training frames, cached in {cfg.cache_dir}")
    with torch.device("meta"):  # shapes only: each rank then fills in its own rows
        model = Model(cfg, assets)
    net = common.distribute(run, model, init_tensor, public_weights(model))
    if cfg.mode != "train":
        with common.evaluating(run, model):
            return predict(model, run) if cfg.mode == "predict" else run.log_eval(0, evaluate(model, val_sets, run))

    optimizer = torch.optim.AdamW(param_groups(model, cfg), betas=tuple(cfg.betas), fused=True)
    stream = common.Stream(Config(**vars(cfg) | {"data": sources_of(cfg)}), train_sets, collate)
    step = run.resume(model, optimizer, stream)
    cells = [(frames.domain.name, frames.array("cloud")[frames.rows[:1]]) for frames in train_sets]
    common.figure(run.path("clouds", ".png"), 4 * len(cells), 4, partial(draw_clouds, cells))
    loader = common.train_loader(run, stream, step)
    while not run.stopping(step):
        if run.eval_due(step):
            with averaged(optimizer), common.evaluating(run, model):
                run.log_eval(step, evaluate(model, val_sets, run))
        if step == run.steps:
            with averaged(optimizer):
                return run.finish(try_next="mode=eval execute=1")

        batches, counts = next(loader)
        for batch in batches:
            with common.sync_gradients(net, batch is batches[-1]):
                with run.autocast():
                    sums = loss_sums(net(batch), batch, cfg)
                terms = {key: batch["weight"] * sums[key] / max(counts[key], 1) for key in sums}
                loss = torch.stack(list(terms.values())).sum()
                (loss * common.WORLD_SIZE).backward()  # DDP and FSDP average over the ranks, and we want the sum
            run.add_losses(terms)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * common.lr_factor(run, step)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        update_average(optimizer, step, cfg.ema)

        run.log_train(step, grad_norm)
        if run.save_due(step):
            run.save(step)


if __name__ == "__main__":
    common.launch(main, config, KEYS)
