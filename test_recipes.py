"""Every test. What holds for all recipes runs on each file in recipes/ that has a smoke config, a user's copy too.

pytest                           # no network, about ten minutes
pytest -m "real and not slow"    # public weights, and the real data under $RECIPES_DATA
pytest -m slow                   # the full learning runs
"""

import contextlib
import csv
import gzip
import importlib.util
import inspect
import io
import json
import math
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
import weakref
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import common
from demos import meta_world, tabletop
from recipes import masked_lm, pointcloud_policy, reward_model, speech_lm, vla
from tools import bench, convert, peers, plot

ROOT = Path(__file__).parent
RECIPES = sorted(p.stem for p in ROOT.glob("recipes/*.py") if (ROOT / f"configs/{p.stem}_smoke.py").exists())
SHIPPED = ["masked_lm", "pointcloud_policy", "reward_model", "speech_lm", "vla"]
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
every_recipe_if_slow = pytest.mark.parametrize(  # plain pytest runs these on one recipe
    "recipe", [pytest.param(name, marks=[] if name == RECIPES[0] else pytest.mark.slow) for name in RECIPES]
)
every_shipped_recipe_if_slow = pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=[] if name == "vla" else pytest.mark.slow) for name in SHIPPED]
)
cases = pytest.mark.parametrize

# ------------------------------------------------------------------------------------------------------------- helpers


@pytest.fixture(scope="session", autouse=True)
def scratch(tmp_path_factory):
    """All tests work in one temporary folder, and so share out/cache."""
    torch.set_num_threads(1)  # as in the processes that we launch, so that results agree to the bit
    with contextlib.chdir(tmp_path_factory.mktemp("work")):
        yield


def arguments(recipe, out, settings, smoke=True):
    files = [str(ROOT / f"configs/{recipe}_smoke.py")] if smoke else []
    return [str(ROOT / f"recipes/{recipe}.py"), *files, f"out_dir={out}", "device=cpu", *map(str, settings)]


def run(recipe, out, *settings, status=0, smoke=True, pictures=False):
    """Run a recipe in this process, which saves importing torch again."""
    module, stdout, stderr = importlib.import_module(f"recipes.{recipe}"), io.StringIO(), io.StringIO()
    with mock.patch("sys.argv", arguments(recipe, out, settings, smoke)), mock.patch("signal.signal"):
        figure = mock.patch("common.figure", common.figure if pictures else lambda *_: None)  # slower than a smoke run
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr), figure:
            try:
                code = common.launch(module.main, module.config, module.KEYS) or 0
            except SystemExit as stop:
                code = stop.code
    assert code == status, stdout.getvalue() + stderr.getvalue()
    return stdout.getvalue() if status == 0 else stderr.getvalue()


def refused(recipe, out, *settings):
    message = run(recipe, out, *settings, status=2)
    assert message.startswith("error: ") and message.count("\n") == 1, message
    return message


