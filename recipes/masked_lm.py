"""A masked language model of proteins: ESM-2 (Lin et al. 2023, doi:10.1126/science.ade2574).

Hide some residues of a protein, and a bidirectional transformer guesses them from the rest. To do that well it has to
learn what evolution allows at each place, so its guesses also rank mutations, and its vectors describe proteins.

    | cls M K <mask> A Y eos | cls G <mask> L eos | ...     proteins packed into one row, with no padding
        -> embed -> blocks, attending within each protein -> head, at the selected places only -> T, S

Objective: select 15% of the residues; of those, mask 80%, replace 10% at random and leave 10%; minimise the
cross-entropy of the true residues there.

    torchrun recipes/masked_lm.py                                      # synthetic families, minutes on a CPU
    torchrun recipes/masked_lm.py configs/masked_lm_finetune.py data=family.fasta
    torchrun --nproc_per_node=gpu recipes/masked_lm.py configs/masked_lm_650m.py data=uniref50.fasta.gz
    python recipes/masked_lm.py mode=predict pretrained=facebook/esm2_t6_8M_UR50D input=protein.fasta predict=scan

Departures from the paper: a batch counts proteins and not tokens; proteins are drawn evenly from the files and not by
cluster; and a cropped protein always gets cls and eos.

Shapes: B proteins, N tokens in the packed row, M selected places, D width, H heads, E head size, V vocabulary.
"""

import csv
import gzip
import json
import math
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or __package__ != "nanorecipes.recipes":
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # finds common.py, unless a copy lies beside this file
    import common
    from common import Batch, Config, Json, UserError, check
else:  # installed by pip
    from .. import common
    from ..common import Batch, Config, Json, UserError, check

config = {
    # Data
    "data": "demo",  # demo; a FASTA, CSV or parquet file, or a folder of them; or {path: repeats per epoch}
    "val_data": "",  # a path or {name: path}; by default a twentieth of the proteins, about 1,000 at most, is held out
    "max_samples": 0,  # use only the first N proteins of each training set; 0: all
    "val_max_samples": 0,  # the same for each validation set
    "demo_proteins": 12_000,  # the size of data=demo
    "sequence_column": "sequence",  # where a table has its proteins
    "max_length": 1024,  # tokens, cls and eos included; a longer protein is cropped
    "mask_rate": 0.15,  # the share of residues that is selected in training
    # Model
    "pretrained": "",  # an ESM-2 by hub name or folder, which then sets the next four keys; by default from scratch
    "width": 64,  # D
    "layers": 3,  # transformer blocks
    "heads": 4,  # H
    "token_dropout": True,  # zero the vectors of masked tokens and rescale the others, as ESM-2 does
    "lora_rank": 0,  # above 0: train only adapters of this rank on the blocks' linear layers, and the head
    "lora_alpha": 16.0,  # an adapter's output is scaled by lora_alpha / lora_rank
    # Training
    "steps": 2000,  # optimizer steps
    "epochs": 0.0,  # or passes over the data; the one set later wins
    "batch_size": 16,  # proteins in one optimizer step, over all processes
    "lr": 3e-3,  # peak rate
    "min_lr_ratio": 0.1,  # where the schedule ends, as a share of the peak
    "warmup_steps": 0.05,  # steps, or below 1 a share of the run
    "schedule": "linear",  # cosine, linear or constant
    "weight_decay": 0.01,  # on matrices only
    "betas": [0.9, 0.98],  # AdamW's
    "grad_clip": 1.0,  # the largest gradient norm; 0: no clipping
    "seed": 0,  # for the weights, the sample order, the crops and the masks
    # Evaluation and use
    "eval_every": 500,  # steps between evaluations, which also run first and last; 0: none
    "best_metric": {"val/perplexity": "min"},  # what keep_best goes by
    "dms": "",  # a mutation scan with the columns mutant and DMS_score, for val/spearman; data=demo brings its own
    "wild_type": "",  # a FASTA file with the protein that the mutants of dms or input refer to
    "predict": "auto",  # variants, scan or embeddings; auto: variants if wild_type is set, else embeddings
    **common.RUN_KEYS,  # out_dir, init_from, strategy, logging, checkpoints: see --help
}
KEYS = common.Keys(
    method="masked_lm",
    base="pretrained width layers heads token_dropout".split(),
    model=["lora_rank", "lora_alpha"],
    carried="max_length sequence_column demo_proteins".split(),
    free="dms wild_type predict".split(),
    rules={
        "predict": common.one_of("auto", "variants", "scan", "embeddings"),
        "max_length": (lambda v: v >= 9, "at least 9"),
        "mask_rate": (lambda v: 0 < v <= 1, "above 0 and at most 1"),
        **dict.fromkeys("demo_proteins width layers heads".split(), common.POSITIVE),
    },
    whole_model="pretrained",
)

