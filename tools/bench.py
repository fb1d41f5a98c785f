"""Time each recipe against the usual libraries, on the same model, samples, precision and threads.

python tools/bench.py                                          # all five, on built-in data
python tools/bench.py masked_lm=uniref90_10k.fasta vla=g1_real_v21     # some, each on its own data
python tools/bench.py vla --set image_size=512 batch_size=16   # both sides get these settings

An untimed pass builds the caches, counts FLOPs, and checks that both sides compute the same losses. Then the sides take
turns, each in a new process. Ours is the recipe as a user starts it; theirs is in tools/peers.py.
"""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils import flop_counter

if TYPE_CHECKING or __package__ != "nanorecipes.tools":
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
    from common import Json, check
    from recipes import vla
else:  # installed by pip
    from .. import common
    from ..common import Json, check
    from ..recipes import vla

WARM_UP = 2  # steps that are not timed
SHARED = "schedule=constant warmup_steps=0 log_every=1 eval_every=0 save_every=0 workers=0"
# What the peers follow too. They would silently ignore most other keys.
SETTABLE = "device precision batch_size micro_batch_size max_length image_size clip_frames points head_widths".split()


class Case(NamedTuple):
    config: str
    settings: str  # sized for a CPU
    steps: int
    rows: dict[str, tuple[str, str]]  # name: our side and theirs. A side is a peer's name, or further settings of ours


CASES = {
    "masked_lm": Case(
        "finetune",
        "batch_size=8",
        8,
        {
            "Trainer, padded": ("micro_batch_size=4", "esm_padded"),
            "Trainer at its best": ("micro_batch_size=4", "esm_best"),
        },
    ),
    "speech_lm": Case("smollm", "", 6, {"Trainer with peft": ("", "ultravox")}),
    "reward_model": Case(
        "smolvlm_lora",
        "image_size=128 batch_size=2 dropout=0",
        8,
        {"the tower running": ("cache_features=false", "robometer"), "its features cached": ("", "robometer")},
    ),
    "vla": Case("smolvlm", "image_size=256 batch_size=4 freeze_steps=0 head_lr=0", 6, {"Trainer": ("", "vitra")}),
    "pointcloud_policy": Case(
        "ppt",
        "batch_size=16",
        8,
        {"training": ("", "ppt_train"), "one action chunk": ("ppt_our_chunk", "ppt_chunk")},
    ),
}


def measure(recipe: str, side: str, settings: list[str], steps: int, count_flops: bool = False) -> Json:
    """Run one side in a new process, and return each train/ metric as an array over the steps."""
    with tempfile.TemporaryDirectory() as folder:
        if side and "=" not in side:
            command = [str(common.ROOT / "tools/peers.py"), side]
        else:
            command = [__file__, "--count" if count_flops else "--time", recipe, *side.split()]
        command = [sys.executable, *command, *settings, f"steps={steps}", f"out_dir={folder}"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_VERBOSITY": "error"})
    check(done.returncode == 0, f"{recipe} {side} failed:\n{done.stderr.strip().removeprefix('error: ')}")
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"train/')]
    return {key.removeprefix("train/"): np.array([row[key] for row in rows]) for key in rows[0]}


def attention_flops(q: Any, k: Any, *_: Any, **__: Any) -> int:
    """From shapes (B, heads, L, head size). torch has no count for the CPU's kernel, and 2.11 none for shared heads."""
    return 4 * q.numel() * k[2]


def run_ours(recipe: str, count_flops: bool) -> None:
    """The recipe's own main(), printing its rows, and leaving before it would save."""
    module = importlib.import_module(f"{vla.__package__}.{recipe}")
    formulas: dict[Any, Any] = {}
    for kernel in ("flash_attention_for_cpu", "flash_attention", "cudnn_attention"):
        forward, backward = (getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}{end}") for end in ("", "_backward"))
        formulas |= {forward: attention_flops, backward: lambda _, *shapes, **__: 2 * attention_flops(*shapes)}
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=formulas)

    def log(run: common.Run, step: int, row: Json) -> None:
        print(json.dumps(row | {"train/flops": counter.get_total_flops()}), flush=True)
        if step == run.steps:
            sys.exit(0)

    common.Run.log = log  # type: ignore[method-assign, assignment]
    if count_flops:
        counter.__enter__()
    common.launch(module.main, module.config, module.KEYS)


