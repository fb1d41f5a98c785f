"""SmolVLM-256M with its public weights, sized for one 24 GB GPU. Add data=PATH."""

config = {
    "backbone": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "image_size": 512,  # its native size: 64 tokens a camera
    "freeze_vision": True,
    "head_width": 384,  # DiT-S
    "head_layers": 6,
    "head_heads": 4,
    "chunk": 16,
    "execute": 8,
    "ddim_steps": 10,
    "diffusion_repeats": 4,
    "crop": 0.1,
    "jitter": 0.2,
    "steps": 20_000,
    "batch_size": 64,
    "micro_batch_size": 16,
    "lr": 2e-5,
    "head_lr": 3e-4,
    "schedule": "cosine",
    "warmup_steps": 0.02,
    "min_lr_ratio": 0.1,
    "freeze_steps": 200,
    "workers": 4,
    "eval_every": 2000,
    "val_max_samples": 2000,
    "save_every": 1000,
}
