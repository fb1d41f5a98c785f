"""Turn a field's other data layouts into those that the recipes read. It never changes or replaces a file.

python tools/convert.py speech LJSpeech-1.1 lj.jsonl
python tools/convert.py speech cv-corpus/de/train.tsv de.jsonl
python tools/convert.py responses lj.jsonl lj_continued.jsonl configs/speech_lm_smollm.py "prompt=Continue: <|audio|>"
python tools/convert.py episodes videos/ drawer --task "close the drawer"
python tools/convert.py embed drawer drawer_embedded
"""

import argparse
import csv
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING or __package__ != "nanorecipes.tools":
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
    from common import Json, check
    from recipes import reward_model, speech_lm, vla
else:  # installed by pip
    from .. import common
    from ..common import Json, check
    from ..recipes import reward_model, speech_lm, vla


def relative(file: Path, folder: Path) -> str:
    return Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix()


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """A draft beside `output`, which takes its name only if all goes well."""
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f"{output.name}.{os.getpid()}.partial")
    draft.mkdir()
    try:
        yield draft
        draft.rename(output)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


# -------------------------------------------------------------------------------------------------------------- speech

AUDIO_COLUMNS = ("audio_filepath", "file_name", "audio", "path", "source")
TEXT_COLUMNS = ("text", "sentence", "transcription", "transcript", "normalized_text", "target")


def heading(text: str) -> str:
    return "_".join(text.strip(' \t"').lower().replace("-", " ").split())


def audio_column(names: list[str]) -> str:
    found = [name for name in AUDIO_COLUMNS if name in names] + [name for name in names if name.endswith("_file_name")]
    return found[0] if found else ""


def read_lines(path: Path) -> list[str]:
    with common.reading(path), path.open(encoding="utf-8-sig") as file:
        return list(common.lines(file))


def read_table(path: Path) -> Iterator[Json]:
    """The rows of a parquet, Arrow, JSONL or text table. The header is the first line that names an audio column."""
    if path.suffix.lower() == ".parquet":
        for part in common.need("pyarrow.parquet", "data").ParquetFile(path).iter_batches(64):
            yield from part.to_pylist()
        return
    if path.suffix.lower() == ".arrow":  # as save_to_disk writes it
        yield from common.need("pyarrow.ipc", "data").open_stream(path).read_all().to_pylist()
        return
    if path.suffix.lower() in (".jsonl", ".json"):
        yield from (row for _, row in speech_lm.read_jsonl(path))
        return
    lines = read_lines(path)
    splits = ((n, mark, [*map(heading, line.split(mark))]) for n, line in enumerate(lines[:20], 1) for mark in "\t,;|")
    above, mark, header = next((s for s in splits if len(s[2]) > 1 and audio_column(s[2])), (0, "|", []))
    if not header:
        yield from read_lj_speech(path, lines)
        return
    bare = mark == "\t" and "client_id" in header and '"' not in lines[above - 1]  # Common Voice's quotes are only text
    reader = csv.reader(lines[above:], delimiter=mark, quoting=csv.QUOTE_NONE if bare else 0, strict=True)
    for cells in (cells for cells in reader if "".join(cells).strip()):
        where = f"{path} line {above + reader.line_num}"
        check(not "".join(cells[len(header) :]).strip(), f"{where} has more cells than the header; quote them")
        yield dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def read_lj_speech(path: Path, lines: list[str]) -> Iterator[Json]:
    """id|text|text with numbers written out, without a header or quoting."""
    first = next((i for i, line in enumerate(lines) if "|" in line), None)
    check(first is not None, f"{path} has neither a header with one of {AUDIO_COLUMNS} nor LJ Speech's id|text rows")
    for number, line in list(enumerate(lines, 1))[first:]:
        if cells := [cell.strip() for cell in line.split("|") if cell.strip()]:
            check("|" in line and len(cells) <= 3, f"{path} line {number} must be id|text or id|text|normalised text")
            yield {"file_name": f"wavs/{cells[0].removesuffix('.wav')}.wav", "text": "".join(cells[1:][-1:])}