# -------------------------------------------------------------------------------------------------------- data: on disk

VOCABULARY = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>"]
CLS, PAD, EOS, MASK = 0, 1, 2, 32
AMINO_ACIDS = range(4, 24)  # the standard twenty
LETTERS = "".join(VOCABULARY[4:29]).encode()
TO_TOKENS = bytes.maketrans(LETTERS + b"J", bytes([*range(4, 29), VOCABULARY.index("X")]))  # ESM-2 has no J
TABLES, FASTAS = (".csv", ".tsv", ".parquet"), (".fasta", ".fa", ".faa", ".fas", ".a2m", ".a3m")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path) -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="replace")  # a stray byte in a description does no harm


def read_table(path: Path, column: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, and its cells by lower-case heading. The header is the first line that names `column`."""
    with common.reading(path):
        if suffix(path) == ".parquet":
            parts = common.need("pyarrow.parquet", "data").ParquetFile(path, pre_buffer=False).iter_batches(1024)
            for number, record in enumerate((record for part in parts for record in part.to_pylist()), 1):
                row = {heading(key): "" if value is None else str(value) for key, value in record.items()}
                check(heading(column) in row, f"{path} has no column {column!r}, only {list(record)}; rename one")
                yield f"{path} row {number}", row
            return
        with open_text(path) as file:
            lines = ((number, mark, line) for number, line in enumerate(common.lines(file), 1) for mark in ",;\t|")
            splits = ((n, mark, [*map(heading, next(csv.reader([line], delimiter=mark)))]) for n, mark, line in lines)
            above, mark, header = next((found for found in splits if heading(column) in found[2]), (0, "", []))
            check(header, f"{path} has no column {column!r}; put a header line above the rows that names it")
            for cells in (reader := csv.reader(common.lines(file), delimiter=mark, skipinitialspace=True, strict=True)):
                where = f"{path} line {above + reader.line_num}"
                check(not "".join(cells[len(header) :]).strip(), f"{where} has more cells than the header; quote them")
                if "".join(cells).strip():
                    yield where, dict.fromkeys(header, "") | dict(zip(header, map(str.strip, cells), strict=False))


def heading(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", text.strip(' \t"').lower())


def read_fasta(path: Path) -> Iterator[tuple[str, str, str]]:
    """Each record's place, name and text. Comment lines, and anything above the first record, are passed over."""
    where, name = "", ""
    lines: list[str] = []
    with common.reading(path), open_text(path) as file:
        for number, line in enumerate(map(str.strip, common.lines(file)), 1):
            if line.startswith(">"):
                if where:
                    yield where, name, "".join(lines)
                where, name, lines = f"{path} line {number}", "".join(line[1:].split()[:1]), []
            elif where and not line.startswith((";", "#", "!")):
                lines.append(line)
    check(where, f"{path} has no FASTA record, which starts with '>'; a table's name must end in one of {TABLES}")
    yield where, name, "".join(lines)


def files_of(name: str) -> list[Path]:
    path = Path(name).expanduser()
    files = sorted(file for file in path.rglob("*") if suffix(file) in TABLES + FASTAS) if path.is_dir() else [path]
    check(files and files[0].is_file(), f"{path} is no file, nor a folder with FASTA, CSV or parquet files; name one")
    return files


def read_proteins(name: str, cfg: Config, skipped: Counter[str]) -> Iterator[tuple[str, bytes]]:
    """Each protein's name and tokens, one byte a residue. To add a data format, make it a source of `records`."""
    for path in files_of(name):
        records = read_fasta(path)
        if suffix(path) in TABLES:
            rows, column = enumerate(read_table(path, cfg.sequence_column), 1), heading(cfg.sequence_column)
            records = ((where, row.get("id") or row.get("name") or str(n), row[column]) for n, (where, row) in rows)
        kept = dna = 0
        for where, label, text in records:
            # Gaps, spaces and position numbers are layout, and a closing * marks the stop codon.
            letters = "".join(text.split()).encode().upper().translate(None, b"-.0123456789").rstrip(b"*")
            if odd := letters.translate(None, LETTERS + b"J*"):
                raise UserError(f"{where} ({label}) has {odd.decode()[0]!r}, which is no amino acid; remove it")
            if len(letters) >= 20 and len(letters.translate(None, b"ACGTUN")) <= len(letters) // 20:
                skipped["DNA or RNA"] += 1
                dna += 1
            elif not letters or b"*" in letters:
                skipped["a stop (*) inside" if letters else "empty"] += 1
            else:
                kept += 1
                yield label, letters.translate(TO_TOKENS)
            if dna > kept + 1000:
                break
        check(dna <= kept, f"{path} holds DNA or RNA, not protein; translate it first")
        check(kept, f"{path} has no usable protein (skipped: {dict(skipped)}); name a file that does")


def report_skipped(name: str, skipped: dict[str, int]) -> None:
    if skipped:
        common.say(f"{name}: skipped " + ", ".join(f"{count:,} ({reason})" for reason, count in skipped.items()))


def write_cache(name: str, cfg: Config, folder: Path) -> None:
    """One flat file of tokens, where each protein ends, and the split. Only the split is ever held in memory."""
    skipped: Counter[str] = Counter()
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "bounds").open("wb") as bounds,
        (folder / "hashes").open("wb") as hashes,
    ):
        bounds.write(np.int64(end := 0).tobytes())
        for _, protein in common.progress(read_proteins(name, cfg, skipped), "reading proteins"):
            end += tokens.write(protein)
            bounds.write(np.int64(end).tobytes())
            hashes.write(np.uint32(zlib.crc32(protein)).tobytes())
    # The lowest hashes are held out, so copies of a sequence stay together.
    hashed = np.fromfile(folder / "hashes", np.uint32)
    last = min(math.ceil(len(hashed) / 20), 1000) - 1
    held_out = (hashed <= np.partition(hashed, last)[last]) & (hashed < hashed.max())
    np.flatnonzero(held_out).tofile(folder / "held out")
    np.flatnonzero(~held_out).tofile(folder / "train")
    common.write_json(folder / "skipped", skipped)


