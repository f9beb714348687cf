"""The readers beside the JSON Lines reader, the cost of a mixture, and a second start on a token file.

python benchmarks/read_corpus.py
python benchmarks/read_corpus.py --token-megabytes 200      # where 2 GB of scratch space is too much

A reader's rate is that of making the token cache from the same documents, by CPU time: once with a real tokenizer,
and once with `byte`, where the reader is most of the work.
"""

import argparse
import csv
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import zstandard
from tokenize_corpus import alone, sample_paragraphs

from samestep.data.config import DataConfig
from samestep.data.corpus import prepare
from samestep.data.tokenizer import load


def write(folder: Path, megabytes: float) -> list[Path]:
    rng, paragraphs = random.Random(0), sample_paragraphs(None)
    paths = [folder / f"{megabytes}.{suffix}" for suffix in ("jsonl", "jsonl.zst", "csv", "arrow")]
    with (
        paths[0].open("w") as lines,
        zstandard.open(paths[1], "wt") as packed,
        paths[2].open("w", encoding="utf-8", newline="") as table,
        pyarrow.ipc.new_stream(str(paths[3]), pyarrow.schema({"text": pyarrow.string()})) as arrow,
    ):
        csv.writer(table).writerow(["source", "text"])
        while lines.tell() < megabytes * 1e6:
            texts = ["".join(rng.choices(paragraphs, k=10)) for _ in range(500)]
            records = "".join(json.dumps({"source": "docs", "text": text}) + "\n" for text in texts)
            lines.write(records), packed.write(records)
            csv.writer(table).writerows(("docs", text) for text in texts)
            arrow.write_table(pyarrow.table({"text": texts}))
    return paths


def proc(name: str, field: str) -> int:
    return int(Path("/proc/self", name).read_text().split(f"{field}:")[1].split()[0])


def start(path: Path, tokenizer: str, cache: Path) -> dict:
    os.environ["SAMESTEP_CACHE"] = str(cache)
    loaded, read, written = load(tokenizer), proc("io", "rchar"), proc("io", "wchar")
    began = time.process_time()
    count = len(prepare(DataConfig((str(path),)), tokenizer=loaded).tokens)
    return {
        "rate": count / (time.process_time() - began),
        "peak": proc("status", "VmHWM") / 1e3,
        "read": proc("io", "rchar") - read,
        "written": proc("io", "wchar") - written,
    }


def mixture_cost(folder: Path) -> tuple[float, float]:
    """Seconds for a step's rows from 100 sources, and for a whole step of `small` on one rank."""
    from samestep.config.presets import PRESETS
    from samestep.config.request import Request
    from samestep.run.job import connect_for
    from samestep.run.plan import resolve_run
    from samestep.run.trainer import Trainer

    os.environ["SAMESTEP_CACHE"] = str(folder / "cache")
    rng = np.random.default_rng(0)
    paths = tuple(str(folder / f"source-{index}.bin") for index in range(100))
    for path in paths:
        rng.integers(1, 256, 300_000, "<u2").tofile(path)
    flags = {"corpus": paths, "weights": tuple(1 / rank for rank in range(1, 101)), "ranks": 1}
    spec = resolve_run(Request(flags, PRESETS["small"]))
    dataset, steps, began = spec.dataset(), spec.config.step.steps, time.process_time()
    for step in range(1, steps + 1):
        for first in range(0, spec.config.step.sequences, spec.micro_batch):
            dataset.rows(step, first, min(first + spec.micro_batch, spec.config.step.sequences))
    rows, times = (time.process_time() - began) / steps, []
    with connect_for(spec) as mesh:
        trainer = Trainer(spec, mesh)
        trainer.start()
        for _ in range(30):
            began = time.process_time()
            trainer.step()
            times.append(time.process_time() - began)
    return rows, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=5, help="of text; also measured at ten times this")
    parser.add_argument("--token-megabytes", type=int, default=2000)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, baseline = Path(name), None
        print(
            "| Reader | Rate over JSON Lines' | With `byte` | Peak MB with `byte` | At ten times the size |"
        )
        print("|---" + "|---:" * 4 + "|")
        for paths in zip(
            write(folder, options.megabytes), write(folder, 10 * options.megabytes), strict=True
        ):
            real = alone(start, paths[0], options.tokenizer, folder / "cache")
            small, large = (alone(start, path, "byte", folder / "cache") for path in paths)
            baseline = baseline or (real["rate"], large["rate"])
            rates = f"{real['rate'] / baseline[0]:.2f} | {large['rate'] / baseline[1]:.2f}"
            print(f"| {paths[0].suffix} | {rates} | {small['peak']:.0f} | {large['peak']:.0f} |")

        rows, step = alone(mixture_cost, folder)
        print(
            f"\n100 sources: {rows * 1e3:.2f} ms of a {step * 1e3:.1f} ms step of `small`, {rows / step:.1%}"
        )

        path, block = folder / "ids.bin", np.random.default_rng(0).integers(1, 256, 500_000, "<u2").tobytes()
        with path.open("wb") as file:
            file.writelines([block] * options.token_megabytes)
        _, second = (alone(start, path, "byte", folder / "cache") for _ in range(2))
        print(
            f"A second start on {options.token_megabytes:,} MB of ids writes {second['written']:,} bytes and reads "
            f"{second['read'] / path.stat().st_size:.2f} times the file, in {second['peak']:.0f} MB of memory"
        )


if __name__ == "__main__":
    main()
