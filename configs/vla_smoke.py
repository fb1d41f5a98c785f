"""Seconds on a CPU: checks that everything runs, and learns nothing."""

config = {
    "demo_episodes": 12,
    "width": 32,
    "head_width": 32,
    "steps": 6,
    "batch_size": 7,
    "warmup_steps": 2,
    "freeze_steps": 3,
    "log_every": 1,
    "eval_every": 3,
    "val_max_samples": 21,
    "eval_scenes": 2,
    "ddim_steps": 2,
    "execute": 8,
    "precision": "fp32",
}