def demo_file(name: str, cfg: Config) -> str:
    return str(common.demo_data(cfg, "proteins", "write_proteins", count=cfg.demo_proteins) / name)


def cache_of(source: str, cfg: Config) -> Path:
    name = demo_file("proteins.fasta", cfg) if source == "demo" else source
    return common.cached(cfg, "masked_lm", files_of(name), cfg.sequence_column, partial(write_cache, name, cfg))


Variant = list[tuple[int, int]]  # its substitutions: (place from 0, new token)


def read_one_protein(name: str, cfg: Config) -> np.ndarray:
    skipped: Counter[str] = Counter()
    proteins = [protein for _, protein in read_proteins(name, cfg, skipped)]
    check(len(proteins) == 1 and not skipped, f"{name} has several records; keep only the wild type in it")
    return np.frombuffer(proteins[0], np.uint8)


def parse_variant(text: str, wild_type: np.ndarray, where: str) -> Variant:
    """H24C changes residue 24, counted from 1, from H to C; H24C:A30G makes two changes, and WT none."""
    variant: Variant = []
    for part in re.split(r"[:;,/+\s]+", text.upper()) if text.upper() != "WT" else []:
        match = re.fullmatch(r"([A-Z])([0-9]{1,9})([A-Z])", part)
        if not match:
            raise UserError(f"{where}: {text!r} is no substitution; write it like H24C or H24C:A30G, or remove the row")
        place, (old, new) = int(match[2]) - 1, (match[1] + match[3]).encode().translate(TO_TOKENS)
        check(0 <= place < len(wild_type), f"{where}: {part} is outside the wild type's 1 to {len(wild_type)}; mend it")
        found = f"the wild type has {VOCABULARY[wild_type[place]]} at {place + 1}"
        check(wild_type[place] == old, f"{where}: {part}, but {found}; check wild_type, and count from 1")
        check(place not in dict(variant), f"{where}: {text} changes residue {place + 1} twice; keep one change")
        variant.append((place, new))
    return variant


class Scan:
    """A deep mutational scan: variants of one protein, and the fitness measured for each."""

    def __init__(self, cfg: Config, path: str, wild_type: str) -> None:
        check(wild_type, f"dms={path} needs wild_type=, a FASTA file with the protein that was mutated")
        self.wild_type, self.variants, self.scores, blank = read_one_protein(wild_type, cfg), [], [], 0
        for where, row in read_table(Path(path).expanduser(), "mutant"):
            check("dms_score" in row, f"{path} has no column DMS_score, only {list(row)}; rename the measured one")
            if row["dms_score"].lower() in ("", "na", "n/a", "#n/a", "nan"):
                blank += 1
                continue
            with common.reading(f"the score at {where}"):
                self.scores.append(float(row["dms_score"].replace(",", ".")))  # as a German spreadsheet writes it
            self.variants.append(parse_variant(row["mutant"], self.wild_type, where))
        report_skipped(path, {"no score": blank} if blank else {})
        check(len(set(self.scores)) > 1, f"{path} needs at least two different scores to rank; add rows")


