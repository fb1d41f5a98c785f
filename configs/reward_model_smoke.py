"""Seconds on a CPU: checks that everything runs, and learns nothing."""

config = {
    "demo_episodes": 110,
    "episode_frames": 8,
    "clip_frames": 4,
    "image_size": 16,
    "width": 32,
    "steps": 6,
    "batch_size": 7,
    "caption_weight": 0.02,
    "lr": 5e-4,
    "warmup_steps": 2,
    "log_every": 1,
    "eval_every": 3,
    "val_max_samples": 21,
    "precision": "fp32",
}
