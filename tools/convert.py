"""Turn a field's other data layouts into those that the recipes read. It never changes or replaces a file.

python tools/convert.py speech LJSpeech-1.1 lj.jsonl
python tools/convert.py speech cv-corpus/de/train.tsv de.jsonl
"""

import argparse
import csv
import os
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
import common
from common import Json, check
from recipes import speech_lm

# -------------------------------------------------------------------------------------------------------------- speech

AUDIO_COLUMNS = ("file_name", "audio", "path", "source")  # audio folder, parquet, Common Voice, SLAM-LLM
TEXT_COLUMNS = ("text", "sentence", "transcription", "transcript", "normalized_text", "target")


def heading(text: str) -> str:
    return "_".join(text.strip(' \t"').lower().replace("-", " ").split())


def audio_column(names: list[str]) -> str:
    return next(
        (name for name in [*AUDIO_COLUMNS, *(n for n in names if n.endswith("_file_name"))] if name in names), ""
    )


def read_lines(path: Path) -> list[str]:
    with common.reading(path), path.open(encoding="utf-8-sig") as file:
        return list(file)


def read_table(path: Path) -> Iterator[Json]:
    """The rows of a parquet, JSONL or text table. The header is the first line that names an audio column."""
    if path.suffix.lower() == ".parquet":
        for part in common.need("pyarrow.parquet", "data").ParquetFile(path).iter_batches(64):
            yield from part.to_pylist()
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
            splits = {split for split in ("train", "test") for f in found if split in str(f.relative_to(source))}
            check(len(splits) < 2, f"{source} holds a training and a test split; convert each by itself")
            return found
    tables = [path.name for path in sorted(source.glob("*.tsv"))]
    check(not tables, f"{source} looks like Common Voice; name one of its tables: {', '.join(tables)}")
    raise common.UserError(f"{source} is no table, nor a folder with metadata.csv, *.trans.txt or *.parquet; name one")


def speech(source: list[Path], output: Path, text: str, response: str) -> None:
    """LJ Speech, Common Voice, LibriSpeech, or Hugging Face audio folders or parquet files, to a JSONL manifest."""
    rows: list[Json] = []
    missing, unpacked = [], output.with_name(f"{output.stem}_audio")
    for table in (table for path in source for table in speech_tables(path)):
        with common.reading(table):
            for record in read_librispeech(table) if table.name.endswith(".trans.txt") else read_table(table):
                record = {heading(key): value for key, value in record.items()}
                texts = [heading(text)] if text else [name for name in TEXT_COLUMNS if name in record]
                known = len(texts) == 1 and {*texts, heading(response) or texts[0]} <= set(record)
                check(known, f"{table} has the columns {list(record)}; name one of them with --text or --response")
                check(audio_column(list(record)), f"{table} has none of the columns {AUDIO_COLUMNS}; rename one")
                audio = record[audio_column(list(record))]
                name = ((audio["path"] if isinstance(audio, dict) else audio) or "").strip().replace("\\", "/")
                file = table.parent / name if (table.parent / name).is_file() else table.parent / "clips" / name
                if isinstance(audio, dict) and audio["bytes"]:  # parquet holds the file itself
                    unpacked.mkdir(parents=True, exist_ok=True)
                    file = unpacked / f"{len(rows):07d}{Path(name).suffix or '.wav'}"
                    check(
                        not file.exists() or file.read_bytes() == audio["bytes"],
                        f"{file} exists; choose another output",
                    )
                    file.write_bytes(audio["bytes"])
                if not file.is_file():
                    missing.append(name)
                    continue
                row = {"audio_filepath": Path(os.path.relpath(file.resolve(), output.resolve().parent)).as_posix()}
                row["text"] = " ".join(str("" if record[texts[0]] is None else record[texts[0]]).split())
                speakers = [str(record[key]) for key in ("speaker", "speaker_id", "client_id") if record.get(key)]
                row |= {"speaker": speakers[0]} if speakers else {}
                rows.append(row | ({"response": record[heading(response)]} if response else {}))
    lost = f"; left out {len(missing)} whose audio is missing, such as {missing[0]!r}" if missing else ""
    check(rows, f"{source[0]} has no row with audio{lost}; keep the table beside its audio files")
    speech_lm.write_jsonl(output, rows)
    print(f"wrote {len(rows)} clips to {output}{lost}")


# ---------------------------------------------------------------------------------------------------------------- main


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("speech", help=speech.__doc__, description=speech.__doc__)
    command.set_defaults(convert=speech)
    command.add_argument("source", type=Path, nargs="+", help="a dataset's folder, or its tables")
    command.add_argument("output", type=Path, help="the manifest to write")
    command.add_argument("--text", default="", help="the transcript's column, where it is not plain which")
    command.add_argument("--response", default="", help="the column of the wanted reply, such as a translation")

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
