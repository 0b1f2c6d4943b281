"""Peak memory of `cuca batch` on 10,000 rows, and on 100,000 with two kills. Linux only.

python tests/benchmarks/table_job.py [csv|tsv|jsonl|parquet]
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

FLAGS = ["--prompt", "{text}", "--max-tokens", "1", "--regex", "[a-z]", "--device", "cpu"]
FLAGS += ["--threads", "1", "-c", "256"]


def prepare(source, rows):
    import pandas as pd

    from serving import write_model

    write_model(source.parent)
    table = pd.DataFrame({"id": f"{n:06}", "text": f"Review {n}"} for n in range(rows))
    if source.suffix == ".parquet":
        table.to_parquet(source)
    elif source.suffix == ".jsonl":
        table.to_json(source, orient="records", lines=True)
    else:
        table.to_csv(source, sep="\t" if source.suffix == ".tsv" else ",", index=False)


def check(output, rows):
    from test_tables import read

    found = read(output)
    assert [row["id"] for row in found] == [f"{n:06}" for n in range(rows)]
    assert all(row["reply"] and not row["error"] for row in found)


def apart(function, *arguments):
    """This process stays small, since a child's peak starts at its parent's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(function, arguments)


def run(source, output, kill_at):
    command = [sys.executable, "-m", "cuca", "batch", source.parent / "tiny.gguf", source]
    process = subprocess.Popen([*command, "-o", output, *FLAGS], stderr=subprocess.DEVNULL)
    with open(f"{output}.journal", "a+b") as journal:
        journal.seek(0)
        done = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            done += sum(block.count(b"\n") for block in iter(lambda: journal.read(1 << 16), b""))
            if kill_at and done >= kill_at:
                os.kill(process.pid, 9)
            time.sleep(0.2)
    _, process.returncode, usage = ended
    assert process.returncode == (9 if kill_at else 0)
    seconds, ending = usage.ru_utime + usage.ru_stime, f"killed at {done}" if kill_at else "done"
    print(f"  {ending}: {usage.ru_maxrss / 1024:.1f} MiB, {seconds:.1f} s of processor time")


if __name__ == "__main__":
    kind = sys.argv[1] if len(sys.argv) > 1 else "csv"
    for rows, kills in ((10_000, ()), (100_000, (30_000, 60_000))):
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, f"in.{kind}"), Path(folder, f"out.{kind}")
            apart(prepare, source, rows)
            print(f"{rows} rows")
            for kill_at in (*kills, None):
                run(source, output, kill_at)
            apart(check, output, rows)
            print("  each row is there once, in order")
