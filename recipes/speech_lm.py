"""A speech LM, after Ultravox (Fixie.ai 2024, github.com/fixie-ai/ultravox): a frozen LLM learns to listen.

Whisper's encoder (Radford et al. 2022) turns a clip into frames, and a small projector turns every 8 frames into one
vector that the LLM reads in place of a word. Pretrained towers are frozen by default, so the LLM keeps all that it
knows, and follows instructions about speech that it has only ever met about text.

    clip -> log-mel -> encoder -> stack 8 frames -> projector
                                                        |
    student:   | instruction | <-------- audio tokens --+--> | reply |  -> LLM -> q
    teacher:   | instruction | transcript                    | reply |  -> LLM -> p

Objective: KL(p || q) at each token of the reply, so that hearing a sentence has the effect of reading it; or plain
cross-entropy on the reply.

    torchrun recipes/speech_lm.py                                             # synthetic voices, minutes on a CPU
    torchrun recipes/speech_lm.py configs/speech_lm_smollm.py data=train.jsonl      # Whisper and SmolLM2, your clips
    python recipes/speech_lm.py mode=predict init_from=out/speech_lm input=clip.wav prompt=Largest

Departures from Ultravox: padding is zeroed in the encoder, so a clip's output does not depend on its batch; only the
reply and its end-of-turn token are labelled; the teacher runs without adapters; one clip a prompt.

Shapes: B batch, C chunks of up to 30 s, M mel bins, F mel frames, E encoder width, L tokens, P tokens that the whole
batch starts with, D LLM width, V vocabulary, N labelled tokens in the batch.
"""

import json
import math
import os
import re
import shlex
import sys
import unicodedata
import wave
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors.torch import save_file
from torch import Tensor, nn

if TYPE_CHECKING or __package__ != "nanorecipes.recipes":
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # finds common.py, unless a copy lies beside this file
    import common
    from common import Batch, Config, Json, check
else:  # installed by pip
    from .. import common
    from ..common import Batch, Config, Json, check

config = {
    # Data
    "data": "demo",  # demo, a JSONL manifest, or {path: repeats per epoch}
    "val_data": "",  # a path or {name: path}; by default a twentieth of the clips, about 500 at most, is held out
    "max_samples": 0,  # use only the first N clips of each training set; 0: all
    "val_max_samples": 0,  # the same for each validation set
    "max_seconds": 60.0,  # training and validation skip longer clips
    "demo_clips": 4000,  # the size of data=demo
    "stretch": 0.0,  # play each training clip up to this share faster or slower
    "prompt": "Transcribe",  # for rows without their own; the clip goes at <|audio|>, or else on a new line after it
    "system": "",  # the system turn; by default the chat template's own
    "examples": [],  # [[question, answer], ...]: turns of text before the prompt, which small LLMs need for loss=kl
    "max_reply_tokens": 0,  # label only this many tokens of a reply; 0: all
    # Model
    "encoder": "tiny",  # tiny (from scratch), or a Whisper by hub name or folder
    "llm": "tiny",  # tiny, or a SmolLM2, Llama 3, Qwen2.5 or Qwen3 by hub name or folder
    "width": 64,  # E and D, of the tiny models
    "text_steps": 1200,  # with data=demo, the tiny LLM first learns its instructions from text for this many steps
    "stack": 8,  # encoder frames, of 20 ms each, in one audio token
    "projector_width": 256,  # before SwiGLU halves it
    "encoder_tuning": "auto",  # frozen, lora, full, or auto: frozen, unless it starts from scratch
    "llm_tuning": "auto",  # the same for the LLM
    "lora_rank": 8,  # of the adapters
    "lora_alpha": 8.0,  # an adapter's output is scaled by lora_alpha / lora_rank
    "lora_targets": ["q_proj", "k_proj"],  # the linear layers that get one
    # Training
    "loss": "auto",  # kl, ce, or auto: kl, unless the LLM is trained in full and so is no teacher
    "temperature": 2.0,  # softens both sides of the KL
    "end_weight": 1.0,  # of an extra KL term on each reply's last token, which teaches when to stop
    "steps": 2000,  # optimizer steps
    "epochs": 0.0,  # or passes over the data; the one set later wins
    "batch_size": 16,  # clips in one optimizer step, over all processes
    "lr": 2e-3,  # peak rate
    "min_lr_ratio": 0.05,  # where the schedule ends, as a share of the peak
    "warmup_steps": 0.05,  # steps, or below 1 a share of the run
    "schedule": "cosine",  # cosine, linear or constant
    "weight_decay": 0.0,  # on matrices only
    "betas": [0.9, 0.95],  # AdamW's
    "grad_clip": 1.0,  # the largest gradient norm; 0: no clipping
    "seed": 0,  # for the weights, the tiny LLM's lessons and the sample order
    # Evaluation and use
    "eval_every": 1000,  # steps between evaluations, which also run first and last; 0: none
    "best_metric": {"val/wer": "min"},  # what keep_best goes by
    "max_new_tokens": 0,  # the longest reply; 0: enough for a transcript, and in prediction 256 tokens more
    "bleu": "",  # for translation, the language of the replies, such as de or zh: adds val/bleu
    **common.RUN_KEYS,  # out_dir, init_from, strategy, logging, checkpoints: see --help
}
KEYS = common.Keys(
    method="speech_lm",
    base=["encoder", "llm", "width"],
    model="stack projector_width encoder_tuning llm_tuning lora_rank lora_alpha lora_targets".split(),
    carried="prompt system examples loss max_seconds max_reply_tokens demo_clips max_new_tokens bleu".split(),
    free=["max_new_tokens", "bleu"],
    rules={
        "loss": common.one_of("auto", "kl", "ce"),
        "stretch": (lambda v: v <= 0.5, "at most 0.5"),
        "width": (lambda v: v > 0 and v % 16 == 0, "a multiple of 16"),
        "projector_width": (lambda v: v > 0 and v % 2 == 0, "even, and above 0"),
        "examples": (
            lambda v: all(type(pair) is list and [*map(type, pair)] == [str, str] for pair in v),
            "like [['Repeat: cat', 'cat']]",
        ),
        "lora_targets": (
            lambda v: v and all(re.fullmatch(r"(q|k|v|o|out|gate|up|down)_proj|fc[12]", name) for name in v),
            "some of q_proj, k_proj, v_proj, the encoder's out_proj, fc1, fc2, and the LLM's o, gate, up, down_proj",
        ),
        **dict.fromkeys(["encoder_tuning", "llm_tuning"], common.one_of("auto", "frozen", "lora", "full")),
        **dict.fromkeys("max_seconds demo_clips stack lora_rank lora_alpha temperature".split(), common.POSITIVE),
    },
)

# -------------------------------------------------------------------------------------------------------- data: on disk

RATE, HOP = 16_000, 160  # samples in a second, and between two mel frames
MARKER = "<|audio|>"