# -------------------------------------------------------------------------------------------------------- data: samples


class Proteins:
    """Some proteins of one cache. An index is a protein; a sample is a window of it, with some residues hidden."""

    def __init__(self, cfg: Config, source: str, part: str, limit: int) -> None:
        self.cfg, self.folder, self.part = cfg, cache_of(source, cfg), part
        self.fingerprint = (self.folder / "fingerprint").read_text()
        size = len(self.array("bounds")) - 1 if part == "all" else len(self.array(part))
        self.size = min(size, limit or size)
        if part != "held out":
            report_skipped(source, common.read_json(self.folder / "skipped"))

    def __len__(self) -> int:
        return self.size

    def array(self, name: str) -> np.ndarray:
        return common.mapped(self.folder / name, "uint8" if name == "tokens" else "int64")

    def residues(self, index: int) -> np.ndarray:
        row = index if self.part == "all" else self.array(self.part)[index]
        start, end = self.array("bounds")[row : row + 2]
        return self.array("tokens")[start:end]

    def sample(self, index: int, rng: np.random.Generator) -> Json:
        """A random window, corrupted as in BERT (Devlin et al. 2019)."""
        protein, room = self.residues(index), self.cfg.max_length - 2
        window = protein[rng.integers(max(len(protein) - room, 0) + 1) :][:room]
        places = np.flatnonzero(rng.random(len(window)) < self.cfg.mask_rate)
        fate = rng.random(len(places))
        unmasked = np.where(fate < 0.9, rng.integers(AMINO_ACIDS.start, AMINO_ACIDS.stop, len(places)), window[places])
        return example(window, places, np.where(fate < 0.8, MASK, unmasked))


def example(window: np.ndarray, places: np.ndarray, shown: np.ndarray | int = MASK) -> Json:
    """The model sees `shown` at these places of the window, and is asked what was there."""
    tokens = np.concatenate([[CLS], window, [EOS]])
    tokens[places + 1] = shown
    return {"tokens": tokens, "selected": places + 1, "targets": window[places].astype(np.int64)}


def spans(lengths: list[int]) -> Batch:
    """How a packed row divides into proteins. The lengths stay on the CPU, where slicing needs them."""
    return {
        "bounds": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        "lengths": lengths,
        "most": max(lengths),
    }


def collate(samples: list[Json]) -> Batch:
    """Pack proteins end to end. Lengths vary so much that padding would be half of a batch or more."""
    lengths = [len(sample["tokens"]) for sample in samples]
    starts = accumulate(lengths[:-1], initial=0)
    arrays = {
        "tokens": np.concatenate([sample["tokens"] for sample in samples]),  # (N,)
        "protein": np.repeat(np.arange(len(samples)), lengths),  # (N,): whose each token is
        "selected": np.concatenate([s["selected"] + start for s, start in zip(samples, starts, strict=True)]),  # (M,)
        "targets": np.concatenate([sample["targets"] for sample in samples]),  # (M,)
    }
    return {key: torch.from_numpy(array) for key, array in arrays.items()} | {
        "spans": spans(lengths),
        "selected_spans": spans([len(sample["selected"]) for sample in samples]),
        "counts": {"masked": len(arrays["targets"]), "tokens": sum(lengths)},
    }


def load_data(cfg: Config, run: common.Run) -> tuple[list[Proteins], dict[str, Proteins], Json]:
    """The training sets, the validation sets by name, and the assets: all that the weights need beside them."""
    assets = run.saved.assets if run.saved else describe_model(cfg)
    only_scan = cfg.mode == "eval" and cfg.dms and cfg.data == "demo" and not cfg.val_data
    train_sets, val_sets = ([], {}) if only_scan else common.data_sets(cfg, partial(Proteins, cfg))
    return train_sets, val_sets, assets


# ---------------------------------------------------------------------------------------------------------------- model

SIZES = {  # our names, and those in transformers' config.json
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp": "intermediate_size",
    "eps": "layer_norm_eps",
    "token_dropout": "token_dropout",
}
PUBLIC_NAMES = {  # the same for the tensors
    "embed": "esm.embeddings.word_embeddings",
    "blocks": "esm.encoder.layer",
    "attention_norm": "attention.LayerNorm",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "mlp_norm": "LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm": "esm.encoder.emb_layer_norm_after",
    "head_dense": "lm_head.dense",
    "head_norm": "lm_head.layer_norm",
    "head_bias": "lm_head.bias",
}


