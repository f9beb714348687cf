"""Time and peak memory of tokenizing a corpus, beside the `tokenizers` library's own batch rate.

    python benchmarks/tokenize_corpus.py                      # 50 MB and 500 MB
    python benchmarks/tokenize_corpus.py --megabytes 5 20 --shape line

The corpus is the sample's paragraphs in random order. Each measurement has a process of its own, so that
peak memory is that measurement's alone. The exit status is 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from samestep.data import cache
from samestep.data.config import DataConfig
from samestep.data.corpus import prepare
from samestep.data.decode import read_text
from samestep.data.tokenizer import load

# The library is timed on each of these input lengths, and its best rate is the one to match.
LIBRARY_INPUT_CHARS = (1 << 10, 1 << 14)
LIBRARY_BATCH_CHARS = 1 << 22


def sample_paragraphs(sample: Path | None) -> list[str]:
    from pydoc_data.topics import topics

    text = read_text(sample) if sample else "\n\n".join(topics.values())
    return [paragraph + "\n\n" for paragraph in text.split("\n\n")]


def write_corpus(path: Path, paragraphs: list[str], megabytes: float, shape: str) -> None:
    rng = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            text = "".join(rng.choices(paragraphs, k=20))
            if shape == "jsonl":
                text = json.dumps({"text": text}) + "\n"
            file.write((text.replace("\n", " ") if shape == "line" else text).encode())


def time_prepare(path: Path, tokenizer: str) -> dict:
    """Hashing, reading, encoding and writing count. Loading the tokenizer is timed apart."""
    start = time.perf_counter()
    loaded = load(tokenizer)
    ready = time.perf_counter()
    corpus = prepare(DataConfig((str(path),)), tokenizer=loaded)
    seconds = time.perf_counter() - ready
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": seconds,
        "load_seconds": ready - start,
        "peak_mb": peak / 1e6,
        "tokens": len(corpus.tokens),
        "entry": {entry.name: entry.stat().st_mtime_ns for entry in cache.entries().glob("*.tokens")},
    }


def library_rate(path: Path, tokenizer: str) -> float:
    """Tokens a second from the library's fastest batch call, on text that is already in memory."""
    from tokenizers import Tokenizer

    library = Tokenizer.from_str(load(tokenizer).to_json())
    with path.open(encoding="utf-8") as file:
        text = "".join(json.loads(line)["text"] for line in file) if path.suffix == ".jsonl" else file.read()
    rates = []
    for length in LIBRARY_INPUT_CHARS:
        inputs = [text[start : start + length] for start in range(0, len(text), length)]
        count, tokens, start = LIBRARY_BATCH_CHARS // length, 0, time.perf_counter()
        for first in range(0, len(inputs), count):
            batch = library.encode_batch_fast(inputs[first : first + count], add_special_tokens=False)
            tokens += sum(map(len, batch))
        rates.append(tokens / (time.perf_counter() - start))
    return max(rates)


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[50, 500], help="corpus sizes")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a tokenizer.json or a hub name")
    parser.add_argument("--sample", type=Path, help="text to draw from (default: Python's reference)")
    parser.add_argument("--shape", choices=["text", "line", "jsonl"], default="text", help="line: one line")
    options = parser.parse_args()

    paragraphs, rows, library = sample_paragraphs(options.sample), [], None
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SAMESTEP_CACHE"] = folder
        path = Path(folder, "corpus.jsonl" if options.shape == "jsonl" else "corpus.txt")
        write_corpus(path, paragraphs, 0.01, options.shape)
        alone(time_prepare, path, options.tokenizer)  # so that a download is not timed
        print(f"{options.tokenizer}, {options.shape}, {os.cpu_count()} cores\n")
        print("| MB | tokens | seconds | MB/s | tokens/s | of the library's | peak MB | second run, s |")
        print("|---:" * 8 + "|")
        for megabytes in sorted(options.megabytes):
            write_corpus(path, paragraphs, megabytes, options.shape)
            first, second = (alone(time_prepare, path, options.tokenizer) for _ in range(2))
            library = library or alone(library_rate, path, options.tokenizer)
            rate = first["tokens"] / first["seconds"]
            rows.append({**first, "rate": rate, "cached": first["entry"] == second["entry"]})
            print(
                f"| {megabytes:g} | {first['tokens']:,} | {first['seconds']:.1f} "
                f"| {megabytes / first['seconds']:.1f} | {rate:,.0f} | {rate / library:.0%} "
                f"| {first['peak_mb']:.0f} | {second['seconds']:.2f} |",
                flush=True,
            )

    small, large = rows[0], rows[-1]
    targets = {
        "time is linear (rate holds within 15%)": large["rate"] >= 0.85 * small["rate"],
        "peak memory is flat (within 25%)": large["peak_mb"] <= 1.25 * small["peak_mb"],
        "peak memory is under 1 GB": all(row["peak_mb"] < 1000 for row in rows),
        f"80% of the library's {library:,.0f} tokens/s": all(row["rate"] >= 0.8 * library for row in rows),
        "a second run starts from the cache": all(row["cached"] for row in rows),
    }
    print(f"\nLoading the tokenizer takes {small['load_seconds']:.2f} s more, and is in neither rate.\n")
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED':6} {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
