"""A reward model for robots, after Robometer (github.com/robometer/robometer) and ReWiND (Zhang et al. 2025).

It watches a clip with an instruction, and says at each frame how far the task has got and whether it is done. Given a
second clip, it also says which is better. No frame needs a label: in a successful episode, progress is taken to grow
with time, and failures are made by playing it backwards or giving it another task's instruction.

    | instruction | frame PROG frame PROG ... | SPLIT | frame PROG frame PROG ... | PREF |  -> causal transformer
                    clip A: progress and success at each PROG   clip B                "A is better"

Objective: cross-entropy of binned progress + balanced cross-entropy of success + cross-entropy of the preference.
model=robometer reads the sequence with a vision-language model; model=rewind, with a small transformer over one vector
a frame.

    torchrun recipes/reward_model.py                              # the tabletop demo, minutes on a CPU
    torchrun recipes/reward_model.py configs/reward_model_smolvlm_lora.py data=path/to/episodes
    python recipes/reward_model.py mode=predict init_from=out/reward_model input=video.mp4 task="close the drawer"

Departures from the papers: a caption loss, which stands in for pretraining when the tower starts from scratch; one
prompt for single clips and pairs; a rewound clip shares its start and peak with its rival; episodes of different
quality are compared whole; the success loss is balanced. docs/reward_model.md has the rest.

Shapes: B batch, C clips in it (one or two a sample), F different frames in those, T frames in a clip, P pixels a side,
n tokens a frame, L tokens, D backbone width, W width that the heads read, K bins, N frames in an episode.
"""

import json
import math
import re
import shlex
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
    "data": "demo",  # demo, an episode folder, or {path: repeats per epoch}
    "val_data": "",  # a path or {name: path}; by default a fifth of the episodes, 400 at most, is held out
    "max_samples": 0,  # use only the first N episodes of each training set; 0: all
    "val_max_samples": 0,  # the same for each validation set
    "demo_episodes": 4000,  # the size of data=demo
    "episode_frames": 32,  # training and validation keep at most this many frames of an episode, evenly spaced
    "success_cutoff": {},  # {data_source: the share of an episode after which its task is done}; by default 1
    "target": "absolute_first_frame",  # or absolute_wrt_total_frames: see progress_of
    "pair_share": 0.3,  # the chance that a successful episode gives a pair, not a single clip
    "pairs": {"rewind": 1, "reverse": 1, "worse": 1, "other_task": 1},  # weights of the ways to make a losing clip
    "singles": {"forward": 1, "reverse": 1, "rewind": 1, "wrong_instruction": 1},  # weights of the single clips
    "whole_share": 0.3,  # the chance that a clip spans its whole episode; few others would reach the success
    # Model
    "model": "robometer",  # robometer or rewind
    "backbone": "tiny",  # tiny (from scratch), or a SmolVLM by hub name or folder; rewind uses its tower and words
    "features": "tower",  # for rewind, arrays: video_embeddings and text_embedding from each episode's .npz
    "clip_frames": 8,  # T
    "image_size": 48,  # P: frames are resized to this square
    "patch_size": 8,  # of the tiny tower, which gives 4 tokens a frame
    "width": 64,  # of the tiny backbone, and of ReWiND's transformer
    "layers": 2,  # the same
    "heads": 4,  # the same
    "bins": 10,  # K; 1: a single number, trained by squared error
    "lora_rank": 0,  # above 0: freeze the decoder and train adapters of this rank on its linear layers
    "lora_alpha": 16.0,  # an adapter's output is scaled by lora_alpha / lora_rank
    # Training
    "freeze_vision": False,  # never train the tower
    "cache_features": True,  # run a frozen tower over each frame only once; false, for data that is seen only once
    "caption_weight": 0.5,  # of a loss that guesses the instruction's words from each frame alone; 0: as published
    "dropout": 0.0,  # in the heads, and in ReWiND's transformer
    "steps": 4200,  # optimizer steps
    "epochs": 0.0,  # or passes over the episodes; the one set later wins
    "batch_size": 16,  # clips or pairs in one optimizer step, over all processes
    "lr": 2.5e-3,  # peak rate
    "min_lr_ratio": 0.02,  # where the schedule ends, as a share of the peak
    "warmup_steps": 0.03,  # steps, or below 1 a share of the run
    "schedule": "linear",  # cosine, linear or constant
    "weight_decay": 0.05,  # on matrices only
    "betas": [0.9, 0.95],  # AdamW's
    "grad_clip": 1.0,  # the largest gradient norm; 0: no clipping
    "seed": 0,  # for the weights, the sample order and the clips
    # Evaluation and use
    "eval_every": 2100,  # steps between evaluations, which also run first and last; 0: none
    "best_metric": {"val/kendall_tau": "max"},  # what keep_best goes by; with no failures to rank, val/progress_mae
    "task": "",  # the instruction, for mode=predict on one video
    **common.RUN_KEYS,  # out_dir, init_from, strategy, logging, checkpoints: see --help
}


def weights_of(key: str) -> common.Rule:
    names = list(config[key])
    return (lambda v: set(v) <= set(names) and min(v.values()) >= 0 < sum(v.values()), f"weights for some of {names}")


KEYS = common.Keys(
    method="reward_model",
    base="model backbone features image_size patch_size width layers heads".split(),
    model="target clip_frames bins lora_rank lora_alpha".split(),
    carried="demo_episodes episode_frames success_cutoff freeze_vision".split(),
    free=["task", "cache_features"],
    rules={
        "target": common.one_of("absolute_first_frame", "absolute_wrt_total_frames"),
        "model": common.one_of("robometer", "rewind"),
        "features": common.one_of("tower", "arrays"),
        "success_cutoff": (lambda v: all(0.5 <= x <= 1 for x in v.values()), "like {'droid': 0.95}, from 0.5 to 1"),
        "best_metric": (
            lambda v: common.RULES["best_metric"][0](v) and not re.search(r"\bvoc(_blind)?'", str(v)),
            "like {'val/progress_mae': 'min'}, and not VOC, which a model that sees nothing can max out",
        ),
        "width": (lambda v: v > 0 and v % 16 == 0, "a multiple of 16"),
        **{key: weights_of(key) for key in ("pairs", "singles")},
        **dict.fromkeys(["clip_frames", "episode_frames"], (lambda v: v >= 3, "3 or more")),
        **dict.fromkeys("pair_share whole_share dropout".split(), common.FRACTION),
        **dict.fromkeys("demo_episodes image_size patch_size layers heads bins".split(), common.POSITIVE),
    },
)

# -------------------------------------------------------------------------------------------------------- data: on disk