def public_name(name: str) -> str:
    return ".".join(PUBLIC_NAMES.get(part, part) for part in name.split("."))


def describe_model(cfg: Config) -> Json:
    """The assets: the model's sizes, its rotary frequencies, and the revision of its public weights."""
    arch = {key: getattr(cfg, key) for key in ("width", "layers", "heads", "token_dropout")}
    arch |= {"mlp": 4 * cfg.width, "eps": 1e-5}
    revision, stored = None, []
    if cfg.pretrained:
        folder, revision = common.find_model(cfg.pretrained)
        public = common.read_config(folder)
        kind = [public.get(key) for key in ("model_type", "position_embedding_type", "vocab_size")]
        esm2 = kind == ["esm", "rotary", len(VOCABULARY)] and not public.get("emb_layer_norm_before")
        check(esm2, f"{cfg.pretrained} is not an ESM-2 (it is {kind}); try pretrained=facebook/esm2_t6_8M_UR50D")
        with common.reading(folder / "config.json"):
            arch = {ours: public[theirs] for ours, theirs in SIZES.items()}
        stored = [tensor for name, tensor in common.read_weights(folder).items() if name.endswith("inv_freq")]
    check(arch["width"] % (2 * arch["heads"]) == 0, f"width={cfg.width} must be an even multiple of heads={cfg.heads}")
    size = arch["width"] // arch["heads"]
    # The public frequencies were rounded to fp16 and the weights grew used to that: exact ones move logits by 0.1.
    frequencies = stored[0].read(...) if stored else 1 / 10_000 ** (torch.arange(0, size, 2) / size)
    return {"architecture": arch | {"frequencies": frequencies.tolist()}, "revision": revision}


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


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + half) of a head by an angle that grows with the position (Su et al. 2021).

    (a, b) becomes (a cos - b sin, b cos + a sin). The minus comes with the angles: those of the first half are negated.
    """
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).type_as(x)


def attention(q: Tensor, k: Tensor, v: Tensor, of_q: Batch, of_k: Batch, flash: bool) -> Tensor:
    """Attention within each protein of a packed row: q (M or N, H, E), k and v (N, H, E), and their spans."""
    if flash and len(q):
        from torch.nn.attention.varlen import varlen_attn  # slow to import

        return varlen_attn(q, k, v, of_q["bounds"], of_k["bounds"], of_q["most"], of_k["most"])  # type: ignore
    # One protein at a time costs the sum of the squared lengths; a mask over the row would cost the square of the sum.
    with torch.autocast(v.device.type, enabled=False):  # a CPU does this faster in fp32
        parts = [x.float()[None].split(of["lengths"], dim=1) for x, of in ((q, of_q), (k, of_k), (v, of_k))]
        proteins = [[x.transpose(1, 2) for x in qkv] for qkv in zip(*parts, strict=True)]  # each (1, H, length, E)
        return torch.cat([F.scaled_dot_product_attention(*qkv).transpose(1, 2) for qkv in proteins], dim=1).squeeze(0)


def has_flash_kernel(device: torch.device, head_size: int) -> bool:
    fits = device.type == "cuda" and torch.is_autocast_enabled("cuda") and head_size % 8 == 0 and head_size <= 256
    return fits and torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability() >= (8, 0)


class Block(nn.Module):
    def __init__(self, arch: Config, cfg: Config) -> None:
        super().__init__()
        self.heads, linear = arch.heads, partial(LoRALinear, bias=True, rank=cfg.lora_rank, alpha=cfg.lora_alpha)
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(arch.width, arch.eps) for _ in range(2))
        self.query, self.key, self.value, self.out = (linear(arch.width, arch.width) for _ in range(4))
        self.up, self.down = linear(arch.width, arch.mlp), linear(arch.mlp, arch.width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, batch: Batch, last: bool, flash: bool) -> Tensor:
        """(N, D) -> (N, D). Nothing reads the last block but at the selected places, so that gives only (M, D)."""
        h, heads = self.attention_norm(x), (self.heads, -1)
        k, v = rotary(self.key(h).unflatten(1, heads), cos, sin), self.value(h).unflatten(1, heads)
        if last:
            x, h, cos, sin = (t.index_select(0, batch["selected"]) for t in (x, h, cos, sin))
        q = rotary(self.query(h).unflatten(1, heads), cos, sin)
        h = attention(q, k, v, batch["selected_spans" if last else "spans"], batch["spans"], flash)
        x = x + self.out(h.flatten(1))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Model(nn.Module):
    def __init__(self, cfg: Config, assets: Json) -> None:
        super().__init__()
        self.cfg, self.assets = cfg, assets
        self.arch = arch = Config(**assets["architecture"])
        self.embed = nn.Embedding(len(VOCABULARY), arch.width)
        self.blocks = nn.ModuleList(Block(arch, cfg) for _ in range(arch.layers))
        self.norm = nn.LayerNorm(arch.width, arch.eps)
        self.head_dense, self.head_norm = nn.Linear(arch.width, arch.width), nn.LayerNorm(arch.width, arch.eps)
        self.head_bias = nn.Parameter(torch.empty(len(VOCABULARY)))
        for name, parameter in self.named_parameters():
            parameter.requires_grad = not cfg.lora_rank or "lora" in name or name.startswith("head")

    def forward(self, batch: Batch, logits: bool = True) -> Tensor:
        """The logits (M, V) at the selected places; or, with logits=False, the vectors (M, D) there."""
        tokens, protein, bounds = batch["tokens"], batch["protein"], batch["spans"]["bounds"]
        x = self.embed(tokens)  # (N, D)
        if self.arch.token_dropout:  # like dropout, and also in evaluation: the sum stays as with 12% masked
            masked = (tokens == MASK).float()
            share = masked.new_zeros(len(bounds) - 1).index_add(0, protein, masked) / bounds.diff()  # (B,)
            x = x * ((1 - masked) * (1 - 0.15 * 0.8) / (1 - share[protein]))[:, None]
        positions = torch.arange(len(tokens), device=x.device) - bounds[protein]  # from 0 in each protein
        frequencies = torch.tensor(self.arch.frequencies).to(x.device, non_blocking=True)
        angles = positions[:, None, None] * torch.cat([-frequencies, frequencies])  # (N, 1, E)
        cos, sin, flash = angles.cos(), angles.sin(), has_flash_kernel(x.device, angles.shape[-1])
        for block in self.blocks:
            x = block(x, cos, sin, batch, block is self.blocks[-1], flash)
        x = self.norm(x)
        if not logits:
            return x
        return F.linear(self.head_norm(F.gelu(self.head_dense(x))), self.embed.weight, self.head_bias).float()


def public_weights(model: Model, saved: Any = None) -> common.Weights:
    """The tensors of a public ESM-2, or of our own final/, which is one too, under our names."""
    if saved and saved.exported:
        name, revision = str(saved.folder), None
    elif model.cfg.pretrained and (not saved or saved.left_out):
        name, revision = model.cfg.pretrained, model.assets["revision"]
    else:
        return {}
    names = {ours: public_name(ours) for ours in model.state_dict() if "lora" not in ours}
    renames = {r"\.gamma": ".weight", r"\.beta": ".bias"}  # as some versions of transformers save a norm
    weights = common.read_public(name, revision, renames, names.values())
    return {ours: weights[theirs] for ours, theirs in names.items()}


def init_tensor(name: str, shape: torch.Size) -> Tensor:
    """A fresh value for a parameter that no checkpoint or public model provides."""
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    if name.endswith(("bias", "lora_b")):
        return torch.zeros(shape)
    return torch.randn(shape) * (shape[1] ** -0.5 if name.endswith("lora_a") else 0.02)


@torch.no_grad()
def export(model: Model) -> tuple[dict[str, Tensor], dict[str, str]]:
    """What makes final/ open in transformers: its tensor names, with adapters merged; its config; its tokenizer."""
    arch, tensors = model.arch, {public_name(name): p.detach() for name, p in model.named_parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, LoRALinear) and layer.scale:
            a, b = tensors.pop(f"{public_name(name)}.lora_a"), tensors.pop(f"{public_name(name)}.lora_b")
            tensors[f"{public_name(name)}.weight"] = torch.addmm(layer.weight, b, a, alpha=layer.scale)
    for i in range(arch.layers):
        tensors[f"esm.encoder.layer.{i}.attention.self.rotary_embeddings.inv_freq"] = torch.tensor(arch.frequencies)
    public = {theirs: getattr(arch, ours) for ours, theirs in SIZES.items()}
    public |= {"model_type": "esm", "architectures": ["EsmForMaskedLM"], "position_embedding_type": "rotary"}
    public |= {"vocab_size": len(VOCABULARY), "pad_token_id": PAD, "mask_token_id": MASK}
    public |= {"emb_layer_norm_before": False, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    tokenizer = json.dumps({"tokenizer_class": "EsmTokenizer"})
    return tensors, {
        "config.json": json.dumps(public),
        "tokenizer_config.json": tokenizer,
        "vocab.txt": "\n".join(VOCABULARY),
    }


# ----------------------------------------------------------------------------------------------------------------- loss


def loss_sums(logits: Tensor, batch: Batch, cfg: Config) -> dict[str, Tensor]:
    """A sum, never a mean: main divides by the number of selected places in the whole batch."""
    return {"masked": F.cross_entropy(logits, batch["targets"], reduction="sum")}


# ----------------------------------------------------------------------------------------------------------- evaluation


def outputs(model: Model, samples: list[Json], logits: bool = True) -> tuple[Tensor, ...]:
    """For each example, what the model gives at its selected places."""
    batch = common.to_device(collate(samples), model.head_bias.device)
    return model(batch, logits).float().cpu().split(batch["selected_spans"]["lengths"])


def score_set(model: Model, proteins: Proteins, run: common.Run) -> Json:
    """Mask residues 7, 14, 21, ... of each protein's first window. The baseline knows only the set's composition."""

    def work(indices: range) -> Iterator[Json]:
        windows = [proteins.residues(i)[: run.cfg.max_length - 2] for i in indices]
        samples = [example(window, np.arange(6, len(window), 7)) for window in windows]
        for window, sample, logits in zip(windows, samples, outputs(model, samples), strict=True):
            targets = torch.from_numpy(sample["targets"])
            yield {
                "loss": F.cross_entropy(logits, targets, reduction="sum").item(),
                "right": (logits.argmax(dim=1) == targets).sum().item(),
                "residues": np.bincount(window, minlength=len(VOCABULARY)),
                "targets": np.bincount(sample["targets"], minlength=len(VOCABULARY)),
            }

    parts = common.in_batches(run, range(len(proteins)), "validation", work)
    loss, right, residues, targets = (np.sum([part[key] for part in parts], axis=0) for key in parts[0])
    count, frequencies = int(targets.sum()), residues / residues.sum()
    check(count, "no validation protein has 7 residues, so nothing is scored; set val_data, or eval_every=0")
    return {
        "perplexity": math.exp(min(loss / count, 700)),
        "perplexity_unigram": math.exp(-targets @ np.log(frequencies.clip(1e-12)) / count),
        "accuracy": int(right) / count,
        "accuracy_unigram": int(targets[frequencies.argmax()]) / count,
        "samples": len(proteins),
    }


def masked_marginals(model: Model, protein: np.ndarray, variants: list[Variant], run: common.Run) -> dict[int, Any]:
    """For each place that a variant changes: the log-probabilities (V,) there, with that residue alone masked."""
    places, room = sorted({place for variant in variants for place, _ in variant}), run.cfg.max_length - 2

    def masked(place: int) -> Json:
        start = max(min(place - room // 2, len(protein) - room), 0)  # a long protein: the window around the place
        return example(protein[start : start + room], np.array([place - start]))

    def work(some: list[int]) -> np.ndarray:
        return torch.cat(outputs(model, [*map(masked, some)])).log_softmax(dim=1).numpy()

    return dict(zip(places, common.in_batches(run, places, "scanning", work), strict=True))


def variant_scores(log_p: dict[int, Any], protein: np.ndarray, variants: list[Variant]) -> list[float]:
    """log p(new) - log p(old), summed over a variant's substitutions (Meier et al. 2021). Higher is fitter."""
    return [sum(float(log_p[i][new] - log_p[i][protein[i]]) for i, new in variant) for variant in variants]