ONE_THREAD = {"OMP_NUM_THREADS": "1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})


def torchrun(recipe, out, *settings, ranks, options=("--rdzv-endpoint=127.0.0.1:0",)):
    """Start a recipe under torchrun on loopback, or with ranks=0 under plain python."""
    launcher = f"-m torch.distributed.run --nproc_per_node={ranks} --local-addr=127.0.0.1".split()
    launcher += ["--rdzv-backend=c10d", *options]
    command = [sys.executable, *(launcher if ranks else []), *arguments(recipe, out, settings)]
    env = os.environ | ONE_THREAD
    return subprocess.Popen(command, env=env, text=True, stdout=-1, stderr=subprocess.STDOUT, start_new_session=True)


FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
ONE_RANK = """
import os, runpy, sys, torch
os.setsid()
os.chdir(folder)
os.environ.update(env)
for stream in (1, 2):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
torch.set_num_threads(1)
torch.multiprocessing.set_start_method("fork", force=True)
sys.argv = argv
sys.path.insert(0, os.path.dirname(os.path.dirname(argv[0])))
import common
figure, common.figure = common.figure, lambda *_: None
exec(fault)
runpy.run_path(argv[0], run_name="__main__")
"""


@contextlib.contextmanager
def started(recipe, out, *settings, ranks=0, fault=""):
    """Ranks as torchrun starts them, but forked with torch already imported. Each runs the code in `fault` first."""
    listener, log = socket.create_server(("127.0.0.1", 0)), Path(f"{uuid.uuid4().hex}.log").resolve()
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    log.touch()
    shared = {"folder": os.getcwd(), "log": log, "argv": arguments(recipe, out, settings), "fault": fault}
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    envs = [group | {"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)] or [{}]
    processes = [FORKS.Process(target=exec, args=(ONE_RANK, shared | {"env": ONE_THREAD | env})) for env in envs]
    for process in processes:
        process.start()
    try:
        yield processes, log
    finally:
        for process in processes:
            process.kill()
            process.join()


def launch(recipe, out, *settings, status=0, **options):
    with started(recipe, out, *settings, **options) as (processes, log):
        for process in processes:
            process.join(200)
        assert {process.exitcode for process in processes} == {status}, log.read_text()
    return log.read_text()


def wait_for_rows(out, count, process):
    log = Path(out, "metrics.jsonl")
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= count):
        time.sleep(0.02)


def processes_of(out):
    """The ids of the launcher, the ranks and the data workers of the run in `out`, which only this test knows."""
    listing = subprocess.run(["ps", "-eww", "-o", "pid=,ppid=,args="], capture_output=True, text=True).stdout
    found = [line.split() for line in listing.splitlines() if f"out_dir={out} " in line]
    return {int(pid): int(parent) for pid, parent, *_ in found}


def assert_no_process_is_left(out):
    deadline = time.time() + 20
    while processes_of(out) and time.time() < deadline:
        time.sleep(0.2)
    assert not processes_of(out)


def rows(out):
    return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def curve(out, key="train/loss"):
    return [(row["step"], row[key]) for row in rows(out) if key in row]


def evaluation(recipe, out, *settings, **options):
    return json.loads(run(recipe, out, "mode=eval", *settings, **options).splitlines()[-1])


def weights(folder):
    found = common.read_weights(Path(folder))
    return {name: stored.read(...) for name, stored in found.items() if not name.startswith("adam/")}


def assert_same_run(a, b, tolerance=0.0):
    assert [row["step"] for row in rows(a)] == [row["step"] for row in rows(b)]
    for ours, theirs in zip(rows(a), rows(b), strict=True):
        for key in (k for k in ours if k.startswith(("val/", "train/loss", "train/lr", "train/grad_norm"))):
            slack = tolerance * (100 if "spearman" in key else 1)  # rounding can swap the ranks of near ties
            assert ours[key] == pytest.approx(theirs[key], abs=slack, rel=tolerance * key.startswith("val/")), key
    torch.testing.assert_close(weights(a / "final"), weights(b / "final"), rtol=0, atol=tolerance * 100)


def unbroken(recipe):
    """The smoke run in one process, which the others are compared with."""
    run(recipe, f"unbroken_{recipe}", "save_every=3", pictures=True)
    return Path(f"unbroken_{recipe}")


def method(recipe):
    """Which of the five a recipe is, or is a copy of."""
    return importlib.import_module(f"recipes.{recipe}").KEYS.method


def real_data(name):
    path = Path(ROOT, os.environ.get("RECIPES_DATA", "no data"), name)
    if not path.exists():
        pytest.skip(f"needs $RECIPES_DATA/{name}")
    return path


def public_model(name):
    try:
        return common.find_model(name)[0]
    except common.UserError as error:
        pytest.skip(str(error))


# ----------------------------------------------------------------------------------------------- every recipe: layouts


@every_recipe
@cases(
    "ranks, settings",
    [
        (0, "micro_batch_size=3 activation_checkpointing=true workers=2"),
        (2, "strategy=ddp micro_batch_size=1"),  # seven samples: the second rank's last pass is a filler
        (3, "strategy=fsdp micro_batch_size=2"),
    ],
)
def test_layout_does_not_change_the_run(recipe, ranks, settings, tmp_path):
    launch(recipe, tmp_path, *settings.split(), ranks=ranks)
    assert_same_run(tmp_path, unbroken(recipe), 1e-5)


@every_recipe
def test_checkpoints_pass_between_layouts(recipe, tmp_path):
    launch(recipe, tmp_path, "strategy=zero2", "activation_checkpointing=true", "stop_after=2", ranks=3)
    run(recipe, tmp_path, "stop_after=4")
    launch(recipe, tmp_path, "strategy=hsdp", ranks=2)
    assert_same_run(tmp_path, unbroken(recipe), 1e-5)


@every_recipe
def test_a_run_is_handed_from_fsdp_to_ddp_to_one_process(recipe, tmp_path):
    launch(recipe, tmp_path, "strategy=fsdp", "stop_after=2", ranks=3)
    launch(recipe, tmp_path, "strategy=ddp", "stop_after=4", ranks=2)
    run(recipe, tmp_path)
    assert_same_run(tmp_path, unbroken(recipe), 1e-5)


@every_recipe_if_slow
def test_spawned_workers_give_the_same_run(recipe, tmp_path):
    launch(recipe, tmp_path, "workers=1", fault="torch.multiprocessing.set_start_method('spawn', force=True)")
    assert_same_run(tmp_path, unbroken(recipe))


@pytest.mark.slow
@every_recipe
@cases("strategy", ["hsdp", "ddp"])
def test_two_nodes_of_two_ranks(recipe, strategy, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = ["--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}"]
    nodes = [torchrun(recipe, tmp_path, f"strategy={strategy}", ranks=2, options=options) for _ in range(2)]
    output = "".join(node.communicate(timeout=300)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0] and "on 4 x cpu" in output, output
    assert_same_run(tmp_path, unbroken(recipe), 1e-5)


@every_recipe
def test_evaluation_with_fewer_examples_than_ranks(recipe, tmp_path):
    settings = [f"init_from={unbroken(recipe)}", "val_max_samples=2"]
    output = launch(recipe, tmp_path, *settings, "mode=eval", "strategy=fsdp", ranks=3)
    scores = json.loads(output.splitlines()[-1])
    assert scores == pytest.approx(evaluation(recipe, tmp_path, *settings), abs=1e-3) and scores["val/samples"] == 2


@every_recipe
def test_bf16_stays_close_and_keeps_fp32_weights(recipe, tmp_path):
    run(recipe, tmp_path, "precision=bf16", "eval_every=6")
    ours, exact = np.array(curve(tmp_path)), np.array(curve(unbroken(recipe)))
    assert ours == pytest.approx(exact, rel=0.02) and (ours != exact).any()
    assert {tensor.dtype for tensor in weights(tmp_path / "final").values()} == {torch.float32}


@cases("recipe", ["reward_model", "vla"])
def test_frozen_matrices_are_held_in_bf16_under_fsdp_too(recipe, smolvlm, tmp_path):
    settings = [f"backbone={smolvlm}", "image_size=16", "lora_rank=2", "freeze_vision=true", "eval_every=0"]
    launch(recipe, tmp_path / "a", *settings, "precision=bf16", "strategy=fsdp", ranks=2)
    run(recipe, tmp_path / "b", *settings)
    assert np.array(curve(tmp_path / "a")) == pytest.approx(np.array(curve(tmp_path / "b")), rel=0.02)
    model = training_parts(recipe, tmp_path / "c", *settings, "precision=bf16")[0]
    matrices = [p for name, p in model.named_parameters() if re.search(r"(q_proj|fc1)\.(weight|lora)", name)]
    assert {(p.requires_grad, p.dtype) for p in matrices} == {(True, torch.float32), (False, torch.bfloat16)}


def test_checkpointed_blocks_keep_no_bf16_copy_of_their_weights(tmp_path):
    copies, kept, loss_sums = [], [], masked_lm.loss_sums

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter):
                copies.append(weakref.ref(result))
            return result

    def count(*inputs):  # at the end of the forward pass
        kept.append(sum(copy() is not None for copy in copies))
        return loss_sums(*inputs)

    with mock.patch.object(masked_lm, "loss_sums", count), Casts():
        run("masked_lm", tmp_path, "precision=bf16", "activation_checkpointing=true", "steps=1", "eval_every=0")
    assert len(copies) > 20 and kept[0] <= 4  # the head's


@pytest.mark.slow
@every_recipe
def test_compile_does_not_change_the_run(recipe, tmp_path):
    run(recipe, tmp_path, "compile=true")
    assert_same_run(tmp_path, unbroken(recipe), 1e-4)


# ------------------------------------------------------------------------------------------------ every recipe: resume


@every_recipe
def test_resume_is_exact_at_every_step(recipe, tmp_path):
    for step in range(1, 6):  # the VLA's backbone starts to train at step 3
        assert f"stopped at step {step}" in run(recipe, tmp_path, f"stop_after={step}")
    run(recipe, tmp_path)
    assert_same_run(tmp_path, unbroken(recipe))
    assert "is finished" in run(recipe, tmp_path)


@every_recipe
def test_resume_is_exact_on_four_ddp_ranks(recipe, tmp_path):
    launch(recipe, tmp_path / "a", "save_every=2", "keep_last=0", ranks=4)
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("final", "step_*4", "step_*6"))
    assert "resuming at step 2" in launch(recipe, tmp_path / "b", ranks=4)
    assert_same_run(tmp_path / "a", tmp_path / "b")


@every_recipe_if_slow
@cases(
    "number, ranks, to_all",
    [
        (signal.SIGTERM, 2, True),  # as Slurm sends it
        (signal.SIGINT, 0, True),  # as a terminal does
        pytest.param(signal.SIGTERM, 2, False, marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, 2, False, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves(recipe, number, ranks, to_all, tmp_path):
    settings = ["steps=100_000", "eval_every=0", "save_every=0", "workers=1"]
    wait_for_rows(tmp_path, 3, process := torchrun(recipe, tmp_path, *settings, ranks=ranks))
    assert len(everyone := processes_of(tmp_path)) == 2 * max(ranks, 1) + bool(ranks)
    for pid in everyone if to_all else [process.pid]:
        os.kill(pid, number)
    output = process.communicate(timeout=60)[0]
    step = rows(tmp_path)[-1]["step"]
    assert f"stopped at step {step}" in output and (ranks or process.returncode == 0), output
    assert_no_process_is_left(tmp_path)
    assert f"resuming at step {step}" in run(recipe, tmp_path, *settings, f"stop_after={step + 1}", "workers=0")


def test_workers_end_with_a_killed_rank_though_a_batch_fills_their_pipe(tmp_path):
    settings = ["steps=100_000", "eval_every=0", "save_every=0", "workers=2", "batch_size=32"]
    wait_for_rows(tmp_path, 2, process := torchrun("speech_lm", tmp_path, *settings, ranks=0))
    process.send_signal(signal.SIGSTOP)  # so that nothing reads what they prefetch
    time.sleep(1)
    process.kill()
    try:
        assert_no_process_is_left(tmp_path)
    finally:
        for pid in processes_of(tmp_path):
            os.kill(pid, signal.SIGKILL)


# Python announces each file operation before it happens. Dying at the nth reaches every gap in a save or a cache build.
KILL_AT_FILE_OPERATION = """
def count(event, arguments, done=[0]):
    changes = event in ("os.rename", "os.mkdir", "os.truncate", "os.rmdir", "open") and "{folder}" in str(arguments[0])
    if changes and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)) and ".npz" not in str(arguments):
        done[0] += 1
        if done[0] == {nth}:
            os.kill(os.getpid(), 9)
sys.addaudithook(count)
"""


@every_recipe
@cases("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_kill_9_at_random_moments(recipe, kills, tmp_path):
    """Half of the kills come by the clock, and half at a random file operation. A run that finishes is checked, and the
    next starts from nothing, caches included."""
    rng, done, lap = np.random.default_rng(kills), 0, 0
    while done < kills:
        folder, lap = tmp_path / str(lap), lap + 1
        settings = [folder / "run", f"cache_dir={folder / 'cache'}", "save_every=1", "keep_last=1"]
        while done < kills:
            fault = KILL_AT_FILE_OPERATION.format(folder=folder, nth=rng.integers(1, 50) if done % 2 == 0 else 0)
            with started(recipe, *settings, fault=fault) as ((process,), log):
                process.join(rng.uniform(0.1, 1.5) if done % 2 else 100)
            assert process.exitcode in (0, -9), log.read_text()
            if process.exitcode == 0:
                break
            done += 1
        run(recipe, *settings)
        assert_same_run(folder / "run", unbroken(recipe))


@every_recipe_if_slow
def test_a_killed_rank_resumes_under_max_restarts(recipe, tmp_path):
    settings = ["steps=40", "save_every=2", "eval_every=0", "workers=1", "overwrite=true"]
    options = ["--rdzv-endpoint=127.0.0.1:0", "--max-restarts=1"]
    wait_for_rows(out := tmp_path / "a", 5, process := torchrun(recipe, out, *settings, ranks=2, options=options))
    os.kill(max(pid for pid, parent in processes_of(out).items() if parent == process.pid), signal.SIGKILL)
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0 and "resuming at step" in output, output
    assert_no_process_is_left(out)
    launch(recipe, tmp_path / "b", *settings, ranks=2)
    assert_same_run(out, tmp_path / "b")


@every_recipe_if_slow
def test_an_error_on_one_rank_ends_all_and_fails_the_wandb_run(recipe, tmp_path):
    fault = """
import wandb
common.lr_factor = lambda run, step: 1 / (step - 2) ** 2 if common.RANK else 1
finish = wandb.Run._finish
wandb.Run._finish = lambda run, exit_code=None, **more: (print("wandb got", exit_code), finish(run, exit_code, **more))
"""
    output = launch(recipe, tmp_path, "wandb=offline", "eval_every=0", ranks=2, fault=fault, status=1)
    assert "ZeroDivisionError" in output and "wandb got 1" in output and output.count("Traceback") == 1, output


@every_recipe
@cases("damage", ["overwritten", "truncated", "missing", "undescribed"])
def test_a_damaged_checkpoint_falls_back(recipe, damage, tmp_path):
    shutil.copytree(unbroken(recipe), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("final"))
    shard = next(tmp_path.glob("checkpoints/step_00000006/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"junk" * (damage != "truncated"))
    if damage in ("missing", "undescribed"):
        (shard if damage == "missing" else shard.with_name("config.json")).unlink()
    assert re.search("step_00000006.*Falling back.*resuming at step 3", run(recipe, tmp_path), re.DOTALL)
    assert_same_run(tmp_path, unbroken(recipe))


@every_recipe
def test_a_full_disk_loses_nothing(recipe, tmp_path):
    def with_room(size, *settings):
        fault = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
        output = launch(recipe, tmp_path, *settings, fault=fault, status=2)
        assert len(re.findall("(?m)^error: ", output)) == 1 and "free space" in output and "Traceback" not in output, (
            output
        )

    with_room(5000, f"cache_dir={tmp_path / 'cache'}")
    run(recipe, tmp_path, f"cache_dir={tmp_path / 'cache'}", "stop_after=2")
    with_room(next(tmp_path.glob("checkpoints/*/*.safetensors")).stat().st_size // 2, "keep_last=1")
    assert "resuming at step 2" in run(recipe, tmp_path)
    assert_same_run(tmp_path, unbroken(recipe))


@every_recipe
def test_a_non_finite_gradient_is_never_saved_or_evaluated(recipe, tmp_path):
    clip, calls = torch.nn.utils.clip_grad_norm_, []

    def poisoned(parameters, most):
        calls.append(parameters := [p for p in parameters if p.grad is not None])
        parameters[-1].grad.mul_(math.inf if len(calls) == 3 else 1)
        return clip(parameters, most)

    with mock.patch("torch.nn.utils.clip_grad_norm_", poisoned):
        assert re.search("non-finite by step 3.*resume_from", refused(recipe, tmp_path, "save_every=2", "log_every=9"))
    assert [folder.name for folder in common.checkpoints(tmp_path)] == ["step_00000002"]


@every_recipe
def test_two_runs_share_a_cache(recipe, tmp_path):
    shared = f"cache_dir={tmp_path / 'cache'}"
    with started(recipe, tmp_path / "a", shared) as ((other,), log):
        output = launch(recipe, tmp_path / "b", shared)
        other.join(100)
    built = re.findall("preparing (.*)", output + log.read_text())
    assert built and len(built) == len(set(built))
    for name in "ab":
        assert_same_run(tmp_path / name, unbroken(recipe))


@every_recipe_if_slow
def test_a_live_run_keeps_its_folder_and_a_dead_one_does_not(recipe, tmp_path):
    settings = ["steps=100_000", "eval_every=0", "save_every=0", "log_every=100_000"]
    with started(recipe, tmp_path, *settings) as ((process,), log):
        while process.is_alive() and "step 1/" not in log.read_text():
            time.sleep(0.05)
        assert "another run is writing" in refused(recipe, tmp_path, "overwrite=true")
        assert process.is_alive() and len(rows(tmp_path)) == 1
    assert "stopped at step 1" in run(recipe, tmp_path, *settings, "stop_after=1")


@every_recipe
def test_a_restart_with_other_settings(recipe, tmp_path):
    run(recipe, tmp_path, "stop_after=3")
    assert re.search("lr=.* there, 0.5 here.*overwrite=true", refused(recipe, tmp_path, "lr=0.5"))
    assert "differs in content" in refused(recipe, tmp_path, "data={'demo': 2}")
    assert "at least as many steps" in refused(recipe, tmp_path, "steps=2")
    assert "from 6 to 4 steps" in run(recipe, tmp_path, "steps=4")
    read = Path.read_text
    with mock.patch.object(Path, "read_text", lambda path, *how: read(path, *how) + "# edited" * (path.stem == recipe)):
        assert "was edited" in refused(recipe, tmp_path, "steps=4")
        assert "goes on with the new code" in run(recipe, tmp_path, "steps=5")
    (tmp_path / "notes.txt").write_text("mine")
    run(recipe, tmp_path, "overwrite=true")
    assert_same_run(tmp_path, unbroken(recipe))
    assert (tmp_path / "notes.txt").exists()


@every_recipe
def test_resume_from_and_init_from(recipe, tmp_path):
    source = unbroken(recipe)
    middle = source / "checkpoints/step_00000003"
    run(recipe, tmp_path / "same", f"resume_from={middle}", "eval_every=0", "precision=fp32", smoke=False)
    torch.testing.assert_close(weights(tmp_path / "same/final"), weights(source / "final"), rtol=0, atol=0)
    run(recipe, tmp_path / "still", f"resume_from={middle}", "lr=0")
    run(recipe, tmp_path / "new", f"init_from={middle}", "lr=0", "seed=1")
    for name, first_step in (("still", 4), ("new", 1)):
        torch.testing.assert_close(weights(common.checkpoints(tmp_path / name)[-1]), weights(middle), rtol=0, atol=0)
        assert curve(tmp_path / name)[0][0] == first_step


@every_recipe
def test_a_diverged_run_keeps_its_last_good_checkpoint(recipe, tmp_path):
    assert "non-finite" in refused(recipe, tmp_path, "lr=1e30", "save_every=1", "log_every=100", "eval_every=0")
    assert all(tensor.isfinite().all() for tensor in weights(common.checkpoints(tmp_path)[-1]).values())


# ------------------------------------------------------------------------------------ every recipe: folder, logs, input


@every_recipe
def test_evaluation_is_repeatable_and_leaves_training_alone(recipe, tmp_path):
    last = rows(unbroken(recipe))[-1]
    assert last.pop("step") == 6 and last["val/samples"] == 21
    shutil.copytree(unbroken(recipe) / "final", tmp_path / "moved")
    assert evaluation(recipe, tmp_path / "elsewhere", f"init_from={tmp_path / 'moved'}") == last
    run(recipe, tmp_path / "quiet", "eval_every=0")
    assert curve(tmp_path / "quiet") == curve(unbroken(recipe)) and not curve(tmp_path / "quiet", "val/samples")


@every_recipe
def test_a_run_leaves_a_picture(recipe):
    assert [path for path in unbroken(recipe).iterdir() if path.suffix in (".png", ".svg")]


@every_recipe
def test_a_large_final_is_sharded(recipe, tmp_path):
    launch(recipe, tmp_path, "strategy=fsdp", "stop_after=3", ranks=2, fault="common.SHARD_BYTES = 30_000")
    with mock.patch("common.SHARD_BYTES", 30_000):
        run(recipe, tmp_path)
    index = common.read_json(tmp_path / "final/model.safetensors.index.json")["weight_map"]
    assert len(set(index.values())) > 2 and all(name in load_file(tmp_path / "final" / index[name]) for name in index)
    assert_same_run(tmp_path, unbroken(recipe), 1e-5)


@every_recipe
def test_keep_best_survives_a_restart(recipe, tmp_path):
    metric = next(iter(importlib.import_module(f"recipes.{recipe}").config["best_metric"]))
    for goal, pick in (("min", min), ("max", max)):
        out = tmp_path / goal
        settings = ["eval_every=1", "keep_last=1", "keep_best=1", f"best_metric={ {metric: goal} }"]
        run(recipe, out, *settings, "stop_after=4")
        run(recipe, out, *settings)
        best = pick(curve(out, metric)[1:], key=lambda point: point[1])[0]
        assert {int(folder.name[5:]) for folder in common.checkpoints(out)} == {best, 6}


@every_recipe
def test_help_explains_every_key(recipe):
    lines = run(recipe, "unused", "--help").splitlines()
    for key in importlib.import_module(f"recipes.{recipe}").config:
        assert any(re.match(rf"  {key}=.*  \S", line) for line in lines), key


@every_recipe
@cases(
    "setting, words",
    [
        ("batchsize=4", "did you mean 'batch_size'"),
        ("lr=fast", "lr must be a number"),
        ("lr=-1", "lr must be a number"),
        ("steps=1.5", "whole number"),
        ("batch_size=0", "above 0"),
        ("compile=maybe", "true or false"),
        ("strategy=fdsp", "ddp, fsdp, zero2, hsdp"),
        ("betas=[0.9]", "two numbers"),
        ("data={'demo': 0}", "weight above 0"),
        ("data={demo: 1}", "quotes"),
        ("data=nowhere", "nowhere"),
        ("val_data=nowhere", "nowhere"),
        ("init_from=./nowhere", "nowhere: no such folder"),
        ("resume_from=out", "out/config.json"),
        ("configs/nothing.py", "configs/nothing.py"),
        (ROOT / "LICENSE", "LICENSE"),
        ("mode=predict", "init_from"),
    ],
)
def test_bad_input_gets_one_message(recipe, setting, words, tmp_path):
    assert words in refused(recipe, tmp_path / "run", setting)
    assert not (tmp_path / "run").exists()


@every_recipe
@cases(
    "content, words",
    [
        (None, "my données"),
        (b"", "my données"),
        (np.random.default_rng(0).bytes(5000), "my données"),
        (b"{" * 10_000_001, "line of over 10,000,000 characters"),
    ],
    ids=["empty folder", "empty file", "binary file", "endless line"],
)
def test_a_file_that_is_no_data_gets_one_message(recipe, content, words, tmp_path):
    path = tmp_path / "my données.jsonl"
    path.mkdir() if content is None else path.write_bytes(content)
    assert re.search(f"{words}.*; ", refused(recipe, tmp_path / "run", f"data={path}"))


@every_recipe
def test_other_weights_a_failed_download_and_a_missing_extra(recipe, tmp_path):
    other = "masked_lm" if method(recipe) != "masked_lm" else "vla"
    assert f"holds a {other} model" in refused(recipe, tmp_path, f"init_from={unbroken(other)}")
    with mock.patch("huggingface_hub.snapshot_download", side_effect=ConnectionError("https://x?token=hf_secret")):
        message = refused(recipe, tmp_path, "init_from=someone/model")
    assert "download failed" in message and "hf_secret" not in message
    with mock.patch.dict(sys.modules, huggingface_hub=None):
        assert 'pip install -e ".[hub]"' in refused(recipe, tmp_path, "init_from=someone/model")


@every_recipe
@cases("where", ["settings", "data", "worker"])
def test_bad_input_on_several_ranks_gets_one_message(recipe, where, tmp_path):
    (tmp_path / "junk.jsonl").write_bytes(b"\xff\x00" * 99)
    setting = {"settings": "strategy=fdsp", "data": f"data={tmp_path / 'junk.jsonl'}", "worker": "workers=1"}[where]
    fault = """
sample = common.Stream.sample
common.Stream.sample = lambda self, place: common.check(place != 15, "a bad sample; mend it") or sample(self, place)
"""
    output = launch(recipe, tmp_path / "run", setting, "eval_every=0", ranks=2, fault=fault, status=2)
    assert len(re.findall("(?m)^error: ", output)) == 1 and "Traceback" not in output, output
    assert {"settings": "fdsp", "data": "junk.jsonl", "worker": "a bad sample"}[where] in output


@every_recipe
def test_a_strangers_checkpoint_runs_no_code_and_reads_nothing_outside(recipe, tmp_path):
    source = shutil.copytree(unbroken(recipe) / "checkpoints/step_00000003", tmp_path / "theirs")
    Path("theirs_sim.py").write_text("raise SystemExit('imported')")
    (source / "pytorch_model.bin").write_text("cbuiltins\nexit\n(tR.")
    info = common.read_json(source / "config.json")
    info["nanorecipes"]["config"] |= {
        "env": "theirs_sim:Sim",
        "out_dir": str(tmp_path / "elsewhere"),
        "wandb": "online",
    }
    common.write_json(source / "config.json", info)
    run(recipe, tmp_path / "a", f"init_from={source}", "mode=eval")
    run(recipe, tmp_path / "b", f"resume_from={source}", "eval_every=0", "precision=fp32", smoke=False)
    resumed = common.read_json(tmp_path / "b/config.json")["config"]
    assert resumed["wandb"] == "off" and not resumed.get("env")
    assert "theirs_sim" not in sys.modules and not (tmp_path / "elsewhere").exists()
    (tmp_path / "mine").write_text("private")
    info["nanorecipes"]["files"]["../mine"] = common.checksum(tmp_path / "mine")
    common.write_json(source / "config.json", info)
    assert "../mine is missing" in refused(recipe, tmp_path / "c", f"init_from={source}")


@every_recipe_if_slow
def test_no_token_is_written_and_the_printed_command_is_quoted(recipe, tmp_path):
    out, secret = tmp_path / "it's $(a) run", "0123456789abcdef" * 2 + "01234567"
    fault = f"os.environ.update(HF_TOKEN='hf_{secret}', WANDB_API_KEY='{secret}')"
    output = launch(recipe, out, "wandb=offline", "eval_every=0", fault=fault)
    assert f"out_dir={out}" in shlex.split(next(line for line in output.splitlines() if line.startswith("  python")))
    written = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for content in [output.encode(), *written])
    assert secret not in refused(recipe, out, f"wandb_args={ {'api_key': secret} }")


@every_recipe_if_slow
def test_bad_input_under_torchrun_gets_one_message(recipe, tmp_path):
    (tmp_path / "config.json").write_text('{"someone": "else"}')  # only rank 0 looks at it
    output = torchrun(recipe, tmp_path, ranks=2).communicate(timeout=100)[0]
    assert len(re.findall("(?m)^error: ", output)) == 1 and "another out_dir" in output and "common.py" not in output, (
        output
    )
    assert re.search(r"exitcode\s*: 2", output)


# ------------------------------------------------------------------------------------------- every recipe: speed, GPUs


class Watch(TorchDispatchMode):
    """Calls see(operator's name, arguments, options) before every operator."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.see(operator.overloadpacket.__name__, arguments, options or {})
        return operator(*arguments, **options or {})


def training_parts(recipe, out, *settings):
    """The model, the stream and the settings of a smoke run, as they are before its first step."""
    with mock.patch("common.Run.resume", autospec=True, side_effect=SystemExit(0)) as resume:
        run(recipe, out, *settings)
    this_run, model, _, stream = resume.call_args.args
    return model, stream, this_run.cfg


@cases("recipe, setting", [*((name, "seed=0") for name in RECIPES), ("reward_model", "model=rewind")])
def test_no_pass_makes_a_gpu_wait_for_the_host(recipe, setting, tmp_path):
    """The meta device stands in for a GPU. It has no values, so whatever reads one fails by itself."""

    def see(name, arguments, options):
        assert name not in ("masked_scatter", "masked_select", "nonzero")
        assert name != "lift_fresh" or arguments[0].is_cpu or not arguments[0].ndim
        assert name != "_to_copy" or not arguments[0].is_cpu or options.get("non_blocking") or "device" not in options
        assert name != "index" or all(i is None or (i.is_meta and i.dtype != torch.bool) for i in arguments[1])

    model, stream, cfg = training_parts(recipe, tmp_path, setting)
    model, batch = model.to("meta"), common.to_device(stream[0][0], torch.device("meta"))
    blocking = mock.patch("torch.Tensor.new_tensor", side_effect=AssertionError)
    with Watch(see), blocking, mock.patch("torch.autocast"):  # which does not know the meta device
        sum(importlib.import_module(f"recipes.{recipe}").loss_sums(model(batch), batch, cfg).values()).backward()


@every_recipe
def test_the_loop_reads_the_device_only_to_log(recipe, tmp_path):
    reads, batches = Counter(), training_parts(recipe, tmp_path)[1][0]
    for steps in (5, 9):
        with Watch(lambda name, *_, steps=steps: reads.update([steps] * (name == "_local_scalar_dense"))):
            with mock.patch("common.Stream.__getitem__", lambda *_: batches):  # the CPU makes those, and may read
                run(recipe, tmp_path / str(steps), f"steps={steps}", "log_every=100", "eval_every=0")
    assert reads[5] == reads[9] > 0


@every_recipe
def test_ddp_reduces_once_a_step(recipe, tmp_path):
    fault = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
def hook(state, bucket):
    os.write(1, b"reduced\\n" * bucket.is_last())
    return allreduce_hook(state, bucket)
distribute = common.distribute
common.distribute = lambda *args: [net := distribute(*args), net.register_comm_hook(None, hook)][0]
"""
    output = launch(recipe, tmp_path, "micro_batch_size=1", "eval_every=0", ranks=2, fault=fault)
    assert output.count("reduced") == 2 * 6


@every_recipe
def test_blocks_compile_whole_and_not_for_every_length(recipe, tmp_path):
    graphs, settings = [], ["compile=true", "steps=100", "eval_every=0", "batch_size=4"]
    settings += ["max_length=1024", "mask_rate=0.3"] * (method(recipe) == "masked_lm")  # so that the lengths differ
    torch.compiler.reset()
    counting = partial(torch.compile, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with mock.patch("torch.compile", counting):
        run(recipe, tmp_path, *settings, "stop_after=6")
        at_first = len(graphs)
        run(recipe, tmp_path, *settings, "stop_after=20")
    assert 0 < at_first <= len(graphs) <= at_first + 1  # on a CPU, attention has another kernel up to 32 tokens


@every_recipe
def test_resuming_at_step_one_million_draws_no_earlier_sample(recipe, tmp_path):
    settings = ["steps=2_000_000", "eval_every=0"]
    run(recipe, tmp_path, *settings, "stop_after=1")
    late = common.checkpoints(tmp_path)[0].rename(tmp_path / "checkpoints/step_01000000") / "config.json"
    late.write_text(late.read_text().replace('"step": 1,', '"step": 1000000,'))
    with mock.patch("common.Stream.locate", autospec=True, side_effect=common.Stream.locate) as locate:
        run(recipe, tmp_path, *settings, "stop_after=1_000_001")
    assert [call.args[1] for call in locate.call_args_list] == list(range(7_000_000, 7_000_007))


def test_importing_a_recipe_loads_nothing_slow_beyond_torch():
    code = f"import sys, torch; before = set(sys.modules); from recipes import {', '.join(RECIPES)}; "
    output = subprocess.check_output(
        [sys.executable, "-c", code + "print(*set(sys.modules) - before)"], cwd=ROOT, text=True
    )
    assert "common" in output.split() and not re.search(r"wandb|_dynamo|sympy|fsdp|distributed\.tensor", output)


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA GPU(s)")


@needs_gpus(1)
@every_recipe
@cases("settings", ["precision=fp32 workers=1", "precision=bf16", "precision=bf16 compile=true"])
def test_a_gpu_follows_the_cpus_losses(recipe, settings, tmp_path):
    launch(recipe, tmp_path, "device=cuda", "stop_after=3", *settings.split())
    launch(recipe, tmp_path, "device=cuda", *settings.split())
    tolerance = 0.03 if "bf16" in settings else 1e-3
    assert np.array(curve(tmp_path)) == pytest.approx(np.array(curve(unbroken(recipe))), rel=tolerance)


@needs_gpus(1)
@every_recipe
def test_a_gpu_never_waits_for_the_host_between_log_steps(recipe, tmp_path):
    fault = """
stopping = common.Run.stopping
common.Run.stopping = lambda run, step: torch.cuda.set_sync_debug_mode(2 * (2 <= step < 5)) or stopping(run, step)
"""
    launch(recipe, tmp_path, "device=cuda", "precision=bf16", "log_every=100", "eval_every=0", fault=fault)


@needs_gpus(2)
@every_recipe
@cases("strategy", ["ddp", "fsdp"])
def test_nccl_follows_the_cpus_losses(recipe, strategy, tmp_path):
    process = torchrun(recipe, tmp_path, "device=cuda", f"strategy={strategy}", ranks=2)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "2 x cuda" in output, output
    assert np.array(curve(tmp_path)) == pytest.approx(np.array(curve(unbroken(recipe))), rel=1e-3)


@cases("side", ["esm_padded", "esm_best", "ultravox", "robometer", "vitra", "ppt_train", "ppt_chunk"])
def test_the_benchmarks_peers_compute_our_losses(side, esm, towers, smolvlm, tmp_path):
    module, peer = peers.PEERS[side]
    recipe, clouds = module.KEYS.method, write_store(tmp_path / "a.zarr", cloud_arrays())
    settings = (
        f"{bench.SHARED} steps=3 batch_size=4".split()
        + {
            "masked_lm": [f"pretrained={esm}"],
            "speech_lm": [f"encoder={towers}/whisper", f"llm={towers}/llama", "encoder_tuning=lora", "loss=ce"],
            "reward_model": [f"backbone={smolvlm}", "lora_rank=2", "freeze_vision=true"],
            "vla": [f"backbone={smolvlm}", "image_size=16", "freeze_steps=0"],
            POLICY: f"data={clouds} history=1 jitter=0 point_dropout=0 grad_clip=0 target=noise ddim_steps=10".split(),
        }[recipe]
    )

    def losses(main):
        with mock.patch.object(module, "main", lambda cfg, this_run: main(cfg, this_run)):
            return [float(x) for x in re.findall(r'"train/loss": ([^,]+)', run(recipe, tmp_path / "peer", *settings))]

    run(recipe, tmp_path / "ours", *settings)
    ours = losses(peers.PEERS["ppt_our_chunk"][1]) if side == "ppt_chunk" else [x for _, x in curve(tmp_path / "ours")]
    assert losses(peer) == pytest.approx(ours, rel=2e-4) and len(ours) == 3


@pytest.mark.slow
def test_the_benchmark_prints_its_table_and_refuses_other_losses(tmp_path, capsys):
    store = write_store(tmp_path / "a.zarr", cloud_arrays())
    arguments = [f"{POLICY}={store}", *"--rounds=1 --steps=1 --set precision=fp32 points=8 head_widths=[8]".split()]
    assert bench.main(arguments) == 0 and capsys.readouterr().out.count("×") == 2
    arguments += ["lr=0.01", "warmup_steps=1000"]  # the peer has no warm-up
    assert bench.main(arguments) == 2 and "--set takes" in capsys.readouterr().err
    with mock.patch.object(bench, "SETTABLE", [*bench.SETTABLE, "lr", "warmup_steps"]):
        assert bench.main(arguments) == 2 and "different losses" in capsys.readouterr().err


# ----------------------------------------------------------------------------------------- reading, copying, installing


@cases("recipe", SHIPPED)
def test_the_recipes_have_one_shape(recipe):
    module, source = importlib.import_module(f"recipes.{recipe}"), (ROOT / f"recipes/{recipe}.py").read_text()
    sections = ["data: on disk", "data: samples", "model", "loss", "evaluation", "prediction", "main"]
    assert re.findall(r"(?m)^# -+ (.*)$", source) == sections
    assert re.search(r"(?s)->.*\nObjective: .*torchrun .*\nDepartures from .*\nShapes: ", module.__doc__)
    names = """write_cache cache_of collate load_data Model public_weights init_tensor loss_sums score_set evaluate
        predict param_groups main""".split()
    assert [name for name in re.findall(r"(?m)^(?:def|class) (\w+)", source) if name in names] == names
    loop, plainest = (inspect.getsource(m.main).split("while not")[1].splitlines() for m in (module, speech_lm))
    assert len(set(loop) - set(plainest)) <= 4


def users_data(recipe, folder):
    """A small dataset of whole numbers, which every machine reads to the same bits."""
    if recipe == "masked_lm":
        return write_fasta(folder / "mine.fasta", [("MKTAYIAKQR" * 4)[i : 12 + 2 * i] + "W" * i for i in range(12)])
    counts = np.arange(10 * 16 * 16 * 3).reshape(10, 16, 16, 3)
    for i in range(12):
        arrays = {
            "state": counts[:, 0, 0] + i,
            "action": counts[:, 1, 1] % (7 + i),
            "point_cloud": counts[:, 2] ** 2 % 97,
        }
        np.savez(folder / f"{i}.npz", frames=(counts * i % 251).astype("u1"), **arrays)
        write_sound(folder / f"{i}.wav", (counts.ravel() * (i + 1) % 999).astype("i2"))
    records = [{"task": "ab"[i % 2], "frames": f"{i}.npz", "audio": f"{i}.wav", "text": str(i)} for i in range(12)]
    write_jsonl(folder / "episodes.jsonl", records)
    return folder / "episodes.jsonl"


def command(*words, folder, path=(), status=0):
    """A new Python in `folder`, in which the extras cannot be imported."""
    extras = "huggingface_hub tokenizers transformers pyarrow av PIL soundfile soxr zarr matplotlib scipy".split()
    Path("bare").mkdir(exist_ok=True)
    Path("bare/sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({extras}))")
    env = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, [Path("bare").resolve(), *path]))}
    done = subprocess.run([sys.executable, *map(str, words)], cwd=folder, env=env, text=True, capture_output=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


TORCHRUN = "-m torch.distributed.run --local-addr=127.0.0.1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0".split()


@every_shipped_recipe_if_slow
def test_a_copy_beside_common_trains_on_a_users_data(recipe, tmp_path):
    for name in ("common.py", f"recipes/{recipe}.py", f"configs/{recipe}_smoke.py"):
        shutil.copy(ROOT / name, tmp_path)
    settings = [f"{recipe}.py", f"{recipe}_smoke.py", "device=cpu", "out_dir=run"]
    with mock.patch("common.ROOT", tmp_path):
        assert re.search(r"needs demos/\w+\.py; copy it too", refused(recipe, tmp_path / "run"))
    settings.append(f"data={users_data(recipe, tmp_path).name}")
    command(*settings, "stop_after=3", folder=tmp_path)
    assert "resuming at step 3" in command(*TORCHRUN, *settings, folder=tmp_path)
    assert (tmp_path / "run/final/model.safetensors").exists()


def test_a_copy_inside_recipes_gets_its_own_folder_and_the_shared_tests(tmp_path):
    shutil.copytree(ROOT, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "out", "*venv*"))
    shutil.copy(ROOT / "recipes/masked_lm.py", tmp_path / "recipes/mine.py")
    shutil.copy(ROOT / "configs/masked_lm_smoke.py", tmp_path / "configs/mine_smoke.py")
    command("recipes/mine.py", "configs/masked_lm_smoke.py", folder=tmp_path)
    assert (tmp_path / "out/mine_masked_lm_smoke/final").exists()
    chosen = "mine and (exact_at_every_step or other_weights or compile_whole)"
    assert b"3 passed" in subprocess.check_output([sys.executable, "-m", "pytest", "-k", chosen], cwd=tmp_path)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The wheel's content, as pip would unpack it."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    shutil.unpack_archive(next(folder.glob("*.whl")), folder / "site", "zip")
    assert [path.name for path in folder.glob("site/*") if path.suffix != ".dist-info"] == ["nanorecipes"]
    return folder / "site"


@every_shipped_recipe_if_slow
def test_the_wheel_runs_from_any_folder(installed, recipe, tmp_path):
    for name in ("common", "demos", "recipes"):  # the user's own, which are nothing to do with us
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    settings = [f"nanorecipes.recipes.{recipe}", f"configs/{recipe}_smoke.py", "device=cpu"]
    command(*TORCHRUN, "-m", *settings, folder=tmp_path, path=[installed])
    assert_same_run(tmp_path / f"out/{recipe}_smoke", unbroken(recipe))


def test_the_wheel_has_the_tools_and_the_demos(installed, tmp_path):
    (tmp_path / "common.py").write_text("raise SystemExit('the wrong module')")
    code = f"""
from nanorecipes.demos import meta_world
from nanorecipes.recipes.vla import Policy
from nanorecipes.tools import bench, convert, peers, plot
Policy.load({str(unbroken("vla").resolve())!r})
raise SystemExit(plot.main([{str(unbroken("vla").resolve())!r}]))
"""
    assert 'pip install "nanorecipes[plot]"' in command("-c", code, folder=tmp_path, path=[installed], status=2)


def test_plot_draws_each_score_with_its_baselines(tmp_path, capsys):
    a, b = unbroken("speech_lm"), shutil.copytree(unbroken("speech_lm"), tmp_path / "$b_$")
    (b / "metrics.jsonl").write_text((a / "metrics.jsonl").read_text() + '{"step": 7, "train/lo')
    panels = {axes.get_title(): axes.lines for axes in plot.draw({"a": plot.read_curves(a)}).axes}
    assert list(panels) == [
        "train/loss",
        *(f"val/{x}" for x in "cer largest/cer largest/loss largest/wer loss wer".split()),
    ]
    assert [line.get_label() for line in panels["val/wer"]] == [
        "a",
        "wer_constant",
        "wer_shuffled_audio",
        "wer_teacher",
    ]
    assert panels["train/loss"][0].get_xydata().tolist() == [list(point) for point in curve(a)]
    assert plot.main([str(b), str(a), str(unbroken("reward_model"))]) == 0 and (b / "comparison.png").exists()
    assert plot.main([str(tmp_path)]) == 2 and "has no metrics.jsonl" in capsys.readouterr().err


@cases("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.stem)
def test_the_docs_name_only_keys_and_files_that_exist(page):
    text, pages = page.read_text(), [page.stem] if page.stem in SHIPPED else SHIPPED
    keys = {key for name in pages for key in importlib.import_module(f"recipes.{name}").config} | {"key"}
    prose = re.sub(r"(?ms)^```(python|diff|json).*?^```|^#SBATCH.*?$|<img.*?>|weights_only|^\w+=[\"$]", "", text)
    if page.stem == "upstream":  # its first column has the originals' names
        prose = re.sub(r"(?m)^\|[^|]*", "", prose)
        assert set(re.findall(r"`([a-z_]+)`", prose)) <= keys
    assert set(re.findall(r"(?<=[\s`\"\[])([a-z_]+)=", prose)) - set(SHIPPED) <= keys
    files = re.findall(r"\b(?:recipes|configs|demos|tools|docs)/[\w/]+\.\w+", text)
    files += [f"configs/{name}" for name in re.findall(rf"`((?:{'|'.join(SHIPPED)})_\w+\.py)", text)]
    links = [page.parent / name for name in re.findall(r'(?:\]\(|src=")(?!http|#)([^)#"]+)', text)]
    named = [ROOT / name for name in files if not re.search("mine|NAME|/a.py", name)] + links
    assert not [path for path in named if not path.exists()]
    if terms := re.search(r"(?s)## From the paper to the code(.*?)\n## ", text):
        source = (ROOT / f"recipes/{page.stem}.py").read_text()
        assert not [
            name for name in re.findall(r"[`.](\w+)(?=[`.])", terms[1]) if not re.search(rf"\b{name}\b", source)
        ]
    assert terms or page.stem not in SHIPPED


def test_the_readme_has_each_recipes_length_and_small_pictures():
    readme = (ROOT / "README.md").read_text()
    for recipe in SHIPPED:
        stated = int(re.search(rf"\(recipes/{recipe}.py\).*?\| ([\d,]+) \|", readme)[1].replace(",", ""))
        assert stated == pytest.approx(len((ROOT / f"recipes/{recipe}.py").read_text().splitlines()), rel=0.02)
    assert 0 < sum(path.stat().st_size for path in ROOT.glob("docs/pictures/*")) < 2e6


def edited(number, folder):
    """A recipe with that diff of docs/editing.md applied, as a module."""
    diff = re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "docs/editing.md").read_text())[number]
    name = re.search(r"recipes/(\w+)\.py", diff)[1]
    (folder / "recipes").mkdir()
    path = shutil.copy(ROOT / f"recipes/{name}.py", folder / "recipes")
    subprocess.run(["git", "apply"], input=diff, text=True, cwd=folder, check=True)
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(f"recipes.{name}", path))
    spec.loader.exec_module(module)
    return module, mock.patch.object(importlib, "import_module", partial(import_with, module, importlib.import_module))


def import_with(module, import_module, name, *more):
    return module if name == module.__name__ else import_module(name, *more)


def test_the_documented_edit_for_a_new_data_format(tmp_path):
    proteins = [random_protein(70 + i) for i in range(30)]
    entry = "ID   P{}_HUMAN   Reviewed;\nDE   A protein.\nSQ   SEQUENCE;\n     {} {}\n     {}\n//\n"
    (tmp_path / "a.dat").write_text("".join(entry.format(i, p[:10], p[10:60], p[60:]) for i, p in enumerate(proteins)))
    run("masked_lm", tmp_path / "fasta", f"data={write_fasta(tmp_path / 'a.fasta', proteins)}")
    with edited(0, tmp_path)[1]:
        run("masked_lm", tmp_path / "flat", f"data={tmp_path / 'a.dat'}")
    assert_same_run(tmp_path / "flat", tmp_path / "fasta")


def test_the_documented_edit_for_flow_matching(tmp_path):
    module, in_place = edited(1, tmp_path)
    with in_place:
        run("vla", tmp_path / "run")
    assert curve(tmp_path / "run") != curve(unbroken("vla"))

    def perfect(x, t, z, drop_z, batch):  # the velocity on the straight line from an action of 2
        return (x - 2) / ((t[..., None, None] + 1) / 100)

    model, assets = vla_model(ddim_steps=5)
    batch, model = vla_batch(model, assets, ["a"]), built(module, model.cfg, assets)
    model.head.forward = perfect
    torch.testing.assert_close(model.generate(batch), 2 * batch["action_mask"])
    batch |= {"action": torch.full((1, 8, 4), 2.0), "noise": torch.randn(1, 3, 8, 4), "t": torch.tensor([[0, 50, 99]])}
    assert module.loss_sums(model(batch | {"drop_z": None}), batch, model.cfg)["diffusion"] < 1e-6


def test_the_documented_edit_for_a_new_metric(tmp_path):
    module, in_place = edited(2, tmp_path)
    path, source = manifest(tmp_path, [{"text": text} for text in ("One.", "one", "one", "two")]), unbroken("speech_lm")
    with in_place, mock.patch.object(module, "replies", lambda model, chat, samples: ["two"] * len(samples)):
        scores = evaluation("speech_lm", tmp_path, f"init_from={source}", f"val_data={path}")
    assert (scores["val/exact"], scores["val/exact_constant"]) == (0.25, 0.75)


# ---------------------------------------------------------------------------------------------------- the stored format

# What users have stored must go on opening. A change that fails here needs a new common.FORMAT, and a migration.
STORED_FIELDS = "format method step steps config assets data source scores metrics_bytes exported left_out files"
STORED_KEYS = """data val_data max_samples val_max_samples width steps epochs batch_size lr min_lr_ratio warmup_steps
    schedule weight_decay betas grad_clip seed eval_every best_metric mode input output out_dir overwrite cache_dir
    init_from resume_from stop_after micro_batch_size strategy device precision compile activation_checkpointing
    workers log_every save_every keep_last keep_best wandb wandb_args wandb_artifacts tensorboard"""
PINNED = {
    "masked_lm": {
        "keys": """demo_proteins sequence_column max_length mask_rate pretrained layers heads token_dropout
            lora_rank lora_alpha dms wild_type predict""",
        "names": """adam attention_norm bias blocks down embed exp_avg exp_avg_sq head_bias head_dense head_norm
            key mlp_norm norm out query step up value weight""",
        "shapes": 16739699020997999892,
        "assets": "architecture revision",
        "asset_fields": 374475597342991063,
        "data": [["3d701ff97dc406eb", 11, 11]],
        "order": [9, 8, 4, 3, 1, 10, 2, 7],
        "losses": [3.4661, 3.0952],
    },
    "pointcloud_policy": {
        "keys": """task demos wide domains cloud_keys state_keys action_keys crop points colour jitter
            point_dropout state_noise history chunk past_actions cloud_widths tokens layers heads head head_widths
            target freeze_trunk ema ddim_steps execute env eval_scenes domain""",
        "names": """adam attention attention_norm bias bias_k bias_v cloud cloud_tokens down ema embed_t exp_avg
            exp_avg_sq film first heads in_proj_bias in_proj_weight k layers middle mlp mlp_norm modalities out
            out_proj output per_point q queries second skip state state_tokens stems step trunk up v weight""",
        "shapes": 7588657904087422798,
        "assets": "domains trained",
        "asset_fields": 18256069991198511220,
        "data": [["a4bde01c8b2d8fd9", 100, 100]],
        "order": [69, 46, 38, 13, 81, 67, 72, 95],
        "losses": [0.2858, 0.3031],
    },
    "reward_model": {
        "keys": """demo_episodes episode_frames success_cutoff target pair_share pairs singles whole_share model
            backbone features clip_frames image_size patch_size layers heads bins lora_rank lora_alpha freeze_vision
            cache_features caption_weight dropout task""",
        "names": """adam bias caption down_proj embed_tokens exp_avg exp_avg_sq eyes fc1 fc2 gate_proj heads
            input_layernorm k_proj layer_norm1 layer_norm2 layers markers norm o_proj out_proj patch_embedding
            position_embedding post_attention_layernorm post_layernorm preference progress q_proj reader step success
            up_proj v_proj weight""",
        "shapes": 16025450715607151982,
        "assets": "image_tokens layout revision text vision words",
        "asset_fields": 3980487366812927544,
        "data": [["4816c6acb1d67957", 9, 9]],
        "order": [0, 8, 4, 3, 1, 6, 2, 7],
        "losses": [3.8037, 3.7516],
    },
    "speech_lm": {
        "keys": """max_seconds demo_clips stretch prompt system examples max_reply_tokens encoder llm text_steps
            stack projector_width encoder_tuning llm_tuning lora_rank lora_alpha lora_targets loss temperature
            end_weight max_new_tokens bleu""",
        "names": """adam bias conv1 conv2 down_proj embed_positions embed_tokens encoder exp_avg exp_avg_sq fc1
            fc2 final_layer_norm gate_proj input_layernorm k_proj layer_norm layers linear_1 linear_2 llm lm_head
            ln_mid ln_pre norm o_proj out_proj post_attention_layernorm projector q_proj self_attn_layer_norm step
            up_proj v_proj weight""",
        "shapes": 12998702413171437593,
        "assets": "encoder llm",
        "asset_fields": 16630715621792118246,
        "data": [["3b460b8b0cc74b4d", 11, 11]],
        "order": [9, 8, 4, 3, 1, 10, 2, 7],
        "losses": [5.6137, 4.3381],
    },
    "vla": {
        "keys": """demo_episodes cameras state_keys action_keys relative relative_dims min_std crop jitter
            state_noise state_dropout instruction_dropout backbone image_size patch_size layers fov head_width
            head_layers head_heads chunk action_dim state_dim target lora_rank lora_alpha head_lr freeze_steps
            freeze_vision diffusion_repeats noise_bias cognition_dropout guidance ddim_steps execute env eval_scenes
            robot""",
        "names": """adam attention_norm backbone bias cognition down_proj embed_action embed_state embed_t
            embed_tokens embed_z exp_avg exp_avg_sq fc1 fc2 gate_proj head k_norm k_proj layer_norm1 layer_norm2
            layers mlp mlp_norm modulation norm null_z o_proj out out_proj output patch_embedding position_embedding
            positions post_layernorm projector q_norm q_proj qkv step tower up_proj v_proj weight""",
        "shapes": 15037409408276398436,
        "assets": "action_dim cameras family image_tokens revision robots state_dim text vision words",
        "asset_fields": 16362349037244948568,
        "data": [["3ae9267d5cc55672", 100, 100]],
        "order": [69, 46, 38, 13, 81, 67, 72, 95],
        "losses": [0.8903, 0.5835],
    },
}


def stored_form(recipe, folder):
    """Of a smoke run on users_data. "names" has the words in the tensors' names; "shapes" hashes those in full."""
    (folder / "mine").mkdir()  # a domain takes its folder's name
    run(recipe, out := folder / "run", data := f"data={users_data(recipe, folder / 'mine')}")
    checkpoint, final = (common.read_weights(path) for path in (common.checkpoints(out)[-1], out / "final"))
    info = common.read_json(out / "final/config.json")["nanorecipes"]
    _, stream, _ = training_parts(recipe, folder / "again", data)
    parts = [part for name in checkpoint for part in re.split("[./]", name) if not part.isdigit()]
    return info, {
        "names": " ".join(sorted(set(parts))),
        "shapes": common.stable_hash([sorted((name, x.shape) for name, x in of.items()) for of in (checkpoint, final)]),
        "assets": " ".join(sorted(info["assets"])),
        "asset_fields": common.stable_hash(re.findall(r'"(\w+)":', json.dumps(info["assets"], sort_keys=True))),
        "data": info["data"],  # the cache's fingerprint, and the training part's size
        "order": [stream.locate(place)[1] for place in range(8)],
        "losses": [round(loss, 4) for _, loss in curve(out)[::5]],  # these depend on the split and on every draw
    }


@cases("recipe", SHIPPED)
def test_the_stored_format_is_pinned(recipe, tmp_path):
    (info, found), pinned = stored_form(recipe, tmp_path), dict(PINNED[recipe])
    assert info["format"] == 2 and list(info) == STORED_FIELDS.split()
    assert set(info["config"]) >= {*pinned.pop("keys").split(), *STORED_KEYS.split()}
    assert found.pop("losses") == pytest.approx(pinned.pop("losses"), rel=2e-3)
    assert found == pinned | {"names": " ".join(pinned["names"].split())}
    for number in (1, 3):
        common.write_json(tmp_path / "run/final/config.json", {"nanorecipes": info | {"format": number}})
        assert f"has format {number}" in refused(recipe, tmp_path / "run", "mode=eval")


# ---------------------------------------------------------------------------------------------------- the large configs

TEXT_SIZES = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
)
VISION_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads patch_size image_size".split()


def sized(names, *sizes, **more):
    return dict(zip(names, sizes, strict=True)) | more


PUBLIC_CONFIGS = {  # the sizes in each model's config.json
    "google/paligemma2-3b-mix-224": {
        "model_type": "paligemma",
        "text_config": sized(TEXT_SIZES, 2304, 9216, 26, 8, 4, 257_216, model_type="gemma2"),
        "vision_config": sized(VISION_SIZES, 1152, 4304, 27, 16, 14, 224),
    },
    "HuggingFaceTB/SmolVLM-256M-Instruct": {
        "model_type": "idefics3",
        "scale_factor": 4,
        "text_config": sized(TEXT_SIZES, 576, 1536, 30, 9, 3, 49_280),
        "vision_config": sized(VISION_SIZES, 768, 3072, 12, 12, 16, 512),
    },
    "openai/whisper-large-v3-turbo": {"model_type": "whisper", "num_mel_bins": 128, "max_source_positions": 1500}
    | {"d_model": 1280, "encoder_ffn_dim": 5120, "encoder_layers": 32, "encoder_attention_heads": 20},
    "meta-llama/Llama-3.1-8B-Instruct": sized(TEXT_SIZES, 4096, 14_336, 32, 32, 8, 128_256, model_type="llama"),
    "Qwen/Qwen3-4B": sized(TEXT_SIZES, 2560, 9728, 36, 32, 8, 151_936, model_type="qwen3", head_dim=128)
    | {"tie_word_embeddings": True},
}
SMOLVLM_SIZE = 256_484_928 - 49_280 * 576  # less its LM head


def large_model(name, folder):
    module = importlib.import_module("recipes." + next(recipe for recipe in SHIPPED if name.startswith(recipe)))
    cfg = common.Config(**module.config | runpy.run_path(ROOT / f"configs/{name}.py")["config"])

    def find_model(name):
        common.write_json(folder / "config.json", {"rms_norm_eps": 1e-6} | PUBLIC_CONFIGS[name])
        return folder, "a revision"

    spans = {key: [[0] * size] for key, size in {"state": 15, "action": 7}.items()}  # those that the data would give
    assets = {"state_dim": 212, "action_dim": 192, "layout": {"sentence": 384, "shape": [768]}}
    assets |= {"domains": {"d": {"spans": spans}}, "trained": ["d"]}
    with mock.patch("common.find_model", find_model):
        assets |= module.describe_model(cfg) if module is not pointcloud_policy else {}
    with torch.device("meta"):
        return module.Model(cfg, assets)


@cases(
    "name, published",
    [
        ("masked_lm_8m", {"": 7_512_353}),
        ("masked_lm_650m", {"": pytest.approx(651e6, rel=1e-4)}),
        ("masked_lm_3b", {"": pytest.approx(2839e6, rel=1e-4)}),
        ("vla_smolvlm", {"backbone": SMOLVLM_SIZE}),
        ("vla_paligemma", {"backbone": 3_032_242_416, "head": pytest.approx(137e6, rel=0.004)}),
        ("speech_lm_llama_8b", {"encoder": 636_968_960, "llm": 8_030_261_248}),
        ("speech_lm_multilingual", {"encoder": 636_968_960, "llm": pytest.approx(4.0e9, rel=0.01)}),
        ("reward_model_smolvlm_lora", {"eyes|reader(?!.markers)": SMOLVLM_SIZE}),
        ("reward_model_rewind", {}),  # these two papers give sizes, but no count
        ("pointcloud_policy_ppt", {}),
    ],
)
def test_a_large_config_has_its_published_and_its_documented_size(name, published, tmp_path):
    parameters = dict(large_model(name, tmp_path).named_parameters())
    for part, size in published.items():
        assert sum(p.numel() for key, p in parameters.items() if re.match(part, key) and "lora" not in key) == size
    trained, frozen = (sum(p.numel() for p in parameters.values() if p.requires_grad == x) / 1e6 for x in (True, False))
    assert f"| `{name}.py` | {trained:,.1f} | {frozen:,.1f} |" in (ROOT / "docs/performance.md").read_text()


# -------------------------------------------------------------------------------------------------------------- common


def test_wandb_and_tensorboard_get_every_row(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = ["wandb=offline", "wandb_args={'project': 'proj-x'}", "wandb_artifacts=true", "tensorboard=true"]
    run("vla", tmp_path, *settings, "stop_after=2")
    run("vla", tmp_path, *settings)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert np.array([(e.step, e.value) for e in events]) == pytest.approx(np.array(curve(tmp_path)))
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{common.read_json(tmp_path / 'config.json')['id']}.wandb"}
    written = b"".join(file.read_bytes() for file in files)
    assert all(word in written for word in (b"proj-x", b"val/success", b"model.safetensors"))


COPIED = "read_jsonl read_video resize words LoRALinear rotary splice split_heads attention TowerBlock Tower"


@cases("name", [*COPIED.split(), "cosine_schedule"])
def test_copied_blocks_are_the_same_text(name):
    modules = [vla, speech_lm, reward_model, pointcloud_policy]
    modules += [masked_lm] * (name != "attention")  # its own is for packed rows
    copies = [inspect.getsource(getattr(module, name)) for module in modules if hasattr(module, name)]
    assert len(copies) > 1 and len(set(copies)) == 1


def test_later_settings_win_and_take_their_keys_type(tmp_path):
    (tmp_path / "a.py").write_text("config = {'epochs': 2, 'lr': 1, 'betas': (0.8, 0.9)}")
    typed = "lr=1e-4 steps=10_000 compile=FALSE out_dir=2024 save_every=1e3".split()
    from_files, given = common.parse_args([str(tmp_path / "a.py"), *typed, "data={'a': 1, 'b': 3}"], vla.config, {})
    assert from_files == {"epochs": 2.0, "steps": 0, "lr": 1.0, "betas": [0.8, 0.9]}
    expected = {"lr": 1e-4, "steps": 10_000, "epochs": 0, "compile": False, "out_dir": "2024", "save_every": 1000}
    assert given == expected | {"data": {"a": 1, "b": 3}} and type(given["save_every"]) is int


def test_any_typed_value_parses_or_is_refused():
    rng, pieces = np.random.default_rng(0), [*"[]{}(),:'-.e01 ", "nan", "1e999", "True", "None", "'a'", "{'a':", "[1,"]
    for key in rng.choice(list(vla.config), 5000):
        text = "".join(rng.choice(pieces, rng.integers(5)))
        with contextlib.suppress(common.UserError):
            value = common.parse_args([f"{key}={text}"], vla.config, vla.KEYS.rules)[1][key]
            assert type(value) is type(vla.config[key]) or key.endswith("data")


@cases("path", sorted(ROOT.glob("configs/*.py")), ids=lambda path: path.stem)
def test_shipped_configs_parse(path):
    module = importlib.import_module("recipes." + max((r for r in RECIPES if path.stem.startswith(r)), key=len))
    assert set(common.parse_args([str(path)], module.config, module.KEYS.rules)[0]) >= {"batch_size"}


@cases("schedule", ["cosine", "linear", "constant"])
def test_schedule_matches_transformers(schedule):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    reference = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, 10, 100).lr_lambdas[0]
    run = SimpleNamespace(steps=100, cfg=SimpleNamespace(warmup_steps=0.1, schedule=schedule, min_lr_ratio=0.2))
    expected = [reference(s + 1) for s in range(10)] + [0.2 + 0.8 * reference(s) for s in range(10, 100)]
    assert [common.lr_factor(run, step) for step in range(100)] == pytest.approx(expected)


def test_sample_order():
    for size in [1, 2, 3, 4, 5, 16, 17, 1000]:
        assert sorted(common.permute(i, size, common.stable_hash(size)) for i in range(size)) == list(range(size))
    stream = common.Stream(SimpleNamespace(seed=0, data={"a": 2, "b": 0.25}), [range(5), range(12)], list)
    drawn = [stream.locate(position) for position in range(4 * 13)]
    assert Counter(source for source, _ in drawn[:13]) == {0: 10, 1: 3}
    assert Counter(drawn) == {(0, i): 8 for i in range(5)} | {(1, i): 1 for i in range(12)}
    assert drawn[:6] == [(1, 9), (0, 0), (0, 4), (0, 4), (0, 2), (1, 5)], "stored runs would resume on other samples"


def test_init_from_a_hub_name(tmp_path):
    with mock.patch("huggingface_hub.snapshot_download", return_value=unbroken("vla") / "final") as download:
        assert evaluation("vla", tmp_path, "init_from=someone/policy") == evaluation("vla", unbroken("vla"))
        download.side_effect = ConnectionError
        assert "download failed" in refused("vla", tmp_path, "init_from=someone/policy")
    assert download.call_args.args == ("someone/policy",)
    assert "width=32 there" in refused("vla", tmp_path, f"init_from={unbroken('vla')}", "width=64")
    assert "target='action' there" in refused("vla", unbroken("vla"), "mode=eval", "target=noise")


def test_a_replaced_file_never_gets_a_stale_cache(tmp_path):
    path = write_fasta(tmp_path / "a.fasta", ["MKT"])
    before, stamp = proteins_in(path), path.stat().st_mtime_ns
    time.sleep(0.05)  # a file system's clock is coarse
    os.utime(write_fasta(path, ["MKV"]), ns=(stamp, stamp))
    assert (before, proteins_in(path)) == (["MKT"], ["MKV"])


def test_moved_data_resumes_and_changed_data_does_not(tmp_path):
    run("vla", tmp_path / "run", f"data={episode_folder(tmp_path / 'a')}", "stop_after=2")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert "resuming at step 2" in run("vla", tmp_path / "run", f"data={moved}", "stop_after=4")
    episode_folder(moved, action=np.ones((12, 2)))
    assert "differs in content" in refused("vla", tmp_path / "run", f"data={moved}")


def test_public_weights_in_shards_and_as_bin(tmp_path):
    tensors = {"a": torch.randn(5, 2), "b": torch.randn(3)}
    for suffix, name, save in (("safetensors", "model", save_file), ("bin", "pytorch_model", torch.save)):
        (tmp_path / suffix).mkdir()
        for number, key in enumerate(tensors, 1):
            save({key: tensors[key]}, tmp_path / suffix / f"{name}-0000{number}-of-00002.{suffix}")
        save(tensors, tmp_path / suffix / f"{name}.fp32-00001-of-00001.{suffix}")  # as whisper-large-v3 has
        torch.testing.assert_close(weights(tmp_path / suffix), tensors)
    torch.save({"a": partial(print, "code")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(common.UserError, match="pytorch_model.bin"):
        common.read_weights(tmp_path)


# ---------------------------------------------------------------------------------------------------------- vla: model


def vla_config(**settings):
    return common.Config(**vla.config | settings)


def built(module, cfg, assets, init=None):
    """A model with its public weights. All others are random, so that no branch is switched off."""
    with torch.device("meta"):
        model = module.Model(cfg, assets)
    common.fill(
        model, "cpu", None, module.public_weights(model), init or (lambda name, shape: torch.randn(shape) * 0.2)
    )
    return model


def vla_model(**settings):
    cfg = vla_config(**settings)
    stats = {"state_mean": np.zeros(3), "state_std": np.ones(3), "target_std": np.ones((cfg.chunk, 3))}
    assets = vla.describe_model(cfg) | {"cameras": 2, "state_dim": 5, "action_dim": 4, "robots": [{"stats": stats}]}
    return built(vla, cfg, assets), assets


def vla_batch(model, assets, tasks):
    robot, rng, size = vla.Robot(model.cfg, assets, {}), np.random.default_rng(0), model.cfg.image_size
    images = rng.integers(256, size=(len(tasks), 2, size, size, 3), dtype=np.uint8)
    seen = zip(images, tasks, strict=True)
    return vla.collate([robot.inputs(x, task, rng.normal(size=3), [60, 40], rng) for x, task in seen])


@pytest.fixture(scope="session")
def paligemma(tmp_path_factory):
    """A small random PaliGemma 2. Large weights and a low cap, so that a missing soft-cap shows."""
    import tokenizers
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {"model_type": "gemma2", "vocab_size": 40, "num_key_value_heads": 2, "head_dim": 12}
    text |= {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0}
    vision = sizes | {"image_size": 28, "patch_size": 14, "projection_dim": 32, "vision_use_head": False}
    config = transformers.PaliGemmaConfig(
        vision_config=vision, text_config=sizes | text, image_token_index=39, projection_dim=32, hidden_size=32
    )
    config._attn_implementation = "eager"
    torch.manual_seed(0)
    model, folder = transformers.PaliGemmaForConditionalGeneration(config).eval(), tmp_path_factory.mktemp("paligemma")
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    model.save_pretrained(folder, max_shard_size="50KB")
    vocabulary = {word: i for i, word in enumerate("<pad> <unk> <bos> \n put the red block".split(" "))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    tokenizer.add_special_tokens(["<bos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, model


@cases("prefix", ["vision_tower.", "vision_tower.vision_model."])
@torch.no_grad()
def test_paligemma_matches_transformers(paligemma, prefix, tmp_path):
    folder, reference = paligemma
    tensors = {re.sub(r"vision_tower\.(vision_model\.)?", prefix, k): v for k, v in weights(folder).items()}
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*"))
    save_file(tensors, tmp_path / "model.safetensors")
    model, assets = vla_model(backbone=str(tmp_path), image_size=28)
    batch = vla_batch(model, assets, ["put the red block", "red"])
    assert batch["ids"][1].tolist() == [vla.IMAGE] * 8 + [2, 6, 3, vla.COGNITION] + [vla.PAD] * 3
    for row, z in enumerate(model.think(batch)):
        ids = torch.tensor(
            [[{vla.IMAGE: 39, vla.COGNITION: 10}.get(i, i) for i in batch["ids"][row].tolist() if i != vla.PAD]]
        )
        pixels = batch["images"][row].permute(0, 3, 1, 2) / 127.5 - 1
        hidden = reference.model(ids, pixels, token_type_ids=torch.zeros_like(ids)).last_hidden_state
        torch.testing.assert_close(z, hidden[0, -1], rtol=0, atol=1e-4)


@pytest.mark.real
@cases("size", [512, 192])
@torch.no_grad()
def test_smolvlm_matches_transformers(size):
    import transformers

    folder = public_model(name := "HuggingFaceTB/SmolVLM-256M-Instruct")
    model, assets = vla_model(backbone=name, image_size=size)
    batch = vla_batch(model, assets, ["pick up 12 cups"])
    ids = torch.tensor([[{vla.IMAGE: 49190, vla.COGNITION: 10}.get(i, i) for i in batch["ids"][0].tolist()]])
    image = "<fake_token_around_image><global-img>" + "<image>" * (size // 64) ** 2 + "<fake_token_around_image>"
    prompt = f"<|im_start|>User:{image}{image}pick up 12 cups<end_of_utterance>\nAssistant:"
    assert ids[0, :-1].tolist() == transformers.AutoTokenizer.from_pretrained(folder)(prompt).input_ids
    assert not {49190, 49279} & set(vla.Prompt(model.cfg, assets).encode("<image><end_of_utterance>"))
    reference = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    hidden = reference(ids, pixel_values=batch["images"].permute(0, 1, 4, 2, 3) / 127.5 - 1).last_hidden_state
    torch.testing.assert_close(model.think(batch), hidden[:, -1], rtol=0, atol=1e-4)


def test_the_noise_schedule_has_its_published_values():
    assert vla.ALPHA_BAR[[0, 50, 90, 99]] == pytest.approx([0.999369, 0.478265, 0.019544, 2.43e-7], rel=1e-3)


@cases("target", ["action", "noise"])
@cases("guidance", [1.0, 5.0])
def test_ddim_with_a_perfect_head_lands_on_the_guided_action(target, guidance):
    model, assets = vla_model(target=target, guidance=guidance, ddim_steps=10)
    seen = []

    def perfect(x, t, z, drop_z, batch):  # the action is 2 with z, and 1 without
        seen.append(t[0, 0].item())
        clean, alpha_bar = torch.where(drop_z, 1.0, 2.0)[..., None, None].expand_as(x), vla.ALPHA_BAR[seen[-1]]
        return clean if target == "action" else (x - alpha_bar**0.5 * clean) / (1 - alpha_bar) ** 0.5

    model.head.forward = perfect
    chunk = model.generate(vla_batch(model, assets, ["a"]))
    assert seen == list(range(90, -1, -10))
    torch.testing.assert_close(chunk, torch.tensor([1 + guidance] * 3 + [0.0]).expand(1, 8, 4), atol=1e-3, rtol=0)


@torch.no_grad()
def test_what_is_masked_or_later_has_no_effect():
    model, assets = vla_model(fov=[60, 40])
    batch = vla_batch(model, assets, ["a", "a much longer instruction"])
    alone = {key: value[:1] for key, value in batch.items() if key != "counts"}
    alone["ids"] = alone["ids"][alone["ids"] != vla.PAD][None]
    torch.testing.assert_close(model.think(alone), model.think(batch)[:1])
    assert not torch.allclose(model.think(batch | {"fov": batch["fov"] / 2}), model.think(batch))

    batch |= {"action": torch.randn(2, 8, 4), "noise": torch.randn(2, 3, 8, 4), "t": torch.randint(100, (2, 3))}
    batch["drop_z"] = torch.zeros(2, 3, dtype=torch.bool)
    before = model(batch)
    batch["action_mask"][:, 5:] = 0
    torch.testing.assert_close(model(batch)[:, :, :5], before[:, :, :5])
    dirty = batch | {key: batch[key] + 99 * (1 - batch[f"{key}_mask"]) for key in ("action", "state")}
    assert vla.loss_sums(model(dirty), dirty, model.cfg) == vla.loss_sums(model(batch), batch, model.cfg)


def test_what_trains_when(tmp_path):
    run("vla", tmp_path / "start", "lr=0", "fov=[60,40]")
    run("vla", tmp_path / "run", "save_every=3", "freeze_vision=true", "fov=[60,40]")
    run("vla", tmp_path / "head", "lr=0", "head_lr=1e-3", "fov=[60,40]")
    first = weights(tmp_path / "start/final")

    def moved(folder):
        names = [name for name, tensor in weights(tmp_path / folder).items() if not torch.equal(tensor, first[name])]
        return {name.split(".")[name.startswith("backbone")] for name in names}

    new = {"head", "cognition", "embed_fov"}
    assert moved("run/checkpoints/step_00000003") == moved("head/final") == new
    assert moved("run/final") == new | {"projector", "embed_tokens", "layers", "norm"}


def test_lora_saves_only_what_changed_and_pins_its_base(paligemma, tmp_path):
    base, out = shutil.copytree(paligemma[0], tmp_path / "base"), tmp_path / "run"
    settings = [f"backbone={base}", "image_size=28", "lora_rank=2", "freeze_vision=true", "target=noise"]
    launch("vla", out, *settings, "strategy=fsdp", "stop_after=4", ranks=2)
    run("vla", out, *settings)
    run("vla", tmp_path / "one", *settings)
    assert_same_run(out, tmp_path / "one", 1e-5)
    saved = {name: tensor for name, tensor in weights(out / "final").items() if name.startswith("backbone")}
    assert all(re.search("lora|projector", name) and tensor.any() for name, tensor in saved.items())
    assert evaluation("vla", out)["val/action_mse"] == rows(out)[-1]["val/action_mse"]
    assert vla.Policy.load(out)(tabletop.Tabletop().reset(seed=0)[0]).shape == (8, 3)
    assert "lora" in refused("vla", tmp_path / "dropped", f"init_from={out}", "lora_rank=0")
    shard = sorted(base.glob("*.safetensors"))[0]
    save_file({name: tensor + 1 for name, tensor in load_file(shard).items()}, shard)
    assert "not those that the run was trained on" in refused("vla", out, "mode=eval")


# ----------------------------------------------------------------------------------------------------------- vla: data


def write_video(path, values):
    """Each frame is one grey level, which serves as its number."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", 30, {"crf": "1", "g": "4"})
        stream.width, stream.height = 32, 16
        for value in values:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), value, np.uint8), format="rgb24")))
        video.mux(stream.encode())


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def irregular_lerobot(root, version):
    """Gaps in the numbers, stale totals, split actions, a blank task, late timestamps and a camera without files."""
    from PIL import Image

    def png(value):
        Image.new("RGB", (8, 8), (value,) * 3).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue(), "path": None}

    episodes = {3: [10, 20, 30, 40, 50], 1007: [60, 70, 80], 1009: [90, 100, 110, 120]}
    records = [
        {"episode_index": e, "task_index": int(e == 1007), "timestamp": 5.0, "observation.state": [v, -v]}
        | {"action.arm": [v + 1, 7], "action.grip": v + 2, "observation.images.still": png(v)}
        for e, values in episodes.items()
        for v in values
    ]
    features = {"observation.state": {"dtype": "float32", "names": {"motors": ["a", "b"]}}}
    features |= {"action.arm": {"dtype": "float32", "names": [["a", "b"]]}, "action.grip": {"dtype": "float32"}}
    features |= {f"observation.images.{name}": {"dtype": "video", "shape": [3, 16, 32]} for name in ("b", "a", "gone")}
    features["observation.images.still"] = {"dtype": "image"}
    info = {"codebase_version": version, "fps": 30, "total_episodes": 99, "chunks_size": 1000, "features": features}
    listed = [{"episode_index": e, "tasks": ["lift" if e != 1007 else ""], "length": 1} for e in episodes]
    tasks = {"task_index": [0, 1], "__index_level_0__": ["lift", ""]}
    if version == "v3.0":
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        write_table(root / "data/chunk-000/file-000.parquet", pa.Table.from_pylist(records))
        for name, file, lead in (("a", 0, 0), ("b", 2, 7)):
            key, values = f"videos/observation.images.{name}", [255] * lead + sum(episodes.values(), [])
            write_video(root / key / f"chunk-000/file-00{file}.mp4", values)
        for row, first in zip(listed, (0, 5, 8), strict=True):  # only camera b has file and offset columns
            row |= {f"{key}/chunk_index": 0, f"{key}/file_index": 2, f"{key}/from_timestamp": (7 + first) / 30}
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed))
        write_table(root / "meta/tasks.parquet", tasks)
    else:
        chunk = "episode_chunk" if version == "v2.1" else "chunk_index"
        info["data_path"] = f"data/chunk-{{{chunk}:03d}}/episode_{{episode_index:06d}}.parquet"
        info["video_path"] = f"videos/chunk-{{{chunk}:03d}}/{{video_key}}/episode_{{episode_index:06d}}.mp4"
        for e, values in episodes.items():
            own = pa.Table.from_pylist([record for record in records if record["episode_index"] == e])
            write_table(root / f"data/chunk-{e // 1000:03d}/episode_{e:06d}.parquet", own)
            for name in "ab":
                write_video(
                    root / f"videos/chunk-{e // 1000:03d}/observation.images.{name}/episode_{e:06d}.mp4", values
                )
        write_jsonl(root / "meta/episodes.jsonl", listed)
        write_jsonl(root / "meta/tasks.jsonl", [{"task_index": 0, "task": "lift"}, {"task_index": 1, "task": ""}])
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def frames_of(path, part="all", **settings):
    cfg = vla_config(**settings)
    frames = vla.Frames(cfg, str(path), part, 0)
    sizes = {"cameras": len(frames.layout["cameras"]), "state_dim": 5, "action_dim": 5, "words": ["left"]}
    assets = vla.describe_model(cfg) | sizes | {"robots": [vla.measure_robot([frames], cfg)]}
    frames.robot = vla.Robot(cfg, assets, frames.layout)
    return frames


@cases("version", ["v2.0", "v2.1", "v3.0"])
def test_lerobot_as_it_is_on_disk(version, tmp_path):
    frames, values = frames_of(irregular_lerobot(tmp_path, version)), np.arange(10, 130, 10)
    names = {"state_names": ["a", "b"], "action_names": ["a", "b", "action.grip"]}
    assert frames.layout == {"fps": 30, "cameras": ["a", "b", "still"], **names} and frames.ends.tolist() == [5, 8, 12]
    assert frames.array("action").tolist() == [[v + 1, 7, v + 2] for v in values]
    assert np.abs(frames.array("images") - values[:, None]).max() <= 2  # every pixel of every camera is on time
    assert [frames.tasks[i] for i in frames.array("task")[:, 0]] == ["lift"] * 5 + [""] * 3 + ["lift"] * 4
    assert frames.robot.stats["action_std"][1] == np.float32(0.01)
    named = frames_of(tmp_path, cameras=["still", "observation.images.b"], action_keys=["action.grip"])
    assert named.layout["cameras"] == ["still", "b"] and named.array("action").shape == (12, 1)
    assert "set cameras=" in refused("vla", tmp_path / "run", f"data={tmp_path}", "cameras=['c']")
    assert "gone" in refused("vla", tmp_path / "run", f"data={tmp_path}", "cameras=['gone']")


@cases("version", ["v2.1", "v3.0"])
def test_lerobots_metadata_as_people_save_it(version, tmp_path):
    clean, rng = frames_of(irregular_lerobot(tmp_path / "clean", version)).fingerprint, np.random.default_rng(0)
    root = irregular_lerobot(tmp_path / "mes données", version)
    texts = {path: path.read_text() for path in root.glob("meta/*.json*")}
    for _ in range(5):
        for path, text in texts.items():
            if path.suffix == ".jsonl":
                text = rng.choice(["", "My robot\n"]) + text.replace("_index", rng.choice(["_index", "_INDEX"]))
            path.write_bytes(
                (rng.choice(["", "\ufeff"]) + (text + "\n").replace("\n", rng.choice(["\r\n", "\n\n"]))).encode()
            )
        assert frames_of(root).fingerprint == clean
    info = root / "meta/info.json"
    for old, new, words in [
        ('"fps"', '"FPS"', "info.json needs features, fps"),
        ('{"codebase', 'Title\n{"codebase', "info.json .*line 1"),
        ('"videos/', '"../clean/videos/', "outside itself"),
        ('"data/', f'"{tmp_path}/clean/data/', "outside itself"),
    ]:
        info.write_text(texts[info].replace(old, new))
        assert re.search(words, refused("vla", tmp_path / "run", f"data={root}"))


def episode_folder(folder, count=3, size=2, **changes):
    """A robot whose action is its next state."""
    folder.mkdir(exist_ok=True)
    for i in range(count):
        rng = np.random.default_rng(i)
        path = rng.normal(size=(13, size)).cumsum(axis=0) + 10 * i
        arrays = {"state": path[:-1], "action": path[1:], "frames": rng.integers(256, size=(12, 48, 48, 3), dtype="u1")}
        np.savez(folder / f"{i}.npz", **{k: v for k, v in (arrays | changes).items() if v is not None})
    write_jsonl(folder / "episodes.jsonl", [{"task": "go left", "frames": f"{i}.npz"} for i in range(count)])
    return folder


def test_an_episode_list_as_people_save_it(tmp_path):
    clean, rng = frames_of(episode_folder(tmp_path / "clean")).fingerprint, np.random.default_rng(0)
    folder = episode_folder(tmp_path / "mes données")
    lines = (folder / "episodes.jsonl").read_text().splitlines()
    for _ in range(20):
        title, end = rng.choice(["", "Robot episodes, May\n"]), str(rng.choice(["\n", "\r\n", "\n \n", "\r"]))
        text = rng.choice(["", "\ufeff"]) + title + end.join(lines) + end * int(rng.integers(3))
        (folder / "episodes.jsonl").write_bytes(text.replace('"task"', rng.choice(['"Task"', '"TASK "'])).encode())
        assert frames_of(folder).fingerprint == clean
    episode_folder(folder, action=np.ones((12, 2)))
    assert frames_of(folder).fingerprint != clean


@cases(
    "changes, file, words",
    [
        ({"action": np.full((12, 2), np.nan)}, None, r"line 1 \(0.npz\) has NaN"),
        ({"action": np.zeros((11, 2))}, None, "12 frames, 12 states and 11 actions"),
        ({"frames": np.zeros((12, 3, 48, 48), "u1")}, None, "line 1 .*height, width, 3"),
        ({"frames": np.zeros((12, 1, 8193, 3), "u1")}, None, "8,192"),
        ({"state": None}, None, "set state_keys"),
        ({"action_mask": np.zeros((12, 2))}, None, "every action .* is masked"),
        ({}, ("1.npz", "junk"), "line 2"),
        ({}, ("episodes.jsonl", ""), "no rows"),
        ({}, ("episodes.jsonl", '[\n{"task": "a", "frames": "0.npz"}\n]'), "one JSON list"),
        ({}, ("episodes.jsonl", '{"task": "a", "frames": "0.npz"}\n{"task": '), "line 2"),
        ({}, ("episodes.jsonl", '{"frames": "0.npz"}'), 'line 1 needs a "task"'),
        ({}, ("episodes.jsonl", '{"task": "a", "frames": "9.npz"}'), "9.npz does not exist"),
        ({}, ("episodes.jsonl", '{"task": "a", "frames": "episodes.jsonl", "arrays": "0.npz"}'), "cannot read"),
    ],
)
def test_a_bad_episode_folder_gets_one_message(changes, file, words, tmp_path):
    folder = episode_folder(tmp_path / "data", **changes)
    if file:
        (folder / file[0]).write_text(file[1])
    assert re.search(words, refused("vla", tmp_path / "run", f"data={folder}"))


@cases("relative, expected", [("none", [[3, 30], [6, 60]]), ("state", [[3, 20], [6, 50]])])
def test_relative_actions(relative, expected, tmp_path):
    robot = frames_of(episode_folder(tmp_path), relative=relative, relative_dims=[1], chunk=2).robot
    state, actions = np.float32([[1, 10]]), np.float32([[[3, 30], [6, 60]]])
    target = robot.encode(state, actions)
    assert target[0, :, :2] * robot.stats["target_std"] + robot.stats["target_mean"] == pytest.approx(
        np.array(expected)
    )
    assert robot.decode(state, target) == pytest.approx(actions, abs=1e-4) and np.isnan(target[..., 2:]).all()
    assert "relative_dims names ['x']" in refused("vla", tmp_path / "run", f"data={tmp_path}", "relative_dims=['x']")


def test_statistics_come_from_the_training_episodes(tmp_path):
    train, held_out = (frames_of(episode_folder(tmp_path), part) for part in ("train", "held out"))
    assert (len(train), len(held_out)) == (24, 12) and not set(train.rows) & set(held_out.rows)
    assert train.robot.stats["action_mean"] == pytest.approx(train.array("action")[train.rows].mean(axis=0))
    assert train.robot.info["relative"] == [True, True]
    velocities = np.random.default_rng(0).normal(size=(12, 2))
    assert frames_of(episode_folder(tmp_path, action=velocities)).robot.info["relative"] == [False, False]


def test_masks_and_dropout_in_a_sample(tmp_path):
    tracked = np.ones((12, 2))
    tracked[10, 1] = 0
    folder, rng = episode_folder(tmp_path, count=1, action_mask=tracked), np.random.default_rng
    plain = frames_of(folder, "train").sample(9, rng(0))
    assert plain["action_mask"].sum(axis=1).tolist() == [2, 1, 2, 0, 0, 0, 0, 0] and plain["ids"][-2] == 1

    sample = frames_of(folder, "train", state_dropout=1, instruction_dropout=1, crop=0.5, fov=[90, 90]).sample(
        0, rng(1)
    )
    assert not sample["state_mask"].any() and sample["ids"][-3:] == [vla.IMAGE, vla.FOV, vla.COGNITION]
    assert 2 * math.atan(0.5) <= sample["fov"][0] < math.pi / 2
    dull = rng(0).integers(90, 130, size=(1, 8, 8, 3), dtype="u1")
    assert (vla.augment(dull, [], vla_config(), rng(0))[0] == dull).all()
    assert 0 < np.abs(vla.augment(dull, [], vla_config(jitter=0.2), rng(0))[0] - dull.astype(int)).mean() < 30


def test_a_mixture_of_robots_trains_and_predicts_in_each_ones_units(tmp_path):
    arm, hand = episode_folder(tmp_path / "arm", size=4), irregular_lerobot(tmp_path / "hand", "v3.0")
    out = tmp_path / "run"
    run("vla", out, f"data={ {str(arm): 1, str(hand): 2.5} }", "epochs=2", "lr=0", "keep_best=1")
    last, robots = rows(out)[-1], common.open_saved(out, "vla").assets["robots"]
    assert last["step"] == math.ceil(2 * (24 + round(2.5 * (12 - last["val/hand/samples"]))) / 7)
    assert [len(robot["action_names"]) for robot in robots] == [4, 3] and "val/hand/action_mse_hold" not in last

    run("vla", out, "mode=predict", f"input={arm}")  # an untrained head says 0: the state plus the mean change
    frames, predicted = frames_of(arm, "held out"), np.load(out / "arm_actions.npz")["actions"]
    assert predicted == pytest.approx(frames.array("state")[:, None] + robots[0]["stats"]["target_mean"], abs=1e-4)
    state, recorded = frames.chunks(frames.rows)
    for key, guess in (
        ("", predicted[frames.rows]),
        ("_hold", state[:, None]),
        ("_mean", robots[0]["stats"]["action_mean"]),
    ):
        error = np.nanmean(((guess - recorded) / robots[0]["stats"]["action_std"]) ** 2)
        assert last[f"val/arm/action_mse{key}"] == pytest.approx(error, rel=1e-4)

    np.savez(
        tmp_path / "seen.npz",
        task="lift",
        state=[1, 2],
        **dict.fromkeys(["a", "b", "still"], np.zeros((9, 9, 3), "u1")),
    )
    run("vla", out, "mode=predict", f"input={tmp_path / 'seen.npz'}", "robot=1")
    assert np.load(out / "seen_actions.npz")["actions"].shape == (8, 3)
    assert "lacks ['frames']" in refused("vla", out, "mode=predict", f"input={tmp_path / 'seen.npz'}")
    assert "another robot" in refused("vla", out, "mode=eval", "data=demo")


# ------------------------------------------------------------------------------------------------------ vla: end to end


def test_only_the_instruction_tells_the_tabletops_target():
    def success(choose):
        env, wins = tabletop.Tabletop(cameras=()), 0
        for seed in range(300):
            env.reset(seed=seed)
            target, done = env.target, False
            chosen = choose(env)
            while not done:
                env.target = chosen
                action, env.target = env.expert(), target
                _, reward, terminated, truncated, _ = env.step(action)
                done = terminated or truncated
            wins += reward
        return wins / 300

    assert success(lambda env: env.target) == 1 and success(lambda env: (env.target + 1) % 3) == 0
    assert 0.25 < success(lambda env: np.linalg.norm(env.objects - env.gripper, axis=1).argmin()) < 0.42


def test_the_tabletops_two_formats_hold_the_same_episodes(tmp_path):
    tabletop.write_episodes(tmp_path / "plain", 5)
    tabletop.write_lerobot(tmp_path / "lerobot", 5)
    plain, lerobot = frames_of(tmp_path / "plain"), frames_of(tmp_path / "lerobot", cameras=["top"])
    assert plain.tasks == lerobot.tasks and (plain.array("action") == lerobot.array("action")).all()
    assert np.abs(plain.array("images").astype(int) - lerobot.array("images")).mean() < 1


def test_a_users_simulator_plugs_in(tmp_path):
    Path("my_sim.py").write_text("""
import numpy as np
class Sim:
    def reset(self, seed):
        self.seen = {"task": "a cup", "state": np.zeros(3), "top": np.zeros((20, 30, 3), "u1")}
        self.won = seed % 4 == 0
        return self.seen, {}
    def step(self, action):
        return self.seen, 0, False, True, {"success": self.won}
""")
    metrics = evaluation("vla", tmp_path, f"init_from={unbroken('vla')}", "env=my_sim:Sim", "eval_scenes=8")
    assert metrics["val/success"] == 0.25 and "val/success_wrong_instruction" not in metrics
    captions = [text.text for text in ElementTree.parse(unbroken("vla") / "rollouts.svg").findall(".//{*}text")]
    assert len(captions) == 8 and captions[-1].startswith("wrong instruction")


def test_the_documented_robot_loop_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/vla.md").read_text(), re.DOTALL)[1]
    exec(code.replace("out/vla/", f"{unbroken('vla')}/"), names := {})
    assert len(names["robot"].path) > 8 and names["policy"].robot.info["fps"] == 10


@pytest.mark.real
def test_real_lerobot_datasets(tmp_path):
    g1 = real_data("vla/g1_real_v21")
    run("vla", tmp_path, f"data={g1}")
    (robot,) = common.open_saved(tmp_path, "vla").assets["robots"]
    assert (robot["fps"], robot["cameras"], all(robot["relative"])) == (30, ["cam_high"], True)
    assert robot["action_names"][3] == "kLeftElbow"
    assert len(vla.Frames(vla_config(), str(g1), "all", 0)) == 2138
    assert "download its videos" in refused("vla", tmp_path / "b", f"data={real_data('vla/reachy_v30_novideo')}")


@pytest.mark.slow
@cases("seed, lerobot", [(0, False), (1, False), (2, False), (0, True)])
def test_the_vla_learns_to_follow_instructions(seed, lerobot, tmp_path):
    if lerobot:
        tabletop.write_lerobot(tmp_path / "table", 4000)
    run("vla", tmp_path / "run", f"seed={seed}", *[f"data={tmp_path / 'table'}"] * lerobot, smoke=False)
    output = launch("vla", tmp_path / "run", "mode=eval", "env=demos.tabletop:Tabletop", "eval_scenes=200")
    metrics = json.loads(output.splitlines()[-1])
    assert metrics["val/success"] >= 0.9 and metrics["val/success_wrong_instruction"] <= 0.1


@pytest.mark.slow
@pytest.mark.real
def test_the_vla_learns_a_real_humanoids_actions(tmp_path):
    run("vla", tmp_path, f"data={real_data('vla/g1_real_v21')}", smoke=False)
    assert rows(tmp_path)[-1]["val/action_mse"] < rows(tmp_path)[-1]["val/action_mse_mean"] / 2


# ---------------------------------------------------------------------------------------------------- masked_lm: model

ESM_8M = "facebook/esm2_t6_8M_UR50D"


def esm_config(**settings):
    return common.Config(**masked_lm.config | settings)


def esm_model(pretrained):
    cfg = esm_config(pretrained=str(pretrained))
    return built(masked_lm, cfg, masked_lm.describe_model(cfg))


def random_protein(length, seed=0):
    return "".join(np.random.default_rng([length, seed]).choice(list("LAGVSERTIDPKQNFYMHWC"), length))


def tokens_of(text):
    return np.array([masked_lm.VOCABULARY.index(letter) for letter in text], np.uint8)


def write_fasta(path, proteins):
    path.write_text("".join(f">p{i} a protein\n{protein}\n" for i, protein in enumerate(proteins)))
    return path


def packed(lengths):
    """Each protein has its own share of masks, and all of its places are selected."""
    samples = [masked_lm.example(tokens_of(random_protein(n)), np.arange(1, n, i + 2)) for i, n in enumerate(lengths)]
    return samples, masked_lm.collate([s | {"selected": np.arange(len(s["tokens"]))} for s in samples])


@torch.no_grad()
def assert_packed_logits_match_transformers(model, folder, lengths):
    from transformers import AutoModelForMaskedLM

    reference, (samples, batch) = AutoModelForMaskedLM.from_pretrained(folder).eval(), packed(lengths)
    one_by_one = torch.cat([reference(torch.tensor(sample["tokens"])[None]).logits[0] for sample in samples])
    torch.testing.assert_close(model(batch), one_by_one, rtol=0, atol=1e-4)


@pytest.fixture(scope="session")
def esm(tmp_path_factory):
    """A small random ESM-2, as transformers saves it."""
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 3}
    special = {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32}
    special |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.EsmConfig(**sizes, **special, position_embedding_type="rotary", token_dropout=True)
    torch.manual_seed(0)
    model, folder = transformers.EsmForMaskedLM(config), tmp_path_factory.mktemp("esm")
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    model.save_pretrained(folder)
    return folder


def test_packed_esm_matches_transformers(esm):
    assert_packed_logits_match_transformers(esm_model(esm), esm, [30, 1, 7, 200])


@pytest.mark.real
@cases("name", [ESM_8M, "facebook/esm2_t12_35M_UR50D"])
def test_public_esm_matches_transformers(name):
    folder = public_model(name)
    assert_packed_logits_match_transformers(esm_model(name), folder, [30, 1022, 300])


@torch.no_grad()
def test_the_flash_kernel_gets_the_packed_row(esm):
    """There is no CPU kernel, so a dense stand-in with torch's signature checks what we pass."""

    from torch.nn.attention import varlen

    def dense(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k):
        assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
        assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max())
        asks, answers = (torch.repeat_interleave(bounds.diff()) for bounds in (cu_seq_q, cu_seq_k))
        qkv = (x.transpose(0, 1) for x in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*qkv, asks[:, None] == answers).transpose(0, 1)

    assert list(inspect.signature(varlen.varlen_attn).parameters)[:7] == list(inspect.signature(dense).parameters)
    model, batch = esm_model(esm), masked_lm.collate(packed([5, 1, 40, 9])[0])
    expected = model(batch)
    with mock.patch.object(varlen, "varlen_attn", dense), mock.patch.object(masked_lm, "has_flash_kernel"):
        torch.testing.assert_close(model(batch), expected)


@cases("pretrained, lora_rank, ranks", [(False, 0, 0), (True, 2, 2)])
def test_final_opens_in_transformers(esm, pretrained, lora_rank, ranks, tmp_path):
    from transformers import AutoTokenizer

    settings = [f"pretrained={esm if pretrained else ''}", f"lora_rank={lora_rank}", "strategy=fsdp"]
    (partial(launch, ranks=ranks) if ranks else run)("masked_lm", tmp_path, *settings)
    saved = common.open_saved(common.checkpoints(tmp_path)[-1], "masked_lm")
    cfg = common.Config(**saved.config)
    model = masked_lm.Model(cfg, saved.assets)  # the last checkpoint, with its adapters apart
    base = masked_lm.public_weights(model, saved)
    common.fill(model, torch.device("cpu"), saved, base)
    assert_packed_logits_match_transformers(model, tmp_path / "final", [20, 50])
    ids = AutoTokenizer.from_pretrained(tmp_path / "final")("MKT<mask>YX").input_ids
    assert ids == [0, 20, 15, 11, 32, 19, 24, 2]
    if lora_rank:
        assert all(re.search("lora|^head", name) and t.any() for name, t in weights(saved.folder).items())
        last = pytest.approx(rows(tmp_path)[-1]["val/perplexity"], rel=1e-5)
        assert evaluation("masked_lm", tmp_path)["val/perplexity"] == last
        assert evaluation("masked_lm", tmp_path, f"pretrained={esm}")["val/perplexity"] != last  # named weights win
        run("masked_lm", tmp_path / "next", f"init_from={tmp_path}", "stop_after=2")
        run("masked_lm", tmp_path / "next", f"init_from={tmp_path}")
        assert curve(tmp_path / "next", "val/perplexity")[0][1] == last


# ----------------------------------------------------------------------------------------------------- masked_lm: data


def proteins_in(path, part="all", **settings):
    cfg = esm_config(**settings)
    proteins = masked_lm.Proteins(cfg, str(path), part, 0)
    return ["".join(masked_lm.VOCABULARY[i] for i in proteins.residues(row)) for row in range(len(proteins))]


def test_fasta_as_people_save_it(tmp_path):
    rng = np.random.default_rng(0)

    def pick(*options):
        return options[rng.integers(len(options))]

    for trial in range(40):
        proteins, lines = (
            [random_protein(n, trial) for n in rng.integers(1, 150, 4)],
            [pick("", "My proteins", "; note")],
        )
        for protein in proteins:
            text, width = (
                pick(str.upper, str.lower)("".join(r + pick("", "", "-", ".", " ") for r in protein)),
                pick(7, 60),
            )
            lines += [
                ">sp|P1| β-lactamase > 2",
                pick("", "#x", ";y"),
                *(text[i : i + width] for i in range(0, len(text), width)),
            ]
            lines[-1] += pick("", "*", "\t")
        raw = (pick("", "\ufeff") + pick("\n", "\r\n", "\r", "\n\n").join(lines)).encode()
        path = tmp_path / f"é {trial}{pick('.fasta', '.txt', '.FA.gz')}"
        path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)
        assert proteins_in(path) == proteins


def test_tables_as_people_save_them(tmp_path):
    rng, proteins = np.random.default_rng(0), [random_protein(n) for n in (30, 5, 90)]
    for trial in range(40):
        title, header = [["Protein sequence list, May"], []][: rng.integers(3)], rng.choice(["sequence", " Sequence"])
        records = [
            ["note", header],
            *([f'a, b; "c"\n{i}', protein] for i, protein in enumerate(proteins)),
            ["", ""],
            [],
        ]
        with (path := tmp_path / f"{trial}.csv").open(
            "w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])
        ) as file:
            writer = csv.writer(file, delimiter=str(rng.choice([*",;\t"])), quoting=int(rng.integers(2)))
            writer.writerows(title + [record[:: 1 - trial % 2 * 2] for record in records])
        assert proteins_in(path) == proteins
    write_table(tmp_path / "parts/a.parquet", {"AA": proteins})
    write_table(tmp_path / "parts/b.parquet", {"AA": [None, "mjk"]})
    assert proteins_in(tmp_path / "parts", sequence_column="aa") == [*proteins, "MXK"]


@cases(
    "name, text, words",
    [
        ("a.fasta", ">gene\n" + "ACGTTGCAN" * 9, "DNA"),
        ("a.fasta", ">a\nMKT\n>b\nMK?T\n", r"line 3 \(b\) has '\?'"),
        ("a.fasta", "MKTAYIAK\n", "no FASTA record"),
        ("a.fasta", ">a\n>b\n", "no usable protein"),
        ("a.fasta.gz", ">a\nMKT", "cannot read"),
        ("a.csv", "id,seq\n1,MKT\n", "no column 'sequence'"),
        ("a.csv", "id,sequence\n1,a,MKT\n", "line 2 has more cells"),
        ("a.parquet", "junk", "cannot read"),
    ],
)
def test_a_bad_protein_file_gets_one_message(name, text, words, tmp_path):
    (tmp_path / name).write_text(text)
    assert re.search(
        f"{name}.*{words}|{words}.*{name}", refused("masked_lm", tmp_path / "run", f"data={tmp_path / name}")
    )


def test_skipped_records_are_reported_at_every_start(tmp_path):
    path = write_fasta(tmp_path / "a.fasta", ["MKT", "", "MK*T", "ACGT" * 9, "MAA"])
    for first in (True, False):
        output = run("masked_lm", tmp_path / "run", f"data={path}", "mode=prepare")
        assert "1 (empty), 1 (a stop (*) inside), 1 (DNA or RNA)" in output and ("preparing" in output) == first


def test_copies_of_a_sequence_stay_on_one_side(tmp_path):
    proteins = [random_protein(20, seed) for seed in range(200)]
    path = write_fasta(tmp_path / "a.fasta", proteins + [protein.lower() + "*" for protein in proteins])
    train, held_out = proteins_in(path, "train"), proteins_in(path, "held out")
    assert (len(train), len(held_out)) == (380, 20) and not set(train) & set(held_out)


def test_masking_and_cropping(tmp_path):
    protein, cfg = random_protein(110), esm_config(max_length=102)
    proteins = masked_lm.Proteins(cfg, str(write_fasta(tmp_path / "a.fa", [protein])), "all", 0)
    shown, targets, starts = [], [], set()
    for seed in range(1000):
        tokens, selected, target = proteins.sample(0, np.random.default_rng(seed)).values()
        shown, targets = shown + tokens[selected].tolist(), targets + target.tolist()
        tokens[selected] = target
        assert (len(tokens), tokens[0], tokens[-1]) == (102, masked_lm.CLS, masked_lm.EOS)
        starts.add(protein.index("".join(masked_lm.VOCABULARY[i] for i in tokens[1:-1])))
    assert starts == set(range(11)) and set(shown) == {*range(4, 24), masked_lm.MASK}
    shares = [len(shown) / 100_000, np.mean(np.equal(shown, masked_lm.MASK)), np.mean(np.equal(shown, targets))]
    assert shares == pytest.approx([0.15, 0.8, 0.1 + 0.1 / 20], abs=0.01)


def test_a_batch_with_nothing_selected_adds_nothing(tmp_path):
    run("masked_lm", tmp_path, "mask_rate=0.001", "micro_batch_size=1", "eval_every=0", "max_length=30")
    assert min(loss for _, loss in curve(tmp_path)) == 0
    assert all(row["train/tokens_per_s"] * row["train/step_s"] == pytest.approx(7 * 30) for row in rows(tmp_path))


# --------------------------------------------------------------------------------------- masked_lm: evaluation and use


def test_spearman_matches_scipy():
    from scipy.stats import spearmanr

    for a, b in np.random.default_rng(0).integers(6, size=(20, 2, 30)):
        assert masked_lm.spearman(a, b) == pytest.approx(spearmanr(a, b).statistic)
    assert masked_lm.spearman([1, 1, 1], [1, 2, 3]) == 0


@torch.no_grad()
def test_metrics_and_predictions_match_transformers(esm, tmp_path):
    from scipy.stats import spearmanr
    from transformers import AutoModelForMaskedLM

    reference, protein = AutoModelForMaskedLM.from_pretrained(esm).eval(), random_protein(30)
    ids, wild_type = torch.tensor([0, *tokens_of(protein).tolist(), 2]), write_fasta(tmp_path / "wt.fasta", [protein])
    use = partial(run, "masked_lm", tmp_path, f"pretrained={esm}", "mode=predict")

    def log_p(ids, places):
        return reference(ids.index_fill(0, torch.tensor(places), 32)[None]).logits[0].log_softmax(dim=1)

    def score(mutant, ids=ids, offset=0):
        place, new = int(mutant[1:-1]) - offset, masked_lm.VOCABULARY.index(mutant[-1])
        return (log_p(ids, [place])[place, new] - log_p(ids, [place])[place, ids[place]]).item()

    def scores(name):
        return {
            row["mutant"]: float(row["score"]) for row in csv.DictReader((tmp_path / name).read_text().splitlines())
        }

    use("predict=scan", f"input={wild_type}")
    singles = list(scores("wt_scan.csv"))
    assert len(set(singles)) == 30 * 19
    expected = {mutant: score(mutant) for mutant in singles[::40]}
    assert {mutant: scores("wt_scan.csv")[mutant] for mutant in expected} == pytest.approx(expected, abs=1e-4)
    use("predict=scan", f"input={wild_type}", "max_length=12")  # the last residue's window is the last ten
    assert scores("wt_scan.csv")[singles[-1]] == pytest.approx(
        score(singles[-1], ids[[0, *range(21, 32)]], 20), abs=1e-4
    )

    expected |= {f"{singles[0]}:{singles[40]}": score(singles[0]) + score(singles[40]), "WT": 0}
    measured = np.random.default_rng(0).normal(size=len(expected)).round(2)
    lines = [f"{mutant.lower()};{value}".replace(".", ",") for mutant, value in zip(expected, measured, strict=True)]
    (scan := tmp_path / "dms.csv").write_text("\n".join(["A scan", "Mutant;DMS score", *lines, "WT;NA"]))
    use(f"input={scan}", f"wild_type={wild_type}")
    assert scores("dms_variants.csv") == pytest.approx(expected, abs=1e-4)
    settings = [f"pretrained={esm}", f"dms={scan}", f"wild_type={wild_type}", f"val_data={wild_type}"]
    metrics, places = evaluation("masked_lm", tmp_path, *settings), [7, 14, 21, 28]
    assert metrics["val/spearman"] == pytest.approx(spearmanr(list(expected.values()), measured).statistic)
    loss = -log_p(ids, places)[places, ids[places]].mean().item()
    assert metrics["val/perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    unigram = np.prod([30 / protein.count(protein[place - 1]) for place in places]) ** 0.25
    assert metrics["val/perplexity_unigram"] == pytest.approx(unigram)

    use(f"input={write_fasta(tmp_path / 'two.fasta', [protein * 2, protein])}", "max_length=32")
    result, mean = np.load(tmp_path / "two_embeddings.npz"), reference.esm(ids[None]).last_hidden_state[0, 1:-1].mean(0)
    assert result["names"].tolist() == ["p0", "p1"] and np.allclose(result["embeddings"], mean, atol=1e-4)


@cases(
    "mutant, words",
    [
        ("A2C", "wild type has K at 2"),
        ("M0A", "outside"),
        ("T9A", "outside"),
        ("K2*", "like H24C"),
        ("K2A:K2C", "twice"),
    ],
)
def test_a_wrong_mutant_names_its_row(esm, mutant, words, tmp_path):
    (tmp_path / "scan.csv").write_text(f"mutant\nM1A\n\n{mutant}\n")
    files = [f"input={tmp_path / 'scan.csv'}", f"wild_type={write_fasta(tmp_path / 'wt.fasta', ['MKT'])}"]
    message = refused("masked_lm", tmp_path, f"pretrained={esm}", "mode=predict", *files)
    assert "scan.csv line 4" in message and words in message


def test_a_model_of_another_family_is_refused(esm, paligemma, tmp_path):
    assert "not an ESM-2" in refused("masked_lm", tmp_path, f"pretrained={paligemma[0]}")
    assert "SmolVLM or PaliGemma" in refused("vla", tmp_path, f"backbone={esm}")
    assert "holds a vla model" in refused("masked_lm", tmp_path, f"init_from={unbroken('vla')}")


@pytest.mark.real
def test_real_fasta_files():
    folder = real_data("masked_lm/fasta_forms")
    asters = [proteins_in(folder / f"aster{form}.pro") for form in ("", "_pearson", "_blast")]
    assert asters[0] == asters[1] == asters[2] and [len(protein) for protein in asters[0]] == [107]
    library = proteins_in(folder / "protein_lib.fa")
    assert (len(library), len("".join(library))) == (12, 2267)
    assert [len(protein) for protein in proteins_in(folder / "fa01")] == [318, 311]
    assert [len(protein) for protein in proteins_in(folder / "flowers.pro.gz")] == [304, 600, 473]
    with pytest.raises(common.UserError, match="DNA"):
        proteins_in(folder / "f002")
    assert proteins_in(folder.parent / "uniref90_10k.fasta") == proteins_in(folder.parent / "uniref90_10k.parquet")


@pytest.mark.real
def test_esm_8m_gives_the_published_figures(tmp_path):
    public_model(ESM_8M)
    data, settings = real_data("masked_lm"), [f"pretrained={ESM_8M}", "precision=fp32", "max_length=512"]
    measure = partial(evaluation, "masked_lm", tmp_path, *settings, smoke=False)
    metrics = measure(f"val_data={data / 'uniref90_10k.fasta'}", "val_max_samples=200")
    assert metrics["val/perplexity"] == pytest.approx(11.464, abs=0.002)
    for name, published in (("TCRG1_MOUSE", 0.724), ("BLAT_ECOLX", 0.399)):
        metrics = measure(f"dms={data}/dms/{name}.csv", f"wild_type={data}/dms/{name}.fasta")
        assert metrics["val/spearman"] == pytest.approx(published, abs=0.002)


@pytest.mark.slow
def test_the_masked_lm_learns_the_families(tmp_path):
    run("masked_lm", tmp_path, smoke=False)
    last = rows(tmp_path)[-1]
    assert last["val/perplexity"] <= 0.6 * last["val/perplexity_unigram"] and last["val/spearman"] >= 0.55


# ---------------------------------------------------------------------------------------------------- speech_lm: model

WHISPER, SMOLLM = "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TEMPLATES = {
    "llama": "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
    "qwen2": CHATML,
    "qwen3": CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
}


def save_random(model, folder):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.normal_("norm" in name, 0.2)
    model.save_pretrained(folder, max_shard_size="60KB")
    return folder


@pytest.fixture(scope="session")
def towers(tmp_path_factory):
    """A small random Whisper, whose chunks last 0.8 s, and an LLM of each family, as transformers saves them."""
    import tokenizers
    import transformers

    root, sizes = tmp_path_factory.mktemp("towers"), {"d_model": 24, "num_mel_bins": 128, "max_source_positions": 40}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 3, f"{side}_ffn_dim": 40}
    save_random(transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes)), root / "whisper")

    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(["Repeat: one two three user assistant system\n\n"] * 2, 290, show_progress=False)
    bpe.add_special_tokens("<|begin_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|>".split())
    bpe.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    bpe.add_tokens(["<think>", "</think>"])
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": 300, "eos_token_id": None}
    for family, own in {
        "llama": {"rope_parameters": rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        "qwen2": {"tie_word_embeddings": True},
        "qwen3": {"head_dim": 12},
    }.items():
        config = transformers.AutoConfig.for_model(family, **sizes, **own)
        save_random(transformers.AutoModelForCausalLM.from_config(config), root / family)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=bpe._tokenizer, bos_token="<|begin_of_text|>", chat_template=TEMPLATES[family]
        ).save_pretrained(root / family)
    return root


def speech_model(encoder, llm, **settings):
    cfg = common.Config(**speech_lm.config | {"encoder": str(encoder), "llm": str(llm)} | settings)
    model = built(speech_lm, cfg, speech_lm.describe_model(cfg))
    return model, speech_lm.Chat(cfg, model.assets)


def noise(samples):
    rng = np.random.default_rng(samples)
    return (rng.normal(size=samples).cumsum() * 30 + rng.normal(size=samples) * 300).astype(np.int16)


@torch.no_grad()
def assert_encoder_matches_transformers(model, folder, seconds):
    """The reference takes only whole chunks, so for a shorter clip its table of positions is cut."""
    import transformers

    reference = transformers.WhisperModel.from_pretrained(folder, dtype=torch.float32).encoder
    bins, table = reference.config.num_mel_bins, reference.embed_positions.weight
    for length in seconds:
        pcm, positions = noise(round(length * 16_000)), round(length * 50)
        features = transformers.WhisperFeatureExtractor(bins)(pcm / 32768, sampling_rate=16_000, padding=False)
        mel, theirs = speech_lm.log_mel(pcm, bins), torch.tensor(np.array(features.input_features))
        torch.testing.assert_close(mel, theirs[0].T, rtol=0, atol=1e-4)
        reference.config.max_source_positions = positions
        reference.embed_positions = torch.nn.Embedding.from_pretrained(table[:positions])
        ours = model.encoder(mel[None], torch.tensor([len(mel)]))
        torch.testing.assert_close(ours, reference(theirs).last_hidden_state, rtol=0, atol=2e-3)


@torch.no_grad()
def assert_llm_matches_transformers(model, chat, folder):
    """Tokens, logits at the labels, and greedy replies, for a padded batch against one text at a time."""
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, texts = (
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        ["one", "two 12 três " * 9, "one two"],
    )
    samples, logits, greedy = [chat.reading("Repeat: <|audio|>!", text) for text in texts], [], []
    for text, sample in zip(texts, samples, strict=True):
        turns = [("user", "Repeat: two"), ("assistant", "two"), ("user", f"Repeat: {text}!")]
        messages = [{"role": role, "content": content} for role, content in turns]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]
        labels = chat.labels(text)["labels"]
        assert sample["teacher"] == ids and re.fullmatch(text + r"<\|(im_end|eot_id)\|>", tokenizer.decode(labels))
        logits.append(reference(torch.tensor([ids + labels])).logits[0, len(ids) - 1 : -1])
        reply = reference.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False, eos_token_id=chat.stops)
        greedy.append([token for token in reply[0, len(ids) :].tolist() if token not in chat.stops])
    batch = speech_lm.collate([sample | chat.labels(text) for text, sample in zip(texts, samples, strict=True)])
    torch.testing.assert_close(model.llm(batch["teacher"])[0], torch.cat(logits), rtol=0, atol=3e-4)
    assert model.generate(speech_lm.collate(samples), chat.stops, 6) == greedy
    hostile = " ".join([*tokenizer.get_added_vocab(), "<|audio|>"])
    ids = chat.reading("", hostile)["teacher"][len(chat.opening) : -len(chat.closing)] + chat.labels(hostile)["labels"]
    assert not set(ids[:-1]) & {*tokenizer.get_added_vocab().values(), speech_lm.AUDIO}
    assert tokenizer.decode(ids).count(hostile) == 2


@cases("family", [*TEMPLATES, "llama, as transformers 4 saved it"])
def test_speech_towers_match_transformers(towers, family, tmp_path):
    folder = shutil.copytree(towers / family.split(",")[0], tmp_path / "llm")
    if "," in family:
        config, settings = (common.read_json(folder / name) for name in ("config.json", "tokenizer_config.json"))
        rope = config.pop("rope_parameters")
        common.write_json(folder / "config.json", config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
        common.write_json(folder / "tokenizer_config.json", settings | {"chat_template": TEMPLATES["llama"]})
        (folder / "chat_template.jinja").unlink()
    model, chat = speech_model(towers / "whisper", folder, examples=[["Repeat: two", "two"]])
    assert_llm_matches_transformers(model, chat, folder)
    assert_encoder_matches_transformers(model, towers / "whisper", [0.8, 0.3])


@pytest.mark.real
def test_whisper_and_smollm_match_transformers():
    encoder, llm = public_model(WHISPER), public_model(SMOLLM)
    model, chat = speech_model(WHISPER, SMOLLM, examples=[["Repeat: two", "two"]])
    assert_llm_matches_transformers(model, chat, llm)
    assert_encoder_matches_transformers(model, encoder, [30, 1.5])
    assert chat.hearing("", noise(31 * 16_000))["student"].count(speech_lm.AUDIO) == 188 + 7


@torch.no_grad()
def test_a_clip_is_the_same_alone_in_a_batch_and_in_chunks(towers):
    model, chat = speech_model(towers / "whisper", towers / "qwen3")
    clips = {"": noise(1), "<|audio|> two": noise(160 * 33), "Repeat": noise(160 * 177 - 5), "one": noise(160 * 32)}
    samples = [chat.hearing(prompt, pcm) | chat.labels(prompt) for prompt, pcm in clips.items()]
    assert [sample["student"].count(speech_lm.AUDIO) for sample in samples] == [1, 3, 5 + 5 + 2, 2]
    alone = torch.cat([model(speech_lm.collate([sample]))[0] for sample in samples])
    torch.testing.assert_close(model(speech_lm.collate(samples))[0], alone, rtol=0, atol=1e-5)

    sample, lengths = samples[2], [torch.tensor([n]) for n in (80, 80, 17)]
    audio = [model.projector(model.encoder(x[None], n))[0] for x, n in zip(sample["chunks"], lengths, strict=True)]
    hidden, _ = model.llm.extend(torch.tensor([sample["student"]]), None, torch.cat(audio))
    torch.testing.assert_close(model.llm.head(hidden[0, -1]), model(speech_lm.collate([sample]))[0][0])


def test_the_kl_loss_and_its_teacher(towers):
    model, chat = speech_model("tiny", towers / "llama", llm_tuning="lora")
    texts = ["one two three", "two"]
    batch = speech_lm.collate([chat.hearing("", noise(4000)) | chat.reading("", t) | chat.labels(t) for t in texts])
    student, teacher = model(batch)
    torch.testing.assert_close(teacher, speech_model("tiny", towers / "llama")[0].llm(batch["teacher"])[0])
    p, q = (torch.distributions.Categorical(logits=logits / 2) for logits in (teacher, student))
    kl, sums = torch.distributions.kl_divergence(p, q), speech_lm.loss_sums((student, teacher), batch, chat.cfg)
    torch.testing.assert_close(sums, {"reply": kl.sum(), "end": kl[batch["labels"] == chat.end].sum()})
    assert student.requires_grad and not teacher.requires_grad and batch["counts"] == {"reply": len(kl), "end": 2}
    speech_lm.merge_adapters(model)
    assert not speech_lm.adapters(model)
    torch.testing.assert_close(model(batch)[0], student, rtol=0, atol=1e-4)


@cases(
    "settings, saved",
    [
        ("precision=bf16", "^projector"),
        ("encoder_tuning=lora llm_tuning=lora activation_checkpointing=true", "^projector|[qk]_proj.lora"),
        ("encoder_tuning=full llm_tuning=full", "^(?!.*positions)"),
    ],
)
def test_only_what_trains_is_saved_and_fsdp_agrees(towers, settings, saved, tmp_path):
    settings = [f"encoder={towers / 'whisper'}", f"llm={towers / 'qwen2'}", "eval_every=6", *settings.split()]
    launch("speech_lm", tmp_path / "a", *settings, "strategy=fsdp", ranks=2)
    run("speech_lm", tmp_path / "b", *settings)
    if "precision=bf16" in settings:
        assert np.array(curve(tmp_path / "a")) == pytest.approx(np.array(curve(tmp_path / "b")), rel=0.02)
    else:
        assert_same_run(tmp_path / "a", tmp_path / "b", 1e-5)
    listener, tensors = speech_lm.Listener.load(tmp_path / "b"), weights(tmp_path / "b/final")
    assert set(tensors) == {name for name, _ in listener.model.named_parameters() if re.search(saved, name)}
    assert all(tensor.any() for tensor in tensors.values())
    assert "llm=" in refused("speech_lm", tmp_path / "c", f"init_from={tmp_path / 'b'}", "llm=tiny")


def test_the_demo_as_val_data_has_the_other_voices():
    scores = partial(evaluation, "speech_lm", "unused", f"init_from={unbroken('speech_lm')}")
    assert scores("val_data=demo")["val/loss"] == scores()["val/loss"]


def test_a_null_in_a_public_config_stands_for_the_default(smolvlm, towers, tmp_path):
    nulls = dict.fromkeys(["head_dim", "num_key_value_heads", "rope_parameters", "rope_scaling"])
    config = common.read_json(smolvlm / "config.json")
    common.write_json(tmp_path / "config.json", config | {"text_config": config["text_config"] | nulls})
    texts = [vla.describe_model(vla_config(backbone=str(tmp_path), image_size=16))["text"]]
    texts.append(reward_model.describe_model(reward_config(backbone=str(tmp_path)))["text"])
    common.write_json(tmp_path / "config.json", common.read_json(towers / "qwen2/config.json") | nulls)
    texts.append(speech_lm.describe_model(common.Config(**speech_lm.config | {"llm": str(tmp_path)}))["llm"])
    assert [(text["head_dim"], text["num_key_value_heads"]) for text in texts] == [(16, 4), (16, 4), (8, 4)]


@cases("recipe", ["vla", "reward_model"])
@cases("key", ["rope_parameters", "rope_scaling", "attention_bias", "mlp_bias"])
def test_a_backbone_with_parts_that_we_lack_is_refused(recipe, key, smolvlm, tmp_path):
    folder = shutil.copytree(smolvlm, tmp_path / "backbone")
    config, value = common.read_json(folder / "config.json"), "bias" in key or {"rope_type": "linear", "factor": 2.0}
    common.write_json(folder / "config.json", config | {"text_config": config["text_config"] | {key: value}})
    message = refused(recipe, tmp_path / "out", f"backbone={folder}", "image_size=16")
    assert ("linear" if key == "rope_parameters" else key) in message and "this recipe lacks" in message


def test_speech_models_that_do_not_fit_are_refused(towers, tmp_path):
    assert "is a llama model" in refused("speech_lm", tmp_path, f"encoder={towers / 'llama'}")
    assert "is a whisper model" in refused("speech_lm", tmp_path, f"llm={towers / 'whisper'}")
    assert "use loss=ce" in refused("speech_lm", tmp_path, "loss=kl", "llm_tuning=full")
    assert "one <|audio|>" in refused("speech_lm", tmp_path, "prompt=<|audio|> or <|audio|>")
    base = shutil.copytree(towers / "qwen2", tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    assert "no chat template" in refused("speech_lm", tmp_path, f"llm={base}")
    (base / "chat_template.jinja").write_text("{{ cycler.__init__.__globals__.os.getcwd() }}" + CHATML)
    assert "SecurityError" in refused("speech_lm", tmp_path, f"llm={base}")


# ----------------------------------------------------------------------------------------------------- speech_lm: data


def write_sound(path, samples=4000, rate=16_000, **options):
    import soundfile

    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, noise(samples) if isinstance(samples, int) else samples, rate, **options)
    return path


def manifest(folder, records, name="clips.jsonl"):
    for i in range(len(records)):
        write_sound(folder / f"{i}.wav", 4000 + i)
    write_jsonl(folder / name, [{"audio_filepath": f"{i}.wav"} | record for i, record in enumerate(records)])
    return folder / name


def clips_in(path, part="all", kl=False):
    cfg = common.Config(**speech_lm.config | {"data": str(path)})
    chat = speech_lm.Chat(cfg, speech_lm.describe_model(cfg))
    chat.kl = kl
    return speech_lm.Clips(chat, str(path), part, 0)


@cases("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32"])
def test_plain_wav_needs_no_library(subtype, tmp_path):
    import soundfile

    path = write_sound(tmp_path / "a.wav", np.random.default_rng(0).uniform(-1, 1, (8000, 2)), subtype=subtype)
    expected = soundfile.read(path, dtype="float32")[0]
    with mock.patch.dict(sys.modules, soundfile=None, soxr=None):
        assert speech_lm.decode_audio(path, 0.1, 0.2)[0] == pytest.approx(expected[1600:4800], abs=1e-7)
        assert speech_lm.read_audio(path, {}) == pytest.approx(expected.mean(axis=1) * 32768, abs=1)


@cases("name, rate", [("a.flac", 44_100), ("a.wav", 8000), ("a.ogg", 48_000)])
def test_other_sound_is_resampled(name, rate, tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 441 * np.arange(rate) / rate) / 2

    pcm = speech_lm.read_audio(write_sound(tmp_path / name, tone(rate), rate), {"offset": 0.25, "duration": 0.5})
    assert len(pcm) == 8000 and pcm[100:-100] / 32768 == pytest.approx(tone(16_000)[4100:11_900], abs=0.03)


@pytest.mark.real
def test_real_audio_forms():
    folder = real_data("speech_lm/audio_forms")
    for name, form in common.read_json(folder / "expected.json").items():
        x, rate = speech_lm.decode_audio(folder / name, 0, None)
        assert (rate, *x.shape) == (form["sample_rate"], form["frames"], form["channels"]), name
        assert [x.min(), x.max(), (x**2).mean() ** 0.5] == pytest.approx(
            [form[k] for k in ("min", "max", "rms")], abs=1e-4
        )
        assert len(speech_lm.read_audio(folder / name, {})) == pytest.approx(len(x) * 16_000 / rate, abs=1)


def test_a_manifest_as_people_save_it(tmp_path):
    rng, texts = np.random.default_rng(0), ["7", 'said "हिन्दी"', "a b"]
    clean = clips_in(manifest(tmp_path / "clean", [{"text": text} for text in texts]))
    assert [clean.row(i)["response"] for i in range(3)] == texts and (clean.pcm(1) == noise(4001)).all()
    path = manifest(tmp_path / "mes données", [{}] * 3, "clips.json")
    for _ in range(20):
        audio, text = (str(rng.choice(names)) for names in (["audio", "Audio_Filepath"], ["text", "TEXT "]))
        extra = [
            {},
            {"offset": "0", "duration": None},
            {"duration": 9.5, "prompt": "", "response": None, "offset": ""},
        ][rng.integers(3)]
        records = [{audio: f"{i}.wav", text: value} | extra for i, value in enumerate([7, texts[1], " a\u00a0 b"])]
        lines = [
            rng.choice(["", "Recordings, May"]),
            *(json.dumps(r, ensure_ascii=rng.random() < 0.5) for r in records),
        ]
        path.write_bytes((rng.choice(["", "\ufeff"]) + str(rng.choice(["\n", "\r\n", "\n \n"])).join(lines)).encode())
        assert clips_in(path).fingerprint == clean.fingerprint
    write_sound(path.parent / "0.wav", 5000)
    assert clips_in(path).fingerprint != clean.fingerprint


@cases(
    "record, words",
    [
        ({"audio_filepath": "gone.wav"}, "line 2: .*gone.wav does not exist"),
        ({"audio_filepath": None, "file_name": "0.wav"}, "line 2 needs .*tools/convert.py speech"),
        ({"audio_filepath": "clips.jsonl"}, "cannot read .*clips.jsonl"),
        ({"audio_filepath": "nan.wav"}, "nan.wav .*NaN"),
        ({"audio_filepath": "slow.wav"}, "slow.wav lasts over an hour"),
        ({"text": ["a"]}, "line 2: text must be text"),
        ({"offset": "1,5"}, "offset in .*line 2"),
        ({"duration": -1}, "line 2: duration must be"),
        ({"prompt": "<|audio|><|audio|>"}, "line 2 has one clip"),
    ],
)
def test_a_bad_manifest_gets_one_message(record, words, tmp_path):
    write_sound(tmp_path / "slow.wav", 36_001, rate=10)
    write_sound(tmp_path / "nan.wav", np.full(99, np.nan), subtype="FLOAT")
    path = manifest(tmp_path, [{"text": "a"}, {"text": "b"} | record])
    assert re.search(words, refused("speech_lm", tmp_path / "run", f"data={path}"))


def test_unusable_clips_are_counted_and_speakers_stay_on_one_side(tmp_path):
    write_sound(tmp_path / "long.wav", 61 * 16_000)
    odd = [{"text": " "}, {"text": "a", "offset": 9}, {"text": "a", "audio_filepath": "long.wav"}, {"response": "b"}]
    (tmp_path / "nothing.mp3").touch()
    odd += [{"text": "a", "audio_filepath": "nothing.mp3"}, {"text": "a", "duration": 0}, {"text": "a", "response": ""}]
    path = manifest(tmp_path, odd + [{"text": str(i % 8), "speaker": i % 8} for i in range(40)])
    output = run("speech_lm", tmp_path / "run", f"data={path}", "eval_every=6")
    assert "skipped 6 of 47 clips: 3 (no sound), 1 (over max_seconds), 2 (no text or response)" in output
    parts = [clips_in(path, part, kl=True) for part in ("train", "held out")]
    train, held_out = ([clips.row(i)["text"] for i in range(len(clips))] for clips in parts)
    assert (len(train), len(held_out)) == (35, 5) and not set(train) & set(held_out)
    assert "tools/convert.py speech" in refused("speech_lm", tmp_path / "other", f"data={tmp_path}")


def test_the_held_out_clips_are_few_and_the_same_however_a_path_is_spelt(tmp_path):
    for sizes, expected in [
        ([190, 10], 10),
        ([10, 190], 10),
        ([100, 100], 10),
        ([1] * 20_000, 500),
        ([1, 1], 1),
        ([1], 0),
    ]:
        assert speech_lm.held_out(np.repeat(np.arange(len(sizes)), sizes)).sum() == expected
    near = manifest(tmp_path, [{"text": str(i)} for i in range(60)])
    write_jsonl(
        far := tmp_path / "far.jsonl",
        [row | {"audio_filepath": str(file)} for _, file, row in speech_lm.read_manifest(near)],
    )
    assert clips_in(near, "held out").rows.tolist() == clips_in(far, "held out").rows.tolist()
    chat = clips_in(near).chat
    assert chat.hearing("", noise(160_000))["room"] > len(chat.labels("ten seconds of fast speech " * 9)["labels"])


def converted(source, *options):
    output = source.parent / f"made/{len(list(source.parent.glob('made/*')))}.jsonl"
    assert convert.main(["speech", str(source), str(output), *options]) == 0
    return [(len(speech_lm.read_audio(file, row)), row["text"]) for _, file, row in speech_lm.read_manifest(output)]


def test_speech_layouts_convert(tmp_path, capsys):
    texts = ['"one, unbalanced', 'two; "é"']
    expected, rng = [(4000, texts[0]), (4001, texts[1])], np.random.default_rng(0)
    for i in range(2):
        for name in (f"lj/wavs/{i}.wav", f"cv/clips/{i}.flac", f"hf/a b/{i}.wav", f"libri/7/1/7-1-{i}.flac"):
            file = write_sound(tmp_path / name, 4000 + i)
    (tmp_path / "lj/metadata.csv").write_bytes(f"\ufeffLJ\r\n0|1|{texts[0]}\r\n\r\n1|{texts[1]}|\r\n2|gone".encode())
    assert converted(tmp_path / "lj") == expected and "left out 1" in capsys.readouterr().out
    (tmp_path / "cv/dev.tsv").write_text(f"client_id\tpath\tsentence\na\t0.flac\t{texts[0]}\nb\t1.flac\t{texts[1]}\n")
    assert converted(tmp_path / "cv/dev.tsv") == expected
    (file.parent / "7-1.trans.txt").write_text("7-1-0 IT'S ONE\n\n7-1-1 TWO\n")
    assert converted(tmp_path / "libri") == [(4000, "it's one"), (4001, "two")]
    for _ in range(20):
        with (tmp_path / "hf/metadata.csv").open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as table:
            header = [rng.choice(["file_name", "File Name", "audio_file_name"]), rng.choice(["text", " Transcription"])]
            records = [["My clips"], []][: rng.integers(3)] + [
                header,
                ["a b/0.wav", texts[0]],
                ["", ""],
                ["a b/1.wav", texts[1]],
            ]
            csv.writer(table, delimiter=str(rng.choice([*",;\t"])), quoting=int(rng.integers(2))).writerows(records)
        assert converted(tmp_path / "hf") == expected
    audio = [{"bytes": (file.parent / f"7-1-{i}.flac").read_bytes(), "path": "same.flac"} for i in range(2)]
    write_table(tmp_path / "pq/data/train-0.parquet", {"audio": audio, "text": ["x", "y"], "sentence": texts})
    assert converted(tmp_path / "pq", "--text", "sentence") == expected
    (tmp_path / "hf/parts.csv").write_text("audio_filepath,offset,duration,text\na b/0.wav,0.2,,x\na b/0.wav,0,0.1,y\n")
    assert converted(tmp_path / "hf/parts.csv") == [(800, "x"), (1600, "y")]
    write_table(tmp_path / "pq/data/validation-0.parquet", {"audio": audio, "text": texts})
    for source, output, words in (
        ("pq", "x", "each by itself"),
        ("pq/data/train-0.parquet", "x", "--text"),
        ("cv", "x", "dev.tsv"),
        ("lj", "made/0.jsonl", "exists"),
    ):
        assert convert.main(["speech", str(tmp_path / source), str(tmp_path / output)]) == 2
        assert words in capsys.readouterr().err


# --------------------------------------------------------------------------------------- speech_lm: evaluation and use


def test_error_rates_match_jiwer():
    import jiwer

    rng = np.random.default_rng(0)
    for _ in range(50):
        a, b = ([" ".join(rng.choice(["a", "bb", "ab", "की"], rng.integers(n, 9))) for _ in range(3)] for n in (1, 0))
        assert speech_lm.error_rate(a, b, speech_lm.split_words) == pytest.approx(jiwer.wer(a, b))
        assert speech_lm.error_rate(a, b, speech_lm.normalise) == pytest.approx(jiwer.cer(a, b))
    for reference, hypothesis, as_words, as_characters in [
        ("Don’t stop—now!", "dont STOP, no", ("dont stop now", "dont stop no"), None),
        ("यह किताब है।", "यह कताब है", ("यह किताब है", "यह कताब है"), None),
        ("你好，世界。OK", "你好世间 ok", ("你 好 世 界 ok", "你 好 世 间 ok"), ("你好世界ok", "你好世间ok")),
    ]:
        rate = partial(speech_lm.error_rate, [reference], [hypothesis])
        assert rate(speech_lm.split_words) == pytest.approx(jiwer.wer(*as_words)) and rate(speech_lm.split_words) > 0
        assert rate(speech_lm.normalise) == pytest.approx(jiwer.cer(*as_characters or as_words))


def test_the_scores_of_a_model_that_hears_well(tmp_path):
    import sacrebleu

    said = {25: "Der Hund ist sehr alt.", 26: "Eine Katze schläft auf dem Dach."}  # by a clip's mel frames
    wanted = [said[25], "Eine Katze schläft auf dem Sofa."]
    path = manifest(tmp_path, [{"text": "x", "response": text, "prompt": text[0]} for text in wanted])

    def hear(model, chat, samples):
        return [said[len(sample["chunks"][0])] if "chunks" in sample else "" for sample in samples]

    with mock.patch.object(speech_lm, "replies", hear):
        scores = evaluation(
            "speech_lm", tmp_path, f"init_from={unbroken('speech_lm')}", f"val_data={ {'de': str(path)} }", "bleu=de"
        )
    assert [scores[f"val/de/wer{kind}"] * 11 for kind in ("", "_shuffled_audio", "_constant")] == pytest.approx(
        [1, 12, 6]
    )
    assert scores["val/de/bleu"] == pytest.approx(sacrebleu.corpus_bleu(list(said.values()), [wanted]).score)
    listed = [row for _, row in speech_lm.read_jsonl(tmp_path / "hypotheses_de_eval.jsonl")]
    assert [(row["reference"], row["hypothesis"]) for row in listed] == list(zip(wanted, said.values(), strict=True))


def test_predictions_and_responses(towers, tmp_path):
    path, out = manifest(tmp_path / "data", [{"text": "one"}, {"text": "two", "response": "mine"}]), tmp_path / "run"
    settings = [f"llm={towers / 'qwen3'}", "llm_tuning=lora", "prompt=Go on: <|audio|>", "max_new_tokens=5"]
    filling = ["responses", str(path), str(out / "clips_responses.jsonl"), "precision=fp32"]
    assert convert.main(filling) == 2 and convert.main([*filling, *settings]) == 0
    model, chat = speech_model("tiny", towers / "qwen3", max_new_tokens=5)
    own = speech_lm.replies(model, chat, [chat.reading("Go on: <|audio|>", "one")])[0]
    filled = clips_in(out / "clips_responses.jsonl")
    assert [(row["prompt"], row["response"]) for row in map(filled.row, range(2))] == [
        ("Go on: <|audio|>", own),
        ("", "mine"),
    ]

    def predicted(source, *more):
        files = [f"input={source}", f"output={tmp_path / 'r.jsonl'}"]
        run("speech_lm", out, "mode=predict", "precision=fp32", *files, *more, smoke=False)
        return [row["hypothesis"] for _, row in speech_lm.read_jsonl(tmp_path / "r.jsonl")]

    run("speech_lm", out, *settings, f"data={out / 'clips_responses.jsonl'}", f"val_data={path}", "lr=0.05")
    listener, first = speech_lm.Listener.load(out / "final"), path.parent / "0.wav"
    evaluated = [row["hypothesis"] for _, row in speech_lm.read_jsonl(out / "hypotheses.jsonl")]
    assert predicted(path) == predicted(path.parent) == evaluated == [listener(first), listener(noise(4001) / 32768)]
    assert predicted(first, "prompt=<|audio|> three") == [listener(first, "<|audio|> three")] != evaluated[:1]


@pytest.mark.real
def test_lj_speech_trains_as_it_is(tmp_path):
    public_model(WHISPER), public_model(SMOLLM)
    assert convert.main(["speech", str(real_data("speech_lm/ljspeech")), str(path := tmp_path / "lj.jsonl")]) == 0
    assert '"forty-two line Bible" of about fourteen' in clips_in(path).row(6)["text"]
    settings = [ROOT / "configs/speech_lm_smollm.py", f"data={path}", "steps=4", "batch_size=7", "max_new_tokens=4"]
    run("speech_lm", tmp_path / "run", *settings, smoke=False)
    assert curve(tmp_path / "run")[-1][1] < curve(tmp_path / "run")[0][1]


@pytest.mark.slow
@cases("seed", [0, 1, 2])
def test_the_speech_lm_follows_an_instruction_it_never_heard(seed, tmp_path):
    run("speech_lm", tmp_path, f"seed={seed}", smoke=False)
    last = rows(tmp_path)[-1]
    assert last["val/wer"] <= 0.1 and last["val/wer_shuffled_audio"] >= 0.9 and last["val/largest/wer"] <= 0.15


@pytest.mark.slow
@pytest.mark.real
def test_the_speech_lm_learns_real_voices(tmp_path):
    shutil.unpack_archive(real_data("speech_lm/fsdd.tar.gz"), tmp_path, filter="data")
    data = [f"data={tmp_path / 'fsdd/train.jsonl'}", f"val_data={tmp_path / 'fsdd/test.jsonl'}"]
    run("speech_lm", tmp_path / "run", ROOT / "configs/speech_lm_smollm.py", *data, smoke=False)
    assert rows(tmp_path / "run")[-1]["val/wer"] <= 0.03


# ------------------------------------------------------------------------------------------------- reward_model: model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def reward_config(**settings):
    return common.Config(**reward_model.config | {"image_size": 16, "clip_frames": 4} | settings)


def reward_parts(**settings):
    """A model with its public weights, all others random, and its prompt."""
    cfg = reward_config(**settings)
    assets = reward_model.describe_model(cfg) | {"words": ["lift", "cup"], "layout": {}}
    return built(reward_model, cfg, assets), reward_model.Prompt(cfg, assets)


def random_frames(count, size=16, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, size, size, 3), dtype=np.uint8)


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory, towers):
    """A small random SmolVLM."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = sizes | {"model_type": "llama", "vocab_size": 300, "num_key_value_heads": 2, "pad_token_id": 0}
    vision = sizes | {"image_size": 16, "patch_size": 4}
    config = transformers.Idefics3Config(vision_config=vision, text_config=text, image_token_id=299, pad_token_id=0)
    folder = save_random(transformers.Idefics3ForConditionalGeneration(config), tmp_path_factory.mktemp("smolvlm"))
    shutil.copy(towers / "qwen2/tokenizer.json", folder)
    return folder


@cases("public", [False, pytest.param(True, marks=pytest.mark.real)])
@torch.no_grad()
def test_the_reward_backbone_matches_transformers(smolvlm, public):
    import transformers

    folder, size = (public_model(SMOLVLM), 128) if public else (smolvlm, 16)
    model, prompt = reward_parts(backbone=str(folder), image_size=size, clip_frames=3)
    reference = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    model.reader.markers.weight.copy_(model.reader.embed_tokens.weight[10:15])
    batch = reward_model.collate([prompt("lift the cup", [random_frames(3, size), random_frames(3, size, 1)])])
    ids = torch.where(batch["ids"] < 0, 9 - batch["ids"], batch["ids"])
    ids[batch["ids"] == reward_model.IMAGE] = reference.config.image_token_id
    pixels = batch["frames"]
    hidden = reference(ids, pixel_values=pixels.permute(0, 3, 1, 2)[None] / 127.5 - 1).last_hidden_state
    expected = hidden[batch["ids"] == reward_model.PROG][None, :3], hidden[:, -1]
    torch.testing.assert_close(
        model.reader(model.eyes(pixels).unflatten(0, (2, 3)), batch), expected, rtol=0, atol=3e-4
    )


@cases("kind", ["robometer", "rewind"])
@torch.no_grad()
def test_later_frames_and_clip_b_cannot_move_clip_a(kind):
    (model, prompt), (a, b, c) = reward_parts(model=kind), random_frames(12).reshape(3, 4, 16, 16, 3)
    clips = [[a], [a, b], [a, c], [np.concatenate([a[:2], c[2:]]), b]]
    logits = model(reward_model.collate([*(prompt("lift", x) for x in clips), prompt("a cup, please", [a, b])]))
    alone = model(reward_model.collate([prompt("lift", [a])]))
    for key in ("progress", "success"):
        torch.testing.assert_close(logits[key][:3], alone[key].expand_as(logits[key][:3]))
        torch.testing.assert_close(logits[key][3, :2], alone[key][0, :2])
        assert all((logits[key][row, 2:] != logits[key][1, 2:]).all() for row in (3, 4))
    assert len(set(logits["preference"][1:].tolist())) == 4


def test_reward_losses():
    nan, cfg = math.nan, reward_config(bins=5)
    batch = {"progress": [[0.3, nan, 1.0]], "success": [[0.0, 0.0, 1.0]], "preference": [nan]}
    batch = {key: torch.tensor(value) for key, value in batch.items()}
    logits = {"progress": torch.randn(1, 3, 5), "success": torch.randn(1, 3), "preference": torch.randn(1)}
    two_hot = torch.tensor([[0, 0.8, 0.2, 0, 0], [0, 0, 0, 0, 1]])
    bce = torch.nn.functional.binary_cross_entropy_with_logits(logits["success"], batch["success"], reduction="none")[0]
    expected = {"done": bce[2] / 2, "not_done": bce[:2].sum() / 2, "preference": torch.tensor(0.0)}
    expected["progress"] = torch.nn.functional.cross_entropy(logits["progress"][0, ::2], two_hot, reduction="sum")
    torch.testing.assert_close(reward_model.loss_sums(logits, batch, cfg), expected)
    squared = reward_model.loss_sums(logits | {"progress": torch.zeros(1, 3, 1)}, batch, reward_config(bins=1))
    assert squared["progress"].item() == pytest.approx(0.2**2 + 0.5**2)


# -------------------------------------------------------------------------------------------------- reward_model: data


def attempts(folder, records, length=10, **arrays):
    """Pixel (0, 0) of each frame holds its episode's number and its own."""
    folder.mkdir(exist_ok=True)
    for i in range(len(records)):
        frames = random_frames(length, seed=i)
        frames[:, 0, 0, 0], frames[:, 0, 0, 1] = i, range(length)
        np.savez(folder / f"{i}.npz", frames=frames, **arrays)
    write_jsonl(folder / "episodes.jsonl", [{"task": "lift", "frames": f"{i}.npz"} | r for i, r in enumerate(records)])
    return folder


