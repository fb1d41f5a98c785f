"""ESM-2 650M from scratch, with the published settings, on several GPUs. Add data=PATH."""

config = {
    "width": 1280,
    "layers": 33,
    "heads": 20,
    "max_length": 1024,
    "steps": 500_000,
    "batch_size": 2048,  # the paper's 2M tokens a step, if every protein were 1,024 long
    "micro_batch_size": 4,
    "lr": 4e-4,
    "warmup_steps": 2000,
    "schedule": "linear",
    "min_lr_ratio": 0.1,
    "weight_decay": 0.01,
    "betas": [0.9, 0.98],
    "grad_clip": 1.0,
    "workers": 2,
    "log_every": 100,
    "eval_every": 5000,
    "save_every": 1000,
    "keep_last": 5,
}
