"""ESM-2 3B from scratch, with the published settings, under FSDP. Add data=PATH."""

config = {
    "width": 2560,
    "layers": 36,
    "heads": 40,
    "max_length": 1024,
    "steps": 500_000,
    "batch_size": 2048,  # the paper's 2M tokens a step, if every protein were 1,024 long
    "micro_batch_size": 16,
    "lr": 4e-4,
    "warmup_steps": 20_000,
    "schedule": "linear",
    "min_lr_ratio": 0.1,
    "weight_decay": 0.01,
    "betas": [0.9, 0.98],
    "grad_clip": 1.0,
    "strategy": "fsdp",
    "activation_checkpointing": True,
    "workers": 2,
    "log_every": 100,
    "eval_every": 5000,
    "save_every": 1000,
    "keep_last": 5,
}
