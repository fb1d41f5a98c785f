"""VITRA's published pretraining settings: PaliGemma 2 3B and DiT-B, on several GPUs. Add data=PATH.

Its fine-tuning settings are, with init_from=RUN:
    batch_size=256 micro_batch_size=32 head_lr=1e-5 betas=[0.9,0.95] diffusion_repeats=2 freeze_steps=0
"""

config = {
    "backbone": "google/paligemma2-3b-mix-224",  # gated: accept its licence on the hub first
    "image_size": 224,
    "freeze_vision": True,
    "fov": [69.0, 42.0],  # not VITRA's, whose clips each have their own: put your camera's here
    "head_width": 768,  # DiT-B
    "head_layers": 12,
    "head_heads": 12,
    "chunk": 16,
    "execute": 8,
    "action_dim": 192,
    "state_dim": 212,
    "target": "noise",
    "diffusion_repeats": 8,
    "noise_bias": 1.0,
    "cognition_dropout": 0.1,
    "state_dropout": 0.1,
    "state_noise": 0.0,
    "crop": 0.1,  # these two stand in for VITRA's virtual camera and its colour jitter
    "jitter": 0.2,
    "guidance": 5.0,
    "ddim_steps": 10,
    "steps": 2_000_000,
    "batch_size": 512,
    "micro_batch_size": 64,
    "lr": 1e-5,
    "head_lr": 1e-4,
    "schedule": "constant",
    "warmup_steps": 0,
    "freeze_steps": 5000,
    "weight_decay": 0.1,
    "betas": [0.9, 0.999],
    "grad_clip": 1.0,
    "seed": 42,
    "strategy": "zero2",
    "activation_checkpointing": True,
    "workers": 8,
    "eval_every": 5000,
    "val_max_samples": 2000,
    "save_every": 5000,
}