def read_jsonl(path: Path) -> Iterator[tuple[str, Json]]:
    """Each row with its place, for messages. Blank lines and a title above the rows are passed over."""
    started = False
    with common.reading(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(map(str.strip, common.lines(file)), 1):
            is_list = not started and re.match(r"\[\s*({|$)", line)
            check(not is_list, f"{path} is one JSON list; it needs one object a line, without [ ] or commas between")
            started = started or "{" in line or line.endswith("}")
            if started and line:
                with common.reading(f"{path} line {number} as one JSON object"):
                    row = {key.strip().lower(): value for key, value in json.loads(line).items()}
                yield f"{path} line {number}", row
    check(started, f"{path} has no rows; it needs one JSON object a line")


def read_manifest(path: Path) -> Iterator[tuple[str, Path, Json]]:
    """Each row's place, its audio file and its fields."""
    convert = f"to make a manifest, run: python tools/convert.py speech {shlex.quote(str(path))} manifest.jsonl"
    check(path.exists(), f"{path} does not exist; name a JSONL manifest")
    check(path.is_file() and path.suffix.lower() not in (".csv", ".tsv", ".parquet"), f"{path} is no JSONL; {convert}")
    for where, row in read_jsonl(path):
        row = {key: value for key, value in row.items() if value is not None and (value != "" or key == "response")}
        name = row.get("audio_filepath") or row.get("audio")
        check(isinstance(name, str), f'{where} needs "audio_filepath"; for another layout, {convert}')
        file = path.parent / str(name).replace("\\", "/")
        check(file.is_file(), f"{where}: {file} does not exist; paths start at the manifest's folder")
        for key in row.keys() & {"text", "prompt", "response"}:
            check(type(row[key]) in (str, int), f"{where}: {key} must be text, in quotes")
            row[key] = " ".join(str(row[key]).split()) if key == "text" else str(row[key]).strip()
        for key in row.keys() & {"offset", "duration"}:
            with common.reading(f"the {key} in {where} as seconds"):
                row[key] = float(row[key])
            check(0 <= row[key] < math.inf, f"{where}: {key} must be seconds, 0 or more")
        check(row.get("prompt", "").count(MARKER) < 2, f"{where} has one clip, so its prompt can have one {MARKER}")
        yield where, file, row


def decode_audio(path: Path, offset: float, duration: float | None) -> tuple[np.ndarray, int]:
    """(samples, channels) from -1 to 1, and their rate. The standard library does plain WAV; libsndfile, the rest."""

    def span(rate: int, total: int) -> tuple[int, int]:
        start = min(round(offset * rate), total)
        count = min(total if duration is None else round(duration * rate), total - start)
        check(count <= 3600 * rate, f"{path} lasts over an hour; cut it up, with offset and duration in a manifest")
        return start, count

    with suppress(wave.Error, EOFError, RuntimeError), wave.open(str(path)) as plain:
        channels, size, rate, total = plain.getparams()[:4]
        if rate == RATE and size <= 4:  # a recorder that streams leaves too large a total in the header
            start, count = span(rate, min(total, path.stat().st_size // (channels * size)))
            plain.setpos(start)
            raw = np.frombuffer(plain.readframes(count), np.uint8).reshape(-1, size)
            wide = np.pad(raw ^ 128 if size == 1 else raw, ((0, 0), (4 - size, 0)))  # only 8-bit PCM has no sign
            return wide.view("<i4").reshape(-1, channels).astype(np.float32) / 2**31, rate
    with common.need("soundfile", "data").SoundFile(path) as file:
        start, count = span(file.samplerate, file.frames)
        file.seek(start)
        return file.read(count, "float32", always_2d=True), file.samplerate


def to_pcm(samples: np.ndarray, rate: int) -> np.ndarray:
    """(samples, channels) floats -> mono int16 at 16 kHz. Training and use both get their sound through this."""
    mono = samples.mean(axis=1, dtype=np.float32)
    if not np.isfinite(mono).all():
        raise ValueError("the sound has NaN or inf")
    if rate != RATE:
        mono = common.need("soxr", "data").resample(mono, rate, RATE)
    return (mono * 32768).round().clip(-32768, 32767).astype(np.int16)


def read_audio(path: Path, row: Json) -> np.ndarray:
    with common.reading(path):
        return to_pcm(*decode_audio(path, row.get("offset", 0), row.get("duration")))


def write_cache(manifest: Path, folder: Path) -> None:
    """Decode everything once, into flat files that can be memory-mapped."""
    with (
        (folder / "audio").open("wb") as audio,
        (folder / "rows").open("wb") as rows,
        (folder / "index").open("wb") as index,
    ):
        for _, file, row in common.progress(read_manifest(manifest), "reading clips"):
            pcm = read_audio(file, row) if file.stat().st_size else np.zeros(0, np.int16)
            text, response = row.get("text", ""), row.get("response", row.get("text", ""))
            kept = {"audio": row.get("audio_filepath") or row["audio"], "prompt": row.get("prompt", "")}
            record = json.dumps(kept | {"text": text, "response": response}).encode()
            # Not by its path: two manifests that spell it differently must hold out the same clips.
            group = common.stable_hash(str(row.get("speaker", [file.name, file.stat().st_size]))) // 2
            places, lengths = [audio.tell(), pcm.nbytes, rows.tell(), len(record)], [len(text), len(response)]
            index.write(np.array([*places, group, *lengths], np.int64).tobytes())
            audio.write(pcm.tobytes())
            rows.write(record)


def cache_of(source: str, cfg: Config) -> Path:
    path = Path(source).expanduser()
    files = [path, *(file for _, file, _ in read_manifest(path))]
    return common.cached(cfg, "speech_lm", files, [], partial(write_cache, path))


# -------------------------------------------------------------------------------------------------------- data: samples


@lru_cache
def mel_filters(bins: int) -> Tensor:
    """(M, 201): triangles of equal area, evenly spaced on Slaney's scale, which is linear up to 1 kHz and then log."""
    step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(8) / step, bins + 2, dtype=torch.float64)[:, None]
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * torch.exp((mels - 15) * step))
    left, peak, right, hertz = edges[:-2], edges[1:-1], edges[2:], torch.linspace(0, RATE / 2, 201)
    triangles = torch.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak)).clamp(min=0)
    return (triangles * 2 / (right - left)).float()


def log_mel(pcm: np.ndarray, bins: int) -> Tensor:
    """Whisper's features (F, M), for the clip's true length: Whisper itself pads every clip to 30 s."""
    x = F.pad(torch.from_numpy(pcm / np.float32(32768)), (0, max(-len(pcm) % HOP, 2 * HOP - len(pcm))))
    spectrum = torch.stft(x, 400, HOP, window=torch.hann_window(400), return_complex=True)[:, :-1]
    with torch.autocast("cpu", enabled=False):  # evaluation must hear what training heard
        decades = (mel_filters(bins) @ (spectrum.real**2 + spectrum.imag**2)).clamp(min=1e-10).log10()
    return (decades.clamp(min=decades.max() - 8).T + 4) / 4