def episodes_in(folder, part="all", **settings):
    cfg = reward_config(**settings)
    data = reward_model.Episodes(cfg, str(folder), part, 0)
    data.prompt = reward_model.Prompt(cfg, reward_model.describe_model(cfg) | {"words": ["lift", "push"]})
    return data


def test_progress_targets(tmp_path):
    records = [{}, {"data_source": "teleop"}, {"quality_label": "failed"}, {"partial_success": 0.4}]
    folder, nan = attempts(tmp_path, records), math.nan
    for target, episode, frames, progress, success in [
        ("absolute_first_frame", 0, [1, 3, 7, 9], [0, 0.25, 0.75, 1], [0, 0, nan, 1]),
        ("absolute_first_frame", 0, [9, 7, 3, 1], [1, 0.75, 0.25, 0], [1, nan, 0, 0]),
        ("absolute_first_frame", 1, [2, 4, 6, 9], [0, 0.4, 0.8, 1], [0, 0, 1, 1]),
        ("absolute_wrt_total_frames", 1, [1, 5, 7, 8], [0.2, 0.6, 0.8, 1], [0, nan, 1, 1]),
        ("absolute_first_frame", 2, [0, 3, 6, 9], [nan] * 4, [0] * 4),
        ("absolute_first_frame", 3, [0, 3, 6, 9], [nan, nan, nan, 0.4], [0] * 4),
    ]:
        data, clip = (
            episodes_in(folder, target=target, success_cutoff={"teleop": 0.8}),
            reward_model.Clip(episode, np.array(frames)),
        )
        assert np.array(data.targets("lift", clip)) == pytest.approx(np.array([progress, success]), nan_ok=True)
        assert not np.any(data.targets("push", clip))


