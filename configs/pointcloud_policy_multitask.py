"""One trunk for three widened Meta-World tasks. To add a fourth: task=door-open init_from=RUN freeze_trunk=true"""

config = {
    "task": "button-press,drawer-open,window-open",
    "demos": 30,
    "wide": True,
    "points": 128,
    "colour": True,
    "jitter": 0.003,
    "point_dropout": 0.3,
    "state_noise": 0.05,
    "chunk": 16,
    "execute": 8,
    "steps": 3000,
    "batch_size": 48,
    "eval_scenes": 50,
    "best_metric": {"val/success": "max"},
}