AUDIO, PAD = -1, -2  # places in the sequence that hold no word
TINY_CONTROLS = {f"<|{name}|>": 256 + i for i, name in enumerate(["system", "user", "assistant", "end"])}
TINY_TEMPLATE = """{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}<|end|>{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""


class TinyTokenizer:
    """A token for each byte, and one for each of a few whole words. It has the methods that we use of a real one."""

    def __init__(self, words: list[str]) -> None:
        self.words = {word: 256 + len(TINY_CONTROLS) + i for i, word in enumerate(words)}
        self.texts = {i: bytes([i]) for i in range(256)} | {i: f" {word}".encode() for word, i in self.words.items()}

    def encode(self, text: str, add_special_tokens: bool) -> Config:
        pieces = [[self.words[word]] if word in self.words else f" {word}".encode() for word in text.split()]
        return Config(ids=[i for piece in pieces for i in piece])

    def decode(self, ids: list[int]) -> str:
        return b"".join(self.texts.get(i, b"") for i in ids).decode(errors="replace")


class Chat:
    """Turns a prompt and a clip or a transcript into the model's input, in the same way for training and for use.

    The LLM's chat template is rendered once, around an empty slot. What goes into the slot is tokenised without the
    control tokens, so a transcript that spells one stays text.
    """

    def __init__(self, cfg: Config, assets: Json) -> None:
        self.cfg, self.sizes, llm = cfg, assets["encoder"], assets["llm"]
        teaches = llm["pretrained"] and tuning(cfg, assets, "llm") != "full"
        check(teaches or cfg.loss != "kl", "loss=kl needs a pretrained LLM that is frozen or under LoRA; use loss=ce")
        self.kl = teaches and cfg.loss != "ce"
        if cfg.llm == "tiny":
            self.tokenizer, controls, template, start = TinyTokenizer(llm["words"]), TINY_CONTROLS, TINY_TEMPLATE, ""
        else:
            self.tokenizer, controls, template, start = read_tokenizer(common.find_model(cfg.llm, llm["revision"])[0])
        slot, turns = "\0", [("system", cfg.system)] * bool(cfg.system)
        turns += [turn for pair in cfg.examples for turn in zip(("user", "assistant"), pair, strict=True)]

        def render(turns: list[tuple[str, str]], reply_next: bool) -> tuple[list[str], list[str]]:
            """The pieces, text and control tokens in turn, before and after the slot."""
            jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
            values = {"add_generation_prompt": reply_next, "bos_token": start, "enable_thinking": False}
            text = jinja.from_string(template).render(values, messages=[{"role": r, "content": c} for r, c in turns])
            before, after = (re.split(f"({'|'.join(map(re.escape, controls))})", half) for half in text.split(slot))
            return before, after

        def ids(pieces: list[str]) -> list[int]:
            return [i for piece in pieces for i in ([controls[piece]] if piece in controls else self.encode(piece))]

        with common.reading(f"the chat template of {cfg.llm}"):
            (*opening, self.left), (self.right, *closing) = render([*turns, ("user", slot)], True)
            self.opening, self.closing = ids(opening), ids(closing)
            self.end = controls[render([("user", "?"), ("assistant", slot)], False)[1][1]]  # what closes a reply
        self.stops = [self.end, *np.ravel(llm.get("eos_token_id") or []).tolist()]
        self.pace = 2 if llm["pretrained"] else 5  # the most tokens that are said in 160 ms: word pieces, or bytes
        self.around(cfg.prompt)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def around(self, prompt: str) -> tuple[str, str]:
        """The text before and after the clip."""
        prompt = prompt or self.cfg.prompt
        check(prompt.count(MARKER) < 2, f"prompt={prompt!r}: there is one clip, so a prompt can have one {MARKER}")
        before, after = (prompt if MARKER in prompt else f"{prompt}\n{MARKER}").strip().split(MARKER)
        return self.left + before, after + self.right

    def room(self, for_transcript: int) -> int:
        """The longest reply. An untrained model never stops, so evaluation allows little more than a transcript."""
        return self.cfg.max_new_tokens or for_transcript + 16 + 256 * (self.cfg.mode == "predict")

    def hearing(self, prompt: str, pcm: np.ndarray) -> Json:
        """The student's input. Each chunk of up to 30 s is encoded by itself, and gives its own audio tokens."""
        chunks = log_mel(pcm, self.sizes["num_mel_bins"]).split(2 * self.sizes["max_source_positions"])
        sizes = [math.ceil(len(chunk) / (2 * self.cfg.stack)) for chunk in chunks]
        before, after = map(self.encode, self.around(prompt))
        ids = self.opening + before + [AUDIO] * sum(sizes) + after + self.closing
        room = self.room(self.pace * math.ceil(len(pcm) / (16 * HOP)))
        return {"chunks": chunks, "sizes": sizes, "student": ids, "room": room}

    def reading(self, prompt: str, text: str) -> Json:
        """The teacher's input."""
        ids = self.opening + self.encode(text.join(self.around(prompt))) + self.closing
        return {"teacher": ids, "room": self.room(2 * len(self.encode(text)))}

    def labels(self, response: str) -> Json:
        return {"labels": [*self.encode(response), self.end][: self.cfg.max_reply_tokens or None]}


def read_tokenizer(folder: Path) -> tuple[Any, dict[str, int], str, str]:
    """A tokenizer that knows no control tokens; those, by their text; the chat template; the token that starts it."""
    spec, settings = (common.read_json(folder / name) for name in ("tokenizer.json", "tokenizer_config.json"))
    own_file = folder / "chat_template.jinja"
    template = own_file.read_text(encoding="utf-8") if own_file.exists() else settings.get("chat_template")
    check(template, f"{folder} has no chat template; use the model's Instruct version")
    with common.reading(folder / "tokenizer.json"):
        plain = json.dumps(spec | {"added_tokens": [], "truncation": None, "padding": None})
        controls = {token["content"]: token["id"] for token in spec["added_tokens"]}
        return common.need("tokenizers", "hub").Tokenizer.from_str(plain), controls, template, settings.get("bos_token")


