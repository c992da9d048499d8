"""Fill the tables of docs/benchmarks.md and draw its plot, from `rocmfx bench --output FILE`.

It needs no GPU. Rows in a later file replace those in an earlier one, so a run that was cut off can
be finished with `--only`. Goals are those of today's suite.
"""

import argparse
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.page import gains, tables
from rocmfx.bench import plots
from rocmfx.bench.suite import runner
from rocmfx.bench.suite.record import Record
from rocmfx.messages import UsageError

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def filled(page: str, parts: Mapping[str, str]) -> str:
    """With each part between its `<!-- NAME -->` and `<!-- end of NAME -->`."""
    for name, text in parts.items():
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        if len(around := re.split(f"{start}.*?{end}", page, flags=re.DOTALL)) != 2:
            raise UsageError(f"the page needs one {start}, and then one {end}")
        page = f"{start}\n\n{text}\n\n{end}".join(around)
    return page


def write(runs: Sequence[Path], page: Path) -> Record:
    groups, goals = runner.suite()
    record = Record.restored(runs, runner.chosen(groups, ()), goals)
    parts = {name: tables.of_module(record, name) for name in runner.SUITE}
    text = filled(page.read_text("utf-8"), parts | {"run": tables.summary(record, len(runs))})
    if panels := gains.of_whole_models(record):
        plots.gains(panels, record.machine, page.with_name("gains.svg"))
    page.write_text(text, "utf-8")
    return record


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.page", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="FILE", help="the earliest first")
    parser.add_argument("--page", type=Path, default=PAGE, help="gains.svg goes beside it")
    given = parser.parse_args()
    try:
        record = write(given.runs, given.page)
    except (UsageError, OSError) as error:
        sys.exit(str(error))
    print(tables.summary(record, len(given.runs)))
    if record.missing:
        flags = (f"--only={label}" for label in record.missing)
        print(f"\nFor the rest: rocmfx bench --jobs {record.jobs}", shlex.join(flags))


if __name__ == "__main__":
    main()
