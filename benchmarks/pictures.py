"""Draws the README's pictures: `python -m benchmarks.pictures timeline`, and `... chart FIGURES.json ...`."""

import argparse
import json
import tempfile
from pathlib import Path

import jinja2
from PIL import Image

import headrace
from benchmarks import browser, models, steps
from headrace.insight.formatting import format_time

IMAGES = Path(__file__).parent.parent / "docs" / "images"


def chart(figures: list[Path], output: Path) -> None:
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    pages.filters["time"] = format_time
    cases = [case for path in figures for case in json.loads(path.read_text())]
    output.write_text(pages.get_template("chart.svg").render(cases=cases), encoding="utf-8")


def timeline(small: bool, output: Path) -> None:
    """The top of the report for SmolLM2-1.7B in 1 GB: a prompt of 64 tokens, and then two tokens."""
    model = headrace.from_pretrained(models.smollm(small).folder, device="cpu", ram="150MB" if small else "1GB")
    step = steps.generate(model, "cpu", steps.token_ids(model, "cpu", 64)[0].tolist(), tokens=3)
    step()
    with headrace.handle(model).trace() as trace:
        step()
    with tempfile.TemporaryDirectory() as folder:
        trace.save(page := Path(folder, "report.html"))
        browser.render(page, output, 1080, 1200)
    Image.open(output).convert("RGB").crop((0, 0, 1080, 730)).quantize(128).save(output, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pictures", description="Draw the README's pictures.")
    commands = parser.add_subparsers(required=True)
    bars = commands.add_parser("chart", help="from figures that `python -m benchmarks NAME --json FILE` saved")
    bars.add_argument("figures", type=Path, nargs="+")
    bars.add_argument("-o", "--output", type=Path, default=IMAGES / "benchmark.svg")
    bars.set_defaults(draw=chart)
    lanes = commands.add_parser("timeline", help="runs SmolLM2, and takes a picture of its report")
    lanes.add_argument("--small", action="store_true", help="a small model, to check that this runs")
    lanes.add_argument("-o", "--output", type=Path, default=IMAGES / "timeline.png")
    lanes.set_defaults(draw=timeline)
    args = vars(parser.parse_args())
    args["output"].parent.mkdir(parents=True, exist_ok=True)
    args.pop("draw")(**args)


if __name__ == "__main__":
    main()
