"""Seconds on a CPU: checks that everything runs, and learns nothing."""

config = {
    "demo_clips": 16,
    "width": 32,
    "projector_width": 32,
    "text_steps": 20,
    "steps": 6,
    "batch_size": 7,
    "stretch": 0.1,
    "lr": 5e-4,
    "warmup_steps": 2,
    "log_every": 1,
    "eval_every": 3,
    "val_max_samples": 21,
    "max_new_tokens": 3,
    "precision": "fp32",
}