def read_librispeech(path: Path) -> Iterator[Json]:
    for name, *text in filter(None, map(str.split, read_lines(path))):  # capitals would cost an LLM many more tokens
        yield {"file_name": f"{name}.flac", "text": " ".join(text).lower(), "speaker": name.split("-")[0]}


def speech_tables(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    for pattern in ("metadata.*", "*/metadata.*", "**/*.trans.txt", "**/*.parquet"):
        if found := sorted(source.glob(pattern)):
            named = " ".join(file.relative_to(source).as_posix().lower() for file in found)
            splits = set(re.findall(r"(?<![a-z])(train|test|dev|val|valid|validation)(?![a-z])", named))
            check(len(splits) < 2, f"{source} holds the splits {sorted(splits)}; convert each by itself")
            return found
    tables = [path.name for path in sorted(source.glob("*.tsv"))]
    check(not tables, f"{source} looks like Common Voice; name one of its tables: {', '.join(tables)}")
    raise common.UserError(f"{source} is no table, nor a folder with metadata.csv, *.trans.txt or *.parquet; name one")


def audio_file(audio: str | Json | None, table: Path, unpacked: Path) -> Path:
    """Where a row's audio is. Parquet may hold the file itself, which is then written to `unpacked`."""
    name = ((audio["path"] if isinstance(audio, dict) else audio) or "").strip().replace("\\", "/")
    if not (isinstance(audio, dict) and audio["bytes"]):
        return table.parent / "clips" / name if (table.parent / "clips" / name).is_file() else table.parent / name
    file = unpacked.with_suffix(Path(name).suffix or ".wav")
    check(not file.exists() or file.read_bytes() == audio["bytes"], f"{file} exists; choose another output")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(audio["bytes"])
    return file


def manifest_fields(record: Json, table: Path, text: str, response: str) -> Json:
    texts = [text] if text else [name for name in TEXT_COLUMNS if name in record]
    known = len(texts) == 1 and {*texts, response or texts[0]} <= set(record)
    check(known, f"{table} has the columns {list(record)}; name one of them with --text or --response")
    names = {texts[0]: "text", "client_id": "speaker", "speaker_id": "speaker"}
    names = {key: key for key in ("speaker", "offset", "duration", "prompt", "response")} | names
    row = {ours: record[key] for key, ours in names.items() if record.get(key) not in (None, "")}
    return row | {"response": record[response] or ""} if response else row


def speech(source: list[Path], output: Path, text: str, response: str) -> None:
    """LJ Speech, Common Voice, LibriSpeech, or Hugging Face audio folders or parquet files, to a JSONL manifest."""
    rows: list[Json] = []
    missing, unpacked = [], output.with_name(f"{output.stem}_audio")
    for table in (table for path in source for table in speech_tables(path)):
        with common.reading(table):
            for record in read_librispeech(table) if table.name.endswith(".trans.txt") else read_table(table):
                record = {heading(key): value for key, value in record.items()}
                column = audio_column(list(record))
                check(column, f"{table} has none of the columns {AUDIO_COLUMNS}; rename one")
                fields = manifest_fields(record, table, heading(text), heading(response))
                file = audio_file(record[column], table, unpacked / f"{len(rows):07d}")
                if file.is_file():
                    rows.append({"audio_filepath": relative(file, output.parent)} | fields)
                else:
                    missing.append(file.name)
    lost = f"; left out {len(missing)} whose audio is missing, such as {missing[0]!r}" if missing else ""
    check(rows, f"{source[0]} has no row with audio{lost}; keep the table beside its audio files")
    output.parent.mkdir(parents=True, exist_ok=True)
    speech_lm.write_jsonl(output, rows)
    print(f"wrote {len(rows)} clips to {output}{lost}")


@torch.no_grad()
def responses(source: Path, output: Path, settings: list[str]) -> None:
    """Copy a manifest, with an LLM's own reply to each transcript as its response. A row that has one keeps it."""
    rows = [row | {"audio_filepath": relative(file, output.parent)} for _, file, row in speech_lm.read_manifest(source)]
    from_files, typed = common.parse_args(settings, speech_lm.config, speech_lm.KEYS.rules)
    only_the_llm = {"encoder": "tiny", "llm_tuning": "frozen", "mode": "predict"}
    cfg = common.Config(**speech_lm.config | from_files | typed | only_the_llm)
    check(cfg.llm != "tiny", "responses needs a pretrained LLM; add llm=NAME, or a config file that names one")
    (device, bf16), assets = common.choose_device(cfg.device, cfg.precision), speech_lm.describe_model(cfg)
    with torch.device("meta"):
        model = speech_lm.Model(cfg, assets, bf16)
    common.fill(model, device, None, speech_lm.public_weights(model), speech_lm.init_tensor)
    chat, empty = speech_lm.Chat(cfg, assets), [row for row in rows if row.get("text") and not row.get("response")]
    for first in common.progress(range(0, len(empty), cfg.batch_size), "generating"):
        some = empty[first : first + cfg.batch_size]
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            texts = speech_lm.replies(model, chat, [chat.reading(row.get("prompt", ""), row["text"]) for row in some])
        for row, text in zip(some, texts, strict=True):
            row |= {"prompt": row.get("prompt") or cfg.prompt, "response": text} if text else {}
    output.parent.mkdir(parents=True, exist_ok=True)
    speech_lm.write_jsonl(output, [{key: x for key, x in row.items() if key != "audio"} for row in rows])
    filled = sum(bool(row.get("response")) for row in empty)
    print(f"wrote {output}, with a new response in {filled} of {len(rows)} rows")


# -------------------------------------------------------------------------------------------------------------- robots

VIDEOS = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".gif")