def matmul_rate(settings: list[str]) -> tuple[float, str]:
    """The FLOPs a second of a large matrix product, on the device and in the precision that the runs will choose."""
    given = {"device": "auto", "precision": "auto"} | dict(setting.split("=", 1) for setting in settings)
    device, bf16 = common.choose_device(given["device"], given["precision"])
    size = 8192 if device.type == "cuda" else 2048
    x, seconds = torch.randn(size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32), []
    for _ in range(10):
        began = time.perf_counter()
        (x @ x)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    name = torch.cuda.get_device_name() if device.type == "cuda" else platform.machine() + " CPU"
    hardware = f"{name}, {torch.get_num_threads()} threads, {x.dtype}, torch {torch.__version__}"
    return 2 * size**3 / min(seconds), hardware


def check_losses(name: str, ours: Json, theirs: Json, bf16: bool) -> None:
    """In bf16 only two steps can be compared: the sides round differently, and each update widens the gap."""
    steps, tolerance = (2, 0.03) if bf16 else (len(theirs["loss"]), 1e-3)
    a, b = ours["loss"][:steps], theirs["loss"][:steps]
    check(np.allclose(a, b, rtol=tolerance, atol=0), f"{name}: the sides compute different losses, {a} and {b}")


def write_large_clouds(folder: Path) -> None:
    """The demo's clouds are too small: ppt_learning records 8,192 points a frame."""
    rng, shapes = np.random.default_rng(0), {"point_cloud": (8192, 3), "state": (15,), "action": (7,)}
    for i in range(4):
        np.savez(folder / f"{i}.npz", **{key: rng.random((16, *shape), "f") for key, shape in shapes.items()})  # type: ignore[arg-type]
    (folder / "episodes.jsonl").write_text("".join(f'{{"arrays": "{i}.npz"}}\n' for i in range(4)))


def compare(recipe: str, data: str, options: argparse.Namespace, rate: float, bf16: bool) -> None:
    case = CASES[recipe]
    if recipe == "pointcloud_policy" and data == "demo":
        data = str(common.cached(common.Config(cache_dir="out/cache"), "large_clouds", [], [], write_large_clouds))
    settings = [str(common.ROOT / f"configs/{recipe}_{case.config}.py"), *f"{SHARED} {case.settings}".split()]
    keys = importlib.import_module(f"{vla.__package__}.{recipe}").config
    settings += [f"data={data}", *(setting for setting in options.set if setting.split("=")[0] in keys)]
    steps = options.steps + WARM_UP if options.steps else case.steps
    sides = list(dict.fromkeys(side for pair in case.rows.values() for side in pair))
    ours, prepared = {pair[0] for pair in case.rows.values()}, {}
    for side in common.progress(sides, f"checking {recipe}"):
        prepared[side] = measure(recipe, side, settings, steps if side in ours else 2, count_flops=True)
    for name, (a, b) in case.rows.items():
        check_losses(f"{recipe}, {name}", prepared[a], prepared[b], bf16)

    runs: dict[str, list[Json]] = {side: [] for side in sides}
    for side in common.progress(sides * options.rounds, f"timing {recipe}"):
        runs[side].append(measure(recipe, side, settings, steps))
    for name, pair in case.rows.items():
        check_losses(f"{recipe}, {name}", runs[pair[0]][0], runs[pair[1]][0], bf16)  # now with every step
        cells = summary(runs[pair[0]], runs[pair[1]], prepared[pair[0]].get("flops"), rate)
        print(f"| {recipe}, {name} | {' | '.join(cells)} |", flush=True)


