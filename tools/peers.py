"""What tools/bench.py times the recipes against: the same models, as people build them from the usual libraries.

A peer takes its recipe's settings, its samples and its fresh weights, so that the two compute the same losses. It reads
those samples from the recipe's cache too, so no peer pays for decoding.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

if TYPE_CHECKING or __package__ != "nanorecipes.tools":
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
    from common import Batch, Config, Json
    from recipes import masked_lm, pointcloud_policy, reward_model, speech_lm, vla
else:  # installed by pip
    from .. import common
    from ..common import Batch, Config, Json
    from ..recipes import masked_lm, pointcloud_policy, reward_model, speech_lm, vla

IGNORED = -100  # transformers' label for a place without a loss


class Clock:
    """Keeps the rows that a recipe would write to metrics.jsonl, and prints them for bench.py."""

    def __init__(self, run: common.Run) -> None:
        self.device, self.began, self.wait = run.device, time.perf_counter(), 0.0

    def waiting(self, make_batch: Callable[..., Batch], *arguments: Any) -> Batch:
        began, batch = time.perf_counter(), make_batch(*arguments)
        self.wait += time.perf_counter() - began
        return batch

    def tick(self, loss: float) -> None:
        seconds, memory = time.perf_counter() - self.began, common.peak_memory(self.device) / 1e6
        row = {"loss": loss, "step_s": seconds, "data_wait": self.wait / seconds, "peak_memory_mb": memory}
        print(json.dumps({f"train/{key}": value for key, value in row.items()}), flush=True)
        self.began, self.wait = time.perf_counter(), 0.0


def train(model: nn.Module, stream: common.Stream, run: common.Run, size: int = 0, **options: Any) -> None:
    """transformers' Trainer on the recipe's stream, in passes of `size` samples."""
    transformers, cfg, clock = common.need("transformers", "bench"), run.cfg, Clock(run)
    size = min(size or cfg.micro_batch_size or cfg.batch_size, cfg.batch_size)

    def log(self: Any, *_: Any, logs: Json, **__: Any) -> None:
        if "loss" in logs:
            clock.tick(logs["loss"])

    arguments = transformers.TrainingArguments(
        cfg.out_dir,
        max_steps=cfg.steps,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=cfg.batch_size // size,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=cfg.lr,
        lr_scheduler_type="constant",
        weight_decay=cfg.weight_decay,
        adam_beta1=cfg.betas[0],
        adam_beta2=cfg.betas[1],
        max_grad_norm=cfg.grad_clip,
        bf16=run.bf16,
        use_cpu=run.device.type == "cpu",
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would spread over every GPU, and we have one
    make_batch = partial(clock.waiting, lambda places: stream.collate([stream.sample(place) for place in places]))
    callback = type("Log", (transformers.TrainerCallback,), {"on_log": log})
    places = range(cfg.steps * cfg.batch_size)
    transformers.Trainer(model, arguments, make_batch, places, callbacks=[callback], **options).train()


def public(kind: str, name: str) -> Any:
    folder, _ = common.find_model(name)
    return getattr(common.need("transformers", "bench"), kind).from_pretrained(folder, dtype="float32")


def initialise(module: nn.Module, init_tensor: common.Init, cfg: Config, our_name: Callable[[str], str] = str) -> None:
    """Give each trained parameter the value that it starts with in the recipe."""
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            torch.manual_seed(common.stable_hash(cfg.seed, our_name(name)))
            parameter.data = init_tensor(our_name(name), parameter.shape)


def add_lora(module: nn.Module, targets: list[str], init_tensor: common.Init, cfg: Config, prefix: str) -> None:
    peft = common.need("peft", "bench")
    lora = peft.LoraConfig(r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, target_modules=targets)
    peft.inject_adapter_in_model(lora, module)
    unlike_ours = r"self_attn\.|mlp\.|\.default.*"
    initialise(module, init_tensor, cfg, lambda name: prefix + re.sub(unlike_ours, "", name.lower()))


def pad(rows: list[Any], value: int) -> Tensor:
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=value)


def pixels(frames: Tensor) -> Tensor:
    return frames.movedim(-1, -3) / 127.5 - 1


def esm(cfg: Config, run: common.Run, padded: bool) -> None:
    """Padded to max_length, as BioNeMo runs it; or one protein a pass, which is the fastest on a CPU."""

    def collate(samples: list[Json]) -> Batch:
        length = cfg.max_length if padded else max(len(sample["tokens"]) for sample in samples)
        ids, labels = (torch.full((len(samples), length), value) for value in (masked_lm.PAD, IGNORED))
        for row, sample in enumerate(samples):
            ids[row, : len(sample["tokens"])] = torch.from_numpy(sample["tokens"])
            labels[row, sample["selected"]] = torch.from_numpy(sample["targets"])
        return {"input_ids": ids, "attention_mask": (ids != masked_lm.PAD).long(), "labels": labels}

    def loss(outputs: Any, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:  # its own is a mean of means
        return F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum") / num_items_in_batch

    stream = common.Stream(cfg, masked_lm.load_data(cfg, run)[0], collate)
    size = 1 if not padded and run.device.type == "cpu" else 0
    train(public("AutoModelForMaskedLM", cfg.pretrained), stream, run, size, compute_loss_func=loss)


class Ultravox(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.encoder = public("WhisperModel", cfg.encoder).encoder
        self.llm = public("AutoModelForCausalLM", cfg.llm).requires_grad_(False)
        sizes = self.encoder.config.d_model, cfg.projector_width, self.llm.config.hidden_size
        self.projector, init_tensor = speech_lm.Projector(cfg.stack, *sizes), speech_lm.init_tensor
        add_lora(self.encoder, cfg.lora_targets, init_tensor, cfg, "encoder.")
        initialise(self.projector, init_tensor, cfg, "projector.{}".format)

    def forward(self, ids: Tensor, labels: Tensor, mel: Tensor, frames: Tensor) -> Any:
        encoder = self.encoder  # its own forward takes only 30 s
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel.mT)) * speech_lm.within(frames, mel.shape[1])[:, None])).mT
        x, real = x + encoder.embed_positions.weight[: x.shape[1]], speech_lm.within((frames + 1) // 2, x.shape[1])
        for layer in encoder.layers:
            x = layer(x, real[:, None, None])
        audio = self.projector(encoder.layer_norm(x) * real[..., None])
        audio = audio[speech_lm.within(frames / (2 * self.projector.stack), audio.shape[1])]
        x = self.llm.get_input_embeddings()(ids.clamp(min=0))
        x = x.masked_scatter(ids[..., None] == speech_lm.AUDIO, audio.type_as(x))
        return self.llm(inputs_embeds=x, attention_mask=ids != speech_lm.PAD, labels=labels, use_cache=False)


def ultravox(cfg: Config, run: common.Run) -> None:
    def collate(samples: list[Json]) -> Batch:
        ours = speech_lm.collate(samples)
        return {
            "ids": pad([sample["student"] + sample["labels"] for sample in samples], speech_lm.PAD),
            "labels": pad([[IGNORED] * len(sample["student"]) + sample["labels"] for sample in samples], IGNORED),
            "mel": ours["mel"],
            "frames": ours["frames"],
        }

    train_sets = speech_lm.load_data(cfg, run)[0]
    train(Ultravox(cfg), common.Stream(cfg, train_sets, collate), run)


def read_with_smolvlm(vlm: Any, ids: Tensor, x: Tensor, images: Tensor, recipe: Any) -> Tensor:
    """The last hidden states (B, L, D), where x has the embeddings of all but the images."""
    seen = torch.cat([x.flatten() for x in vlm.get_image_features(pixels(images)).pooler_output])
    x = x.masked_scatter(ids[..., None] == recipe.IMAGE, seen.type_as(x))
    return vlm.text_model(inputs_embeds=x, attention_mask=ids != recipe.PAD, use_cache=False).last_hidden_state


class Robometer(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg, self.vlm = cfg, public("AutoModel", cfg.backbone).requires_grad_(False)
        width, outputs = self.vlm.config.text_config.hidden_size, {"progress": cfg.bins, "success": 1, "preference": 1}
        self.markers = nn.Embedding(-reward_model.PAD, width)
        self.heads = nn.ModuleDict({key: reward_model.head(width, width // 2, n, 0) for key, n in outputs.items()})
        initialise(self, reward_model.init_tensor, cfg, lambda name: name.replace("markers", "reader.markers"))
        targets = [f"{name}_proj" for name in "q k v o gate up down".split()]
        add_lora(self.vlm.text_model, targets, reward_model.init_tensor, cfg, "reader.")

    def forward(self, ids: Tensor, images: Tensor, targets: Batch) -> Json:
        words = self.vlm.get_input_embeddings()(ids.clamp(min=0))
        x = torch.where(ids[..., None] < 0, self.markers((-1 - ids).clamp(min=0)), words)
        hidden, marks = read_with_smolvlm(self.vlm, ids, x, images[None], reward_model), ids == reward_model.PROG
        at_frames = hidden[marks & (marks.cumsum(dim=1) <= self.cfg.clip_frames)].unflatten(0, (len(ids), -1))
        at_end = hidden[torch.arange(len(ids)), (ids != reward_model.PAD).sum(dim=1) - 1]
        logits = {key: head(at_end if key == "preference" else at_frames) for key, head in self.heads.items()}
        logits = {key: (x if key == "progress" else x[..., 0]).float() for key, x in logits.items()}
        sums = reward_model.loss_sums(logits, targets, self.cfg)
        return {"loss": sum(sums[key] / max(targets["counts"][key], 1) for key in sums)}


def robometer(cfg: Config, run: common.Run) -> None:
    def collate(samples: list[Json]) -> Batch:
        ours, images = reward_model.collate(samples), np.concatenate([clip for s in samples for clip in s["clips"]])
        return {
            "ids": pad([sample["ids"] for sample in samples], reward_model.PAD),
            "images": torch.from_numpy(images),
            "targets": {key: ours[key] for key in ("progress", "success", "preference", "counts")},
        }

    train_sets = reward_model.load_data(common.Config(**vars(cfg) | {"cache_features": False}), run)[0]
    train(Robometer(cfg), common.Stream(cfg, train_sets, collate), run)


class Vitra(nn.Module):
    def __init__(self, cfg: Config, assets: Json) -> None:
        super().__init__()
        vlm = public("AutoModel", cfg.backbone)
        vlm.vision_model.requires_grad_(not cfg.freeze_vision)
        self.cfg, width = cfg, vlm.config.text_config.hidden_size
        self.head = vla.Head(cfg, width, assets["state_dim"], assets["action_dim"])
        initialise(self, vla.init_tensor, cfg)
        self.vlm, self.cognition = vlm, nn.Parameter(vlm.get_input_embeddings().weight[10].detach().clone())

    def forward(self, batch: Batch) -> Json:
        ids, alpha_bar = batch["ids"], batch["noise"].new_tensor(vla.ALPHA_BAR)[batch["t"]][..., None, None]
        words = self.vlm.get_input_embeddings()(ids.clamp(min=0))
        x = torch.where(ids[..., None] == vla.COGNITION, self.cognition, words)
        z = read_with_smolvlm(self.vlm, ids, x, batch["images"], vla)[ids == vla.COGNITION]
        noisy = alpha_bar.sqrt() * batch["action"][:, None] + (1 - alpha_bar).sqrt() * batch["noise"]
        guess = self.head(noisy, batch["t"], z, batch["drop_z"], batch)
        return {"loss": vla.loss_sums(guess, batch, self.cfg)["diffusion"] / batch["counts"]["diffusion"]}


def vitra(cfg: Config, run: common.Run) -> None:
    def collate(samples: list[Json]) -> Batch:
        return {"batch": vla.collate(samples) | {"ids": pad([sample["ids"] for sample in samples], vla.PAD)}}

    train_sets, _, assets = vla.load_data(cfg, run)
    train(Vitra(cfg, assets), common.Stream(cfg, train_sets, collate), run)


def farthest_points(clouds: Tensor, count: int) -> Tensor:
    """(B, N, 3) -> (B, count, 3), by the usual loop in torch. It starts where ours does, at the lowest x."""
    xyz, rows = clouds.mT.contiguous(), torch.arange(len(clouds), device=clouds.device)
    nearest, taken = torch.full_like(xyz[:, 0], torch.inf), [xyz[:, 0].argmin(dim=1)]
    while len(taken) < count:
        nearest = torch.minimum(nearest, (xyz - xyz[rows, :, taken[-1], None]).square().sum(dim=1))
        taken.append(nearest.argmax(dim=1))
    return clouds[rows[:, None], torch.stack(taken, dim=1)]


def ppt_learning(cfg: Config, run: common.Run, job: str) -> None:
    """A plain loop, as upstream has. The jobs are train, chunk, and our_chunk: the recipe's own Policy."""
    recipe, path = pointcloud_policy, Path(cfg.data)
    (frames,), _, assets = recipe.load_data(cfg, run)
    listing = path / "episodes.jsonl"
    episodes = recipe.read_episode_folder(listing, cfg) if listing.exists() else recipe.read_zarr(path, cfg)
    raw = torch.from_numpy(np.concatenate([arrays["cloud"][0][..., :3] for *_, arrays in episodes], dtype="f4"))
    model, domain, stream = recipe.Model(cfg, assets), frames.domain, common.Stream(cfg, [frames], recipe.collate)
    common.fill(model, run.device, None, {}, recipe.init_tensor)
    if job != "our_chunk":
        kind, diffusers = "epsilon" if cfg.target == "noise" else "sample", common.need("diffusers", "bench")
        scheduler = diffusers.DDIMScheduler(100, beta_schedule="squaredcos_cap_v2", prediction_type=kind)
        scheduler.set_timesteps(cfg.ddim_steps, run.device)

    def with_new_points(samples: list[Json], rows: list[int]) -> Batch:
        clouds = domain.encode("cloud", farthest_points(raw[rows].to(run.device), cfg.points).cpu().numpy())
        samples = [sample | {"cloud": cloud[None]} for sample, cloud in zip(samples, clouds, strict=True)]
        return common.to_device(recipe.collate(samples), run.device)

    def train_step(step: int) -> float:
        places = range(step * cfg.batch_size, (step + 1) * cfg.batch_size)
        rows = [frames.rows[stream.locate(place)[1]] for place in places]
        batch = clock.waiting(lambda: with_new_points([stream.sample(place) for place in places], rows))
        with run.autocast():
            ((part, head, c),) = model.conditions(batch["domains"])
            guess = head(scheduler.add_noise(part["action"], part["noise"], part["t"]), part["t"], c, part["past"])
            loss = F.mse_loss(guess.float(), part[cfg.target])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def chunk(row: int) -> float:
        """Returns a number that stands for the actions, to compare as a loss is."""
        state = frames.array("state")[row]
        if job == "our_chunk":
            policy = recipe.Policy(model)
            policy.look({"point_cloud": raw[row].numpy(), "state": state})
            return float(np.square(recipe.plan([policy])).mean())
        sample = domain.inputs(np.random.default_rng(0), raw[[row], :1].numpy(), state[None], np.zeros(0))
        ((part, head, c),) = model.conditions(clock.waiting(with_new_points, [sample], [row])["domains"])
        x = part["noise"]
        for t in scheduler.timesteps:
            x = scheduler.step(head(x, t[None], c, part["past"]), t, x, use_clipped_model_output=True).prev_sample
        return float(np.square(domain.decode(x.cpu().numpy())).mean())

    optimizer = torch.optim.AdamW(model.parameters(), cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)
    clock = Clock(run)
    for step in range(cfg.steps):
        if job == "train":
            clock.tick(train_step(step))
        else:
            with torch.no_grad(), run.autocast():
                clock.tick(chunk(step % len(raw)))


PEERS: dict[str, tuple[Any, Callable[[Config, common.Run], None]]] = {
    "esm_padded": (masked_lm, partial(esm, padded=True)),
    "esm_best": (masked_lm, partial(esm, padded=False)),
    "ultravox": (speech_lm, ultravox),
    "robometer": (reward_model, robometer),
    "vitra": (vla, vitra),
    **{f"ppt_{job}": (pointcloud_policy, partial(ppt_learning, job=job)) for job in ("train", "chunk", "our_chunk")},
}

if __name__ == "__main__":
    recipe, peer = PEERS[sys.argv.pop(1)]
    common.launch(lambda cfg, run: peer(cfg, run), recipe.config, recipe.KEYS)
