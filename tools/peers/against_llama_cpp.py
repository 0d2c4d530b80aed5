#!/usr/bin/env python3
"""Times `handspun sample` against llama.cpp, on the same model and threads, with weights in fp32, bf16 and int8.

    micromamba install -c conda-forge llama.cpp
    tools/peers/against_llama_cpp.py --threads 2

The two take turns, and the best round of each counts. Other tenants of a machine change its memory's speed from one
minute to the next, so "Times fp32" is the median of the rounds' own ratios, from runs that follow each other.

handspun's writing includes choosing each token; llama-bench's is the forward passes alone. handspun's first token is a
whole command that writes one, and its reading is what a long prompt adds to that. conda-forge's llama.cpp is built for
any processor: for its best, put your own build on the PATH.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HANDSPUN = Path(__file__).resolve().parents[2] / "build" / "handspun"
GGUF_TYPES = {"fp32": "f32", "bf16": "bf16", "int8": "q8_0"}
ONE_TOKEN = " the"


@dataclass
class Best:
    """Of the rounds so far."""

    peer_writes: float = 0  # tokens a second, as is the next
    peer_reads: float = 0
    short_prompt: float = float("inf")  # seconds to the first token
    long_prompt: float = float("inf")


def output_of(*words: object) -> bytes:
    return subprocess.check_output(list(map(str, words)))


def seconds_of(*words: object) -> float:
    start = time.perf_counter()
    output_of(*words)
    return time.perf_counter() - start


def sample_command(args: argparse.Namespace, weights: str) -> list[object]:
    sample = [HANDSPUN, "sample", args.model, "--device", "cpu", "--threads", args.threads, "--weights", weights]
    return sample if weights == "fp32" else [*sample, "--dtype", args.dtype]


def writing_speed(args: argparse.Namespace, weights: str) -> float:
    written = output_of(*sample_command(args, weights), "--prompt", ONE_TOKEN, "--tokens", args.tokens, "--json")
    return float(json.loads(written)["tok_per_s"])


def run_round(args: argparse.Namespace, weights: str, gguf: Path, best: Best) -> None:
    sample = sample_command(args, weights)
    writing_speed(args, weights)  # to warm up: a virtual machine may have given its idle memory back to its host
    best.short_prompt = min(best.short_prompt, seconds_of(*sample, "--prompt", ONE_TOKEN, "--tokens", 1))
    best.long_prompt = min(best.long_prompt, seconds_of(*sample, "--prompt", ONE_TOKEN * args.prompt, "--tokens", 1))

    bench = ["llama-bench", "-m", gguf, "-ngl", 0, "-t", args.threads, "-r", 1, "-o", "json"]
    reading, writing = json.loads(output_of(*bench, "-p", args.prompt, "-n", args.tokens))
    best.peer_reads = max(best.peer_reads, reading["avg_ts"])
    best.peer_writes = max(best.peer_writes, writing["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--dtype", default="auto", help="of handspun's products, beside narrow weights")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    bests = {weights: Best() for weights in GGUF_TYPES}
    writing_rounds = []
    with tempfile.TemporaryDirectory() as folder:
        ggufs = {weights: Path(folder) / f"{weights}.gguf" for weights in GGUF_TYPES}
        for weights, gguf in ggufs.items():
            output_of(HANDSPUN, "export", args.model, "--format", "gguf", "--type", GGUF_TYPES[weights], "--out", gguf)
        for _ in range(args.rounds):
            writing_rounds.append({weights: writing_speed(args, weights) for weights in GGUF_TYPES})
            for weights, gguf in ggufs.items():
                run_round(args, weights, gguf, bests[weights])

    print("| Weights | Writes, tok/s | Times fp32 | llama.cpp | Reads, tok/s | llama.cpp | First token |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for weights, best in bests.items():
        writes = max(speeds[weights] for speeds in writing_rounds)
        times_fp32 = statistics.median(speeds[weights] / speeds["fp32"] for speeds in writing_rounds)
        writing = f"{writes:.0f} | {times_fp32:.2f} | {best.peer_writes:.0f}"
        reading = f"{args.prompt / (best.long_prompt - best.short_prompt):.0f} | {best.peer_reads:.0f}"
        print(f"| {weights} | {writing} | {reading} | {best.short_prompt:.2f} s |")


if __name__ == "__main__":
    main()
