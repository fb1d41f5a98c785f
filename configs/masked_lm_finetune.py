"""Go on from the public ESM-2 8M on your own proteins, such as one family. Add data=PATH.

For adapters in place of full training, add lora_rank=8 lr=1e-3.
"""

config = {
    "pretrained": "facebook/esm2_t6_8M_UR50D",
    "max_length": 1024,
    "steps": 500,
    "batch_size": 16,
    "micro_batch_size": 8,
    "lr": 1e-4,
    "warmup_steps": 0.1,
    "log_every": 10,
    "eval_every": 100,
    "val_max_samples": 200,
    "save_every": 100,
    "keep_best": 1,
}
