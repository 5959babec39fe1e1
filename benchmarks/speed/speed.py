"""Time stitchrl beside d3rlpy, with equal networks, batches, threads and data. Prints a Markdown table.

    python benchmarks/speed/speed.py --peer PYTHON [--only CASE...] [--size small|large] [--out FILE.jsonl]
    python benchmarks/speed/speed.py --show FILE.jsonl

PYTHON is an interpreter that has d3rlpy. It needs Linux and an idle machine. docs/speed.md gives the method.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

COLUMNS = (
    "Case, Side, Work, ms each, Speed-up, Process seconds, Process speed-up, Peak MB, Share of peak, Note"
)


def table(rows):
    """One table for each run in `rows`."""
    lines, names = [], COLUMNS.split(", ")
    for run, in_run in groupby(rows, lambda row: row["run"]):
        in_run = list(in_run)
        peaks = {row["precision"]: row["peak_flops"] for row in in_run if "flops" in row}
        about = [f"{key} {value}" for key, value in run.items()]
        about += [f"{precision} peak {rate / 1e9:,.0f} GFLOP/s" for precision, rate in peaks.items()]
        lines += [
            f"Measured with: {'; '.join(about)}.",
            "",
            f"| {' | '.join(names)} |",
            "|---" * len(names) + "|",
        ]
        for _, sides in groupby(in_run, lambda row: row["case"]):
            sides = list(sides)
            baseline = next((row for row in sides if row["baseline"]), None)
            lines += [f"| {' | '.join(cells(row, baseline))} |" for row in sides]
        lines.append("")
    return "\n".join(lines)


def cells(row, baseline):
    def speed_up(key):
        return f"{baseline[key] / row[key]:.2f}x" if baseline and row is not baseline else ""

    share = ""
    if "flops" in row:
        share = f"{1000 * row['flops'] / row['ms'] / row['peak_flops']:.0%} of {row['precision']}"
    return [
        f"`{row['case']}`",
        row["side"],
        f"{row['count']:,} {row['unit']}{'s' * (row['count'] > 1)}",
        f"{row['ms']:.3g}" if row["ms"] < 100 else f"{row['ms']:,.0f}",
        speed_up("ms"),
        f"{row['process_seconds']:.1f}",
        speed_up("process_seconds") if baseline and baseline["count"] == row["count"] else "",
        f"{row['peak_mb']:,.0f}",
        share,
        row.get("note", ""),
    ]


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--peer", metavar="PYTHON", help="without it, d3rlpy's rows are left out")
    add("--only", nargs="+", metavar="CASE")
    add("--size", choices=["small", "large"], default="small")
    add("--threads", type=int, default=2)
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--seconds", type=float, default=2, help="roughly our steady state in each case")
    add("--episodes", type=int, default=100, help="that we play in `evaluate`")
    add("--peer-episodes", type=int, default=10, help="that d3rlpy plays")
    add("--out", type=Path, metavar="FILE.jsonl", help="add the rows to this file")
    add("--show", type=Path, metavar="FILE.jsonl", help="print this file's tables, and time nothing")
    return parser


def describe(options, refuse):
    """The run's conditions, once they are known to be met."""
    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        refuse("--device cuda needs a GPU and a CUDA build of PyTorch, and this interpreter finds none.")
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    run = {"date": time.strftime("%Y-%m-%d %H:%M:%S"), "processor": processor[1] if processor else "unknown"}
    if options.device == "cuda":
        run["GPU"] = torch.cuda.get_device_name()
    run |= {name: getattr(options, name) for name in ("threads", "size")}
    run |= {"stitchrl": version("stitchrl"), "PyTorch": torch.__version__}
    if options.peer:
        if not (found := shutil.which(options.peer)):
            refuse(f"--peer {options.peer} is not an interpreter.")
        options.peer = str(Path(found).absolute())  # resolving its link would leave its environment
        code = "from importlib.metadata import version as v; print(v('d3rlpy'), 'on PyTorch', v('torch'))"
        asked = subprocess.run([options.peer, "-c", code], capture_output=True, text=True)
        if asked.returncode:
            refuse(f"--peer {options.peer} has no d3rlpy.")
        run["d3rlpy"] = asked.stdout.strip()
    return run


def main():
    options = (parser := arguments()).parse_args()
    if options.show:
        print(table(map(json.loads, options.show.read_text().splitlines())))
        return
    if min(options.threads, options.episodes, options.peer_episodes) < 1:
        parser.error("--threads, --episodes and --peer-episodes must be at least 1.")
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"):
        os.environ[name] = str(options.threads)
    run = describe(options, parser.error)
    from speed_cases import CASES  # only now, because libraries read their thread counts on import

    cases, rows, failed = CASES[options.device], [], []
    if unknown := [name for name in options.only or () if name not in cases]:
        parser.error(f"There is no case {unknown[0]!r} on {options.device}. Choose from: {', '.join(cases)}.")
    for name in dict.fromkeys(options.only or cases):
        began = time.perf_counter()
        try:
            found = [{"case": name, **row, "run": run} for row in cases[name](options)]
        except (ChildProcessError, subprocess.CalledProcessError) as error:
            print(f"{name}: {getattr(error, 'stderr', error)}", file=sys.stderr)
            failed.append(name)
            continue
        print(f"{name} took {time.perf_counter() - began:.0f} s", file=sys.stderr)
        rows += found
        if options.out:
            with options.out.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in found)
    print(table(rows))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