def spearman(a: list[float], b: list[float]) -> float:
    """The correlation of ranks. Ties share their mean rank, and a constant scores 0."""
    ranks = []
    for values in (a, b):
        _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append((counts.cumsum() - counts / 2)[group] - len(values) / 2)
    return float(ranks[0] @ ranks[1] / (np.linalg.norm(ranks[0]) * np.linalg.norm(ranks[1]) or 1))


def draw_map(log_p: dict[int, Any], protein: np.ndarray, figure: Any) -> None:
    """The score of every substitution at the scanned places. A dot marks the wild type."""
    places, axes = list(log_p), figure.subplots()
    scores = np.array([log_p[i][AMINO_ACIDS] - log_p[i][protein[i]] for i in places]).T
    most = np.abs(scores).max()
    image = axes.pcolormesh(range(len(places)), range(20), scores, cmap="RdBu", vmin=-most, vmax=most)
    figure.colorbar(image, label="log p(new) - log p(old)")
    axes.plot(protein[places].astype(int) - AMINO_ACIDS.start, "k.", markersize=3)
    ticks = range(0, len(places), math.ceil(len(places) / 12))
    axes.set_xticks(ticks, [places[i] + 1 for i in ticks])
    axes.set_yticks(range(20), [VOCABULARY[i] for i in AMINO_ACIDS], fontsize=8)
    axes.set(xlabel="residue", ylabel="new amino acid", ylim=(19.5, -0.5))


