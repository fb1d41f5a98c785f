"""Synthetic protein families as FASTA, and a mutation scan whose true scores are known.

    python demos/proteins.py out/proteins

A family is a profile: each column has its own preference among the 20 amino acids, strong in a conserved column and
weak in a variable one. Members are drawn column by column, with insertions, deletions and ragged ends, so a model has
to recognise the family and its place in it from the neighbours. A substitution's true score is the log ratio of the
two residues' chances in that column.
"""

import argparse
import textwrap
from pathlib import Path

import numpy as np

AMINO_ACIDS = np.array(list("LAGVSERTIDPKQNFYMHWC"))
BACKGROUND = np.linspace(0.085, 0.015, 20)  # common to rare in that order, roughly as in nature
FAMILY_LENGTHS = (48, 60, 72)
INDEL_RATE = 0.02  # for insertions and for deletions, in each column


def profile(length: int, rng: np.random.Generator) -> np.ndarray:
    """(length, 20): each column's chances. A tenth is background, so that no residue is impossible."""
    evenness = rng.choice([0.3, 2.0, 10.0], length, p=[0.4, 0.4, 0.2])
    return 0.9 * np.array([rng.dirichlet(value * BACKGROUND) for value in evenness]) + 0.1 * BACKGROUND


def member(columns: np.ndarray, rng: np.random.Generator) -> str:
    columns = columns[rng.integers(4) : len(columns) - rng.integers(4)]
    columns = columns[rng.random(len(columns)) > INDEL_RATE]
    columns = np.insert(columns, np.flatnonzero(rng.random(len(columns)) < INDEL_RATE), BACKGROUND, axis=0)
    return "".join(AMINO_ACIDS[(columns.cumsum(axis=1) > rng.random((len(columns), 1))).argmax(axis=1)])


def write_proteins(folder: Path, count: int) -> None:
    """proteins.fasta; and scan.csv, every single substitution of wild_type.fasta, the first family's consensus."""
    rng = np.random.default_rng(0)
    families = [profile(length, rng) for length in FAMILY_LENGTHS]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "proteins.fasta").open("w") as file:
        for number in range(count):
            family = number % len(families)
            print(
                f">protein_{number} family={family}", textwrap.fill(member(families[family], rng)), sep="\n", file=file
            )
    consensus = families[0].argmax(axis=1)
    (folder / "wild_type.fasta").write_text(f">consensus family=0\n{''.join(AMINO_ACIDS[consensus])}\n")
    with (folder / "scan.csv").open("w") as file:
        print("mutant,DMS_score", file=file)
        for position, (old, chances) in enumerate(zip(consensus, families[0], strict=True), 1):
            for new in np.delete(np.arange(20), old):
                print(
                    f"{AMINO_ACIDS[old]}{position}{AMINO_ACIDS[new]},{np.log(chances[new] / chances[old]):.4f}",
                    file=file,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder to write")
    parser.add_argument("--proteins", type=int, default=12_000)
    args = parser.parse_args()
    if args.folder.exists() or args.proteins < 1:
        parser.error("name a folder that does not exist yet, and at least one protein")
    write_proteins(args.folder, args.proteins)
