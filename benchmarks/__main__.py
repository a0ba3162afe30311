"""The command line: `python -m benchmarks NAME`."""

import argparse
import dataclasses
import importlib.util
import json
import pkgutil
import sys
from pathlib import Path

from benchmarks import workloads

DEFAULT_DIRECTORY = Path.home() / ".cache" / "headrace-benchmarks"


def parse() -> argparse.Namespace:
    names = [module.name.replace("_", "-") for module in pkgutil.iter_modules(workloads.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time headrace against its peers.")
    parser.add_argument("name", choices=names)
    parser.add_argument("--rounds", type=int, help="turns for each contender; 0 only makes the files")
    parser.add_argument(
        "--dir",
        type=Path,
        default=DEFAULT_DIRECTORY,
        help="where random models and the peers' offload files go (default: %(default)s)",
    )
    parser.add_argument("--only", type=lambda text: text.split(","), metavar="CONTENDER,...")
    parser.add_argument("--work", nargs="+", default=[], metavar="WORD", help="cases whose headings have all these")
    parser.add_argument("--small", action="store_true", help="small models, to check that the benchmark runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures, for benchmarks.pictures")
    return parser.parse_args()


def main() -> int:
    args = parse()
    if importlib.util.find_spec("headrace") is None:
        sys.exit("headrace cannot be imported: install it, or set PYTHONPATH=src.")
    from benchmarks import harness, on_gpu, report  # These import torch, which --help should not wait for.

    args.dir.mkdir(parents=True, exist_ok=True)
    module = importlib.import_module(f"benchmarks.workloads.{args.name.replace('-', '_')}")
    failed, figures, matched, unmatched = False, [], False, []
    for workload in module.workloads(args.dir, args.small):
        if args.small and workload.vram is not None:
            workload = on_gpu.brief(workload)
        headings = [(f"{report.title(workload)}: {case.name}", case) for case in workload.cases]
        cases = [case for heading, case in headings if all(word.lower() in heading.lower() for word in args.work)]
        if not cases:
            unmatched += [heading for heading, _ in headings]
            continue
        workload, matched = dataclasses.replace(workload, cases=cases), True
        if args.rounds is not None:
            workload = dataclasses.replace(workload, rounds=args.rounds)
        if args.only:
            chosen = [contender for contender in workload.contenders if contender.name in args.only]
            if not chosen:
                sys.exit(f"--only matches none of: {', '.join(contender.name for contender in workload.contenders)}")
            workload = dataclasses.replace(workload, contenders=chosen)
        if workload.rounds > 0:
            run = harness.measure(workload, args.dir)
            print(report.render(run), flush=True)
            failed |= run.failed
            figures += report.figures(run)
            if args.json:
                args.json.write_text(json.dumps(figures, indent=2) + "\n")
    if unmatched and not matched:
        sys.exit("\n  ".join(["--work matches none of:", *unmatched]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