def test_the_better_clip_of_a_pair_is_really_better(tmp_path):
    records = [{}, {"quality_label": "suboptimal"}, {"quality_label": "failure"}, {"task": "push"}]
    data, kinds, sides = episodes_in(attempts(tmp_path, records), pair_share=0.5), Counter(), []
    for seed in range(1200):
        sample = data.sample(max(seed % 6 - 3, 0), np.random.default_rng(seed))
        shown = [(clip[0, 0, 0, 0], clip[:, 0, 0, 1].astype(int)) for clip in sample["clips"]]
        if len(shown) == 1:
            wrong = sample["ids"][0] == 2
            assert wrong == (not sample["progress"].any()) and sample["captions"] == [[1]]
            kinds["wrong instruction" if wrong else "single"] += 1
            continue
        sides.append(sample["preference"])
        (winner, ahead), (loser, behind) = shown if sample["preference"] else shown[::-1]
        assert (np.diff(ahead) >= 0).all() and (winner < loser or ahead[-1] > behind[-1]) and sample["ids"][0] == 1
        kinds[f"{winner}>{loser}" if winner != loser else "rewind" if ahead[0] == behind[0] else "reverse"] += 1
    assert set(kinds) == {"single", "wrong instruction", "rewind", "reverse", "0>1", "0>2", "1>2", "0>3"}
    assert [kinds[kind] for kind in ("wrong instruction", "rewind", "reverse", "0>3")] == pytest.approx(
        [100] * 4, abs=30
    )
    assert np.mean(sides) == pytest.approx(0.5, abs=0.06)