def evaluate(model: Model, val_sets: dict[str, Proteins], run: common.Run) -> dict[str, Json]:
    cfg, scores = run.cfg, {name: score_set(model, proteins, run) for name, proteins in val_sets.items()}
    if cfg.dms or (cfg.data == "demo" and not cfg.val_data):
        files = [cfg.dms, cfg.wild_type] if cfg.dms else [demo_file(x, cfg) for x in ("scan.csv", "wild_type.fasta")]
        scan = Scan(cfg, *files)
        log_p = masked_marginals(model, scan.wild_type, scan.variants, run)
        blind = dict.fromkeys(log_p, np.mean(list(log_p.values()), axis=0))  # one guess for every place
        for key, table in (("spearman", log_p), ("spearman_blind", blind)):
            scores.setdefault("", {})[key] = spearman(variant_scores(table, scan.wild_type, scan.variants), scan.scores)
        common.figure(run.path("mutations", ".png"), 10, 3.5, partial(draw_map, log_p, scan.wild_type))
    return scores


# ----------------------------------------------------------------------------------------------------------- prediction


def embeddings(model: Model, proteins: list[bytes], run: common.Run) -> np.ndarray:
    """(proteins, D): the last layer's mean over the residues. A long protein is read in consecutive windows."""
    room, means = run.cfg.max_length - 2, np.zeros((len(proteins), model.arch.width), np.float32)
    windows = [(i, start) for i, protein in enumerate(proteins) for start in range(0, len(protein), room)]

    def work(some: list[tuple[int, int]]) -> list[np.ndarray]:
        pieces = [np.frombuffer(proteins[i][start : start + room], np.uint8) for i, start in some]
        samples = [example(piece, np.arange(len(piece)), piece) for piece in pieces]
        return [vectors.sum(dim=0).numpy() for vectors in outputs(model, samples, logits=False)]

    for (i, _), total in zip(windows, common.in_batches(run, windows, "embedding", work), strict=True):
        means[i] += total / len(proteins[i])
    return means