def lerobot_rows(source: Path, output: Path) -> Iterator[Json]:
    """A row and an .npz for each camera of each episode: at most 64 frames, at most 512 pixels a side."""
    for number, episode in enumerate(vla.read_lerobot(source, common.Config(**vla.config))):
        kept = set(reward_model.thin(len(episode.tasks), 64).tolist())
        for view, (camera, frames) in enumerate(episode.frames.items()):
            small = [vla.resize(x, min(512, *x.shape[:2])) for i, x in enumerate(frames) if i in kept]
            name = f"{number:06d}_{view}.npz"
            np.savez_compressed(output / name, frames=np.stack(small))
            yield {"task": episode.tasks[0], "frames": name, "episode": episode.group, "camera": camera}


def robometer_rows(tables: list[Path], output: Path) -> Iterator[Json]:
    for table in tables:
        for row in read_table(table):
            row = {heading(key): value for key, value in row.items() if key != "lang_vector"}
            check(isinstance(row.get("frames"), str), f"{table} needs a column frames, with each video's path")
            places = (folder / row["frames"] for folder in table.resolve().parents[:3])  # tables often lie deeper
            video = next((file for file in places if file.is_file()), None)
            check(video, f"{table} names {row['frames']}, which is not beside it; download the videos too")
            yield row | {"frames": relative(video or table, output)}


def video_rows(source: Path, output: Path) -> Iterator[Json]:
    """A folder named for a quality, such as failed/, labels the videos in it."""
    for video in sorted(file for file in source.rglob("[!.]*") if file.suffix.lower() in VIDEOS):
        labels = [reward_model.label_of(part) for part in (source.resolve().name, *video.relative_to(source).parts)]
        label = [label for label in ("successful", *labels) if label in reward_model.LABELS][-1]
        yield {"frames": relative(video, output), "quality_label": label}


def episodes(source: Path, output: Path, task: str) -> None:
    """A LeRobot dataset, Robometer's table, or a folder of videos, to an episode folder for the reward model."""
    check(source.exists(), f"{source} does not exist; name a folder or a table")
    tables = [source] if source.is_file() else sorted([*source.rglob("*.parquet"), *source.rglob("data-*.arrow")])
    with new_folder(output) as draft, common.reading(source):
        if (source / "meta/info.json").is_file():
            rows = list(lerobot_rows(source, draft))
        else:
            rows = list(robometer_rows(tables, draft) if tables else video_rows(source, draft))
        check(rows, f"{source} has no LeRobot dataset, no table and no file that ends in one of {VIDEOS}")
        rows = [row | {"task": task or row.get("task")} for row in rows]
        check(all(row["task"] for row in rows), f'{source} has episodes without an instruction; add --task "..."')
        speech_lm.write_jsonl(draft / "episodes.jsonl", rows)
    print(f"wrote {len(rows)} videos to {output / 'episodes.jsonl'}")


