"""whisper-large-v3-turbo (MIT) and Qwen3-4B (Apache-2.0), sized for one 24 GB GPU. Add data=MANIFEST."""

config = {
    "encoder": "openai/whisper-large-v3-turbo",
    "llm": "Qwen/Qwen3-4B",
    "projector_width": 4096,
    "encoder_tuning": "lora",
    "prompt": "Repeat the following text, and add nothing: <|audio|>",
    "loss": "kl",
    "max_seconds": 30,
    "max_reply_tokens": 128,
    "steps": 10_000,
    "batch_size": 32,
    "micro_batch_size": 8,
    "activation_checkpointing": True,
    "lr": 1e-3,
    "warmup_steps": 500,
    "min_lr_ratio": 0.1,
    "workers": 4,
    "val_max_samples": 256,
    "max_new_tokens": 512,  # some scripts take a token a letter
}