def held_out(groups: np.ndarray) -> np.ndarray:
    """About a twentieth of the clips: whole speakers or files, in the order of their hashes, if any is small enough."""
    names, sizes = np.unique(groups, return_counts=True)
    small = sizes <= min(len(groups) / 5, 2000)
    if not small.any():
        return np.arange(len(groups)) % max(20, len(groups) // 500) == 1
    before = sizes[small].cumsum() - sizes[small]
    return np.isin(groups, names[small][before < min(len(groups) / 20, 500)])


class Clips:
    """Some usable clips of one manifest. An index is a clip; a sample is a prompt around it, and the reply."""

    def __init__(self, chat: Chat, source: str, part: str, limit: int) -> None:
        if source == "demo":  # it has a manifest for each part, with other voices
            folder = common.demo_data(chat.cfg, "voices", "write_clips", count=chat.cfg.demo_clips)
            name = {"held out": "val", "largest": "largest"}.get(part, "train")
            source, part = str(folder / f"{name}.jsonl"), "all"
        self.chat, self.folder = chat, cache_of(source, chat.cfg)
        self.fingerprint = (self.folder / "fingerprint").read_text()
        _, size, _, _, groups, text_length, reply_length = self.index().T
        faults = {"no sound": size == 0, "over max_seconds": size > 2 * RATE * chat.cfg.max_seconds}
        faults["no text or response"] = reply_length == 0
        faults["no text, which loss=kl needs"] = (text_length == 0) & (reply_length > 0) & chat.kl
        skipped = ", ".join(f"{found.sum()} ({fault})" for fault, found in faults.items() if found.any())
        self.rows = np.flatnonzero(~np.any(list(faults.values()), axis=0))
        check(len(self.rows), f"{source} has no usable clip: {skipped}; mend the manifest, or that setting")
        if skipped and part != "held out":
            common.say(f"{source}: skipped {len(size) - len(self.rows)} of {len(size)} clips: {skipped}")
        if part != "all":
            self.rows = self.rows[held_out(groups[self.rows]) == (part == "held out")]
        self.rows = self.rows[: limit or None]

    def __len__(self) -> int:
        return len(self.rows)

    def index(self) -> np.ndarray:
        return common.mapped(self.folder / "index", "int64", 7)  # as write_cache made it

    def pcm(self, index: int) -> np.ndarray:
        start, size = self.index()[self.rows[index], :2]
        return common.mapped(self.folder / "audio", "uint8")[start : start + size].view(np.int16)

    def row(self, index: int) -> Json:
        start, size = self.index()[self.rows[index], 2:4]
        return json.loads(common.mapped(self.folder / "rows", "uint8")[start : start + size].tobytes())

    def sample(self, index: int, rng: np.random.Generator | None = None) -> Json:
        """For training; or, without `rng`, for validation, which needs no teacher."""
        chat, row, pcm = self.chat, self.row(index), self.pcm(index)
        if rng and chat.cfg.stretch:
            times = np.arange(0, len(pcm), 1 + rng.uniform(-1, 1) * chat.cfg.stretch)
            pcm = np.interp(times, np.arange(len(pcm)), pcm).round().astype(np.int16)
        sample = chat.hearing(row["prompt"], pcm) | chat.labels(row["response"])
        return sample | chat.reading(row["prompt"], row["text"]) if rng and chat.kl else sample


def lay_out(prompts: list[list[int]], replies: list[list[int]]) -> Batch:
    """Token rows, padded on the right. The start that all share is split off, for the LLM to read only once."""
    shared = os.path.commonprefix([prompt[:-1] for prompt in prompts])
    size = [*shared, AUDIO].index(AUDIO)
    rows = [prompt[size:] + reply[:-1] for prompt, reply in zip(prompts, replies, strict=True)]
    longest = max(map(len, rows))
    spans = [range(len(prompt) - size - 1, len(row)) for prompt, row in zip(prompts, rows, strict=True)]
    return {
        "prefix": torch.tensor([prompts[0][:size]]),  # (1, P)
        "ids": torch.tensor([row + [PAD] * (longest - len(row)) for row in rows]),  # (B, L)
        "places": torch.tensor([i * longest + j for i, span in enumerate(spans) for j in span]),  # (N,), in B * L
    }


def collate(samples: list[Json]) -> Batch:
    replies = [sample.get("labels", []) for sample in samples]
    sides = [side for side in ("student", "teacher") if side in samples[0]]
    batch: Batch = {side: lay_out([sample[side] for sample in samples], replies) for side in sides}
    if chunks := [chunk for sample in samples for chunk in sample.get("chunks", [])]:
        batch["mel"] = nn.utils.rnn.pad_sequence(chunks, batch_first=True)  # (C, F, M)
        batch["frames"] = torch.tensor([len(chunk) for chunk in chunks])
        sizes = torch.tensor([size for sample in samples for size in sample["sizes"]])
        batch["heard"] = within(sizes, int(sizes.max())).flatten().nonzero()[:, 0]  # audio tokens that are no padding
    batch["labels"] = torch.tensor([token for reply in replies for token in reply])  # (N,)
    batch["ends"] = torch.tensor([len(reply) for reply in replies]).cumsum(0) - 1  # (B,), in N
    return batch | {"counts": {"reply": len(batch["labels"]), "end": len(samples)}}


def load_data(cfg: Config, run: common.Run) -> tuple[list[Clips], dict[str, Clips], Json]:
    """The training sets, the validation sets by name, and the assets: all that the weights need beside them."""
    assets = run.saved.assets if run.saved else describe_model(cfg)
    chat = Chat(cfg, assets)
    if cfg.mode == "prepare" and assets["llm"].get("words"):
        taught_llm(cfg, assets)
    train_sets, val_sets = common.data_sets(cfg, partial(Clips, chat))
    demos = {name: "held out" for name, path in common.val_sources(cfg.val_data).items() if path == "demo"}
    demos |= {"largest": "largest"} if "demo" in common.sources(cfg.data) and not cfg.val_data else {}
    val_sets |= {name: Clips(chat, "demo", part, cfg.val_max_samples) for name, part in demos.items() if val_sets}
    return train_sets, val_sets, assets


# ---------------------------------------------------------------------------------------------------------------- model


def describe_model(cfg: Config) -> Json:
    """The assets: each tower's sizes, under the names that transformers gives them, and its revision."""
    taught = "demo" in common.sources(cfg.data) and cfg.text_steps > 0
    words = common.demo("voices").WORDS if taught and cfg.llm == "tiny" else []
    encoder: Json = {"model_type": "whisper", "pretrained": False, "num_mel_bins": 80, "max_source_positions": 1500}
    encoder |= {"d_model": cfg.width, "encoder_ffn_dim": 2 * cfg.width, "encoder_layers": 2}
    encoder |= {"encoder_attention_heads": max(cfg.width // 32, 1)}
    llm: Json = {"model_type": "llama", "pretrained": taught, "words": words, "rope_theta": 1000.0}
    llm |= {"hidden_size": cfg.width, "intermediate_size": 2 * cfg.width, "num_hidden_layers": 3}
    llm |= {"num_attention_heads": cfg.width // 16, "vocab_size": 256 + len(TINY_CONTROLS) + len(words)}
    assets = {"encoder": encoder, "llm": llm}
    for tower, families in (("encoder", ["whisper"]), ("llm", ["llama", "qwen2", "qwen3"])):
        if (name := getattr(cfg, tower)) != "tiny":
            folder, revision = common.find_model(name)
            assets[tower] = common.read_config(folder) | {"pretrained": True, "revision": revision}
        family = assets[tower].get("model_type")
        check(family in families, f"{name} is a {family} model; {tower} takes one of {families}")
    llm = assets["llm"] = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False} | assets["llm"]
    rope = llm.get("rope_parameters") or llm.get("rope_scaling") or {}
    llm["rope"] = {"rope_type": rope.get("type", "default"), "rope_theta": llm.get("rope_theta", 10_000.0)} | rope
    llm["head_dim"] = llm.get("head_dim", llm["hidden_size"] // llm["num_attention_heads"])
    llm.setdefault("num_key_value_heads", llm["num_attention_heads"])
    foreign = list(filter(llm.get, ["attention_bias", "mlp_bias", "use_sliding_window", "quantization_config"]))
    foreign += {llm["rope"]["rope_type"]} - {"default", "llama3"}
    check(not foreign, f"{cfg.llm} has {foreign}, which this recipe lacks; use the model as first released")
    return assets


def tuning(cfg: Config, assets: Json, tower: str) -> str:
    chosen, pretrained = getattr(cfg, f"{tower}_tuning"), assets[tower]["pretrained"]
    return chosen if chosen != "auto" else "frozen" if pretrained else "full"


class LoRALinear(nn.Linear):
    """A linear layer, plus a low-rank update B A if rank > 0 (Hu et al. 2021)."""

    def __init__(self, inputs: int, outputs: int, bias: bool, rank: int, alpha: float) -> None:
        super().__init__(inputs, outputs, bias)
        self.scale = alpha / rank if rank else 0.0
        if rank:
            self.lora_a = nn.Parameter(torch.empty(rank, inputs))
            self.lora_b = nn.Parameter(torch.empty(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y + F.linear(F.linear(x, self.lora_a) * self.scale, self.lora_b) if self.scale else y


Linear = Callable[[str, int, int, bool], nn.Module]  # makes a layer from its name, inputs, outputs and bias


def linears(cfg: Config, adapted: bool) -> Linear:
    ranks = dict.fromkeys(cfg.lora_targets, cfg.lora_rank if adapted else 0)
    return lambda name, inputs, outputs, bias: LoRALinear(inputs, outputs, bias, ranks.get(name, 0), cfg.lora_alpha)


def adapters(module: nn.Module) -> list[LoRALinear]:
    return [layer for layer in module.modules() if isinstance(layer, LoRALinear) and layer.scale]


@contextmanager
def without_adapters(module: nn.Module) -> Iterator[None]:
    scales = {layer: layer.scale for layer in adapters(module)}
    for layer in scales:
        layer.scale = 0.0
    yield
    for layer, scale in scales.items():
        layer.scale = scale


@torch.no_grad()
def merge_adapters(module: nn.Module) -> None:
    """For inference: W + B A is one matrix, so the adapters cost nothing. In bf16, B A would be rounded away."""
    for layer in (layer for layer in adapters(module) if layer.weight.dtype == torch.float32):
        layer.weight += layer.scale * layer.lora_b @ layer.lora_a
        layer.scale = 0.0


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + half) of a head by an angle that grows with the position (Su et al. 2021).

    (a, b) becomes (a cos - b sin, b cos + a sin). The minus comes with the angles: those of the first half are negated.
    """
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).type_as(x)


def splice(x: Tensor, places: Tensor, vectors: Tensor) -> Tensor:
    """x (B, L, D), with `vectors` (..., D) in turn where `places` (B, L) is true. masked_scatter would stall a GPU."""
    turn = (places.flatten().cumsum(dim=0) - 1).clamp(min=0).view_as(places)
    return torch.where(places[..., None], F.embedding(turn, vectors.flatten(0, -2).type_as(x)), x)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)  # (B, L, width) -> (B, heads, L, head size)


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """(B, heads, L, head size) three times -> (B, L, width)"""
    if q.is_cpu and q.requires_grad:  # a CPU's backward pass is several times faster in fp32
        q, k, v = q.float(), k.float(), v.float()
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


def within(lengths: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=lengths.device) < lengths[:, None]  # (C,) -> (C, size), false on padding


class EncoderBlock(nn.Module):
    def __init__(self, arch: Config, linear: Linear) -> None:
        super().__init__()
        width, inner, self.heads = arch.d_model, arch.encoder_ffn_dim, arch.encoder_attention_heads
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        square = [linear(f"{name}_proj", width, width, name != "k") for name in ("q", "k", "v", "out")]
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = square
        self.fc1, self.fc2 = linear("fc1", width, inner, True), linear("fc2", inner, width, True)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        h = self.self_attn_layer_norm(x)
        q, k, v = (split_heads(proj(h), self.heads) for proj in (self.q_proj, self.k_proj, self.v_proj))
        x = x + self.out_proj(attention(q, k, v, attn_mask=visible))
        return x + self.fc2(F.gelu(self.fc1(self.final_layer_norm(x))))


class Encoder(nn.Module):
    """Whisper's: two convolutions that halve the frame rate, then a bidirectional transformer."""

    def __init__(self, arch: Config, linear: Linear) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(arch.num_mel_bins, arch.d_model, 3, padding=1)
        self.conv2 = nn.Conv1d(arch.d_model, arch.d_model, 3, padding=1, stride=2)
        self.embed_positions = nn.Embedding(arch.max_source_positions, arch.d_model)
        self.layers = nn.ModuleList(EncoderBlock(arch, linear) for _ in range(arch.encoder_layers))
        self.layer_norm = nn.LayerNorm(arch.d_model)

    def forward(self, mel: Tensor, frames: Tensor) -> Tensor:
        """(C, F, M) -> (C, F / 2, E). Padding is zeroed wherever a real frame, or the projector, could see it."""
        x = F.gelu(self.conv1(mel.mT)) * within(frames, mel.shape[1])[:, None]
        x = F.gelu(self.conv2(x)).mT
        x, real = (x + self.embed_positions.weight[: x.shape[1]]).contiguous(), within((frames + 1) // 2, x.shape[1])
        for layer in self.layers:
            x = layer(x, real[:, None, None])
        return self.layer_norm(x) * real[..., None]


class Projector(nn.Module):
    def __init__(self, stack: int, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.stack = stack
        self.ln_pre, self.linear_1 = nn.RMSNorm(stack * inputs, 1e-6), nn.Linear(stack * inputs, width, bias=False)
        self.ln_mid, self.linear_2 = nn.RMSNorm(width // 2, 1e-6), nn.Linear(width // 2, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """(C, F / 2, E) -> (C, audio tokens, D)"""
        x = F.pad(x, (0, 0, 0, -x.shape[1] % self.stack)).reshape(len(x), -1, self.stack * x.shape[2])
        value, gate = self.linear_1(self.ln_pre(x)).chunk(2, dim=-1)
        return self.linear_2(self.ln_mid((value * F.silu(gate)).float()))


KeysValues = tuple[Tensor, Tensor]  # of the tokens so far: each (B or 1, kv heads, tokens, head size)


class DecoderBlock(nn.Module):
    """Llama's block. Qwen2.5 adds biases to q, k and v; Qwen3 normalises each head's q and k."""

    def __init__(self, arch: Config, linear: Linear) -> None:
        super().__init__()
        width, inner, size, eps = arch.hidden_size, arch.intermediate_size, arch.head_dim, arch.rms_norm_eps
        self.heads, self.kv_heads, bias = arch.num_attention_heads, arch.num_key_value_heads, arch.model_type == "qwen2"
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        self.q_proj = linear("q_proj", width, self.heads * size, bias)
        self.k_proj, self.v_proj = (linear(name, width, self.kv_heads * size, bias) for name in ("k_proj", "v_proj"))
        self.o_proj = linear("o_proj", self.heads * size, width, False)
        head_norm = nn.RMSNorm if arch.model_type == "qwen3" else nn.Identity
        self.q_norm, self.k_norm = head_norm(size, eps), head_norm(size, eps)
        self.gate_proj, self.up_proj = (linear(name, width, inner, False) for name in ("gate_proj", "up_proj"))
        self.down_proj = linear("down_proj", inner, width, False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, visible: Tensor, past: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        h = self.input_layernorm(x)
        v = split_heads(self.v_proj(h), self.kv_heads)
        q = rotary(self.q_norm(split_heads(self.q_proj(h), self.heads).float()), cos, sin).type_as(v)
        k = rotary(self.k_norm(split_heads(self.k_proj(h), self.kv_heads).float()), cos, sin).type_as(v)
        if past is not None:
            k, v = (torch.cat([old.expand(len(x), -1, -1, -1), new], 2) for old, new in zip(past, (k, v), strict=True))
        # Not enable_gqa: together with a mask, it would rule out a GPU's fused kernels.
        keys, values = (t.repeat_interleave(self.heads // self.kv_heads, dim=1) for t in (k, v))
        x = x + self.o_proj(attention(q, keys, values, attn_mask=visible))
        h = self.post_attention_layernorm(x)
        return x + self.down_proj(F.silu(self.gate_proj(h)) * self.up_proj(h)), (k, v)


Cache = tuple[Tensor, Sequence[KeysValues | None]]  # which tokens so far are no padding (B or 1, tokens); each layer's


class LLM(nn.Module):
    def __init__(self, arch: Config, linear: Linear) -> None:
        super().__init__()
        self.arch, self.embed_tokens = arch, nn.Embedding(arch.vocab_size, arch.hidden_size)
        self.layers = nn.ModuleList(DecoderBlock(arch, linear) for _ in range(arch.num_hidden_layers))
        self.norm = nn.RMSNorm(arch.hidden_size, arch.rms_norm_eps)
        self.lm_head = None if arch.tie_word_embeddings else nn.Linear(arch.hidden_size, arch.vocab_size, bias=False)

    def frequencies(self, device: torch.device) -> Tensor:
        size, rope = self.arch.head_dim, self.arch.rope
        omega = rope["rope_theta"] ** -(torch.arange(0, size, 2, device=device) / size)
        if rope["rope_type"] == "default":
            return omega
        # Llama 3 slows the waves that were longer than its first context, keeps the short ones, and blends between.
        turns = rope["original_max_position_embeddings"] * omega / (2 * math.pi)
        kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        return torch.lerp(omega / rope["factor"], omega, kept.clamp(0, 1))

    def extend(self, ids: Tensor, cache: Cache | None, audio: Tensor | None = None) -> tuple[Tensor, Cache]:
        """Read (B, L) more tokens. Padding may lie anywhere: nothing sees it, and it takes up no position."""
        x = self.embed_tokens(ids.clamp(min=0)).float()
        if audio is not None:
            x = splice(x, ids == AUDIO, audio)
        real, pasts = cache or (ids[:, :0].bool(), [None] * len(self.layers))
        old, real = real.shape[1], torch.cat([real.expand(len(ids), -1), ids != PAD], dim=1)
        omega = self.frequencies(x.device)
        angles = (real.cumsum(dim=1)[:, None, old:, None] - 1) * torch.cat([-omega, omega])  # (B, 1, L, head size)
        visible = real[:, None, None].expand(-1, 1, ids.shape[1], -1).tril(old)  # (B, 1, L, old + L)
        cos, sin, presents = angles.cos(), angles.sin(), []
        for layer, past in zip(self.layers, pasts, strict=True):
            x, present = layer(x, cos, sin, visible, past)
            presents.append(present)
        return x, (real, presents)

    def head(self, x: Tensor) -> Tensor:
        return F.linear(self.norm(x), (self.lm_head or self.embed_tokens).weight).float()

    def forward(self, tokens: Batch, audio: Tensor | None = None) -> tuple[Tensor, Cache]:
        """Logits (N, V) at the places that predict a label, and nowhere else: all of them would fill the memory."""
        _, cache = self.extend(tokens["prefix"], None)
        x, cache = self.extend(tokens["ids"], cache, audio)
        return self.head(x.flatten(0, 1)[tokens["places"]]), cache


class Model(nn.Module):
    def __init__(self, cfg: Config, assets: Json, bf16: bool = False) -> None:
        super().__init__()
        self.cfg, self.assets, encoder, llm = cfg, assets, Config(**assets["encoder"]), Config(**assets["llm"])
        self.encoder = Encoder(encoder, linears(cfg, cfg.encoder_tuning == "lora"))
        self.projector = Projector(cfg.stack, encoder.d_model, cfg.projector_width, llm.hidden_size)
        self.llm = LLM(llm, linears(cfg, cfg.llm_tuning == "lora"))
        self.blocks = [*self.encoder.layers, *self.llm.layers]  # what FSDP shards by
        for tower, module in (("encoder", self.encoder), ("llm", self.llm)):
            how, public = tuning(cfg, assets, tower), "revision" in assets[tower]
            check(how != "lora" or adapters(module), f"lora_targets names no layer of the {tower}; add q_proj")
            for name, parameter in module.named_parameters():
                parameter.requires_grad = "lora" in name or (how == "full" and "positions" not in name)
                # Autocast would round these in every pass, so they may as well take half the room.
                if bf16 and public and not parameter.requires_grad and re.search(r"(proj|fc\d|tokens|head)\.w", name):
                    parameter.data = parameter.data.bfloat16()

    def listen(self, batch: Batch) -> tuple[Tensor, Cache]:
        audio = self.projector(self.encoder(batch["mel"], batch["frames"]))
        return self.llm(batch["student"], audio.flatten(0, 1)[batch["heard"]])

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The student's logits (N, V), and the teacher's if the batch has transcripts."""
        with torch.no_grad(), without_adapters(self.llm):
            teacher = self.llm(batch["teacher"])[0] if "teacher" in batch else None
        return self.listen(batch)[0], teacher

    def generate(self, batch: Batch, stops: list[int], most: int) -> list[list[int]]:
        """Greedy replies to the clips, or to the transcripts if there are none. Each step reads one new token."""
        logits, cache = self.listen(batch) if "student" in batch else self.llm(batch["teacher"])
        tokens = logits.argmax(dim=-1, keepdim=True)  # (B, tokens so far)
        while tokens.shape[1] < most and not torch.isin(tokens, tokens.new_tensor(stops)).any(dim=1).all():
            x, cache = self.llm.extend(tokens[:, -1:], cache)
            tokens = torch.cat([tokens, self.llm.head(x).argmax(dim=-1)], dim=1)
        return [list(takewhile(lambda token: token not in stops, row)) for row in tokens.tolist()]


def public_weights(model: Model) -> common.Weights:
    """The public towers' tensors, under our names."""
    base: common.Weights = {}
    for tower, prefix in (("encoder", r"^(model\.)?encoder\."), ("llm", r"^(model\.)?")):
        if (name := getattr(model.cfg, tower)) != "tiny":
            renames = {prefix: f"{tower}.", r"self_attn\.|mlp\.": ""}
            needed = getattr(model, tower).state_dict(prefix=f"{tower}.")
            base |= common.read_public(name, model.assets[tower]["revision"], renames, needed)
    return base


def init_tensor(name: str, shape: torch.Size, model: Model | None = None) -> Tensor:
    """A fresh value for a parameter that no checkpoint or public model provides. The demo's LLM is taught first."""
    if model and model.assets["llm"].get("words") and name.startswith("llm") and "lora" not in name:
        return common.read_weights(taught_llm(model.cfg, model.assets))[name].read(...)
    if "embed_positions" in name:
        angles = torch.arange(shape[0])[:, None] * 10_000 ** -torch.linspace(0, 1, shape[1] // 2)
        return 0.1 * torch.cat([angles.sin(), angles.cos()], dim=1)  # Whisper's, but faint beside the sound
    if name.endswith(("bias", "lora_b")):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.full(shape, 0.4 if name.startswith("projector") else 1.0)
    return torch.randn(shape) / math.sqrt(math.prod(shape[1:]))


def taught_llm(cfg: Config, assets: Json) -> Path:
    """The demo's stand-in for a download: an LLM that follows a few instructions, and has never heard a sound."""
    voices, chat = common.demo("voices"), Chat(cfg, assets)

    def loss(llm: LLM, lessons: list[tuple[str, str, str]]) -> Tensor:
        batch = collate([chat.reading(prompt, text) | chat.labels(reply) for prompt, text, reply in lessons])
        return F.cross_entropy(llm(batch["teacher"])[0], batch["labels"])

    def teach(folder: Path) -> None:
        torch.manual_seed(cfg.seed)
        llm = LLM(Config(**assets["llm"]), linears(cfg, adapted=False))
        llm.load_state_dict({name: init_tensor(name, p.shape) for name, p in llm.named_parameters()})
        voices.teach(llm, partial(loss, llm), cfg.text_steps, cfg.seed)
        save_file(llm.state_dict(prefix="llm."), folder / "model.safetensors")

    settings = [assets["llm"], cfg.text_steps, cfg.seed, chat.opening]
    return common.cached(cfg, "tiny_llm", [Path(voices.__file__), Path(__file__)], settings, teach)


# ----------------------------------------------------------------------------------------------------------------- loss


def loss_sums(logits: tuple[Tensor, Tensor | None], batch: Batch, cfg: Config) -> dict[str, Tensor]:
    """Sums, never means: main divides by the number of labelled tokens, or of replies, in the whole batch."""
    student, teacher = logits
    if teacher is None:
        return {"reply": F.cross_entropy(student, batch["labels"], reduction="sum")}
    log_q, log_p = (F.log_softmax(x / cfg.temperature, dim=-1) for x in (student, teacher))
    kl = (log_p.exp() * (log_p - log_q)).sum(dim=-1)  # (N,)
    return {"reply": kl.sum(), "end": cfg.end_weight * kl[batch["ends"]].sum()}


# ----------------------------------------------------------------------------------------------------------- evaluation

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Burmese, kana, Han


def normalise(text: str) -> str:
    """Lower case, without punctuation. Combining marks stay: in Hindi they are the vowels."""
    text = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    text = " ".join("".join(" " if unicodedata.category(c)[0] == "P" else c for c in text).split())
    return re.sub(f" (?=[{UNSPACED}])|(?<=[{UNSPACED}]) ", "", text)


def split_words(text: str) -> list[str]:
    return re.findall(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", normalise(text))  # where there are no spaces, characters


def edit_distance(a: Sequence[str], b: Sequence[str]) -> int:
    """Levenshtein's table, a row at a time. The running minimum does the insertions."""
    row = steps = np.arange(len(b) + 1)
    others = np.array(list(b), str)
    for item in a:
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (others != item))])
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


def error_rate(references: list[str], hypotheses: list[str], units: Callable[[str], Sequence[str]]) -> float:
    pairs = [(units(a), units(b)) for a, b in zip(references, hypotheses, strict=True)]
    return sum(edit_distance(a, b) for a, b in pairs) / max(sum(len(a) for a, _ in pairs), 1)


def replies(model: Model, chat: Chat, samples: list[Json]) -> list[str]:
    batch = common.to_device(collate(samples), model.llm.norm.weight.device)
    rows = model.generate(batch, chat.stops, max(sample["room"] for sample in samples))
    return [chat.tokenizer.decode(row[: sample["room"]]).strip() for row, sample in zip(rows, samples, strict=True)]


def reply_to_all(
    model: Model, chat: Chat, run: common.Run, jobs: list[Any], sample: Callable[[Any], Json]
) -> list[str]:
    return common.in_batches(run, jobs, "generating", lambda some: replies(model, chat, [*map(sample, some)]))


def write_jsonl(path: Path, rows: list[Json]) -> None:
    if common.RANK == 0:
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def draw_clip(pcm: np.ndarray, title: str, figure: Any) -> None:
    axes = figure.subplots(subplot_kw={"xlabel": "seconds", "ylabel": "mel bin"})
    axes.imshow(log_mel(pcm, 80).T.numpy(), "magma", origin="lower", aspect="auto", extent=(0, len(pcm) / RATE, 0, 80))
    axes.set_title(title, parse_math=False)


def score_set(model: Model, clips: Clips, run: common.Run, name: str) -> Json:
    cfg, chat, rows = run.cfg, clips.chat, [clips.row(i) for i in range(len(clips))]

    def losses(indices: range) -> list[list[float]]:
        batch = common.to_device(collate(samples := [clips.sample(i) for i in indices]), run.device)
        each = F.cross_entropy(model(batch)[0], batch["labels"], reduction="none")
        return [x.tolist() for x in each.split([len(sample["labels"]) for sample in samples])]

    loss = np.concatenate(common.in_batches(run, range(len(clips)), "validation", losses)).mean()
    # The control gives each row another's clip. Where their prompts are the same, that reply is known already.
    order = np.random.default_rng(0).permutation(len(rows))
    others = np.roll(order, 1)[order.argsort()]
    own, shuffled = ([(r["prompt"], i) for r, i in zip(rows, x, strict=True)] for x in (range(len(rows)), others))
    jobs = list(dict.fromkeys(own + shuffled))
    heard = reply_to_all(model, chat, run, jobs, lambda job: chat.hearing(job[0], clips.pcm(job[1])))
    reply, references = dict(zip(jobs, heard, strict=True)), [row["response"] for row in rows]
    guesses = {"": [reply[job] for job in own]}
    if len(rows) > 1:
        guesses["_shuffled_audio"] = [reply[job] for job in shuffled]
        guesses["_constant"] = [Counter(references).most_common(1)[0][0]] * len(rows)
    if chat.kl:  # the student can be no better than this
        with without_adapters(model.llm):
            guesses["_teacher"] = reply_to_all(model, chat, run, rows, lambda r: chat.reading(r["prompt"], r["text"]))

    metrics = {f"wer{kind}": error_rate(references, texts, split_words) for kind, texts in guesses.items()}
    metrics["cer"] = error_rate(references, guesses[""], normalise)
    if cfg.bleu:
        with common.reading(f"sacrebleu's tokenizer for bleu={cfg.bleu}"):
            bleu = common.need("sacrebleu", "bleu").BLEU(trg_lang=cfg.bleu)
        metrics |= {f"bleu{kind}": bleu.corpus_score(texts, [references]).score for kind, texts in guesses.items()}
    listed = [{"audio": r["audio"], "prompt": r["prompt"] or cfg.prompt, "reference": r["response"]} for r in rows]
    listed = [row | {"hypothesis": text} for row, text in zip(listed, guesses[""], strict=True)]
    write_jsonl(run.path(f"hypotheses {name}", ".jsonl"), listed)
    title = "{prompt:.60}\nwanted: {reference:.80}\nreply: {hypothesis:.80}".format(**listed[0])
    common.figure(run.path(f"clip {name}", ".png"), 8, 3, partial(draw_clip, clips.pcm(0), title))
    return metrics | {"loss": float(loss), "samples": len(rows)}


def evaluate(model: Model, val_sets: dict[str, Clips], run: common.Run) -> dict[str, Json]:
    return {name: score_set(model, clips, run, name) for name, clips in val_sets.items()}


# ----------------------------------------------------------------------------------------------------------- prediction

SOUNDS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif", ".au", ".sph")


def clip_to_hear(chat: Chat, prompt: str, pcm: np.ndarray, where: Any) -> Json:
    check(len(pcm) <= 600 * RATE, f"{where} lasts over 600 s, or 3,750 tokens; cut it up, by offset and duration")
    return chat.hearing(prompt, pcm)


class Listener:
    """A trained model for your own program: listener("clip.wav") is its reply."""

    def __init__(self, model: Model) -> None:
        self.model, self.chat = model, Chat(model.cfg, model.assets)
        merge_adapters(model)

    @classmethod
    def load(cls, path: str | Path, device: str = "cpu", **settings: Any) -> "Listener":
        """From final/, a run folder or a hub name. `settings` are keys such as system and max_new_tokens."""
        return cls(common.load_model(__name__, path, device, settings))

    @torch.no_grad()
    def __call__(self, sound: str | Path | np.ndarray, prompt: str = "", rate: int = RATE) -> str:
        """`sound` is a file, or floats from -1 to 1 at `rate`: (samples,) or (samples, channels)."""
        if isinstance(sound, np.ndarray):
            valid = sound.dtype.kind == "f" and sound.size and (sound.ndim == 1 or sound.shape[1:] <= (8,))
            check(valid, "sound must be floats from -1 to 1, of shape (samples,) or (samples, channels)")
            pcm = to_pcm(sound.reshape(len(sound), -1), rate)
        else:
            pcm = read_audio(Path(sound), {})
        return replies(self.model, self.chat, [clip_to_hear(self.chat, prompt, pcm, "the clip")])[0]


def predict(model: Model, run: common.Run) -> None:
    """The reply to a clip, to each in a folder, or to each row of a manifest."""
    path, chat = run.input("a clip, a folder of them or a manifest"), Listener(model).chat
    if path.is_dir() or path.suffix.lower() in SOUNDS:
        files = [path] if path.is_file() else sorted(f for f in path.rglob("[!.]*") if f.suffix.lower() in SOUNDS)
        check(files, f"{path} has no file that ends in one of {SOUNDS}; name a folder that does")
        jobs: list[tuple[Path, Json]] = [(file, {"audio_filepath": str(file)}) for file in files]
    else:
        jobs = [(file, row) for _, file, row in read_manifest(path)]
    output = run.output("replies.jsonl")
    texts = reply_to_all(
        model, chat, run, jobs, lambda job: clip_to_hear(chat, job[1].get("prompt", ""), read_audio(*job), job[0])
    )
    write_jsonl(output, [row | {"hypothesis": text} for (_, row), text in zip(jobs, texts, strict=True)])
    common.say(f"wrote {output}" + (f"\n{texts[0]}" if len(texts) == 1 else f", with {len(texts)} replies"))


# ----------------------------------------------------------------------------------------------------------------- main


def param_groups(model: Model, cfg: Config) -> list[Json]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "peak_lr": cfg.lr, "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "peak_lr": cfg.lr, "weight_decay": 0.0},
    ]


def main(cfg: Config, run: common.Run) -> None:
    train_sets, val_sets, assets = load_data(cfg, run)
    if cfg.mode == "prepare":
        return common.say(f"ready: {sum(map(len, train_sets)):,} training clips, cached in {cfg.cache_dir}")
    with torch.device("meta"):  # shapes only: each rank then fills in its own rows
        model = Model(cfg, assets, run.bf16)
    net = common.distribute(run, model, partial(init_tensor, model=model), public_weights(model))
    if cfg.mode != "train":
        with common.evaluating(run, model):
            return predict(model, run) if cfg.mode == "predict" else run.log_eval(0, evaluate(model, val_sets, run))

    optimizer = torch.optim.AdamW(param_groups(model, cfg), betas=tuple(cfg.betas), fused=True)
    stream = common.Stream(cfg, train_sets, collate)
    step = run.resume(model, optimizer, stream)
    loader = common.train_loader(run, stream, step)
    while not run.stopping(step):
        if run.eval_due(step):
            with common.evaluating(run, model):
                run.log_eval(step, evaluate(model, val_sets, run))
        if step == run.steps:
            return run.finish(try_next="mode=predict input=CLIP.wav")

        batches, counts = next(loader)
        for batch in batches:
            with common.sync_gradients(net, batch is batches[-1]):
                with run.autocast():
                    sums = loss_sums(net(batch), batch, cfg)
                terms = {key: batch["weight"] * sums[key] / max(counts[key], 1) for key in sums}
                loss = torch.stack(list(terms.values())).sum()
                (loss * common.WORLD_SIZE).backward()  # DDP and FSDP average over the ranks, and we want the sum
            run.add_losses(terms)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * common.lr_factor(run, step)
        optimizer.step()
        optimizer.zero_grad()
        step += 1

        run.log_train(step, grad_norm)
        if run.save_due(step):
            run.save(step)


if __name__ == "__main__":
    common.launch(main, config, KEYS)