@torch.no_grad()
def embed(source: Path, output: Path, vision: str, text: str, frames: int) -> None:
    """An episode folder, to one that also has ReWiND's inputs: DINOv2 on each frame, MiniLM on the task."""
    videos, rows = reward_model.list_videos(source)[1], []
    transformers, device = common.need("transformers", "bench"), "cuda" if torch.cuda.is_available() else "cpu"
    with common.reading(f"the models {vision} and {text}"):
        processor = transformers.BitImageProcessorPil.from_pretrained(vision)
        tokenizer = transformers.AutoTokenizer.from_pretrained(text, trust_remote_code=False)
        dino, minilm = (
            transformers.AutoModel.from_pretrained(name, trust_remote_code=False).to(device) for name in (vision, text)
        )
    with new_folder(output) as draft:
        for number, video in enumerate(common.progress(videos, "embedding")):
            images, count = reward_model.some_frames(video, frames)
            check(count, f"{video.file} has no frames; take it off the list")
            pixels = processor(list(images), return_tensors="pt", input_data_format="channels_last").to(device)
            tokens = minilm(**tokenizer(video.row["task"], truncation=True, return_tensors="pt").to(device))[0][0]
            truth = reward_model.read_arrays(video, "progress")
            arrays = {key: x[reward_model.thin(len(x), frames)] for key, x in truth.items()}
            arrays["video_embeddings"] = dino(**pixels).pooler_output.cpu().numpy()
            arrays["text_embedding"] = torch.nn.functional.normalize(tokens.mean(dim=0), dim=0).cpu().numpy()
            np.savez(draft / f"{number:06d}.npz", **arrays)
            files = {"frames": {video.camera: relative(video.file, draft)}, "arrays": f"{number:06d}.npz"}
            rows.append({"episode": str(video.row["frames"])} | video.row | files)
        speech_lm.write_jsonl(draft / "episodes.jsonl", rows)
    print(f"wrote {len(rows)} videos to {output / 'episodes.jsonl'}")


# ---------------------------------------------------------------------------------------------------------------- main


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def command(convert: Callable[..., None], source: str, output: str, count: str | None = None) -> Any:
        own = commands.add_parser(convert.__name__, help=convert.__doc__, description=convert.__doc__)
        own.set_defaults(convert=convert)
        own.add_argument("source", type=Path, nargs=count, help=source)
        own.add_argument("output", type=Path, help=output)
        return own.add_argument

    option = command(speech, "a dataset's folder, or its tables", "the manifest to write", "+")
    option("--text", default="", help="the transcript's column, where it is not plain which")
    option("--response", default="", help="the column of the wanted reply, such as a translation")
    option = command(responses, "a manifest", "the manifest to write")
    option("settings", nargs="+", help="config files and key=value, as for the recipe: llm, prompt, examples, ...")
    option = command(episodes, "a dataset's folder, or its table", "a new folder")
    option("--task", default="", help="the instruction, for every episode")
    option = command(embed, "an episode folder", "a new folder")
    option("--vision", default="facebook/dinov2-base", help="a DINOv2 by hub name or folder; by default %(default)s")
    option("--text", default="sentence-transformers/all-MiniLM-L12-v2", help="by default %(default)s")
    option("--frames", type=int, default=32, choices=range(3, 10_000), metavar="N", help="the most to keep of a video")

    options = vars(parser.parse_args(arguments))
    try:
        check(not options["output"].exists(), f"{options['output']} exists; delete it, or choose another name")
        options.pop("convert")(**options)
    except (common.UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
