"""What the recipes share and nobody wants to rewrite: settings, processes, sample order, caches, weights, logs and
checkpoints. There is no layer, loss or training loop here: those stand in the recipes.

Two rules shape this file. Everything random is a function of the seed and a name or a place in the sample stream, so a
checkpoint needs no generator state and the number of processes does not change a run. And everything on disk appears
by a rename, so a run can die at any moment.
"""

import ast
import ctypes
import difflib
import errno
import hashlib
import importlib
import inspect
import json
import math
import multiprocessing
import os
import platform
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import filelock
import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

Config = SimpleNamespace
Json = dict[str, Any]
Batch = dict[str, Any]

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # set by torchrun
ROOT = Path(__file__).parent  # of the repository, of the installed package, or of a copy
FORMAT = 2  # of checkpoints and final/; the sample order is part of it
SHARD_BYTES = 500_000_000  # the size of one file of weights, and so about the most that a rank gathers
FREE_SPACE = "Earlier checkpoints are safe: free space, run again"
LONGEST_LINE = 10_000_000  # characters in one line of a user's text file


class UserError(Exception):
    """Bad input. The message names the file, the row or key, and the cure; the exit status is 2."""


def check(condition: Any, message: str) -> None:
    if not condition:
        raise UserError(message)


def disk_is_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def reading(path: Any) -> Iterator[None]:
    """Blame `path` for whatever goes wrong while it is parsed: each format's library has errors of its own."""
    try:
        yield
    except UnicodeDecodeError:
        raise UserError(f"cannot read {path}: it is not UTF-8 text; save it so, or name another file") from None
    except Exception as error:
        if isinstance(error, UserError) or disk_is_full(error):
            raise
        cause = " ".join(str(error).split())
        raise UserError(f"cannot read {path} ({type(error).__name__}: {cause}); mend or replace it") from None


def lines(file: TextIO) -> Iterator[str]:
    """A file's lines. One without line breaks is refused before it fills the memory."""
    while line := file.readline(LONGEST_LINE + 1):
        check(len(line) <= LONGEST_LINE, f"{file.name} has a line of over {LONGEST_LINE:,} characters; break it up")
        yield line


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def read_config(folder: Path) -> Json:
    """A public model's config.json, without its nulls: they stand for defaults."""
    with reading(path := folder / "config.json"):
        return json.loads(path.read_bytes(), object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v is not None})


def write_json(path: Path, value: Any) -> None:
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(value, indent=1) + "\n")
    draft.replace(path)


def need(module: str, extra: str) -> Any:
    """Import an optional library where it is used."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        target = f'"nanorecipes[{extra}]"' if __package__ else f'-e ".[{extra}]" in the nanorecipes folder'
        raise UserError(f"{error}. Run: pip install {target}") from None


def demo(name: str) -> Any:
    check((ROOT / f"demos/{name}.py").exists(), f"data=demo needs demos/{name}.py; copy it too, into {ROOT / 'demos'}")
    return importlib.import_module(f"{__package__ or ''}.demos.{name}".lstrip("."))


def figure(path: Path, width: float, height: float, draw: Callable[[Any], Any]) -> None:
    """Save what draw(a matplotlib figure) makes. Without that library, say so."""
    try:
        canvas = need("matplotlib.figure", "plot").Figure(figsize=(width, height), layout="constrained")
    except UserError as error:
        return say(f"no {path.name}: {error}")
    if RANK == 0:
        draw(canvas)
        canvas.savefig(path)


def say(message: str) -> None:
    if RANK == 0:
        tqdm.write(message)
        sys.stdout.flush()


def progress(items: Iterable[Any], label: str, total: int | None = None) -> Iterable[Any]:
    return tqdm(items, label, total, leave=False, disable=RANK > 0 or not sys.stderr.isatty())


def stable_hash(*parts: Any) -> int:
    """64 bits that are the same in every process and on every machine, which Python's hash() is not."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest(), "big")


# ---------------------------------------------------------------------------------------------------------- settings

# These say how a run is carried out and not what it learns, so each may change between restarts.
RUN_KEYS: Json = {
    "mode": "train",  # train, eval (print the val/ metrics), predict (on input=PATH) or prepare (download and cache)
    "input": "",  # what mode=predict reads
    "output": "",  # what mode=predict writes; by default a file in out_dir
    "out_dir": "",  # by default out/<recipe>, with the names of the config file and the data added
    "overwrite": False,  # delete the run in out_dir and start again
    "cache_dir": "out/cache",  # where derived data is kept; runs can share it
    "init_from": "",  # take weights and the model's settings from a run folder, a checkpoint or a hub name
    "resume_from": "",  # take the whole state from this checkpoint, into a new out_dir
    "stop_after": 0,  # save and exit at this step, leaving the schedule as it is; 0: run to the end
    "micro_batch_size": 0,  # the most samples in one forward pass; 0: a process's whole share of the batch
    "strategy": "ddp",  # ddp, fsdp, zero2 (no reshard after forward) or hsdp (shard in a node, replicate across)
    "device": "auto",  # auto, cpu or cuda
    "precision": "auto",  # fp32, bf16 (weights stay fp32) or auto: bf16 where the hardware has it
    "compile": False,  # torch.compile each block
    "activation_checkpointing": False,  # recompute each block in the backward pass, to save memory
    "workers": 0,  # data processes for each rank
    "log_every": 50,  # steps between rows of metrics.jsonl
    "save_every": 500,  # steps between checkpoints; 0: only at the end and at a stop
    "keep_last": 2,  # newest checkpoints to keep; 0: all
    "keep_best": 0,  # also keep this many of the best, by best_metric
    "wandb": "off",  # off, offline or online
    "wandb_args": {},  # for wandb.init: project, entity, name, tags, notes
    "wandb_artifacts": False,  # upload final/ to wandb
    "tensorboard": False,  # also log to out_dir/tensorboard
}
FREE_KEYS = {*RUN_KEYS, "val_data", "val_max_samples", "eval_every", "best_metric"}

Rule = tuple[Callable[[Any], bool], str]  # a test of a value, and the words for what passes it
POSITIVE: Rule = (lambda value: value > 0, "above 0")
FRACTION: Rule = (lambda value: value <= 1, "between 0 and 1")


def one_of(*options: str) -> Rule:
    return (lambda value: value in options, "one of " + ", ".join(options))


RULES: dict[str, Rule] = {
    "mode": one_of("train", "eval", "predict", "prepare"),
    "strategy": one_of("ddp", "fsdp", "zero2", "hsdp"),
    "device": one_of("auto", "cpu", "cuda"),
    "precision": one_of("auto", "fp32", "bf16"),
    "schedule": one_of("cosine", "linear", "constant"),
    "wandb": one_of("off", "offline", "online"),
    "batch_size": POSITIVE,
    "log_every": POSITIVE,
    "min_lr_ratio": FRACTION,
    "betas": (lambda v: len(v) == 2 and all(0 <= beta < 1 for beta in v), "two numbers from 0 to below 1"),
    "best_metric": (lambda v: v and set(v.values()) <= {"max", "min"}, "like {'val/loss': 'min'}"),
    "data": (lambda v: v and all(w > 0 for w in sources(v).values()), "a path, or {path: weight above 0}"),
    "val_data": (lambda v: all(isinstance(p, str) for p in val_sources(v).values()), "a path, or {name: path}"),
    "wandb_args": (
        lambda v: set(v) <= {"project", "entity", "name", "tags", "notes", "group", "job_type"},
        "a dict with some of project, entity, name, tags, notes, group, job_type",
    ),
}


