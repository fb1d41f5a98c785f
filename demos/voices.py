"""Strings of one to five digits, spoken by a formant synthesiser in many voices, as WAV files with manifests.

    python demos/voices.py out/voices

train.jsonl asks to transcribe or to reverse each string. val.jsonl and largest.jsonl have other voices; the first asks
to transcribe, and the second for the largest digit, which no training clip does. `lesson` gives all the instructions as
text, for the tiny LLM that stands in for a download.
"""

import argparse
import json
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

RATE, HOP = 16_000, 160
DIGITS = {
    "zero": "z ih r ow uw",
    "one": "w ah n",
    "two": "- t uw",
    "three": "th r iy",
    "four": "f ow r",
    "five": "f aa iy v",
    "six": "s ih - k s",
    "seven": "s eh v ah n",
    "eight": "eh iy - t",
    "nine": "n aa iy n",
}
PHONEMES = {  # three formants in Hz, loudness of the voice, loudness and centre of the hiss, length in 10 ms
    "iy": (280, 2250, 3000, 1.0, 0.0, 4000, 10),
    "ih": (400, 1950, 2550, 1.0, 0.0, 4000, 8),
    "eh": (550, 1800, 2500, 1.0, 0.0, 4000, 10),
    "aa": (730, 1150, 2450, 1.0, 0.0, 4000, 11),
    "ah": (630, 1200, 2400, 1.0, 0.0, 4000, 9),
    "ow": (520, 880, 2400, 1.0, 0.0, 4000, 11),
    "uw": (310, 900, 2250, 0.9, 0.0, 4000, 12),
    "r": (380, 1150, 1500, 0.7, 0.0, 4000, 7),
    "w": (300, 620, 2200, 0.6, 0.0, 4000, 7),
    "n": (260, 1500, 2600, 0.3, 0.0, 4000, 7),
    "v": (250, 1100, 2200, 0.2, 0.08, 6500, 5),
    "z": (250, 1600, 2600, 0.2, 0.3, 5500, 7),
    "s": (350, 1600, 2600, 0.0, 0.5, 5500, 8),
    "f": (350, 1100, 2200, 0.0, 0.12, 6500, 8),
    "th": (350, 1400, 2600, 0.0, 0.1, 4800, 8),
    "t": (400, 1700, 2600, 0.0, 0.5, 4000, 4),
    "k": (350, 1900, 2400, 0.0, 0.4, 2000, 3),
    "-": (400, 1500, 2500, 0.0, 0.0, 4000, 4),  # silence
}
NAMES = list(DIGITS)
INSTRUCTIONS: dict[str, Callable[[list[str]], list[str]]] = {
    "Transcribe": list,
    "Reverse": lambda digits: digits[::-1],
    "Largest": lambda digits: [max(digits, key=NAMES.index)],
    "Count": lambda digits: [NAMES[len(digits)]],
}
WORDS = [*NAMES, *INSTRUCTIONS, "uh"]  # the tiny LLM has a token for each


def random_digits(rng: np.random.Generator) -> list[str]:
    return [NAMES[i] for i in rng.integers(10, size=rng.integers(1, 6))]


def lesson(rng: np.random.Generator) -> tuple[str, str, str]:
    """An instruction, a text and the reply. Most texts stammer: speech, too, takes several tokens a word."""
    digits, instruction = random_digits(rng), list(INSTRUCTIONS)[rng.integers(len(INSTRUCTIONS))]
    fillers = rng.integers(4, size=len(digits) + 1) * (rng.random() < 0.75)
    text = " ".join("uh " * count + digit for count, digit in zip(fillers, [*digits, ""], strict=True))
    return instruction, " ".join(text.split()), " ".join(INSTRUCTIONS[instruction](digits))


