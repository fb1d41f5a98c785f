"""whisper-tiny and SmolLM2-135M-Instruct, sized for minutes on a CPU. Add data=MANIFEST."""

config = {
    "encoder": "openai/whisper-tiny",
    "llm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "projector_width": 1024,
    "encoder_tuning": "lora",
    "lora_targets": ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"],
    "stretch": 0.1,
    "loss": "ce",  # an LLM this small does not follow "Transcribe" as text, so it is no teacher without examples
    "steps": 240,
    "batch_size": 16,
    "lr": 1e-3,
    "schedule": "linear",
    "min_lr_ratio": 0.0,
    "log_every": 10,
    "save_every": 100,
}
