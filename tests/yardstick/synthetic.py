#!/usr/bin/env python3
"""Write synthetic GGUF models: the layout of a real model, filled with seeded random weights.

    synthetic.py --list
    synthetic.py llama-8b out.gguf            # full size, for speed and memory
    synthetic.py tiny-gemma4 out.gguf --type Q4_K

Their text is noise; their tensors, metadata and cost per token are those of the real thing.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from cuca.verify.shapes import SHAPES, Shape
from cuca.verify.synthetic import bytes_per_token, write
from cuca.verify.tensors import FORMATS

__all__ = ["SHAPES", "TYPES", "Shape", "bytes_per_token", "write"]

TYPES = [*FORMATS, "Q4_K_M"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", nargs="?", choices=SHAPES)
    parser.add_argument("out", nargs="?", type=Path)
    parser.add_argument("--type", choices=TYPES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--list", action="store_true")
    args = parser.parse_args()
    if args.list or not args.out:
        for name, s in SHAPES.items():
            print(
                f"{name:15} {s.arch:9} {s.type:7} {bytes_per_token(s) / 1e6:9.1f} MB read per token"
            )
        return
    shape = SHAPES[args.shape]
    write(replace(shape, type=args.type or shape.type), args.out, args.seed)


if __name__ == "__main__":
    main()