def speak(digits: list[str], voice: int, rng: np.random.Generator) -> np.ndarray:
    """Samples from -1 to 1. A buzz goes through the three resonances of a vocal tract, and a hiss is added."""
    low, high = [85, 0.88, 0.8, 0.002], [250, 1.18, 1.25, 0.02]
    pitch, tract, pace, room_noise = np.random.default_rng(voice).uniform(low, high)
    sounds = [sound for digit in digits for sound in ["-"] * rng.integers(1, 3) + DIGITS[digit].split()] + ["-"]
    targets = np.array([PHONEMES[sound] for sound in sounds]) * rng.uniform(0.95, 1.05, (len(sounds), 7))
    held = np.repeat(targets[:, :6], np.ceil(targets[:, 6] * pace).astype(int), axis=0)
    held = np.pad(held, ((1, 1), (0, 0)), "edge")
    tracks = torch.tensor(held[:-2] + held[1:-1] + held[2:], dtype=torch.float32).T / 3  # (6, frames): a mouth glides
    formants, (voicing, hiss, centre) = tracks[:3, None] * tract, tracks[3:]

    size, hertz = (tracks.shape[1] - 1) * HOP, torch.linspace(0, RATE / 2, 161)[:, None]
    cycles = torch.linspace(pitch * 1.1, pitch * 0.9, size).cumsum(0) / RATE  # the pitch falls, as in a statement
    buzz, noise = cycles.floor().diff(prepend=cycles[:1] * 0), torch.from_numpy(rng.standard_normal(size, np.float32))
    window = torch.hann_window(2 * HOP)
    spectra = torch.stft(torch.stack([buzz, noise]), 2 * HOP, HOP, window=window, return_complex=True)
    resonances = (torch.tensor([1, 0.6, 0.3])[:, None, None] / (1 + ((hertz - formants) / 70) ** 2)).sum(dim=0)
    band = 0.1 / (1 + ((hertz - centre * tract) / 900) ** 2)
    sound = torch.istft(spectra[0] * voicing * resonances + spectra[1] * hiss * band, 2 * HOP, HOP, window=window)
    return (rng.uniform(0.2, 0.8) * (sound / sound.abs().max() + room_noise * noise.flip(0))).numpy()


def teach(
    llm: torch.nn.Module, loss: Callable[[list[tuple[str, str, str]]], torch.Tensor], steps: int, seed: int
) -> None:
    """Train an LLM on lessons, as text."""
    rng = np.random.default_rng(seed)
    optimizer = torch.optim.AdamW(llm.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    for step in tqdm(range(steps), "teaching the tiny LLM from text", leave=False, disable=None):
        loss([lesson(rng) for _ in range(32)]).backward()
        torch.nn.utils.clip_grad_norm_(llm.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 50, 1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()


def write_clips(folder: Path, count: int) -> None:
    """`count` training clips from voices 0 to 199, and an eighth as many, or 24, from 40 other voices."""
    (folder / "clips").mkdir(parents=True)
    manifests: dict[str, list[dict[str, str]]] = {"train": [], "val": [], "largest": []}
    for number in tqdm(range(count + max(count // 8, 24)), "speaking", leave=False, disable=None):
        rng, training = np.random.default_rng([number, 1]), number < count
        digits, voice = random_digits(rng), number % 200 if training else 200 + number % 40
        row = {"audio_filepath": f"clips/{number:05d}.wav", "text": " ".join(digits), "speaker": f"voice {voice}"}
        with wave.open(str(folder / row["audio_filepath"]), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((speak(digits, voice, rng) * 32767).astype(np.int16).tobytes())
        other = "Reverse" if training else "Largest"
        asked = row | {"prompt": other, "response": " ".join(INSTRUCTIONS[other](digits))}
        manifests["train" if training else "val"].append(row)
        manifests["train" if training else "largest"].append(asked)
    for name, rows in manifests.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder to write")
    parser.add_argument("--clips", type=int, default=4000, help="training clips")
    args = parser.parse_args()
    if args.folder.exists() or args.clips < 1:
        parser.error("name a folder that does not exist yet, and at least one clip")
    write_clips(args.folder, args.clips)