LABELS = ["failure", "suboptimal", "successful"]
ALIASES = {"fail": "failure", "failed": "failure", "success": "successful", "optimal": "successful"}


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


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """(height, width, 3) uint8 -> (P, P, 3). Training and the robot both see their frames through this."""
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not 0 < min(image.shape) <= max(image.shape) <= 8192:
        raise ValueError(f"{image.dtype} {image.shape} is not uint8 (height, width, 3), of at most 8,192 a side")
    if image.shape[:2] == (size, size):
        return image
    pixels = torch.from_numpy(image.copy()).permute(2, 0, 1)[None]
    return F.interpolate(pixels, (size, size), mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


class Video(NamedTuple):
    """One camera's view of an episode."""

    where: str  # for messages
    row: Json  # of episodes.jsonl, with its labels in their plain form
    file: Path
    camera: str
    arrays: Path | None


def label_of(text: Any) -> str:
    word = re.sub(r"[\s_-]", "", str(text).lower())
    return ALIASES.get(word, word)


def list_videos(name: str | Path) -> tuple[Path, list[Video]]:
    """An episode folder's list, and what it lists."""
    path, videos = Path(name).expanduser(), []
    listing = path if path.suffix.lower() in (".jsonl", ".json") else path / "episodes.jsonl"
    convert = shlex.join(["python", "tools/convert.py", "episodes", str(path), "NEW_FOLDER"])
    check(listing.is_file(), f"{listing} does not exist; for LeRobot, Robometer's table or bare videos, run: {convert}")
    for where, row in read_jsonl(listing):
        check(isinstance(row.get("task"), str) and row.get("frames"), f'{where} needs a "task" and its "frames"')
        with common.reading(f"partial_success in {where} as a number"):
            share = row.get("partial_success")
            share = None if str(share).lower() in ("none", "", "nan") else float(str(share))  # a table's blanks
        check(share is None or 0 <= share <= 1, f"{where}: partial_success must be from 0 to 1")
        implied = "successful" if share in (None, 1) else "suboptimal" if share else "failure"
        label = label_of(row.get("quality_label") or implied)
        check(label in LABELS, f"{where}: quality_label {row.get('quality_label')!r} must be one of {LABELS}")
        row |= {"task": " ".join(row["task"].split()), "quality_label": label, "partial_success": share}
        for camera, file in (row["frames"] if isinstance(row["frames"], dict) else {"frames": row["frames"]}).items():
            file, arrays = (listing.parent / str(name) for name in (file, row.get("arrays") or file))
            for needed in (file, arrays):
                check(needed.is_file(), f"{where}: {needed} does not exist; paths start at the list's folder")
            videos.append(Video(where, row, file, camera, arrays if arrays.suffix.lower() == ".npz" else None))
    return listing, videos


def read_frames(file: Path, camera: str = "frames") -> Iterable[np.ndarray]:
    if file.suffix.lower() != ".npz":
        return read_video(file)
    with common.reading(file), np.load(file) as held:
        frames = held[camera if camera in held else next(iter(held)) if len(held) == 1 else "frames"]
    check(frames.ndim == 4, f"{file}: frames must be uint8, of shape (frames, height, width, 3)")
    return frames


def thin(count: int, most: int) -> np.ndarray:
    """At most `most` of range(count), evenly spaced, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def some_frames(video: Video, most: int) -> tuple[Iterator[np.ndarray], int]:
    """The thinned frames, and how many there were. A video is decoded twice, and never held whole."""
    frames = read_frames(video.file, video.camera)
    count = len(frames) if isinstance(frames, np.ndarray) else sum(1 for _ in read_video(video.file))
    kept = set(thin(count, most).tolist())
    return (frame for i, frame in enumerate(frames) if i in kept), count


def read_arrays(video: Video, *names: str) -> Json:
    if video.arrays is None:
        return {}
    with common.reading(video.arrays), np.load(video.arrays) as held:
        arrays = {name: held[name].astype(np.float32) for name in names if name in held}
    check(all(np.isfinite(x).all() for x in arrays.values()), f"{video.arrays} has NaN or inf; mend it")
    return arrays


def read_vectors(video: Video) -> tuple[np.ndarray, np.ndarray]:
    """ReWiND's inputs: a vector for each frame, and one for the instruction."""
    arrays = read_arrays(video, "video_embeddings", "text_embedding")
    cure = "run: python tools/convert.py embed FOLDER NEW_FOLDER"
    check([x.ndim for x in arrays.values()] == [2, 1], f"{video.where} lacks its two arrays of embeddings; {cure}")
    return arrays["video_embeddings"], arrays["text_embedding"]


def write_cache(videos: list[Video], cfg: Config, folder: Path) -> None:
    """Decode everything once, into one flat array that can be memory-mapped."""
    index: Json = {"episodes": [], "sentences": {}, "skipped": 0}
    with (folder / "inputs").open("wb") as file:
        for video in common.progress(videos, "reading episodes"):
            row, sentence = video.row, np.zeros(0)
            if cfg.features == "arrays":
                vectors, sentence = read_vectors(video)
                inputs, count = list(vectors[thin(len(vectors), cfg.episode_frames)]), len(vectors)
            else:
                frames, count = some_frames(video, cfg.episode_frames)
                with common.reading(video.file):
                    inputs = [resize(frame, cfg.image_size) for frame in frames]
            if count < 3:
                index["skipped"] += 1
                continue
            layout = {"shape": list(inputs[0].shape), "sentence": len(sentence)}
            changed = common.differences(index.setdefault("layout", layout), layout, layout)
            check(not changed, f"{video.where} is unlike the first episode ({changed}); embed them all alike")
            truth = read_arrays(video, "progress").get("progress")
            sound = truth is None or (truth.shape == (count,) and 0 <= truth.min() <= truth.max() <= 1)
            check(sound, f"{video.where}: its progress array must have one value from 0 to 1 for each frame")
            file.write(np.stack(inputs).tobytes())
            index["sentences"].setdefault(row["task"], sentence.tolist())
            index["episodes"].append(
                {key: row.get(key) for key in ("task", "quality_label", "partial_success", "data_source")}
                | {"length": len(inputs), "group": str(row.get("episode", row["frames"]))}
                | {"truth": None if truth is None else truth[thin(count, cfg.episode_frames)].tolist()}
            )
    check(index["episodes"], f"{videos[0].where} and all later rows have under 3 frames; name longer episodes")
    common.write_json(folder / "index.json", index)


def cache_of(name: str, cfg: Config) -> Path:
    if name == "demo":
        name = str(common.demo_data(cfg, "tabletop", "write_attempts", count=cfg.demo_episodes))
    listing, videos = list_videos(name)
    files = [listing, *(file for video in videos for file in (video.file, video.arrays) if file)]
    settings = [cfg.features, cfg.image_size, cfg.episode_frames]
    return common.cached(cfg, "reward_model", files, settings, partial(write_cache, videos, cfg))


# -------------------------------------------------------------------------------------------------------- data: samples


def fit(indices: Iterable[int], size: int) -> np.ndarray:
    """Exactly T frame numbers: thinned, or with the last one repeated."""
    frames = np.array(list(indices))
    return frames[thin(len(frames), size)[np.minimum(np.arange(size), len(frames) - 1)]]


def cuts(length: int, whole: bool, size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Three ways to play one stretch a..c of an episode. They share it, so the forward one always ends furthest on."""
    a, b, c = (0, rng.integers(1, length - 1), length - 1) if whole else np.sort(rng.choice(length, 3, replace=False))
    forward = [*range(a, c + 1)]
    plays = {"forward": forward, "reverse": forward[::-1], "rewind": forward + [*range(c - 1, b - 1, -1)]}
    return {name: fit(frames, size) for name, frames in plays.items()}


def progress_of(times: np.ndarray, length: int, cutoff: float, target: str) -> np.ndarray:
    """Progress at these frame numbers of a successful episode, from its start or from the clip's earliest frame."""
    end = math.floor(cutoff * length)
    if target == "absolute_wrt_total_frames":
        return np.where(times >= end, 1, (times + 1) / length)
    return np.minimum(1, (times - times.min()) / max(1, end - times.min() - 1))


class Clip(NamedTuple):
    episode: int
    frames: np.ndarray  # (T,)


ANY_SOURCE = "(any)"


class Episodes:
    """Some episodes of one cache. An index is an episode; a sample is a clip of it, and perhaps a rival."""

    prompt: "Prompt"  # set once the vocabulary is known

    def __init__(self, cfg: Config, source: str, part: str, limit: int) -> None:
        index = common.read_json((folder := cache_of(source, cfg)) / "index.json")
        self.cfg, self.sentences, self.skipped = cfg, index["sentences"], index["skipped"]
        self.layout: Json = index["layout"]
        self.inputs = (folder / "inputs", "uint8" if cfg.features == "tower" else "float32", *self.layout["shape"])
        self.pixels = self.inputs  # kept for pictures: cache_features replaces the inputs
        self.fingerprint, start = (folder / "fingerprint").read_text(), 0
        for e in index["episodes"]:
            e["start"], start = start, start + e["length"]
            e["level"] = LABELS.index(e["quality_label"])
            e["quality"] = e["level"] / 2 if e["partial_success"] is None else e["partial_success"]
            e["won"] = e["quality_label"] == "successful" and e["quality"] == 1
        groups = sorted({e["group"] for e in index["episodes"]}, key=common.stable_hash)
        held_out = set(groups[: min(math.ceil(len(groups) / 5), 400, len(groups) - 1)] if part != "all" else [])
        self.rows = [e for e in index["episodes"] if (e["group"] in held_out) == (part == "held out")][: limit or None]
        self.by_quality: dict[str, dict[float, list[int]]] = defaultdict(dict)  # task: quality: episodes
        self.won: dict[Any, dict[str, list[int]]] = defaultdict(dict)  # data source: task: episodes
        for i, e in enumerate(self.rows):
            self.by_quality[e["task"]].setdefault(e["quality"], []).append(i)
            for origin in (e["data_source"], ANY_SOURCE) if e["won"] else ():
                self.won[origin].setdefault(e["task"], []).append(i)

    def __len__(self) -> int:
        return len(self.rows)

    def whole(self, index: int) -> Clip:
        return Clip(index, fit(range(self.rows[index]["length"]), self.cfg.clip_frames))

    def rivals(self, index: int) -> list[list[int]]:
        """Episodes of the same task that are clearly better or worse, by quality."""
        e = self.rows[index]
        return [found for quality, found in self.by_quality[e["task"]].items() if abs(quality - e["quality"]) > 0.199]

    def targets(self, task: str, clip: Clip, use_truth: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Progress and success at each frame; NaN where we do not know."""
        e, nothing = self.rows[clip.episode], np.zeros(len(clip.frames))
        if task != e["task"]:
            return nothing, nothing
        if not e["won"]:  # where it went wrong is not known, and how far it got only from partial_success
            known = (clip.frames == e["length"] - 1) & (e["partial_success"] is not None)
            return np.where(known, e["quality"], np.nan), nothing
        cutoff, times = self.cfg.success_cutoff.get(e["data_source"], 1.0), clip.frames
        if use_truth and e["truth"]:  # a simulator's own progress takes the place of the clock
            cutoff, times = 1.0, np.array(e["truth"])[times] * (e["length"] - 1)
        progress = progress_of(times, e["length"], cutoff, self.cfg.target)
        return progress, np.where(progress >= cutoff, 1, np.where(progress < 0.5, 0, np.nan))

    def question(self, task: str, *clips: Clip) -> Json:
        """The model's input for one or two clips."""
        inputs = [common.mapped(*self.inputs)[self.rows[clip.episode]["start"] + clip.frames] for clip in clips]
        return self.prompt(task if self.cfg.features == "tower" else self.sentences[task], inputs)

    def draw(self, index: int, rng: np.random.Generator) -> tuple[str, list[Clip]]:
        """An instruction, and one clip, or two with the better first."""
        cfg, e, rivals = self.cfg, self.rows[index], self.rivals(index)

        def pick(options: list[Any]) -> Any:
            return options[rng.integers(len(options))]

        def cut(index: int) -> dict[str, Clip]:
            plays = cuts(self.rows[index]["length"], rng.random() < cfg.whole_share, cfg.clip_frames, rng)
            return {name: Clip(index, frames) for name, frames in plays.items()}

        own, paired = cut(index), rng.random() < cfg.pair_share
        near, far = ([task for task in self.won[x] if task != e["task"]] for x in (e["data_source"], ANY_SOURCE))
        others = far if rng.integers(2) or not near else near  # half the time, tasks from the same source
        possible = {"worse": rivals, "other_task": others, "wrong_instruction": others}
        ways = {way: w for way, w in (cfg.pairs if paired else cfg.singles).items() if w and possible.get(way, True)}
        way = str(rng.choice(list(ways), p=np.array([*ways.values()]) / sum(ways.values()))) if ways else "forward"
        if way == "worse" or not e["won"]:
            both = [index, pick(pick(rivals))] if rivals and cfg.pair_share else [index]
            return e["task"], [self.whole(i) for i in sorted(both, key=lambda i: -self.rows[i]["quality"])]
        if way == "wrong_instruction":
            return pick(others), [own["forward"]]
        if way == "other_task":
            return e["task"], [own["forward"], cut(pick(self.won[ANY_SOURCE][pick(others)]))["forward"]]
        return e["task"], [own["forward"], own[way]] if paired and ways else [own[way]]

    def sample(self, index: int, rng: np.random.Generator) -> Json:
        task, clips = self.draw(index, rng)
        better_first = rng.random() < 0.5
        clips = clips if better_first else clips[::-1]
        progress, success = self.targets(task, clips[0])  # only clip A is scored: B has seen A
        shown = [self.rows[clip.episode] for clip in clips]
        return self.question(task, *clips) | {
            "progress": progress,
            "success": success,
            "preference": float(better_first) if len(clips) == 2 else np.nan,
            "captions": [self.prompt.word_ids(e["task"]) for e in shown],
            # Which task it is shows only once it is under way, and in a failure never.
            "telling": [(c.frames >= e["length"] / 2) & (e["level"] > 0) for c, e in zip(clips, shown, strict=True)],
        }


IMAGE, PROG, SPLIT, PREF, PAD = -1, -2, -3, -4, -5  # places in the sequence that hold no word
TINY_VOCABULARY = 1024


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


class Prompt:
    """Lays out an instruction and clips as the model's input, in the same way for training, evaluation and use."""

    def __init__(self, cfg: Config, assets: Json) -> None:
        self.cfg, self.vocabulary = cfg, {word: number for number, word in enumerate(assets["words"], 1)}  # 0: unknown
        self.frame, self.start, self.a, self.b, self.end = [IMAGE] * assets["image_tokens"], [], [], [], []
        if cfg.backbone != "tiny":
            path = common.find_model(cfg.backbone, assets["revision"])[0] / "tokenizer.json"
            with common.reading(path):
                self.tokenizer = common.need("tokenizers", "hub").Tokenizer.from_file(str(path))
            fence = "<fake_token_around_image>"
            self.frame = self.encode(fence + "<global-img>", True) + self.frame + self.encode(fence, True)
            self.start = self.encode("<|im_start|>User: Rate the robot's progress at each frame. Its task:", True)
            self.a, self.b = self.encode("\nVideo A:"), self.encode("\nVideo B:")
            self.end = self.encode("\nWhich gets further?<end_of_utterance>\nAssistant:", True)

    def word_ids(self, text: str) -> list[int]:
        return [self.vocabulary.get(word, 0) for word in words(text)]

    def encode(self, text: str, control_tokens: bool = False) -> list[int]:
        if self.cfg.backbone == "tiny":
            return self.word_ids(text)
        self.tokenizer.encode_special_tokens = not control_tokens  # "<image>" in an instruction is only text
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def __call__(self, task: Any, clips: list[np.ndarray]) -> Json:
        """`task` is text, or with features=arrays its embedding."""
        if self.cfg.features == "arrays":
            return {"clips": clips, "ids": [0], "sentence": task}
        text, clip = self.encode(" " + " ".join(task.split())), (self.frame + [PROG]) * self.cfg.clip_frames
        if self.cfg.model == "rewind":
            return {"clips": clips, "ids": text or [0]}
        rival = [SPLIT, *self.b, *clip, *self.end, PREF] if len(clips) == 2 else []
        return {"clips": clips, "ids": self.start + text + self.a + clip + rival}


def padded(rows: list[list[int]]) -> Tensor:
    longest = max(1, *map(len, rows))
    return torch.from_numpy(np.array([row + [PAD] * (longest - len(row)) for row in rows]))


def collate(samples: list[Json]) -> Batch:
    """A clip and its rewound rival have frames in common, so the batch holds each picture once."""
    sizes = torch.tensor([len(sample["clips"]) for sample in samples])
    shown = [frame for sample in samples for clip in sample["clips"] for frame in clip]
    first: dict[bytes, int] = {}
    copy_of = [first.setdefault(x.tobytes(), i) if x.dtype == np.uint8 else i for i, x in enumerate(shown)]
    kept, numbers = np.unique(copy_of, return_inverse=True)
    batch: Batch = {
        "frames": torch.from_numpy(np.stack([shown[i] for i in kept])),  # (F, P, P, 3), or their features
        "clips": torch.from_numpy(numbers).view(int(sizes.sum()), -1),  # (C, T), in F
        "a": sizes.cumsum(0) - sizes,  # (B,): which clip is each sample's first,
        "b": sizes.cumsum(0) - 1,  # and its last
        "ids": padded([sample["ids"] for sample in samples]),  # (B, L)
    }
    for key in samples[0].keys() & {"sentence", "progress", "success", "preference"}:
        batch[key] = torch.from_numpy(np.array([sample[key] for sample in samples], np.float32))
    if "captions" in samples[0]:
        batch["captions"] = padded([caption for sample in samples for caption in sample["captions"]])  # (C, words)
        batch["telling"] = torch.from_numpy(np.concatenate([sample["telling"] for sample in samples]))  # (C, T)
        known = {key: batch[key].isfinite() for key in ("progress", "preference")}
        known |= {"done": batch["success"] == 1, "not_done": batch["success"] == 0, "caption": batch["telling"]}
        batch["counts"] = {key: int(x.sum()) for key, x in known.items()}
    return batch


def load_data(cfg: Config, run: common.Run) -> tuple[list[Episodes], dict[str, Episodes], Json]:
    """The training sets, the validation sets by name, and the assets: all that the weights need beside them."""
    assets: Json = run.saved.assets if run.saved else describe_model(cfg)
    train_sets, val_sets = common.data_sets(cfg, partial(Episodes, cfg))
    for path, data in zip(common.sources(cfg.data), train_sets, strict=False):
        check(data.won[ANY_SOURCE], f"{path} has no successful episode to learn progress from; add some")
        if data.skipped:
            common.say(f"{path}: skipped {data.skipped} episodes of under 3 frames")
        if not any(map(data.rivals, range(len(data)))):
            common.say(f"{path}: no task has episodes of different quality, so there are no 'worse' pairs")
        if len(data.won[ANY_SOURCE]) == 1:
            common.say(f"{path}: one task, so there are no 'other_task' pairs and no 'wrong_instruction' clips")
    if train_sets and (unknown := set(cfg.success_cutoff) - {e["data_source"] for d in train_sets for e in d.rows}):
        common.say(f"note: success_cutoff names {sorted(unknown)}, which is no training episode's data_source")
    if cfg.best_metric == config["best_metric"] and not any(map(levels_by_task, val_sets.values())):
        cfg.best_metric = {"val/progress_mae": "min"}
    found = Counter(word for data in train_sets for e in data.rows for word in words(e["task"]))
    new = [word for word, _ in found.most_common() if word not in assets["words"]]
    assets["words"] = (assets["words"] + new)[: TINY_VOCABULARY - 1]  # after those that the weights know
    for data in [*train_sets, *val_sets.values()]:
        assets.setdefault("layout", data.layout)
        changed = common.differences(assets["layout"], data.layout, data.layout)
        check(not changed, f"these episodes were embedded otherwise than the model's ({changed}); embed them alike")
        data.prompt = Prompt(cfg, assets)
        if cfg.freeze_vision and cfg.cache_features and cfg.features == "tower":
            cache_features(data, run, assets)
    return train_sets, val_sets, assets


# ---------------------------------------------------------------------------------------------------------------- model


def describe_model(cfg: Config) -> Json:
    """The first assets: the backbone's sizes, under the names that transformers gives them, and its revision."""
    vision: Json = {"hidden_size": cfg.width // 2, "intermediate_size": cfg.width, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": cfg.image_size, "patch_size": cfg.patch_size}
    text: Json = {"hidden_size": cfg.width, "intermediate_size": 2 * cfg.width, "num_attention_heads": cfg.heads}
    text |= {"num_hidden_layers": cfg.layers, "vocab_size": TINY_VOCABULARY}
    shuffle, revision = max(cfg.image_size // cfg.patch_size // 2, 1), None
    if cfg.backbone != "tiny":
        folder, revision = common.find_model(cfg.backbone)
        public = common.read_config(folder)
        vision, text = public.get("vision_config", {}), public.get("text_config", {})
        kind, shuffle = f"{public.get('model_type')}/{text.get('model_type', 'llama')}", public.get("scale_factor", 2)
        check(kind in ("idefics3/llama", "smolvlm/llama"), f"{cfg.backbone} is a {kind} model; backbone takes SmolVLM")
    # A hub config may leave out what equals transformers' defaults.
    vision = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224} | vision
    vision = {"num_attention_heads": 16, "patch_size": 32, "layer_norm_eps": 1e-6, "scale_factor": shuffle} | vision
    text = {"num_attention_heads": 32, "rms_norm_eps": 1e-6, "rope_theta": 1e4} | text | text.get("rope_parameters", {})
    foreign = list(filter(text.get, ["attention_bias", "mlp_bias", "rope_scaling"]))
    foreign += {text.get("rope_type", "default")} - {"default"}
    check(not foreign, f"{cfg.backbone} has {foreign}, which this recipe lacks; use the model as first released")
    text.setdefault("head_dim", text["hidden_size"] // text["num_attention_heads"])
    text.setdefault("num_key_value_heads", text["num_attention_heads"])
    side = vision["patch_size"] * shuffle
    check(cfg.image_size % side == 0, f"image_size={cfg.image_size} must be a multiple of {side} for this backbone")
    tokens = (cfg.image_size // side) ** 2
    return {"revision": revision, "vision": vision, "text": text, "image_tokens": tokens, "words": []}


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
    """Llama's block."""

    def __init__(self, text: Config, cfg: Config) -> None:
        super().__init__()
        width, self.heads, self.kv_heads = text.hidden_size, text.num_attention_heads, text.num_key_value_heads
        linear = partial(LoRALinear, bias=False, rank=cfg.lora_rank, alpha=cfg.lora_alpha)
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(width, text.rms_norm_eps) for _ in range(2))
        self.q_proj, self.o_proj = linear(width, self.heads * text.head_dim), linear(self.heads * text.head_dim, width)
        self.k_proj, self.v_proj = (linear(width, self.kv_heads * text.head_dim) for _ in range(2))
        self.gate_proj, self.up_proj = (linear(width, text.intermediate_size) for _ in range(2))
        self.down_proj = linear(text.intermediate_size, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.input_layernorm(x)
        q = rotary(split_heads(self.q_proj(h), self.heads), cos, sin)
        k = rotary(split_heads(self.k_proj(h), self.kv_heads), cos, sin)
        v = split_heads(self.v_proj(h), self.kv_heads)
        x = x + self.o_proj(attention(q, k, v, is_causal=True, enable_gqa=True))
        h = self.post_attention_layernorm(x)
        return x + self.down_proj(F.silu(self.gate_proj(h)) * self.up_proj(h))


class Robometer(nn.Module):
    """A causal decoder reads the whole sequence. Being causal, it hides the padding, and clip B from clip A."""

    def __init__(self, text: Config, cfg: Config) -> None:
        super().__init__()
        self.text, self.embed_tokens = text, nn.Embedding(text.vocab_size, text.hidden_size)
        self.markers = nn.Embedding(5, text.hidden_size)  # for the ids -1 to -5. SmolVLM's spare tokens are all alike
        self.layers = nn.ModuleList(DecoderBlock(text, cfg) for _ in range(text.num_hidden_layers))
        self.norm = nn.RMSNorm(text.hidden_size, text.rms_norm_eps)

    def forward(self, seen: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """(C, T, n, D) -> the outputs at A's PROG tokens (B, T, W), and at the last token (B, W)"""
        text, ids = self.text, batch["ids"]
        x = torch.where(ids[..., None] < 0, self.markers((-1 - ids).clamp(min=0)), self.embed_tokens(ids.clamp(min=0)))
        x = splice(x, ids == IMAGE, seen)
        frequencies = text.rope_theta ** -(torch.arange(0, text.head_dim, 2, device=x.device) / text.head_dim)
        angles = torch.arange(ids.shape[1], device=x.device)[:, None] * torch.cat([-frequencies, frequencies])
        cos, sin = angles.cos(), angles.sin()  # (L, head size)
        for layer in self.layers:
            x = layer(x, cos, sin)
        # Sorting brings the places of the PROG tokens to the front, and the first T are clip A's.
        progs, last = (ids != PROG).int().argsort(dim=1, stable=True), (ids != PAD).sum(dim=1, keepdim=True) - 1
        x = self.norm(x.take_along_dim(torch.cat([progs[:, : seen.shape[1]], last], dim=1)[..., None], dim=1))
        return x[:, :-1], x[:, -1]


class ReWiND(nn.Module):
    """| sentence | frame PROG_1 frame PROG_2 ... | the same for B | PREF |. Only the PROG vectors tell the time."""

    def __init__(self, text: Config, cfg: Config, assets: Json) -> None:
        super().__init__()
        given, layout, width = cfg.features == "arrays", assets["layout"], text.hidden_size
        self.embed_tokens = None if given else nn.Embedding(text.vocab_size, width)
        self.embed_sentence = nn.Linear(layout["sentence"] if given else width, cfg.width)
        self.embed_frame = nn.Linear(layout["shape"][0] if given else assets["image_tokens"] * width, cfg.width)
        self.slots = nn.Parameter(torch.empty(2, cfg.clip_frames, cfg.width))
        self.markers = nn.Embedding(4, cfg.width)  # added to the sentence, and to each side's first frame; PREF
        block = partial(nn.TransformerEncoderLayer, cfg.width, cfg.heads, 4 * cfg.width, cfg.dropout, batch_first=True)
        self.layers = nn.ModuleList(block() for _ in range(cfg.layers))

    def forward(self, seen: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.embed_tokens is None:
            sentence = batch["sentence"]
        else:  # the mean of its words
            real = (batch["ids"] != PAD)[..., None]
            sentence = (self.embed_tokens(batch["ids"].clamp(min=0)) * real).sum(dim=1) / real.sum(dim=1)
        markers, count = self.markers.weight, seen.shape[1]
        frames = self.embed_frame(seen.flatten(2))[torch.stack([batch["a"], batch["b"]], dim=1)]  # (B, 2, T, W)
        frames = frames + F.pad(markers[1:3, None], (0, 0, 0, count - 1))
        clips = torch.stack([frames, self.slots.expand_as(frames)], dim=3).flatten(1, 3)  # (B, 4 T, W)
        first = self.embed_sentence(sentence)[:, None] + markers[0]
        x = torch.cat([first, clips, markers[3].expand_as(first)], dim=1)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return x[:, 2 : 2 * count + 1 : 2], x[:, -1]


def head(inputs: int, width: int, outputs: int, dropout: float) -> nn.Sequential:
    hidden = [nn.Linear(inputs, width), nn.LayerNorm(width), nn.GELU(), nn.Dropout(dropout)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Model(nn.Module):
    def __init__(self, cfg: Config, assets: Json, bf16: bool = False) -> None:
        super().__init__()
        check(cfg.features == "tower" or cfg.model == "rewind", "features=arrays needs model=rewind")
        check(cfg.model == "robometer" or not cfg.lora_rank, "lora_rank needs model=robometer; ReWiND trains in full")
        check(cfg.width % (2 * cfg.heads) == 0, f"width={cfg.width} must be a multiple of twice heads={cfg.heads}")
        self.cfg, self.assets, vision, text = cfg, assets, Config(**assets["vision"]), Config(**assets["text"])
        projector = nn.Linear(vision.hidden_size * vision.scale_factor**2, text.hidden_size, bias=False)
        self.eyes = nn.Sequential(*[Tower(vision), projector] if cfg.features == "tower" else [])  # pixels -> (n, D)
        self.reader = Robometer(text, cfg) if cfg.model == "robometer" else ReWiND(text, cfg, assets)
        width = text.hidden_size if cfg.model == "robometer" else cfg.width
        outputs = {"progress": cfg.bins, "success": 1, "preference": 1}
        self.heads = nn.ModuleDict({name: head(width, width // 2, size, cfg.dropout) for name, size in outputs.items()})
        if cfg.features == "tower" and cfg.backbone == "tiny":
            self.heads["caption"] = head(text.hidden_size, text.hidden_size, TINY_VOCABULARY, cfg.dropout)
        self.blocks = [*(m for m in self.eyes.modules() if isinstance(m, TowerBlock)), *self.reader.layers]  # for FSDP
        self.eyes.requires_grad_(not cfg.freeze_vision)
        for name, parameter in self.reader.named_parameters():
            frozen_words = name.startswith("embed_tokens") and cfg.model == "rewind" and cfg.backbone != "tiny"
            parameter.requires_grad = bool(re.search("lora|markers", name) or not (cfg.lora_rank or frozen_words))
        for name, parameter in self.named_parameters():
            # Autocast would round these in every pass, so they may as well take half the room.
            if bf16 and cfg.backbone != "tiny" and not parameter.requires_grad and re.search(r"(proj|fc\d)\.w", name):
                parameter.data = parameter.data.bfloat16()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Logits: progress (B, T, K), success (B, T), preference (B,), and for training caption (C, T, vocabulary)."""
        seen = batch["frames"]
        if seen.dtype == torch.uint8:  # pixels, not features
            seen = self.eyes(seen)
        if "clips" not in batch:  # the tower alone, for what is used many times
            return {"features": seen.float()}
        seen = seen.index_select(0, batch["clips"].flatten()).unflatten(0, batch["clips"].shape)
        at_frames, at_end = self.reader(seen, batch)
        logits = {
            "progress": self.heads["progress"](at_frames),
            "success": self.heads["success"](at_frames)[..., 0],
            "preference": self.heads["preference"](at_end)[..., 0],
        }
        if "captions" in batch and "caption" in self.heads and self.cfg.caption_weight:
            logits["caption"] = self.heads["caption"](seen.mean(dim=2))
        return {key: x.float() for key, x in logits.items()}


def public_weights(model: Model) -> common.Weights:
    """The backbone's public tensors, under our names."""
    if model.cfg.backbone == "tiny":
        return {}
    renames = {
        r".*vision_model\.(embeddings\.|encoder\.)?": "eyes.0.",
        r".*modality_projection\.proj": "eyes.1",
        r".*text_model\.": "reader.",
        r"self_attn\.|mlp\.": "",
    }
    needed = [name for name in model.state_dict() if re.search(r"^eyes|embed_tokens|(_proj|norm)\.weight", name)]
    needed = [name for name in needed if model.cfg.model == "robometer" or "reader.layers" not in name]
    return common.read_public(model.cfg.backbone, model.assets["revision"], renames, needed)


def init_tensor(name: str, shape: torch.Size) -> Tensor:
    """A fresh value for a parameter that no checkpoint or public model provides."""
    fan_in = math.prod(shape[1:])
    # The first three let a tower from scratch find things in minutes: its features change smoothly as an object moves.
    if name.endswith("patch_embedding.weight"):
        corners = (3 * torch.randn(shape[0], 3, 2, 2) + 2 * torch.randn(shape[0], 3, 1, 1)) / math.sqrt(fan_in)
        return F.interpolate(corners, shape[2:], mode="bilinear", align_corners=True)
    if name.endswith("position_embedding.weight"):
        side = math.isqrt(shape[0])
        places = torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * 2)
        angles = (places[..., None] * torch.linspace(0.5, side, shape[1] // 4)).flatten(1)
        return 0.4 * torch.cat([angles.sin(), angles.cos()], dim=1)
    if name == "eyes.1.weight":  # mostly a sum over a token's patches, so what is learnt in one place holds in the next
        alike = torch.randn(shape[0], shape[0] // 2).repeat(1, 2 * shape[1] // shape[0])
        return (alike + 0.5 * torch.randn(shape)) / math.sqrt(fan_in)
    if name.endswith(("bias", "lora_b")) or re.match(r"eyes.*out_proj", name):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    if name.endswith("slots"):
        return torch.randn(shape)
    return torch.randn(shape) / math.sqrt(fan_in) * (0.1 if re.match(r"heads\.\w+\.4", name) else 1)


@torch.no_grad()
def cache_features(data: Episodes, run: common.Run, assets: Json) -> None:
    """Run a frozen tower over each frame once, and have `data` read its features in place of the pixels."""
    with torch.device("meta"):
        model = Model(run.cfg, assets)
    weights = public_weights(model) | (common.read_weights(run.saved.folder) if run.saved else {})
    del model.reader, model.heads
    common.fill(model, run.device, None, weights, init_tensor)

    def write(folder: Path) -> None:
        with (folder / "features").open("wb") as file:  # in fp32, so that a CPU can prepare what a GPU reads
            images = common.mapped(*data.inputs)
            for i in common.progress(range(0, len(images), 16), "running the tower"):
                file.write(model.eyes(torch.tensor(images[i : i + 16], device=run.device)).cpu().numpy().tobytes())

    identity = [data.fingerprint, *(zlib.crc32(parameter.cpu().numpy().data) for parameter in model.parameters())]
    folder = common.cached(run.cfg, "features", [], identity, write)
    data.inputs = (folder / "features", "float32", assets["image_tokens"], assets["text"]["hidden_size"])


# ----------------------------------------------------------------------------------------------------------------- loss


def loss_sums(logits: dict[str, Tensor], batch: Batch, cfg: Config) -> dict[str, Tensor]:
    """Sums, never means: main divides each by its own count in the whole batch. A target of NaN adds nothing."""
    progress, success, preference = batch["progress"].nan_to_num(), batch["success"], batch["preference"]
    if cfg.bins == 1:
        errors = (logits["progress"][..., 0].sigmoid() - progress) ** 2
    else:  # a target between two bins is shared between them
        distances = progress[..., None] * (cfg.bins - 1) - torch.arange(cfg.bins, device=progress.device)
        errors = -((1 - distances.abs()).clamp(min=0) * logits["progress"].log_softmax(dim=-1)).sum(dim=-1)
    choices = F.binary_cross_entropy_with_logits(logits["preference"], preference.nan_to_num(), reduction="none")
    sums = {
        "progress": (errors * batch["progress"].isfinite()).sum(),
        # Each class has half of the success loss, however rare it is.
        "done": (F.softplus(-logits["success"]) * (success == 1)).sum() / 2,
        "not_done": (F.softplus(logits["success"]) * (success == 0)).sum() / 2,
        "preference": (choices * preference.isfinite()).sum(),
    }
    if "caption" in logits:
        log_p = logits["caption"].log_softmax(dim=-1).mul(batch["telling"][..., None]).sum(dim=1)  # (C, vocabulary)
        log_p = log_p.gather(1, batch["captions"].clamp(min=0))
        sums["caption"] = -cfg.caption_weight * (log_p * (batch["captions"] != PAD)).sum()
    return sums


# ----------------------------------------------------------------------------------------------------------- evaluation


def answers(model: Model, questions: list[Json]) -> list[Json]:
    """For each: clip A's progress (T,) and chance of success (T,), and the logit of "A is better"."""
    logits = model(common.to_device(collate(questions), next(model.heads.parameters()).device))
    x = logits["progress"].cpu()
    progress = x[..., 0].sigmoid() if x.shape[-1] == 1 else (x.softmax(-1) * torch.linspace(0, 1, x.shape[-1])).sum(-1)
    parts = (t.cpu().double().numpy() for t in (progress, logits["success"].sigmoid(), logits["preference"]))
    return [{"progress": p, "success": s, "preference": a} for p, s, a in zip(*parts, strict=True)]


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if min(np.ptp(a), np.ptp(b)) > 1e-9 else 0.0


def average_precision(labels: np.ndarray, scores: np.ndarray) -> float:
    """The mean, over the positives, of the precision among all that score at least as high."""
    every, positive = np.sort(-scores), np.sort(-scores[labels == 1])
    return float(np.mean(positive.searchsorted(positive, "right") / every.searchsorted(positive, "right")))


def kendall_tau(by_level: list[np.ndarray]) -> float:
    """Over every choice of one episode from each level, worst level first: the mean tau-a. A tie adds nothing."""
    return float(np.mean([np.sign(high[:, None] - low).mean() for low, high in combinations(by_level, 2)]))


def levels_by_task(data: Episodes) -> list[list[list[int]]]:
    """For each task that has episodes of several labels: those of each label, worst first."""
    found: dict[str, list[list[int]]] = defaultdict(lambda: [[] for _ in LABELS])
    for i, e in enumerate(data.rows):
        found[e["task"]][e["level"]].append(i)
    return [list(filter(None, levels)) for levels in found.values() if sum(map(bool, levels)) > 1]


def score_set(model: Model, data: Episodes, run: common.Run, name: str) -> Json:
    def ask(jobs: list[tuple[Any, ...]], key: str = "progress") -> np.ndarray:
        """The answer to each (instruction, clip or two)."""
        found = common.in_batches(run, jobs, "validation", lambda x: answers(model, [data.question(*job) for job in x]))
        return np.array([answer[key] for answer in found])

    rng, rows, tasks = np.random.default_rng(0), data.rows, list(data.sentences)
    wholes, won = [(e["task"], data.whole(i)) for i, e in enumerate(rows)], [i for i, e in enumerate(rows) if e["won"]]
    progress = ask(wholes)
    truth, labels = np.array([data.targets(*job, use_truth=True) for job in wholes]).transpose(1, 0, 2)  # (episodes, T)
    metrics: Json = {}

    # A "blind" score is that of a model which knows only the slot: it answers each slot's mean target.
    if won:
        metrics["voc"] = np.mean([correlation(progress[i], truth[i]) for i in won])
        metrics["voc_blind"] = np.mean([correlation(truth[won].mean(axis=0), truth[i]) for i in won])
        plays = {i: cuts(rows[i]["length"], False, run.cfg.clip_frames, rng).values() for i in won}
        jobs = [(rows[i]["task"], Clip(i, frames)) for i in won for frames in plays[i]]
        targets = np.array([data.targets(*job, use_truth=True)[0] for job in jobs])
        metrics["progress_mae"] = np.abs(ask(jobs) - targets).mean()
        metrics["progress_mae_blind"] = np.abs(targets.mean(axis=0) - targets).mean()
        metrics["progress_final"] = progress[won, -1].mean()
        task, clip = wholes[won[0]]
        curves = {"progress": progress[won[0]], "target": truth[won[0]]}
        frames = common.mapped(*data.pixels)[rows[won[0]]["start"] + clip.frames]
        common.figure(run.path(f"progress {name}", ".png"), 10, 4, partial(draw_curves, task, frames, curves))
    if (labels == 1).any():
        known, blind = np.isfinite(labels), np.broadcast_to((labels == 1).mean(axis=0), labels.shape)
        metrics["success_ap"] = average_precision(labels[known], ask(wholes, "success")[known])
        metrics["success_ap_blind"] = average_precision(labels[known], blind[known])
    if ranked := levels_by_task(data):
        metrics["kendall_tau"] = np.mean([kendall_tau([progress[level, -1] for level in task]) for task in ranked])
        pairs = [
            (wholes[high[k % len(high)]], wholes[low[k % len(low)]])  # every episode is in one at least
            for task in ranked
            for low, high in combinations(task, 2)
            for k in range(max(len(low), len(high)))
        ]
        better_first = ask([(task, better, worse) for (task, better), (_, worse) in pairs], "preference")
        worse_first = ask([(task, worse, better) for (task, better), (_, worse) in pairs], "preference")
        metrics["preference_accuracy"] = 0.5 + (np.sign(better_first) - np.sign(worse_first)).mean() / 4
    if won and len(tasks) > 1:
        wrong = [tasks[(tasks.index(rows[i]["task"]) + rng.integers(1, len(tasks))) % len(tasks)] for i in won]
        jobs = [(task, wholes[i][1]) for task, i in zip(wrong, won, strict=True)]
        metrics["progress_wrong_instruction"] = ask(jobs)[:, -1].mean()
    if len(shown := dict([*data.won[ANY_SOURCE].items()][:12])) > 1:
        columns = [ask([(task, wholes[i][1]) for task in shown for i in videos[:20]]) for videos in shown.values()]
        matrix = np.stack([column[:, -1].reshape(len(shown), -1).mean(axis=1) for column in columns], axis=1)
        metrics["confusion"] = matrix.diagonal().mean() - matrix[~np.eye(len(shown), dtype=bool)].mean()
        common.figure(run.path(f"confusion {name}", ".png"), 8, 4.5, partial(draw_confusion, matrix, list(shown)))
    return {key: float(value) for key, value in metrics.items()} | {"samples": len(rows)}


def draw_confusion(matrix: np.ndarray, tasks: list[str], figure: Any) -> None:
    axes, numbers = figure.subplots(), range(len(tasks))
    figure.colorbar(axes.imshow(matrix, vmin=0, vmax=1), label="final progress")
    axes.set_yticks(numbers, [f"{task[:45]}  {i}" for i, task in enumerate(tasks)], parse_math=False)
    axes.set(xticks=numbers, xlabel="successful videos of task", ylabel="instruction")


def draw_curves(task: str, frames: Iterable[np.ndarray], curves: Json, figure: Any) -> None:
    film, axes = figure.subplots(2, height_ratios=[1, 2])
    if stills := [np.pad(resize(x, 160), ((0, 0), (3, 3), (0, 0))) for x in frames if x.ndim == 3]:  # not embeddings
        film.imshow(np.hstack(stills), aspect="auto")
    film.set_title(task, parse_math=False)
    film.axis("off")
    axes.plot(np.transpose(list(curves.values())), label=list(curves))
    axes.set(xlabel="frame", ylim=(-0.02, 1.02), xmargin=0.5 / max(len(stills) - 1, 1))  # each still over its frame
    axes.legend()


def evaluate(model: Model, val_sets: dict[str, Episodes], run: common.Run) -> dict[str, Json]:
    return {name: score_set(model, data, run, name) for name, data in val_sets.items()}


# ----------------------------------------------------------------------------------------------------------- prediction


class Reward:
    """A trained model as a reward function: reset(task), then call it with each new frame.

    A frame's reward comes from the episode so far, thinned to T frames with the first and the latest among them.
    A frame is (height, width, 3) uint8. With features=arrays, the frame and the task are their embeddings.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.cfg, self.layout = model, model.cfg, model.assets["layout"]
        self.prompt, self.task = Prompt(model.cfg, model.assets), None

    @classmethod
    def load(cls, path: str | Path, device: str = "cpu", **settings: Any) -> "Reward":
        """From final/, a run folder or a hub name. `settings` are keys such as micro_batch_size."""
        return cls(common.load_model(__name__, path, device, settings))

    def reset(self, task: Any) -> None:
        if self.cfg.features == "arrays":
            check(np.shape(task) == (self.layout["sentence"],), "this model needs the task's embedding, not its text")
        self.task = task
        self.seen: list[np.ndarray] = []  # the features of each frame so far

    @torch.no_grad()
    def see(self, frame: np.ndarray) -> None:
        check(self.task is not None, "call reset(task) before the first frame")
        if self.cfg.features == "arrays":
            check(list(frame.shape) == self.layout["shape"], f"a frame must be an embedding of {self.layout['shape']}")
        else:
            with common.reading("the frame"):
                frame = resize(frame, self.cfg.image_size)
        frames = torch.tensor(frame.copy()[None], device=next(self.model.heads.parameters()).device)
        self.seen.append(self.model({"frames": frames})["features"][0].cpu().numpy())

    @torch.no_grad()
    def after(self, counts: Iterable[int]) -> list[tuple[float, float]]:
        clips = [np.stack([self.seen[i] for i in fit(range(count), self.cfg.clip_frames)]) for count in counts]
        found = answers(self.model, [self.prompt(self.task, [clip]) for clip in clips])
        return [(float(answer["progress"][-1]), float(answer["success"][-1])) for answer in found]

    def __call__(self, frame: np.ndarray) -> tuple[float, float]:
        """The progress, from 0 to 1, and the chance that the task is done."""
        self.see(frame)
        return self.after([len(self.seen)])[0]

    def curve(self, frames: Iterable[np.ndarray], task: Any) -> np.ndarray:
        """The same for each frame of a recorded episode, in batches: (N, 2)."""
        self.reset(task)
        for frame in frames:
            self.see(frame)
        counts, size = range(1, len(self.seen) + 1), self.cfg.micro_batch_size or self.cfg.batch_size
        return np.array([pair for i in range(0, len(counts), size) for pair in self.after(counts[i : i + size])])


def predict(model: Model, run: common.Run) -> None:
    """Progress and success at every frame: of one video, with a picture; or of all in an episode folder, best first."""
    cfg, path, reward = run.cfg, run.input("a video, an .npz of frames or an episode folder"), Reward(model)
    alone = path.is_file() and path.suffix.lower() not in (".jsonl", ".json")
    check(not alone or cfg.task, f'{path} needs its instruction: add task="..."')
    if alone:
        arrays = path if path.suffix.lower() == ".npz" else None
        videos = [Video(str(path), {"task": cfg.task, "frames": str(path)}, path, "frames", arrays)]
    else:
        videos = list_videos(path)[1]
    output = run.output("rewards.jsonl")

    def label(video: Video) -> Json:
        given = cfg.features == "arrays"
        frames, task = read_vectors(video) if given else (read_frames(video.file, video.camera), video.row["task"])
        curve = reward.curve(frames, task)
        check(len(curve), f"{video.file} has no frames; name one that has")
        progress, success = curve.T.round(4).tolist()
        if alone and not given:
            curves = {"progress": progress, "chance of success": success}
            draw = partial(draw_curves, cfg.task, some_frames(video, 8)[0], curves)
            common.figure(output.with_suffix(".png"), 10, 4, draw)
        ends = {"final_progress": progress[-1], "final_success": success[-1], "camera": video.camera}
        return video.row | ends | {"progress": progress, "success": success}

    rows = common.in_batches(run, videos, "predicting", partial(map, label))
    rows.sort(key=lambda row: (-row["final_progress"], str(row["frames"]), row["camera"]))
    if common.RANK == 0:
        lines = [json.dumps({"rank": rank} | row, ensure_ascii=False) + "\n" for rank, row in enumerate(rows, 1)]
        output.write_text("".join(lines), encoding="utf-8")
        ending = f"progress {rows[0]['final_progress']:.2f} and success {rows[0]['final_success']:.2f}"
        common.say(f"wrote {output}: " + (f"it ends with {ending}" if alone else f"{len(rows)} videos, best first"))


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
        return common.say(f"ready: {sum(map(len, train_sets)):,} training videos, cached in {cfg.cache_dir}")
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
            return run.finish(try_next='mode=predict input=VIDEO.mp4 task="..."')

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

        run.log_train(step, grad_norm)
        if run.save_due(step):
            run.save(step)


if __name__ == "__main__":
    common.launch(main, config, KEYS)
