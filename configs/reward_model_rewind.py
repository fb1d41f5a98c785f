"""ReWiND on frozen embeddings, as Robometer trains it. Add data=PATH, made by: python tools/convert.py embed

Its scaled size is: width=1024 layers=32 heads=16 bins=32
"""

config = {
    "model": "rewind",
    "features": "arrays",
    "width": 512,
    "layers": 4,
    "heads": 8,
    "clip_frames": 16,
    "pair_share": 1.0,
    "dropout": 0.1,
    "steps": 20_000,
    "batch_size": 1024,
    "lr": 1e-4,
    "schedule": "cosine",
    "warmup_steps": 0.01,
    "weight_decay": 0.01,
    "betas": [0.9, 0.999],
    "grad_clip": 10,
    "workers": 4,
    "eval_every": 250,
}