@dataclass
class Keys:
    """What a recipe says about its own keys."""

    method: str  # stored with the weights, so that another method's are refused
    base: list[str]  # keys that say which network the weights are: not even init_from can change them
    model: list[str]  # the others that belong to the weights: init_from, eval and predict take them from there
    carried: list[str]  # keys that come with the weights too, but that eval and predict may change
    free: list[str]  # keys that do not change training, and so may differ on a restart
    rules: dict[str, Rule]
    whole_model: str = ""  # a key that names public weights which eval and predict can use as they are
    named_by: str = ""  # a key whose value, if it is typed, goes into the default out_dir


def sources(data: str | Json) -> dict[str, float]:
    return data if isinstance(data, dict) else {data: 1.0}


def val_sources(val_data: str | Json) -> dict[str, str]:
    return val_data if isinstance(val_data, dict) else {"": val_data} if val_data else {}


def set_names(paths: list[str]) -> list[str]:
    """What to call the held-out part of each source: nothing if there is one, else its file's name."""
    stems = [Path(path).resolve().name.split(".")[0] for path in paths]
    return [""] if len(paths) == 1 else [s if stems.count(s) == 1 else f"{s}_{i}" for i, s in enumerate(stems)]


def parse_value(key: str, value: Any, defaults: Json, rules: dict[str, Rule]) -> Any:
    """A key takes the type of its default, and no key takes a negative number."""
    if key not in defaults:
        nearest = difflib.get_close_matches(str(key).lower(), defaults, n=1, cutoff=0)[0]
        raise UserError(f"unknown key {key!r}: did you mean {nearest!r}? --help lists every key")
    typed, kind = value, type(defaults[key])
    if key in ("data", "val_data") and str(value).startswith("{"):
        kind = dict
    words = {bool: "true or false", int: "a whole number, 0 or more", float: "a number, 0 or more", str: "text"}
    wanted = words.get(kind, f"a Python {kind.__name__}, with quotes around any text in it")
    try:
        if isinstance(value, str) and kind is not str:
            value = ast.literal_eval(value.capitalize() if kind is bool else value)
        value = json.loads(json.dumps(value, allow_nan=False, default=os.fspath))  # as a checkpoint will hold it
        if kind in (int, float) and type(value) in (int, float) and kind(value) == value:
            value = kind(value)
        valid = type(value) is kind and not (kind in (int, float) and value < 0)
        if valid and key in rules:
            test, wanted = rules[key]
            valid = test(value)
    except (ValueError, SyntaxError, TypeError):
        valid = False
    check(valid, f"{key}={'...' if key == 'wandb_args' else typed}: {key} must be {wanted}")  # it may hold an API key
    return value


def parse_args(args: list[str], defaults: Json, rules: dict[str, Rule]) -> tuple[Json, Json]:
    """The settings of the config files, and those typed as key=value."""
    from_files: Json = {}
    typed: Json = {}
    for arg in args:
        if "=" in arg:
            key, value = arg.split("=", 1)
            settings, pairs = typed, [(key, value)]
        else:
            path = Path(arg) if Path(arg).exists() else ROOT / arg  # configs/ is found from any folder
            check(path.is_file(), f"{arg} is neither a config file nor key=value; see --help")
            with reading(f"a dict named config from {arg}"):
                settings, pairs = from_files, list(runpy.run_path(str(path))["config"].items())
        for key, value in pairs:
            settings[key] = parse_value(key, value, defaults, RULES | rules)
            if key in ("steps", "epochs") and settings[key]:  # the one set later wins
                settings["epochs" if key == "steps" else "steps"] = 0
    return from_files, typed


def help_text(source: str, defaults: Json) -> str:
    comments = dict(re.findall(r'^    "(\w+)": .*?  # (.*)$', Path(__file__).read_text("utf-8") + source, re.MULTILINE))
    keys = [f"  {f'{key}={value!r}':33}  {comments.get(key, '')}" for key, value in defaults.items()]
    usage = f"usage: torchrun {sys.argv[0]} [configs/a.py ...] [key=value ...]"
    return "\n".join([ast.get_docstring(ast.parse(source)) or "", "", usage, *keys])


def differences(old: Json, new: Json, keys: Iterable[str]) -> str:
    changed = [key for key in keys if key in old and key in new and old[key] != new[key]]
    return "; ".join(f"{key}={old[key]!r} there, {new[key]!r} here" for key in changed)


def lr_factor(run: "Run", step: int) -> float:
    """The share of the peak rate for the update that follows `step` finished ones."""
    cfg = run.cfg
    warmup = round(cfg.warmup_steps * run.steps if cfg.warmup_steps < 1 else cfg.warmup_steps)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / (run.steps - warmup)
    decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[cfg.schedule]
    return cfg.min_lr_ratio + (1 - cfg.min_lr_ratio) * decay


# ----------------------------------------------------------------------------------------------------------- processes