def test_labels_as_people_type_them_and_cameras_stay_together(tmp_path):
    labels = ["Successful", "OPTIMAL", None, " Sub-optimal", "Failed", "failure "]
    records = [{"quality_label": label, "episode": i // 2, "task": "lift\u00a0 it"} for i, label in enumerate(labels)]
    data = episodes_in(attempts(tmp_path, records + [{"partial_success": x, "episode": 0} for x in ("0", math.nan)]))
    assert [e["level"] for e in data.rows] == [2, 2, 2, 1, 0, 0, 0, 2] and data.rows[0]["task"] == "lift it"
    train, held_out = ({e["group"] for e in episodes_in(tmp_path, part).rows} for part in ("train", "held out"))
    assert (len(train), len(held_out)) == (2, 1) and not train & held_out


@cases(
    "record, setting, words",
    [
        ({"quality_label": "great"}, "seed=0", "line 1: quality_label 'great'"),
        ({"partial_success": 40}, "seed=0", "line 1: partial_success must be from 0 to 1"),
        ({"partial_success": "0,4"}, "seed=0", "partial_success in .*line 1"),
        ({"frames": "gone.mp4"}, "seed=0", "gone.mp4 does not exist"),
        ({"frames": "episodes.jsonl"}, "seed=0", "cannot read .*episodes.jsonl"),
        ({"quality_label": "failure"}, "seed=0", "no successful episode"),
        ({}, ROOT / "configs/reward_model_rewind.py", "tools/convert.py embed"),
        ({}, "best_metric={'val/voc': 'max'}", "not VOC"),
        ({}, "best_metric={'voc': 'max'}", "not VOC"),
        ({}, "pairs={'rewound': 1}", "weights for some of"),
        ({}, "features=arrays", "tools/convert.py embed"),
    ],
)
def test_bad_reward_data_gets_one_message(record, setting, words, tmp_path):
    folder = attempts(tmp_path / "data", [record] * 3)
    assert re.search(words, refused("reward_model", tmp_path / "run", f"data={folder}", setting))


def test_successes_alone_still_train(tmp_path):
    settings = ["keep_best=1", "bins=1", "target=absolute_wrt_total_frames", "model=rewind"]
    output = run("reward_model", tmp_path / "run", f"data={attempts(tmp_path / 'data', [{}] * 5)}", *settings)
    assert "no 'worse' pairs" in output and "no 'other_task' pairs" in output
    scores = common.open_saved(tmp_path / "run", "reward_model").scores
    assert scores["step_00000006"] == -rows(tmp_path / "run")[-1]["val/progress_mae"]


def test_robot_layouts_convert(tmp_path, capsys):
    def converted(source, *options):
        assert convert.main(["episodes", str(source), str(output := tmp_path / f"{source.stem}_made"), *options]) == 0
        videos = reward_model.list_videos(output)[1]
        greys = [[round(x.mean() / 10) for x in reward_model.read_frames(v.file)] for v in videos]
        return [(v.row["task"], v.row["quality_label"], grey) for v, grey in zip(videos, greys, strict=True)]

    write_video(tmp_path / "bare/Failed/é.MP4", [10, 20, 30])
    write_video(tmp_path / "bare/b.mp4", [40, 50, 60])
    assert convert.main(["episodes", str(tmp_path / "bare"), str(tmp_path / "x")]) == 2
    assert "--task" in capsys.readouterr().err and not list(tmp_path.glob("x*"))
    expected = [("lift", "failure", [1, 2, 3]), ("lift", "successful", [4, 5, 6])]
    assert converted(tmp_path / "bare", "--task", "lift") == expected
    table = {
        "task": ["lift"] * 2,
        "frames": ["bare/Failed/é.MP4", "bare/b.mp4"],
        "quality_label": ["failed", "optimal"],
    }
    write_table(
        tmp_path / "table/train.parquet", table | {"lang_vector": [[0.5], [0.5]], "partial_success": [None] * 2}
    )
    with pa.ipc.new_stream(tmp_path / "data-0.arrow", pa.table(table).schema) as file:
        file.write(pa.table(table))
    assert converted(tmp_path / "table") == converted(tmp_path / "data-0.arrow") == expected
    found = converted(irregular_lerobot(tmp_path / "lerobot", "v3.0"), "--task", "lift")
    assert [grey for _, _, grey in found] == [[1, 2, 3, 4, 5]] * 3 + [[6, 7, 8]] * 3 + [[9, 10, 11, 12]] * 3


def test_the_tabletops_attempts_are_what_their_labels_say():
    env, lengths = tabletop.Tabletop(cameras=()), {label: [] for label in reward_model.LABELS}
    for seed in range(200):
        row, arrays = tabletop.attempt(env, seed)
        on_goal = math.dist(env.objects[env.target], env.goal) < tabletop.GOAL_RADIUS
        moved = (env.objects[env.target] != env.start[env.target]).any()
        assert (
            row["quality_label"] == reward_model.LABELS[int(moved) + on_goal]
            and (arrays["progress"][-1] == 1) == on_goal
        )
        lengths[row["quality_label"]].append(len(arrays["frames"]))
    assert abs(reward_model.kendall_tau([np.array(found) for found in lengths.values()])) < 0.35


# ------------------------------------------------------------------------------------ reward_model: evaluation and use


def test_reward_metrics_match_scipy_and_sklearn():
    from itertools import product

    from scipy.stats import kendalltau
    from sklearn.metrics import average_precision_score

    rng = np.random.default_rng(0)
    for _ in range(10):
        labels, scores = rng.integers(2, size=40), rng.integers(8, size=40) / 8
        assert reward_model.average_precision(labels, scores) == pytest.approx(average_precision_score(labels, scores))
        levels = [rng.normal(size=n) for n in (2, 4, 3)]
        expected = np.mean([kendalltau(range(3), choice).statistic for choice in product(*levels)])
        assert reward_model.kendall_tau(levels) == pytest.approx(expected)


def test_the_scores_of_a_perfect_and_of_a_constant_model(tmp_path):
    records = [{"task": t, "quality_label": label} for t in ("put", "move") for label in reward_model.LABELS]
    settings = [f"init_from={unbroken('reward_model')}", f"val_data={attempts(tmp_path / 'data', records, 8)}"]
    vocabulary = common.open_saved(unbroken("reward_model"), "reward_model").assets["words"]

    def perfect(model, questions):
        for question in questions:
            episodes, frames = np.array(question["clips"])[:, :, 0, 0, :2].astype(int).transpose(2, 0, 1)
            right = (episodes[0, 0] < 3) == (question["ids"][0] == vocabulary.index("put") + 1)
            progress = reward_model.progress_of(frames[0], 8, 1.0, "") * right * (episodes[0, 0] % 3) / 2
            yield {"progress": progress, "success": progress, "preference": episodes[0, 0] - episodes[-1, 0]}

    def constant(model, questions):
        return [{"progress": np.full(4, 0.5), "success": np.ones(4), "preference": 3.0}] * len(questions)

    keys = "voc kendall_tau preference_accuracy confusion progress_wrong_instruction success_ap".split()
    for answers, expected in ((perfect, [1, 1, 1, 1, 0, 1]), (constant, [0, 0, 0.5, 0, 0.5, 2 / 22])):
        with mock.patch.object(reward_model, "answers", answers):
            scores = evaluation("reward_model", tmp_path, *settings, pictures=True)
        assert [scores[f"val/{key}"] for key in keys] == pytest.approx(expected)
        assert (scores["val/progress_mae"] < 1e-9) == (answers is perfect) and scores["val/voc_blind"] > 0.99
    assert (tmp_path / "confusion_eval.png").exists()


@cases("settings", ["freeze_vision=false", "freeze_vision=true"])
def test_a_reward_is_the_same_online_offline_and_in_a_new_process(smolvlm, settings, tmp_path):
    settings, live = [f"backbone={smolvlm}", "lora_rank=2", "lr=0.01", "eval_every=0", *settings.split()], []
    finish = common.Run.finish
    with mock.patch("common.Run.finish", lambda run, **options: live.append(run) or finish(run, **options)):
        run("reward_model", tmp_path, *settings)
    saved = [name for name in weights(tmp_path / "final") if not name.startswith("eyes")]
    assert all(re.search("lora|markers|^heads", name) for name in saved)
    write_video(video := tmp_path / "try.mp4", range(0, 250, 25))
    reward = reward_model.Reward(live[0].model.eval())  # the model that trained, never saved or loaded
    reward.reset("put the red block")
    online = np.array([reward(frame) for frame in reward_model.read_video(video)])
    asked = ["mode=predict", f"input={video}", "task=put the red block", "strategy=fsdp"]
    launch("reward_model", tmp_path, *asked, ranks=2, fault="common.figure = figure")
    ((_, row),) = reward_model.read_jsonl(tmp_path / "try_rewards.jsonl")
    assert np.array([row["progress"], row["success"]]).T == pytest.approx(online, abs=1e-4)
    assert len(set(row["progress"])) > 5 and (tmp_path / "try_rewards.png").exists()
    assert reward_model.fit(range(10), 4).tolist() == [0, 3, 6, 9]
    assert reward_model.fit([5, 6], 4).tolist() == [5, 6, 6, 6]


def test_cached_features_and_fsdp_do_not_change_the_run(smolvlm, tmp_path):
    settings = [f"backbone={smolvlm}", "lora_rank=2", "freeze_vision=true", "eval_every=0"]
    run("reward_model", tmp_path / "pixels", *settings, "cache_features=false")
    launch("reward_model", tmp_path / "cached", *settings, "strategy=fsdp", ranks=2)
    assert_same_run(tmp_path / "pixels", tmp_path / "cached", 1e-5)
    with mock.patch.object(reward_model.Tower, "forward", side_effect=AssertionError):
        run("reward_model", tmp_path / "again", *settings)


def test_an_episode_folder_is_ranked_and_the_documented_loop_runs(tmp_path):
    folder = attempts(tmp_path / "data", [{"id": i} for i in range(4)])
    run("reward_model", tmp_path, f"init_from={unbroken('reward_model')}", "mode=predict", f"input={folder}")
    ranked = [row for _, row in reward_model.read_jsonl(tmp_path / "data_rewards.jsonl")]
    reward = reward_model.Reward.load(unbroken("reward_model"))
    ends = [reward.curve(np.load(folder / row["frames"])["frames"], "lift")[-1, 0] for row in ranked]
    assert [row["final_progress"] for row in ranked] == pytest.approx(sorted(ends, reverse=True), abs=1e-4)
    assert [row["rank"] for row in ranked] == [1, 2, 3, 4] and len(ranked[0]["success"]) == 10
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/reward_model.md").read_text(), re.DOTALL)[1]
    exec(code.replace("out/reward_model/", f"{unbroken('reward_model')}/"), names := {})
    assert len(names["reward"].seen) > 5


@pytest.mark.real
def test_rewind_trains_on_embeddings_of_real_videos(tmp_path):
    folder, models = real_data("reward_model"), ["facebook/dinov2-small", "sentence-transformers/all-MiniLM-L12-v2"]
    vision, text = map(public_model, models)
    listed = [row | {"frames": str(folder / row["frames"])} for _, row in vla.read_jsonl(folder / "episodes.jsonl")]
    write_jsonl(tmp_path / "episodes.jsonl", listed[-12:])
    options = [f"--vision={vision}", f"--text={text}", "--frames=4"]
    assert convert.main(["embed", str(tmp_path), str(embedded := tmp_path / "embedded"), *options]) == 0
    settings = [ROOT / "configs/reward_model_rewind.py", f"data={embedded}", "steps=12", "batch_size=8", "workers=0"]
    run("reward_model", tmp_path / "run", *settings, smoke=False)
    assert curve(tmp_path / "run")[-1][1] < curve(tmp_path / "run")[0][1]
    run("reward_model", tmp_path / "run", "mode=predict", f"input={embedded}", smoke=False)
    assert [len(row["progress"]) for _, row in vla.read_jsonl(tmp_path / "run/embedded_rewards.jsonl")] == [4] * 12


@pytest.mark.slow
@cases("seed", [0, 1, 2])
def test_the_reward_model_learns_to_rank(seed, tmp_path):
    run("reward_model", tmp_path, f"seed={seed}", smoke=False)
    last = {key.removeprefix("val/"): value for key, value in rows(tmp_path)[-1].items()}
    assert last["voc"] >= 0.9 and last["kendall_tau"] >= 0.8 and last["preference_accuracy"] >= 0.9
    assert last["progress_mae"] <= last["progress_mae_blind"] / 2 and last["progress_wrong_instruction"] <= 0.2


# --------------------------------------------------------------------------------------------------- pointcloud_policy

POLICY = "pointcloud_policy"


def cloud_config(**settings):
    return common.Config(**pointcloud_policy.config | settings)


def cloud_arrays(frames=30, state=3, action=2, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"point_cloud": (20, 6), "state": (state,), "action": (action,)}
    return {key: rng.random((frames, *shape), np.float32) for key, shape in shapes.items()}


def write_store(path, arrays, length=10, **options):
    import zarr

    store = zarr.open_group(path, mode="w", **options)
    for key, x in arrays.items():
        store.create_array(f"data/{key}", data=x, chunks=(7, *x.shape[1:]))
    store.create_array("meta/episode_ends", data=np.arange(length, len(x) + 1, length))
    return path


def clouds_in(path, part="all", **settings):
    cfg = cloud_config(**settings)
    frames = pointcloud_policy.Frames(cfg, str(path), part, 0)
    return pointcloud_policy.attach(
        frames, pointcloud_policy.Domain("d", pointcloud_policy.measure_domain([frames]), cfg)
    )


def test_crop_and_farthest_points_match_a_plain_search():
    from scipy.spatial.distance import cdist

    rng, cfg = np.random.default_rng(0), cloud_config(points=40, colour=True, crop=[[0, 0, 0], [1, 0.7, 1]])
    for size in (9, 60, 900):
        clouds, dropped = rng.random((5, size, 6), np.float32), Counter()
        clouds[:, 0, 2] = np.nan
        for cloud in clouds:
            kept, taken = np.array(sorted(cloud[1:][cloud[1:, 1] <= 0.7].tolist())), [0]
            while len(taken) < 40:
                taken.append(cdist(kept[:, :3], kept[taken, :3]).min(axis=1).argmax())
            assert (pointcloud_policy.preprocess(cloud, cfg, "", dropped) == kept[taken]).all()
        assert dropped == {"points": 5 * size, "NaN or inf": 5, "cropped": (clouds[:, 1:, 1] > 0.7).sum()}


@cases("zarr_format", [2, 3])
def test_every_layout_of_clouds_gives_the_same_frames(zarr_format, tmp_path):
    arrays = cloud_arrays(state=10)
    for i in range(3):
        np.savez(tmp_path / f"{i}.npz", **{key: x[10 * i : 10 * i + 10] for key, x in arrays.items()})
    write_jsonl(tmp_path / "episodes.jsonl", [{"arrays": f"{i}.npz", "episode": i} for i in range(3)])
    cloud, state, action = arrays.values()
    ppt = {"obs/pointcloud/pos": cloud[..., :3], "obs/pointcloud/color": cloud[..., 3:], "actions": action}
    ppt |= {"obs/eef_pos": state[:, :3], "obs/eef_quat": state[:, 3:7], "obs/joint_pos": state[:, 7:9]}
    ppt["obs/normalized_gripper_pos"] = state[:, 9]
    named = {"cloud_keys": ["dots"], "state_keys": ["a", "b"], "action_keys": ["move"]}
    own = {"dots": cloud.astype(float), "a": state[:, :4], "b": state[:, 4:].reshape(-1, 3, 2), "move": action}
    expected = clouds_in(tmp_path, colour=True)
    assert (expected.array("state") == state).all() and expected.bounds.tolist() == [0, 10, 20, 30]
    for name, layout, keys in (("dp3", arrays, {}), ("ppt", ppt, {}), ("named", own, named)):
        store = write_store(tmp_path / f"{name} é.zarr", layout, zarr_format=zarr_format)
        (store / "data/img").mkdir()
        (store / "data/img" / [".zarray", "zarr.json"][zarr_format - 2]).write_text('{"codec": "one that we lack"}')
        assert clouds_in(f"{store}/", colour=True, **keys).fingerprint == expected.fingerprint


@cases(
    "changes, setting, words",
    [
        ({}, "crop=[[2, 2, 2], [3, 3, 3]]", "episode 0 has a cloud that spans .* widen the crop"),
        ({}, "crop=[[1, 1, 1], [0, 0, 0]]", "the lower first"),
        ({}, "cloud_keys=['xyz']", "not ..xyz..; set cloud_keys"),
        ({"point_cloud": np.full((30, 4, 3), np.nan)}, "seed=0", "episode 0 has a cloud without one finite point"),
        ({"point_cloud": np.zeros((30, 4, 3))}, "colour=true", "has no colours"),
        ({"point_cloud": np.zeros((30, 12))}, "seed=0", "must be .points, 3 or 6."),
        ({"point_cloud": np.zeros((30, 3, 64))}, "seed=0", "must be .points, 3 or 6."),
        ({"action": np.full((30, 2), np.inf)}, "seed=0", "episode 0 has NaN or inf"),
        ({"state": np.zeros((29, 2))}, "seed=0", "episode_ends"),
    ],
)
def test_a_bad_store_gets_one_message(changes, setting, words, tmp_path):
    store = write_store(tmp_path / "a.zarr", cloud_arrays() | changes)
    assert re.search(words, refused(POLICY, tmp_path / "run", f"data={store}", setting))


@cases(
    "zarr_format, changes",
    [
        (2, {"compressor": {"id": "pickle"}}),
        (2, {"compressor": None, "filters": [{"id": "pickle"}], "dtype": "|O"}),
        (3, {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "numcodecs.pickle"}]}),
    ],
)
def test_a_pickled_array_is_never_opened(zarr_format, changes, tmp_path):
    store = write_store(tmp_path / "a.zarr", cloud_arrays(), zarr_format=zarr_format)
    described, chunk = (
        store / "data/action" / name for name in [(".zarray", "0.0"), ("zarr.json", "c/0/0")][zarr_format - 2]
    )
    common.write_json(described, common.read_json(described) | changes)
    chunk.write_text(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.")
    assert re.search("cannot read.*[( '.]pickle'", refused(POLICY, tmp_path / "run", f"data={store}"))
    assert not (tmp_path / "ran").exists()


@cases("recipe", ["vla", "reward_model", POLICY])
@cases("fault", ["truncated", "pickled", "unequal"])
def test_a_broken_npz_names_its_place(recipe, fault, tmp_path):
    arrays = cloud_arrays(12) | {"frames": random_frames(12), "progress": np.zeros(12)}
    changes = {"pickled": np.array([print] * 12), "unequal": np.zeros(11)}
    arrays |= dict.fromkeys(["action", "progress"], changes[fault]) if fault in changes else {}
    np.savez(file := tmp_path / "0.npz", **arrays)
    file.write_bytes(file.read_bytes()[: -99 if fault == "truncated" else None])
    write_jsonl(tmp_path / "episodes.jsonl", [{"task": "lift", "frames": "0.npz"}])
    message = refused(recipe, tmp_path / "run", f"data={tmp_path}")
    causes = {"truncated": "BadZipFile", "pickled": "allow_pickle=False", "unequal": "equally|for each frame"}
    assert re.search("0.npz|line 1", message) and re.search(causes[fault], message)


def test_windows_statistics_and_dropped_points(tmp_path, capsys):
    arrays = cloud_arrays() | {"action": np.arange(30.0)[:, None], "state": np.c_[np.arange(30.0), np.ones(30)]}
    arrays["point_cloud"][:, 3] = np.nan
    store, settings = write_store(tmp_path / "a.zarr", arrays), {"history": 3, "past_actions": True, "chunk": 4}
    frames, rng = clouds_in(store, **settings), np.random.default_rng
    assert "has 600 points; left out 30 (NaN or inf)" in capsys.readouterr().out
    for row, states, past, actions in [  # the zeros that stand before an episode's start are the middle, 14.5
        (10, [10, 10, 10], [14.5, 14.5], [10, 11, 12, 13]),
        (11, [10, 10, 11], [14.5, 10], [11, 12, 13, 14]),
        (18, [16, 17, 18], [16, 17], [18, 19, 19, 19]),
    ]:
        sample = frames.sample(row, rng(0))
        found = np.concatenate([sample[key][:, 0] for key in ("state", "past", "action")])
        assert frames.domain.decode(found) == pytest.approx(states + past + actions) and not sample["state"][:, 1].any()
    train, held_out = clouds_in(store, "train"), clouds_in(store, "held out")
    assert (len(train), len(held_out)) == (20, 10) and not set(train.rows) & set(held_out.rows)
    assert train.domain.info["mean_action"] == [train.rows.mean()] and len(train.domain.info["replays"]) == 2

    plain = clouds_in(store, points=16).sample(0, rng(0))["cloud"][0]
    fewer = {tuple(point) for point in clouds_in(store, points=16, point_dropout=0.9).sample(0, rng(0))["cloud"][0]}
    shaken = clouds_in(store, points=16, jitter=0.01).sample(0, rng(0))["cloud"][0]
    assert fewer < set(map(tuple, plain)) and (shaken - plain).std() == pytest.approx(0.02, rel=0.3)


def cloud_model(**settings):
    spans = {key: [[-1] * size, [1] * size] for key, size in {"cloud": 3, "state": 3, "action": 2}.items()}
    cfg = cloud_config(**settings)
    model = built(
        pointcloud_policy, cfg, {"domains": {"d": {"spans": spans}}, "trained": ["d"]}, pointcloud_policy.init_tensor
    )
    return model, pointcloud_policy.Policy(model)


def test_leaving_out_the_points_that_win_no_maximum_changes_no_gradient():
    stems = cloud_model(cloud_widths=[8, 8])[0].stems[0]
    part, sizes = {"cloud": torch.randn(3, 2, 100, 3), "state": torch.randn(3, 2, 3)}, []
    stems.per_point.register_forward_hook(
        lambda _, inputs, output: sizes.append(output.shape[1] * output.requires_grad)
    )
    few, every = (
        torch.autograd.grad(stems.train(mode)(part).square().sum(), [*stems.parameters()]) for mode in (True, False)
    )
    torch.testing.assert_close(few, every)
    assert sizes[-2:] == [8, 100]
    with torch.autocast("cpu", torch.bfloat16):  # it must not reuse the weights that it cast without a gradient
        stems.train()(part).float().square().sum().backward()
    assert all(parameter.grad.any() for parameter in stems.per_point.parameters())


@cases("chunk, widths", [(1, [8]), (3, [8, 16]), (7, [8, 8, 16]), (16, [8, 8, 8, 8])])
def test_any_horizon_works_and_past_actions_are_given(chunk, widths):
    model, policy = cloud_model(chunk=chunk, head_widths=widths, history=2, past_actions=True, execute=99)
    pasts, seen = [], {key: x[0] for key, x in cloud_arrays().items()}
    model.heads[0].register_forward_pre_hook(lambda head, inputs: pasts.append(inputs[3][0, 0].tolist()))
    actions = [policy(seen) for _ in range(chunk + 1)]
    assert pasts == [[0, 0]] * 5 + [actions[-2].tolist()] * 5 and np.shape(actions) == (chunk + 1, 2)
    x, t, c = torch.randn(2, chunk, 2), torch.zeros(2), torch.randn(2, 64)
    assert (model.heads[0](x, t, c, torch.zeros(2, 1, 2)) != model.heads[0](x, t, c, torch.ones(2, 1, 2)))[:, 0].all()


@cases("target", ["action", "noise"])
def test_ddim_with_a_perfect_unet_lands_on_the_action(target):
    (model, policy), visited, clean = cloud_model(target=target, ddim_steps=10), [], torch.tensor([0.3, 5.0])

    def perfect(x, t, c, past):
        visited.append(t.item())
        alpha_bar = pointcloud_policy.ALPHA_BAR[t.item()]
        return clean.expand_as(x) if target == "action" else (x - alpha_bar**0.5 * clean) / (1 - alpha_bar) ** 0.5

    model.heads[0].forward = perfect
    assert policy({key: x[0] for key, x in cloud_arrays().items()}) == pytest.approx([0.3, 1], abs=1e-4)
    assert visited == list(range(90, -1, -10))


def test_the_average_is_what_is_evaluated_and_kept(tmp_path):
    run(POLICY, tmp_path, "save_every=1", "keep_last=0", "ema=0.6", "lr=0.01")
    history = [weights(folder) for folder in common.checkpoints(tmp_path)]
    average = history[0]
    for step, now in enumerate(history[1:], 2):
        average = {name: now[name].lerp(x, min(0.6, 1 - step**-0.75)) for name, x in average.items()}
    torch.testing.assert_close(weights(tmp_path / "final"), average)
    middle = evaluation(POLICY, tmp_path, f"init_from={common.checkpoints(tmp_path)[2]}")
    assert (3, middle["val/action_mse"]) in curve(tmp_path, "val/action_mse")


def test_domains_share_a_trunk_under_any_layout_and_one_can_be_added(tmp_path):
    sizes = {"arm": (3, 2), "arm2": (3, 2), "hand": (5, 4), "new": (2, 7)}
    arm, arm2, hand, new = (
        str(write_store(tmp_path / f"{name}.zarr", cloud_arrays(30, *size, seed=len(name))))
        for name, size in sizes.items()
    )
    settings = [f"data={ {arm: 1, arm2: 1, hand: 0.2} }", f"domains={ {arm2: 'arm'} }"]  # most batches lack the hand
    run(POLICY, one := tmp_path / "one", *settings)
    for strategy in ("ddp", "fsdp"):
        launch(POLICY, tmp_path / strategy, *settings, f"strategy={strategy}", "micro_batch_size=2", ranks=2)
        assert_same_run(tmp_path / strategy, one, 1e-5)
    assert list(common.open_saved(one, POLICY).assets["domains"]) == ["arm", "hand"]

    run(POLICY, more := tmp_path / "more", f"init_from={one}", f"data={new}", "freeze_trunk=true", "points=3")
    before, after = weights(one / "final"), weights(more / "final")
    assert all(torch.equal(after[name], x) for name, x in before.items()) and len(after) > len(before)
    assert evaluation(POLICY, more, *settings, smoke=False) == evaluation(POLICY, one, "val_max_samples=0", smoke=False)
    assert "which of the domains" in refused(POLICY, one, "mode=eval", f"val_data={arm2}", "domains={}")
    twin = str(shutil.copytree(arm, tmp_path / "other/arm.zarr"))
    assert "have one name" in refused(POLICY, tmp_path / "x", f"data={ {arm: 1, twin: 1} }")
    np.savez(seen := tmp_path / "seen.npz", point_cloud=np.ones((999, 3)), state=np.ones(5))
    run(POLICY, more, "mode=predict", f"input={seen}", "domain=hand")
    assert np.load(more / "seen_actions.npz")["actions"].shape == (12, 4)
    assert "must be 2 finite numbers" in refused(POLICY, more, "mode=predict", f"input={seen}")
    assert "does not fit" in refused(
        POLICY, tmp_path / "x", f"init_from={one}", f"data={new}", f"domains={ {new: 'arm'} }"
    )


def test_training_and_the_robot_see_the_same_and_errors_are_right(tmp_path):
    store = write_store(tmp_path / "a.zarr", arrays := cloud_arrays())
    run(POLICY, tmp_path, f"data={store}", f"val_data={store}", "val_max_samples=0", "crop=[[0, 0, 0], [1, 1, 0.6]]")
    policy = pointcloud_policy.Policy.load(tmp_path, execute=3)
    frames = pointcloud_policy.Frames(policy.cfg, str(store), "all", 0)
    for row in range(10, 20):
        policy({key: x[row] for key, x in arrays.items()})
        if row % 3 == 1:  # it has just planned
            clouds, states, _ = frames.window(row)["seen"]
            assert (np.array(policy.clouds) == clouds).all() and (np.array(policy.states) == states).all()
    run(POLICY, tmp_path, "mode=predict", f"input={store}")
    chunks, actions = np.load(tmp_path / "a_actions.npz")["actions"], arrays["action"]
    pairs = [(row, later) for row in range(30) for later in range(row, row // 10 * 10 + 10)]
    for key, guess in {
        "": lambda row, later: chunks[row, later - row],
        "_mean": lambda row, later: actions.mean(axis=0),
        "_repeat": lambda row, later: actions[row - (row % 10 > 0)],
    }.items():
        errors = [(guess(row, later) - actions[later]) * 2 / np.ptp(actions, axis=0) for row, later in pairs]
        assert rows(tmp_path)[-1][f"val/action_mse{key}"] == pytest.approx(np.square(errors).mean(), rel=1e-4)


def test_diffusion_takes_both_routes_where_the_mlp_averages_them(tmp_path):
    arrays = {"point_cloud": np.zeros((40, 1, 3)), "state": np.zeros((40, 1)), "action": np.resize([-1.0, 1], (40, 1))}
    settings = [f"data={write_store(tmp_path / 'a.zarr', arrays, length=1)}", "chunk=2", "past_actions=false"]
    settings += "steps=200 batch_size=32 lr=5e-3 eval_every=0 log_every=100 ddim_steps=10 execute=1".split()
    taken = {}
    for head in ("diffusion", "mlp"):
        run(POLICY, tmp_path / head, *settings, f"head={head}")
        policy = pointcloud_policy.Policy.load(tmp_path / head)
        taken[head] = np.array([policy({key: x[0] for key, x in arrays.items()}) for _ in range(40)])
    assert min(np.mean(taken["diffusion"] < -0.8), np.mean(taken["diffusion"] > 0.8)) > 0.3
    assert np.abs(taken["mlp"]).max() < 0.2


def test_closed_loop_scores_and_their_controls(tmp_path):
    from scipy.stats import binomtest

    def expert(model, domain, samples):
        """Reads the object and the goal from the cloud, by their heights."""
        for sample in samples:
            cloud, state = (sample[key][-1] * domain.radius[key] + domain.middle[key] for key in ("cloud", "state"))
            parts = [cloud[(low < cloud[:, 2]) & (cloud[:, 2] < low + 0.15), :2] for low in (0.1, -0.1)]
            aim = parts[round(state[2])].mean(axis=0)
            yield [[*aim, (math.dist(aim, state[:2]) < 0.05) != round(state[2])]]

    with mock.patch.object(pointcloud_policy, "sample_actions", expert):
        settings = [f"init_from={unbroken(POLICY)}", "env=demos.tabletop:CloudTabletop", "eval_scenes=13", "points=30"]
        scores = evaluation(POLICY, tmp_path, *settings, pictures=True)
    assert scores["val/success"] == 1 and max(scores["val/success_wrong_cloud"], scores["val/success_replay"]) < 0.2
    assert (tmp_path / "rollouts_eval.png").exists() and (unbroken(POLICY) / "clouds.png").exists()
    for wins in (0, 9, 13):
        assert pointcloud_policy.wilson(wins / 13, 13) == pytest.approx(
            binomtest(wins, 13).proportion_ci(method="wilson"), abs=1e-6
        )
    recorded = [next(iter(tabletop.demonstrations(tabletop.CloudTabletop(), 1)))[1]["action"].tolist()]
    assert pointcloud_policy.replay(tabletop.CloudTabletop(), -pointcloud_policy.FIRST_SCENE, recorded)
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/pointcloud_policy.md").read_text(), re.DOTALL)[1]
    exec(code.replace("out/pointcloud_policy/", f"{unbroken(POLICY)}/"), names := {})
    assert len(names["robot"].path) > 8


@pytest.mark.real
def test_meta_world_is_seeded_leaks_nothing_and_replays(tmp_path):
    import zarr

    wide = meta_world.MetaWorld("push", wide=True)
    places = np.array([(wide.reset(seed=seed), wide.everything[[4, -3]])[1] for seed in range(20)])  # puck and goal
    assert len(set(places[:, 0])) == 20 and np.ptp(places, axis=0).min() > 0.35
    meta_world.write_demonstrations(tmp_path / "push.zarr", "push", 1, wide=False)
    stored, env = zarr.open_group(tmp_path / "push.zarr")["data"], meta_world.MetaWorld("push")
    seen, _ = env.reset(seed=0)
    cloud = seen["point_cloud"]()
    assert (cloud == stored["point_cloud"][0]).all() and cloud[:6, :3].mean(axis=0) == pytest.approx(
        env.everything[-3:]
    )
    assert np.linalg.norm(cloud[:, :3] - env.everything[4:7], axis=1).min() < 0.04  # the puck shows
    assert (seen["state"] == env.reset(seed=1)[0]["state"]).all()
    seen, _ = env.reset(seed=0)
    for state, action in zip(stored["state"][:], stored["action"][:], strict=True):
        assert (seen["state"] == state).all() and np.abs(action).max() <= 1
        seen, *_, info = env.step(action)
    assert info["success"]
    run(POLICY, tmp_path / "run", "task=Reach, drawer-close-v3", "demos=1", "eval_scenes=1", "eval_every=6")
    assert {"val/reach/success", "val/drawer-close/success_replay"} < set(rows(tmp_path / "run")[-1])
    assert "choose from assembly" in refused(POLICY, tmp_path / "other", "task=dance")


@pytest.mark.real
def test_the_real_push_t_store():
    frames = clouds_in(real_data("pointcloud_policy/pusht_cchi_v7_replay.zarr"), cloud_keys=["keypoint"], points=9)
    assert (len(frames), len(frames.bounds), frames.shapes) == (
        25_650,
        207,
        {"cloud": [9, 3], "state": [5], "action": [2]},
    )


@pytest.mark.slow
@cases("seed", [0, 1, 2])
def test_the_policy_learns_from_clouds(seed, tmp_path):
    run(POLICY, tmp_path, f"seed={seed}", smoke=False)
    assert rows(tmp_path)[-1]["val/success"] >= 0.9 and rows(tmp_path)[-1]["val/success_wrong_cloud"] <= 0.2


@pytest.mark.slow
@pytest.mark.real
@cases("task", ["button-press", "drawer-open", "window-open"])
@cases("settings, least", [("", 0.95), ("wide=true demos=30", 0.9)])
def test_the_policy_solves_meta_world(task, settings, least, tmp_path):
    run(
        POLICY,
        tmp_path,
        ROOT / "configs/pointcloud_policy_metaworld.py",
        f"task={task}",
        *settings.split(),
        smoke=False,
    )
    assert rows(tmp_path)[-1]["val/success"] >= least