def predict(model: Model, run: common.Run) -> None:
    """Scores of the variants in a table or of every substitution in a protein; or a vector for each protein."""
    cfg, path = run.cfg, run.input("proteins, or with wild_type= a CSV of mutants")
    kind = cfg.predict if cfg.predict != "auto" else "variants" if cfg.wild_type else "embeddings"
    output = run.output("embeddings.npz" if kind == "embeddings" else f"{kind}.csv")
    if kind == "embeddings":
        skipped: Counter[str] = Counter()
        names, proteins = zip(*read_proteins(cfg.input, cfg, skipped), strict=True)
        report_skipped(cfg.input, skipped)
        vectors = embeddings(model, list(proteins), run)
        if common.RANK == 0:
            with output.open("wb") as file:
                np.savez(file, names=names, embeddings=vectors)
        return common.say(f"wrote names and embeddings of shape {vectors.shape} to {output}")
    if kind == "scan":
        protein = read_one_protein(cfg.input, cfg)
        variants = [[(i, new)] for i, old in enumerate(protein) for new in AMINO_ACIDS if new != old]
    else:
        check(cfg.wild_type, "predict=variants needs wild_type=, a FASTA file with the protein that was mutated")
        protein = read_one_protein(cfg.wild_type, cfg)
        variants = [parse_variant(row["mutant"], protein, where) for where, row in read_table(path, "mutant")]
    scores = variant_scores(masked_marginals(model, protein, variants, run), protein, variants)
    if common.RANK == 0:
        labels = [":".join(f"{VOCABULARY[protein[i]]}{i + 1}{VOCABULARY[new]}" for i, new in v) for v in variants]
        lines = [f"{label or 'WT'},{score:.5f}\n" for label, score in zip(labels, scores, strict=True)]
        output.write_text("mutant,score\n" + "".join(lines))
    common.say(f"wrote {len(scores):,} scores to {output}")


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
        return common.say(f"ready: {sum(map(len, train_sets)):,} training proteins, cached in {cfg.cache_dir}")
    with torch.device("meta"):  # shapes only: each rank then fills in its own rows
        model = Model(cfg, assets)
    net = common.distribute(run, model, init_tensor, public_weights(model, run.saved))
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
            return run.finish(try_next="mode=predict predict=scan input=PROTEIN.fasta", export=export(model))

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

        run.log_train(step, grad_norm, tokens=counts["tokens"])
        if run.save_due(step):
            run.save(step)


if __name__ == "__main__":
    common.launch(main, config, KEYS)