def choose_device(device: str, precision: str) -> tuple[torch.device, bool]:
    """This rank's device, and whether to compute in bf16."""
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        bf16 = torch.cpu._is_avx512_bf16_supported() if precision == "auto" else precision == "bf16"
        return torch.device("cpu"), bf16
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    check(index < gpus, f"device=cuda needs a GPU for each process and there are {gpus}; try device=cpu")
    torch.cuda.set_device(index)
    bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if precision == "auto" else precision == "bf16"
    # Under bf16, what stays in fp32 may use tensor cores. precision=fp32 means every digit.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = bf16
    return torch.device("cuda", index), bf16


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank. It also serves as a barrier."""
    values = [value] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(values, value)
    return values


def all_sum(parts: Iterable[Mapping[str, Any]]) -> Json:
    """Add up dicts of numbers over this list and over all ranks. It runs on the CPU, so no GPU has to wait."""
    every = [part for of_rank in gather(list(parts)) for part in of_rank]
    return {key: sum(part[key] for part in every) for key in every[0]}


def in_batches(run: "Run", jobs: Sequence[Any], label: str, work: Callable[[Any], Any], most: int = 0) -> list[Any]:
    """work(some jobs) gives a result for each. The ranks share the jobs, and each gets all the results, in order."""
    mine, most = jobs[RANK::WORLD_SIZE], most or run.cfg.micro_batch_size or math.ceil(run.cfg.batch_size / WORLD_SIZE)
    batches = [mine[i : i + most] for i in range(0, len(mine), most)]
    results = gather([result for batch in progress(batches, label) for result in work(batch)])
    return [results[i % WORLD_SIZE][i // WORLD_SIZE] for i in range(len(jobs))]


def distribute(run: "Run", model: Any, init_tensor: "Init", base: "Weights") -> nn.Module:
    """Shard a model on the meta device by its `blocks`, fill in each rank's rows, and return what to call."""
    cfg = run.cfg
    for block in model.blocks:
        if cfg.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if cfg.compile:
            torch._dynamo.config.recompile_limit = 64  # a block compiles anew without gradients, with a cache, ...
            block.forward = torch.compile(block.forward, dynamic=True)  # lengths differ from batch to batch
    sharded = cfg.strategy != "ddp" and dist.is_initialized()
    if run.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Each step would fetch its large tensors' pages from the kernel anew, so malloc keeps them. Under FSDP it must
        # give them back, or each block's gathered weights would stay, and sharding would save no memory.
        mmap_threshold, mmap_max, trim_threshold = -3, -4, -1
        for option in [(mmap_threshold, 1 << 20)] if sharded else [(mmap_max, 0), (trim_threshold, -1)]:
            ctypes.CDLL(None).mallopt(*option)
    if sharded:
        from torch.distributed import fsdp  # slow to import

        in_node = int(os.environ.get("LOCAL_WORLD_SIZE", WORLD_SIZE))
        shape = (WORLD_SIZE // in_node, in_node) if cfg.strategy == "hsdp" else (WORLD_SIZE,)
        mesh = dist.init_device_mesh(run.device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        for block in model.blocks:
            fsdp.fully_shard(block, mesh=mesh, reshard_after_forward=cfg.strategy != "zero2")
        fsdp.fully_shard(model, mesh=mesh, reshard_after_forward=False)
        if hasattr(model, "generate"):
            fsdp.register_fsdp_forward_method(model, "generate")
    may_grow = not run.saved or run.saved.exported or (cfg.mode == "train" and not run.resuming)
    run.left_out = fill(model, run.device, run.saved, base, init_tensor if may_grow else None, cfg.mode != "train")
    total = sum(p.numel() for p in model.parameters())
    say(f"{total:,} parameters, {sum(p.numel() for p in model.parameters() if p.requires_grad):,} trainable")
    if sharded or WORLD_SIZE == 1 or cfg.mode != "train":
        return model
    # Without find_unused_parameters DDP regroups its sums after the first step, and a restart would round differently.
    return DistributedDataParallel(model, find_unused_parameters=True)


def sync_gradients(net: nn.Module, sync: bool) -> AbstractContextManager[Any]:
    """DDP need only reduce after the last micro-batch. FSDP always does, or each rank would hold whole gradients."""
    return net.no_sync() if isinstance(net, DistributedDataParallel) and not sync else nullcontext()


@contextmanager
def evaluating(run: "Run", model: nn.Module) -> Iterator[None]:
    """Ranks make unequal numbers of passes in evaluation, so FSDP gathers once: the weights must fit one device."""
    shards: list[Any] = [module for module in model.modules() if hasattr(module, "unshard")]
    for module in shards:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    model.eval()
    with torch.no_grad(), run.autocast(), torch.compiler.set_stance("force_eager"):  # too many shapes to compile
        yield
    model.train()
    for module in shards:
        module.set_reshard_after_forward(run.cfg.strategy != "zero2" and module is not shards[0], recurse=False)
        module.reshard()


# ---------------------------------------------------------------------------------------------- sample order and caches


shuffle_key = lru_cache(stable_hash)  # asked for twice a sample


def permute(index: int, size: int, key: int) -> int:
    """Where a shuffle of range(size) sends `index`, without a stored list.

    A Feistel network shuffles the next power of four; a result that is too large goes through it again.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(1, 7):
            mixed = (right + key * turn) * 0x9E3779B97F4A7C15 % 2**64
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 % 2**64
            left, right = right, left ^ (mixed >> 32 & mask)
        index = left << bits | right
        if index < size:
            return index


class Stream(Dataset[Any]):
    """The endless, shuffled mixture. stream[step] is this rank's micro-batches for that step.

    A dataset has len(), sample(index, rng), and a `fingerprint` of its content.
    """

    def __init__(self, cfg: Config, datasets: Sequence[Any], collate: Callable[[list[Any]], Batch]) -> None:
        self.cfg, self.datasets, self.collate = cfg, datasets, collate
        weights = sources(cfg.data).values()
        self.slots = [max(1, round(w * len(d))) for w, d in zip(weights, datasets, strict=True)]  # in one epoch

    def locate(self, position: int) -> tuple[int, int]:
        """The dataset and index at a place in the stream. Each dataset goes on through its own shuffles."""
        epoch, slot = divmod(position, sum(self.slots))
        slot, source = permute(slot, sum(self.slots), shuffle_key(self.cfg.seed, epoch)), 0
        while slot >= self.slots[source]:
            slot, source = slot - self.slots[source], source + 1
        size = len(self.datasets[source])
        lap, index = divmod(epoch * self.slots[source] + slot, size)
        return source, permute(index, size, shuffle_key(self.cfg.seed, source, lap))

    def sample(self, position: int) -> Any:
        source, index = self.locate(position)
        return self.datasets[source].sample(index, np.random.default_rng([self.cfg.seed, position]))

    def __getitem__(self, step: int) -> list[Batch] | Exception:
        positions = range(step * self.cfg.batch_size, (step + 1) * self.cfg.batch_size)
        largest_share = math.ceil(len(positions) / WORLD_SIZE)
        passes = math.ceil(largest_share / (self.cfg.micro_batch_size or largest_share))
        parts = [positions[RANK::WORLD_SIZE][i::passes] for i in range(passes)]
        try:  # every rank must make equally many passes, so an empty part repeats a sample with weight 0
            return [
                self.collate([self.sample(p) for p in part or positions[:1]]) | {"weight": 1.0 if part else 0.0}
                for part in parts
            ]
        except (UserError, OSError) as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def start_worker(worker: int) -> None:
    """A stop signal often reaches the data workers too. They must outlive it, or the rank fails before it saves."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with(rank: Any) -> None:  # or, after kill -9, it would wait for ever to send its batch, and keep the lock
        rank.join()
        os._exit(0)

    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()


def convert(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to every tensor or array in nested dicts and lists."""
    if isinstance(value, dict):
        return {key: convert(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [convert(item, change) for item in value]
    return change(value) if isinstance(value, Tensor | np.ndarray) else value


def to_device(batch: Any, device: torch.device) -> Any:
    return convert(batch, lambda x: torch.as_tensor(x).to(device, non_blocking=True))


def one_ahead(loader: Iterator[Any], thread: ThreadPoolExecutor) -> Iterator[Any]:
    """A batch comes from its worker through a pipe, a piece at a time. A thread collects it one step ahead."""
    coming = thread.submit(next, loader, None)
    while (batches := coming.result()) is not None:
        coming = thread.submit(next, loader, None)
        yield batches


def train_loader(run: "Run", stream: Stream, first_step: int) -> Iterator[tuple[list[Batch], dict[str, float]]]:
    """For each step: this rank's micro-batches, and their "counts" of loss targets summed over the global batch."""
    # An array comes from a worker at once, where a tensor needs a handshake. But only tensors can be pinned for a GPU.
    sending: Json = (
        {"pin_memory": True} if run.device.type == "cuda" else {"collate_fn": partial(convert, change=np.asarray)}
    )
    workers: Json = {"num_workers": run.cfg.workers, "worker_init_fn": start_worker}
    loader: Any = iter(DataLoader(stream, batch_size=None, sampler=range(first_step, run.steps), **workers, **sending))
    if run.cfg.workers:
        run.cleanup.callback(loader._shutdown_workers)  # they ignore the SIGTERM that Python sends at exit
        loader = one_ahead(loader, run.cleanup.enter_context(ThreadPoolExecutor(1)))
    for step in range(first_step, run.steps):
        began = time.perf_counter()
        batches = next(loader)
        run.window["wait"] += time.perf_counter() - began
        if isinstance(batches, Exception):
            raise batches
        torch.manual_seed(stable_hash(run.cfg.seed, step, RANK))  # for dropout, should an edit add some
        yield to_device(batches, run.device), all_sum(b["counts"] for b in batches if b["weight"])


def data_sets(cfg: Config, make: Callable[[str, str, int], Any]) -> tuple[list[Any], dict[str, Any]]:
    """The training sets, and the validation sets by name, from make(path, "train" or "held out" or "all", limit)."""
    paths, training, val = list(sources(cfg.data)), cfg.mode in ("train", "prepare"), val_sources(cfg.val_data)
    train_sets = [make(path, "all" if val else "train", cfg.max_samples) for path in paths if training]
    named = {} if cfg.mode == "predict" else val or dict(zip(set_names(paths), paths, strict=True))
    val_sets = {name: make(path, "all" if val else "held out", cfg.val_max_samples) for name, path in named.items()}
    return train_sets, {name: data for name, data in val_sets.items() if len(data)}


@lru_cache
def mapped(path: Path, dtype: str, *shape: int) -> np.ndarray:
    """A cache's file as (rows, *shape). Each process opens it: a map sent to a data worker would arrive as a copy."""
    return np.asarray(np.memmap(path, dtype, mode="r") if path.stat().st_size else [], dtype).reshape(-1, *shape)


def checksum(path: Path) -> list[int]:
    """A file's size and CRC-32."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return [path.stat().st_size, crc]


def publish(draft: Path, folder: Path) -> None:
    """Make a finished folder appear whole or not at all, even if the power fails."""
    for path in draft.iterdir():
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    discard(folder)
    draft.rename(folder)


def discard(folder: Path) -> None:
    """Rename first: a half-deleted folder must not keep a name that we trust."""
    trash = folder.with_name("discarded.partial")
    if folder.exists():
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(folder.rename(trash))


def cached(cfg: Config, name: str, files: Iterable[Path], settings: Any, build: Callable[[Path], None]) -> Path:
    """The folder that build(folder) fills, made once for these files and settings.

    Its `fingerprint` file identifies the content, wherever the data came from, so moved data still resumes.
    """
    # A copy can keep a file's size and mtime, but not its ctime.
    stamps = [(str(path.resolve()), (s := path.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for path in files]
    folder = Path(cfg.cache_dir) / f"{name}-{stable_hash(stamps, settings):016x}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):  # a barrier would time out; a lock also dies with its holder
        if not folder.exists():
            say(f"preparing {folder}")
            draft = Path(f"{folder}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            build(draft)
            content = [checksum(path) for path in sorted(draft.iterdir()) if path.is_file()]
            (draft / "fingerprint").write_text(f"{stable_hash(content):016x}")
            publish(draft, folder)
    return folder


def demo_data(cfg: Config, name: str, writer: str, **settings: Any) -> Path:
    """The folder that a function of demos/<name>.py fills."""
    module = demo(name)
    return cached(cfg, name, [Path(module.__file__)], [writer, settings], partial(getattr(module, writer), **settings))


# ------------------------------------------------------------------------------------------------------------- weights

Init = Callable[[str, torch.Size], Tensor]  # a fresh tensor for a parameter's name and shape


@dataclass
class Stored:
    """A tensor on disk. read(rows) gets only those, and read(...) all of it."""

    shape: list[int]
    read: Callable[[Any], Tensor]


Weights = dict[str, Stored]


def read_rows(path: Path, key: str, rows: Any) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_slice(key)[rows]


# Not model*: some repositories hold a second copy, such as model.fp32-00001-of-00002.safetensors.
SAFETENSORS, BINS = ["model.safetensors", "model-*.safetensors"], ["pytorch_model.bin", "pytorch_model-*.bin"]


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def read_weights(folder: Path) -> Weights:
    """The tensors of a public model, a checkpoint or final/."""
    paths = matching(folder, SAFETENSORS) or matching(folder, BINS)
    check(paths, f"{folder} has no model.safetensors or pytorch_model.bin; name a folder with a model's weights")
    weights: Weights = {}
    for path in paths:
        with reading(path):
            if path.suffix == ".bin":
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                found = {key: Stored(list(t.shape), t.__getitem__) for key, t in tensors.items()}
            else:
                with safe_open(path, "pt") as file:
                    found = {k: Stored(file.get_slice(k).get_shape(), partial(read_rows, path, k)) for k in file.keys()}
        check(not found.keys() & weights.keys(), f"{folder} holds some tensors twice; keep one model")
        weights |= found
    return weights


def read_public(name: str, revision: str | None, renames: dict[str, str], needed: Iterable[str]) -> Weights:
    """A public model's tensors, each under the name that these regular expressions give it."""
    weights = read_weights(find_model(name, revision)[0])
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, key): stored for key, stored in weights.items()}
    missing = [key for key in needed if key not in weights and "lora" not in key]
    check(not missing, f"{name} lacks {len(missing)} tensors, such as {missing[:1]}; download all its files")
    return weights


def find_model(name: str, revision: str | None = None) -> tuple[Path, str]:
    """A model's folder, downloaded if `name` is on the Hugging Face hub, and a revision that pins its weights."""
    folder = Path(name).expanduser()
    if folder.is_dir():  # no commit to pin: the end of each file stands for it
        paths = matching(folder, SAFETENSORS + BINS)
        with reading(f"the weights in {folder}"):
            ends = [zlib.crc32(np.memmap(path, mode="r")[-(1 << 20) :].tobytes()) for path in paths]
        found = f"files-{stable_hash(ends):016x}"
        same = revision in (None, found) or not str(revision).startswith("files-")
        check(same, f"the weights in {folder} are not those that the run was trained on; put those back")
        return folder, revision or found
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not folder.parent.is_dir()
    check(on_hub, f"{name}: no such folder; name a folder, or a model on the hub as owner/name")
    hub = need("huggingface_hub", "hub")
    if RANK > 0 or not sys.stderr.isatty():
        need("huggingface_hub.utils", "hub").disable_progress_bars()
    download = partial(hub.snapshot_download, name, revision=revision, ignore_patterns="*/*")
    try:
        folder = Path(download(allow_patterns=["*.json", "*.jinja", *SAFETENSORS]))
        if not matching(folder, SAFETENSORS):
            download(allow_patterns=BINS)
    except Exception as error:
        raise UserError(
            f"{name} is no folder, and its download failed ({type(error).__name__}). Check the name and the network; "
            "for a gated model, accept its licence and run: hf auth login"
        ) from None
    return folder, folder.name


def checkpoints(run_folder: Path) -> list[Path]:
    return sorted(path for path in run_folder.glob("checkpoints/step_*") if path.name[5:].isdigit())


def read_saved(folder: Path) -> SimpleNamespace:
    """What the JSON of a checkpoint or of final/ says (see Run.write), with its files checked."""
    path = folder / "config.json"
    check(not (folder / "metrics.jsonl").exists(), f"the run in {folder} has saved no weights yet; train it further")
    with reading(path):
        info = read_json(path).get("nanorecipes")
        check(info, f"{folder} is not a checkpoint or final/ of ours; for public weights, see --help")
        formats = f"{folder} has format {info['format']}, and this version reads {FORMAT}"
        check(info["format"] == FORMAT, f"{formats}; use the nanorecipes that wrote it")
        for name, expected in info["files"].items():
            inside = (folder / name).parent == folder and (folder / name).is_file()
            check(inside and checksum(folder / name) == expected, f"{folder / name} is missing or damaged; restore it")
    return SimpleNamespace(**info, folder=folder)


def open_saved(name: str | Path, method: str) -> SimpleNamespace:
    """A checkpoint, a final/ folder or a hub name; of a run folder, the latest weights."""
    folder, _ = find_model(str(name))
    newest, final = checkpoints(folder)[-1:], folder / "final"
    if final.exists():
        saved = read_saved(final)
        if newest and int(newest[0].name[5:]) > saved.step:  # a finished run that was taken further
            saved = read_saved(newest[0])
    else:
        saved = read_saved(newest[0] if newest else folder)
    check(saved.method == method, f"{name} holds a {saved.method} model; use that recipe, or name {method} weights")
    return saved


def load_rows(tensor: Any, stored: Stored, name: str) -> None:
    """Fill a tensor; or, where FSDP has cut it up by rows, this rank's part."""
    shapes = f"{name} is {stored.shape} in the weights and {list(tensor.shape)} in the model"
    check(stored.shape == list(tensor.shape), f"{shapes}; keep the settings that the weights were made with")
    if not hasattr(tensor, "device_mesh"):
        tensor.detach().copy_(stored.read(...))
    elif len(local := tensor.detach().to_local()):
        shards = tensor.device_mesh.shape[-1]
        first = RANK % shards * math.ceil(len(tensor) / shards)
        local.copy_(stored.read(slice(first, first + len(local))))


def fill(model: Any, device: Any, saved: Any, base: Weights, init: Init | None = None, ema: bool = False) -> list[str]:
    """Give each parameter its saved value (with `ema`, its moving average), else the public base's, else a fresh one.

    Returns the names of the frozen ones from a public base, which need never be saved. An exported final/ has other
    tensor names, so the recipe passes it as the base.
    """
    parameters, exported = dict(model.to_empty(device=device).named_parameters()), saved and saved.exported
    own = read_weights(saved.folder) if saved and not exported else {}
    if unused := [name for name in own if name not in parameters and not name.startswith("adam/")]:
        raise UserError(f"{saved.folder} has tensors that this model lacks, such as {unused[0]}; keep its settings")
    for name, parameter in progress(parameters.items(), "loading weights"):
        stored = (own.get(f"adam/ema/{name}") if ema else None) or own.get(name) or base.get(name)
        if stored is None:
            if init is None:
                raise UserError(f"{saved.folder} lacks {name}; keep the settings that it was made with")
            torch.manual_seed(stable_hash(model.cfg.seed, name))  # drawn whole, so that the sharding does not matter
            stored = Stored(list(parameter.shape), init(name, parameter.shape).__getitem__)
        load_rows(parameter, stored, name)
    return [n for n, p in parameters.items() if n in base and n not in own and not p.requires_grad and not exported]


def load_model(recipe: str, path: str | Path, device: str, settings: Json) -> Any:
    """The trained model of the recipe that is this module, for use outside a run."""
    module = sys.modules[recipe]
    saved = open_saved(path, module.KEYS.method)
    settings = {key: parse_value(key, value, module.config, module.KEYS.rules) for key, value in settings.items()}
    with torch.device("meta"):
        model = module.Model(Config(**module.config | saved.config | settings | {"mode": "predict"}), saved.assets)
    fill(model, device, saved, module.public_weights(model) if saved.left_out else {}, ema=True)
    return model.eval()


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


def write_weights(tensors: dict[str, Tensor], folder: Path) -> Json:
    """Every rank calls this. They take the files in turn, each gathering one at a time. Returns their checksums."""
    groups: list[list[str]] = []
    size = math.inf
    for name, tensor in tensors.items():
        if size + tensor.nbytes > SHARD_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += tensor.nbytes
    names = [f"model-{i + 1:05d}-of-{len(groups):05d}" if len(groups) > 1 else "model" for i in range(len(groups))]
    files, sums = [folder / f"{name}.safetensors" for name in names], {}
    for first in range(0, len(groups), WORLD_SIZE):
        mine = {}
        for rank, group in enumerate(groups[first : first + WORLD_SIZE]):
            for name in group:
                tensor = whole(tensors[name])  # under FSDP, every rank must take part
                if rank == RANK:
                    mine[name] = tensor.cpu().contiguous()
        if mine:
            try:
                save_file(mine, path := files[first + RANK], {"format": "pt"})
            except (SafetensorError, OSError) as error:
                raise UserError(f"cannot write {path} ({error}). {FREE_SPACE}") from None
            sums[path.name] = checksum(path)
    if RANK == 0 and len(groups) > 1:
        index = {name: file.name for file, group in zip(files, groups, strict=True) for name in group}
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": index})
    return {name: found for of_rank in gather(sums) for name, found in of_rank.items()}


# ------------------------------------------------------------------------------------------------------------- the run


class Run:
    """One start of a recipe: its settings, its device, where its weights come from, and its run folder."""

    def __init__(self, script: Path, defaults: Json, keys: Keys, cleanup: ExitStack) -> None:
        self.script, self.keys, self.cleanup = script, keys, cleanup
        self.source = script.read_text("utf-8")
        from_files, typed = parse_args(sys.argv[1:], defaults, keys.rules)
        self.cfg = cfg = Config(**defaults | from_files | typed)
        if not cfg.out_dir:
            files = [Path(arg).stem.removeprefix(f"{script.stem}_") for arg in sys.argv[1:] if "=" not in arg]
            names = [script.stem, *files[-1:]]
            names += [Path(path).resolve().name.split(".")[0] for path in sources(cfg.data) if path != "demo"]
            names += re.findall(r"[\w-]+", typed.get(keys.named_by, ""))
            cfg.out_dir = str(Path("out", "_".join(names)[:100]))
        self.out_dir = Path(cfg.out_dir).expanduser()
        self.device, self.bf16 = choose_device("cpu" if cfg.mode == "prepare" else cfg.device, cfg.precision)

        self.lock = filelock.FileLock(self.out_dir / ".lock")
        self.saved: SimpleNamespace | None = None  # where the weights come from, if not from a public base
        self.own = False  # whether that is this run's own earlier state
        self.resuming = False  # whether the optimizer and the step come from there too
        self.find_weights(typed)
        if self.saved:
            self.inherit(self.saved, from_files, typed)
        changed = " ".join(f"{key}={value}" for key, value in vars(cfg).items() if value != defaults[key])
        say(f"{script.name} on {WORLD_SIZE} x {self.device.type}, {'bf16' if self.bf16 else 'fp32'}: {changed}")

        self.steps, self.saved_step, self.signalled = 0, 0, False
        self.left_out: list[str] = []
        self.scores: dict[str, float] = {}  # by step; higher is better
        self.metrics: Json = {}  # of the latest evaluation
        self.losses: dict[str, Tensor] = {}  # of the current step
        self.window: dict[str, float] = Counter()  # type: ignore  # sums since the last logged step

    def find_weights(self, typed: Json) -> None:
        cfg, named = self.cfg, self.cfg.resume_from or self.cfg.init_from
        if cfg.mode in ("eval", "predict"):
            trained = checkpoints(self.out_dir) or (self.out_dir / "final").exists()
            if named or (trained and not typed.get(self.keys.whole_model)):
                self.saved = open_saved(named or self.out_dir, self.keys.method)
                say(f"using the weights in {self.saved.folder}")
            elif trained:
                say(f"using {self.keys.whole_model} as it is; leave that key out to use the run in {self.out_dir}")
            found = self.saved or vars(cfg).get(self.keys.whole_model)
            return check(found, f"there is no run in {cfg.out_dir}; train first, or name weights with init_from=")
        if cfg.mode == "train":
            cfg.overwrite &= os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"  # torchrun's restarts resume
            inside = named and Path(named).resolve().is_relative_to(self.out_dir.resolve())
            check(not (cfg.overwrite and inside), f"overwrite=true would delete {named}; choose another out_dir")
            self.saved = gather(self.own_state() if RANK == 0 and self.out_dir.exists() else None)[0]
            self.own = self.resuming = self.saved is not None
        if cfg.resume_from and not self.own:
            folder = Path(cfg.resume_from)
            self.saved = open_saved((checkpoints(folder) or [folder])[-1], self.keys.method)
            self.resuming = True
        elif cfg.init_from and not self.own:
            self.saved = open_saved(cfg.init_from, self.keys.method)

    def claim_folder(self) -> None:
        self.out_dir.mkdir(parents=True, exist_ok=True)
        try:
            self.cleanup.enter_context(self.lock.acquire(timeout=6))  # a killed run takes a moment to end
        except filelock.Timeout:
            raise UserError(f"another run is writing to {self.out_dir}; stop it, or choose another out_dir") from None

    def own_state(self) -> SimpleNamespace | None:
        """The newest sound checkpoint in out_dir, or final/ if they were all deleted."""
        self.claim_folder()
        record, found = self.out_dir / "config.json", checkpoints(self.out_dir)
        ours = "config" in read_json(record) if record.exists() else not (self.out_dir / "metrics.jsonl").exists()
        check(ours, f"{self.out_dir} holds files that are not a run's of ours; choose another out_dir")
        if self.cfg.overwrite:
            return None
        for folder in reversed(found or list(self.out_dir.glob("final"))):
            try:
                return read_saved(folder)
            except UserError as error:
                if folder not in found[1:]:
                    raise UserError(f"{error}, or start again with overwrite=true") from None
                say(f"{error}. Falling back to the checkpoint before it.")
        return None

    def inherit(self, saved: SimpleNamespace, from_files: Json, typed: Json) -> None:
        """Take the settings that come with the weights, and refuse those that contradict them."""
        cfg, keys, given = vars(self.cfg), self.keys, from_files | typed
        fixed, cure = keys.base + keys.model, "keep those, or train a new model"
        taken = fixed + keys.carried
        if self.cfg.mode in ("eval", "predict"):
            taken += [] if {"data", "val_data"} & set(given) else ["data", "val_data", "val_max_samples"]
            given = typed
        elif self.cfg.resume_from:
            taken += [key for key in cfg if key not in RUN_KEYS and key not in keys.free]
        else:
            taken, fixed = (taken if self.cfg.init_from else []), keys.base
        cfg.update({key: saved.config[key] for key in taken if key in saved.config and key not in given})
        if self.own:  # resume() looks at the length, and at the content of the data
            fixed = [key for key in cfg if key not in {*FREE_KEYS, *keys.free, "steps", "epochs", "data"}]
            cure = "restore the setting, choose another out_dir, or start again with overwrite=true"
        changed = differences(saved.config, cfg, fixed)
        check(not changed, f"{saved.folder} was trained with other settings ({changed}); {cure}")

    def autocast(self) -> torch.autocast:
        """Only evaluation keeps the weights' bf16 copies: in training, each rank would hold the whole model's."""
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=not torch.is_grad_enabled())

    def input(self, wanted: str) -> Path:
        path = Path(self.cfg.input).expanduser()
        check(self.cfg.input and path.exists(), f"input={self.cfg.input} does not exist; mode=predict needs {wanted}")
        return path

    def output(self, ending: str) -> Path:
        """Where mode=predict writes."""
        source = Path(self.cfg.input).expanduser().resolve()
        name = f"{Path(source.name.removesuffix('.gz')).stem}_{ending}"
        path = Path(self.cfg.output or self.out_dir / name).expanduser()
        check(path.resolve() != source, f"output={path} is the input; choose another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def path(self, name: str, suffix: str) -> Path:
        """For what an evaluation leaves in out_dir. mode=eval does not replace the run's own."""
        self.out_dir.mkdir(parents=True, exist_ok=True)
        return self.out_dir / ("_".join(re.findall(r"[\w-]+", name) + ["eval"] * (self.cfg.mode == "eval")) + suffix)

    # Starting and stopping

    def resume(self, model: Any, optimizer: torch.optim.Optimizer, stream: Stream) -> int:
        """Open the run folder and restore the optimizer, if there is a run to go on with. Returns the step."""
        cfg, saved = self.cfg, self.saved if self.resuming else None
        self.model, self.optimizer = model, optimizer
        self.steps = cfg.steps or math.ceil(cfg.epochs * sum(stream.slots) / cfg.batch_size)
        check(self.steps, "steps and epochs are both 0; set one of them")
        self.data = [[d.fingerprint, len(d), slots] for d, slots in zip(stream.datasets, stream.slots, strict=True)]
        if saved and self.own:
            self.compare_with_earlier_start(saved)
            self.scores, self.saved_step = saved.scores, saved.step
        if saved:
            check(saved.step <= self.steps, f"{saved.folder} is at step {saved.step}; ask for at least as many steps")
            adam = {key: stored for key, stored in read_weights(saved.folder).items() if key.startswith("adam/")}
            check(adam, f"{saved.folder} has no optimizer state; start anew with init_from")
            say(f"resuming at step {saved.step} from {saved.folder}")
            parameters = dict(model.named_parameters())
            for key, stored in adam.items():
                _, part, name = key.split("/")
                if (p := parameters[name]).requires_grad:
                    optimizer.state[p][part] = torch.zeros_like(p) if stored.shape else torch.zeros((), device=p.device)
                    load_rows(optimizer.state[p][part], stored, name)
        gather(None)  # every rank has read what it needs, and found no fault, before anything is written
        if RANK == 0:
            self.open_folder(saved if self.own else None)
            self.open_logs()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "signalled", True))
        step = saved.step if saved else 0
        self.bar = tqdm(total=self.steps, initial=step, disable=RANK > 0 or not sys.stderr.isatty(), dynamic_ncols=True)
        self.cleanup.callback(self.bar.close)
        self.clock = time.perf_counter()
        return step

    def compare_with_earlier_start(self, saved: SimpleNamespace) -> None:
        cure = "choose another out_dir, or start again with overwrite=true"
        data = f"{saved.config['data']} as it was then, and data={self.cfg.data} differs in content or weight"
        check(saved.data == self.data, f"{self.out_dir} was trained on {data}; restore the data, {cure}")
        edited, final = saved.source != stable_hash(self.source), self.out_dir / "final" / "config.json"
        if final.exists() and read_json(final)["nanorecipes"]["step"] == self.steps >= saved.step:
            check(not edited, f"{self.out_dir} is finished, and {self.script.name} was edited since; {cure}")
            say(f"{self.out_dir} is finished. To go on, raise steps; to start again, add overwrite=true")
            raise SystemExit(0)
        if edited:
            say(f"note: {self.script.name} was edited since this run was saved; it goes on with the new code")
        if saved.steps != self.steps:
            say(f"note: the length changes from {saved.steps} to {self.steps} steps, which bends the schedule")

    def open_folder(self, own: SimpleNamespace | None) -> None:
        self.claim_folder()
        for folder in checkpoints(self.out_dir):
            if self.cfg.overwrite:
                discard(folder)
            elif own and int(folder.name[5:]) > own.step:  # own_state() passed over it
                folder.rename(folder.with_name(f"damaged_{folder.name}_{os.urandom(2).hex()}"))
        if self.cfg.overwrite:
            discard(self.out_dir / "final")
            discard(self.out_dir / "tensorboard")
        record = self.out_dir / "config.json"
        self.id = read_json(record)["id"] if own and record.exists() else os.urandom(4).hex()
        git = ["git", "-C", str(self.script.parent), "rev-parse", "HEAD"]
        commit = subprocess.run(git, capture_output=True, text=True).stdout.strip() if shutil.which("git") else ""
        versions = {"python": sys.version.split()[0], "torch": torch.__version__, "numpy": np.__version__}
        write_json(record, {"config": vars(self.cfg), "versions": versions, "git_commit": commit, "id": self.id})
        (self.out_dir / "recipe.py").write_text(self.source, encoding="utf-8")
        self.log_file = self.cleanup.enter_context((self.out_dir / "metrics.jsonl").open("ab"))
        self.log_file.truncate(min(own.metrics_bytes, self.log_file.tell()) if own else 0)  # later rows will come again

    def stopping(self, step: int) -> bool:
        """True, once the state is saved, if stop_after is reached or any rank has had SIGTERM or Ctrl-C."""
        stop = any(gather(self.signalled)) or 0 < self.cfg.stop_after <= step
        if not stop or step == self.steps:
            return False
        if step > self.saved_step:
            self.save(step)
        say(f"stopped at step {step} of {self.steps}; the same command, without stop_after, goes on from here")
        return True

    def eval_due(self, step: int) -> bool:
        return self.cfg.eval_every > 0 and (step % self.cfg.eval_every == 0 or step == self.steps)

    def save_due(self, step: int) -> bool:
        regular = self.cfg.save_every > 0 and step % self.cfg.save_every == 0
        return regular or step == self.steps or (self.cfg.keep_best > 0 and self.eval_due(step))

    # Logging

    def open_logs(self) -> None:
        cfg, self.wandb, self.board = self.cfg, None, None
        if cfg.tensorboard:
            writer = need("torch.utils.tensorboard", "plot").SummaryWriter
            self.board = writer(self.out_dir / "tensorboard", purge_step=self.saved_step + 1)
            self.cleanup.callback(self.board.close)
        if cfg.wandb != "off":
            import wandb

            args = {"project": "nanorecipes", "name": self.out_dir.name, **cfg.wandb_args}
            start = partial(wandb.init, **args, id=self.id, dir=self.out_dir, config=vars(cfg))
            try:
                self.wandb = start(mode=cfg.wandb, resume="allow" if cfg.wandb == "online" else None)
            except wandb.errors.Error as error:
                say(f"wandb is not online ({error}); logging offline, for `wandb sync` later")
                self.wandb = start(mode="offline")
            finish = self.wandb.finish  # not as a context manager, which would print a traceback for bad input too
            self.cleanup.push(lambda error, *_: finish(exit_code=int(error is not None)))
            self.wandb.define_metric("*", step_metric="step")  # wandb's own step would drop the rows that are replayed

    def log(self, step: int, row: Json) -> None:
        if RANK > 0:
            return
        self.log_file.write(json.dumps({"step": step, **row}).encode() + b"\n")
        self.log_file.flush()
        if self.wandb:
            self.wandb.log({"step": step, **row})
        if self.board:
            for key, value in row.items():
                self.board.add_scalar(key, value, step)

    def add_losses(self, terms: dict[str, Tensor]) -> None:
        for key, term in terms.items():
            self.losses[key] = self.losses.get(key, 0) + term.detach()

    def log_train(self, step: int, grad_norm: Tensor, **amounts: float) -> None:
        """Call after every step; `amounts` are logged per second. It waits for the device only when a row is due."""
        due = step % self.cfg.log_every == 0 or step in (1, self.steps)
        terms = all_sum([{key: term.item() for key, term in self.losses.items()}]) if due else {}
        window, now = self.window, time.perf_counter()
        amounts = {"samples": self.cfg.batch_size, **amounts}
        for key, amount in {"steps": 1, "seconds": now - self.clock, **amounts}.items():
            window[key] += amount
        self.losses, self.clock = {}, now
        self.bar.update()
        if self.eval_due(step):  # it would otherwise be the first to meet the NaN, and blame something else
            self.check_finite(step, math.isfinite(whole(grad_norm).item()))
        if not due:
            return
        row = {
            "loss": sum(terms.values()),
            **{f"loss_{key}": value for key, value in terms.items() if len(terms) > 1},
            "lr": self.cfg.lr * lr_factor(self, step - 1),
            "grad_norm": whole(grad_norm).item(),
            "step_s": window["seconds"] / window["steps"],
            **{f"{key}_per_s": window[key] / window["seconds"] for key in amounts},
            "data_wait": window["wait"] / window["seconds"],
            "peak_memory_mb": peak_memory(self.device) / 1e6,
        }
        window.clear()
        self.check_finite(step, math.isfinite(row["loss"] + row["grad_norm"]))
        self.log(step, {f"train/{key}": value for key, value in row.items()})
        self.bar.set_postfix_str(f"loss {row['loss']:.4f}")
        if self.bar.disable:
            say(f"step {step}/{self.steps}  loss {row['loss']:.4f}  lr {row['lr']:.2e}  {row['step_s']:.3f} s/step")

    def log_eval(self, step: int, scores: dict[str, Json]) -> None:
        """`scores` has those of each validation set, by its name."""
        self.metrics = metrics = {(f"val/{n}/" if n else "val/") + k: x for n in scores for k, x in scores[n].items()}
        check(metrics, f"nothing of {self.cfg.data} is held out; set val_data, or eval_every=0")
        if self.cfg.mode == "eval":
            return say(json.dumps(metrics))
        self.log(step, metrics)
        say(f"step {step}  " + "  ".join(f"{key} {value:.4g}" for key, value in metrics.items()))
        if self.cfg.keep_best:
            signed = []
            for name, goal in self.cfg.best_metric.items():  # where sets are named, val/x stands for each val/<set>/x
                in_sets = [key for key in metrics if key.endswith("/" + name.removeprefix("val/"))]
                keys = [name] if name in metrics else in_sets
                check(keys, f"best_metric names {name}, which this run lacks; choose from {', '.join(metrics)}")
                signed += [metrics[key] if goal == "max" else -metrics[key] for key in keys]
            self.scores[f"step_{step:08d}"] = sum(signed) / len(signed)
        self.clock = time.perf_counter()  # rates leave out evaluation and saving

    # Saving

    def check_finite(self, step: int, finite: bool) -> None:
        go_on = f"go on in a new out_dir with {shlex.quote(f'resume_from={self.out_dir}')}"
        cure = f"{go_on if self.saved_step else 'start again'} with a lower lr"
        check(finite, f"training became non-finite by step {step}, and that was not saved; {cure}")

    def write(self, folder: Path, step: int, tensors: dict[str, Tensor], texts: dict[str, str]) -> None:
        """A checkpoint and final/ have one form. Only an exported model brings `texts`, its config.json among them."""
        draft = self.out_dir / "checkpoints" / "next.partial"
        if RANK == 0:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        gather(None)
        files = write_weights(tensors, draft)
        if RANK > 0:
            return
        os.fsync(self.log_file.fileno())
        info = {
            "format": FORMAT,
            "method": self.keys.method,
            "step": step,
            "steps": self.steps,
            "config": vars(self.cfg),
            "assets": self.model.assets,  # what the weights need beside them: statistics, vocabulary, base revision
            "data": self.data,
            "source": stable_hash(self.source),
            "scores": self.scores,
            "metrics_bytes": os.fstat(self.log_file.fileno()).st_size,
            "exported": bool(texts),
            "left_out": [] if texts else self.left_out,
            "files": files,  # name: [size, CRC-32]
        }
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8")
        write_json(draft / "config.json", json.loads(texts.get("config.json", "{}")) | {"nanorecipes": info})
        publish(draft, folder)
        self.prune()

    def weights(self) -> dict[str, Tensor]:
        return {name: p.detach() for name, p in self.model.named_parameters() if name not in self.left_out}

    def save(self, step: int) -> None:
        tensors = self.weights()
        for name, p in self.model.named_parameters():  # one that has had no gradient yet has no state
            tensors |= {f"adam/{part}/{name}": x for part, x in self.optimizer.state.get(p, {}).items()}
        mine = (x.to_local() if hasattr(x, "device_mesh") else x for x in tensors.values())  # type: ignore
        self.check_finite(step, all(gather(all(x.isfinite().all() for x in mine))))
        self.write(self.out_dir / f"checkpoints/step_{step:08d}", step, tensors, {})
        self.saved_step, self.clock = step, time.perf_counter()

    def prune(self) -> None:
        found = checkpoints(self.out_dir)
        ranked = sorted((f for f in found if f.name in self.scores), key=lambda f: -self.scores[f.name])
        for folder in found[: -self.cfg.keep_last]:
            if folder not in ranked[: self.cfg.keep_best]:
                discard(folder)

    def finish(self, try_next: str, export: tuple[dict[str, Tensor], dict[str, str]] | None = None) -> None:
        """Write final/ and say how the run went. `export` is the tensors and text files of another library's layout."""
        self.write(final := self.out_dir / "final", self.steps, *export or (self.weights(), {}))
        if RANK == 0 and self.wandb and self.cfg.wandb_artifacts:
            self.wandb.log_artifact(str(final), name=f"final-{self.id}", type="model")
        self.bar.close()
        say("\n".join(["", *(f"{key:40} {value:.4g}" for key, value in self.metrics.items())]))
        command = shlex.join(["python", sys.argv[0], f"out_dir={self.out_dir}"])
        say(f"The weights are in {final}. Try next:\n  {command} {try_next}")


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def launch(main: Callable[[Config, Run], None], defaults: Json, keys: Keys) -> None:
    """Run a recipe's main() under python or torchrun, and turn bad input into one message and exit status 2."""
    script = Path(inspect.getfile(main))
    if {"-h", "--help"} & set(sys.argv):
        return say(help_text(script.read_text("utf-8"), defaults))
    store: dist.Store = dist.HashStore() if "RANK" not in os.environ else next(dist.rendezvous("env://"))[0]
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)  # hide dead ranks' addresses
    try:
        with ExitStack() as cleanup:
            if "RANK" in os.environ:  # NCCL connects at its first use, so a CPU run never touches it
                backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
                dist.init_process_group(backend, store=store, rank=RANK, world_size=WORLD_SIZE)
            run = Run(script, defaults, keys, cleanup)
            main(run.cfg, run)
        if dist.is_initialized():
            dist.destroy_process_group()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        bad_input = isinstance(error, UserError | OSError)
        if store.add("failures", 1) == 1:  # the first rank to fail speaks; the others only repeat or follow it
            cure = f". {FREE_SPACE}" if disk_is_full(error) else ""
            print(f"error: {error}{cure}" if bad_input else traceback.format_exc(), file=sys.stderr, flush=True)
            store.set("status", "2" if bad_input else "1")
        sys.exit(int(store.get("status")))
