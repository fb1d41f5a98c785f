"""ppt_learning's published sizes and optimiser, with DP3's cloud encoder, for a GPU. Add data=STORE.zarr and its crop.

Its own workspace, in the robot's frame, is: crop="[[0.2, -1.2, -0.3], [1.5, 1.2, 0.7]]"
"""

config = {
    "points": 4096,
    "cloud_widths": [64, 128, 256],
    "width": 128,
    "layers": 4,
    "heads": 8,
    "head_widths": [128, 256, 512],
    "history": 1,
    "chunk": 16,
    "execute": 4,
    "target": "noise",
    "ddim_steps": 10,
    "ema": 0,
    "epochs": 500,
    "batch_size": 256,
    "lr": 1e-4,
    "warmup_steps": 500,
    "min_lr_ratio": 0,
    "weight_decay": 1e-6,
    "betas": [0.95, 0.999],
    "grad_clip": 0,
    "workers": 4,
    "eval_every": 5000,
}
