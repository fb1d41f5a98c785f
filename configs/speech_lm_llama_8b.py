"""Ultravox v0.5 8B's published settings, for eight GPUs. Accept Llama's licence first. Add data=MANIFEST."""

config = {
    "encoder": "openai/whisper-large-v3-turbo",
    "llm": "meta-llama/Llama-3.1-8B-Instruct",
    "stack": 8,
    "projector_width": 4096,
    "encoder_tuning": "lora",
    "lora_rank": 8,
    "lora_alpha": 8,
    "prompt": "Repeat the following text, and add nothing: <|audio|>",
    "loss": "kl",
    "temperature": 2,
    "max_seconds": 16,
    "max_reply_tokens": 50,
    "epochs": 2,
    "batch_size": 192,  # 12 a GPU, accumulated twice
    "micro_batch_size": 12,
    "lr": 1e-3,
    "warmup_steps": 1000,
    "schedule": "cosine",
    "min_lr_ratio": 0.1,
    "weight_decay": 0,
    "betas": [0.9, 0.999],
    "seed": 42,
    "workers": 4,
    "val_max_samples": 256,
    "max_new_tokens": 512,
}
