"""SmolVLM-256M under Robometer's LoRA settings, with its tower frozen. Add data=PATH."""

config = {
    "backbone": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "image_size": 512,  # its native size: 64 tokens a frame
    "freeze_vision": True,
    "lora_rank": 32,
    "lora_alpha": 64,
    "pair_share": 1.0,
    "caption_weight": 0,
    "dropout": 0.1,
    "steps": 1000,
    "batch_size": 8,
    "lr": 2e-4,  # ten times Robometer's, whose LoRA starts from trained heads
    "schedule": "cosine",
    "warmup_steps": 0.1,
    "weight_decay": 0.01,
    "betas": [0.9, 0.999],
    "grad_clip": 10,
    "log_every": 10,
    "eval_every": 250,
    "save_every": 250,
}
