"""Any Meta-World task, in minutes on a CPU. Add task=NAME, and wide=true demos=30 for a test that needs eyes."""

config = {
    "task": "button-press",
    "demos": 10,
    "points": 128,
    "colour": True,
    "jitter": 0.003,
    "point_dropout": 0.3,
    "state_noise": 0.05,
    "chunk": 16,
    "execute": 8,
    "steps": 2000,
    "batch_size": 32,
    "eval_scenes": 50,
    "best_metric": {"val/success": "max"},
}