def summary(ours: list[Json], theirs: list[Json], flops: np.ndarray | None, rate: float) -> list[str]:
    """The table's cells, from each side's runs, and our running count of FLOPs."""
    seconds, waits, memory = [], [], []
    for runs in (ours, theirs):
        step_s, wait = (np.array([run[key][WARM_UP:] for run in runs]) for key in ("step_s", "data_wait"))
        seconds.append(step_s.mean(axis=1))
        waits.append(np.average(wait, weights=step_s))
        memory.append(max(run["peak_memory_mb"][-1] for run in runs))
    ratios, (our_s, their_s) = seconds[1] / seconds[0], np.median(seconds, axis=1)
    return [
        f"{np.median(ratios):.2f}× ({ratios.min():.2f} to {ratios.max():.2f})",
        f"{our_s:.3g} / {their_s:.3g}",
        f"{memory[0]:,.0f} / {memory[1]:,.0f}",
        f"{waits[0]:.1%} / {waits[1]:.1%}",
        "" if flops is None else f"{np.diff(flops)[WARM_UP - 1 :].mean() / our_s / rate:.0%}",
    ]


def tiny_vla_wait(data: str, settings: list[str]) -> None:
    """The share of a default run that waits for data, also counting the one decoding of its videos."""
    with tempfile.TemporaryDirectory() as cache:
        if data == "demo":  # to make it is not to decode it
            data = str(common.demo_data(common.Config(cache_dir=cache), "tabletop", "write_lerobot", count=100))
        settings, seconds = [*settings, f"data={data}", f"cache_dir={cache}", "eval_every=0", "log_every=100"], []
        for _ in range(2):  # the first start builds the cache, and the second does not
            began = time.perf_counter()
            measure("vla", "", settings, 1)
            seconds.append(time.perf_counter() - began)
        decoding, steps = seconds[0] - seconds[1], vla.config["steps"]
        print(f"\nThe tiny VLA decodes its data in {decoding:.1f} s.")
        for side in ("workers=0", "workers=1"):
            rows = measure("vla", side, settings, 300)
            step_s, wait = rows["step_s"][2:].mean(), rows["data_wait"][2:].mean()
            share = (decoding + wait * steps * step_s) / (decoding + steps * step_s)
            print(f"With {side} a step takes {step_s:.3f} s and waits for {wait:.1%}; with the decoding, {share:.1%}.")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=list(CASES), metavar="RECIPE[=DATA]", help="by default all")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for both sides")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each side; by default %(default)s")
    parser.add_argument("--steps", type=int, default=0, help="timed steps in each run; by default 4 to 6")
    options = parser.parse_args(arguments)
    try:
        chosen = {name: data or "demo" for name, _, data in (text.partition("=") for text in options.recipes)}
        check(set(chosen) <= set(CASES), f"choose recipes from {', '.join(CASES)}; settings go after --set")
        known = all("=" in setting and setting.split("=")[0] in SETTABLE for setting in options.set)
        check(known, f"--set takes key=value for {', '.join(SETTABLE)}; name the recipes before it")
        check(options.rounds > 0 and options.steps >= 0, "--rounds and --steps must be above 0")
        rate, hardware = matmul_rate(options.set)
        print(f"{hardware}: a matrix product runs at {rate / 1e9:,.0f} GFLOP/s. Pairs are ours / theirs.\n")
        print("| Case | Speed-up (range) | Seconds a step | Peak MB | Data wait | FLOP share |\n" + "|---" * 6 + "|")
        for recipe, data in chosen.items():
            compare(recipe, data, options, rate, bf16="bfloat16" in hardware)
        if "vla" in chosen:
            tiny_vla_wait(chosen["vla"], [x for x in options.set if x.startswith(("device", "precision"))])
    except common.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    if sys.argv[1:2] in (["--count"], ["--time"]):  # as measure() starts it
        run_ours(recipe=sys.argv.pop(2), count_flops=sys.argv.pop(1) == "--count")
    else:
        sys.exit(main(sys.argv[1:]))
