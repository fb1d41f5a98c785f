"""Seconds on a CPU: checks that everything runs, and learns nothing."""

config = {
    "demo_proteins": 500,
    "width": 32,
    "layers": 2,
    "max_length": 60,
    "steps": 6,
    "batch_size": 7,
    "warmup_steps": 2,
    "log_every": 1,
    "eval_every": 3,
    "val_max_samples": 21,
    "precision": "fp32",
}
