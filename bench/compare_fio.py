"""The swap benchmark against fio, on the same directory: `python -m bench.compare_fio DIR`.

In each round, both write a new file in full and then time sequential reads, writes and an even mix,
with direct I/O, 1 MiB blocks and a queue depth of 32. They take turns going first.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile

FIO_MODES = {"read": "read", "write": "write", "mixed": "rw"}


def swap_rates(folder: str, mib: int, seconds: float) -> dict[str, float]:
    command = [sys.executable, "-m", "fastoffload", "bench", "swap", folder, "--json"]
    command += [f"--size={mib}MiB", f"--seconds={seconds}", "--block-size=1MiB", "--queue-depth=32"]
    rows = json.loads(subprocess.check_output(command))["results"]
    return {row["pattern"]: row["gb_per_s"] for row in rows}


def fio_rates(folder: str, mib: int, seconds: float) -> dict[str, float]:
    command = ["fio", "--output-format=json", "--ioengine=io_uring", "--direct=1", "--iodepth=32"]
    command += [
        "--filename=data",
        f"--size={mib << 20}",
        "--bs=1048576",
        "--name=fill",
        "--rw=write",
    ]
    for pattern, mode in FIO_MODES.items():
        command += [f"--name={pattern}", f"--rw={mode}", "--stonewall", "--time_based"]
        command += [f"--runtime={round(seconds * 1000)}ms"]
    # Swap buffers are huge pages, which reach the drive as fewer, larger requests. glibc 2.35 and
    # later can give fio the same.
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
    output = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    jobs = json.loads(output[output.index("{") :])["jobs"]  # Notices may come first.
    return {j["jobname"]: (j["read"]["bw_bytes"] + j["write"]["bw_bytes"]) / 1e9 for j in jobs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="on the drive to measure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each pattern")
    parser.add_argument("--mib", type=int, default=1024, help="the size of the file")
    args = parser.parse_args()
    if not shutil.which("fio"):
        parser.error("fio is not on PATH. Install fio.")
    rounds: dict[object, list[dict[str, float]]] = {swap_rates: [], fio_rates: []}
    for index in range(args.rounds):
        for measure in (fio_rates, swap_rates) if index % 2 else (swap_rates, fio_rates):
            with tempfile.TemporaryDirectory(dir=args.directory) as folder:
                rounds[measure].append(measure(folder, args.mib, args.seconds))
    for pattern in FIO_MODES:
        swap, fio = (statistics.median(r[pattern] for r in each) for each in rounds.values())
        print(f"{pattern}: swap {swap:.2f} GB/s, fio {fio:.2f} GB/s, ratio {swap / fio:.2f}")


if __name__ == "__main__":
    main()
