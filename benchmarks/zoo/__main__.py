"""`python -m benchmarks.zoo`. Exit status 1 means that a model failed or was miscounted."""

import argparse
import functools
import os
import sys

from benchmarks import zoo
from benchmarks.zoo import models, survey, table
from rocmfx.checks import subprocesses

_SECONDS = 1800  # for one model


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=zoo.__doc__)
    parser.add_argument("only", nargs="*", help="the models whose names hold one of these texts")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    given = parser.parse_args()
    names = [name for name in models.MODELS if any(x in name for x in given.only or [""])]
    if not names:
        parser.error(f"no model's name holds such a text. The names: {', '.join(models.MODELS)}")
    if given.jobs < 1:
        parser.error("--jobs must be 1 or more")
    models.import_libraries()
    jobs = [functools.partial(survey.surveys, name) for name in names]
    results, troubles = {}, list[str]()
    for done, (index, found) in enumerate(subprocesses.run_each(jobs, _SECONDS, given.jobs), 1):
        name = names[index]
        print(f"{done}/{len(names)} {name}", file=sys.stderr)
        if isinstance(found, subprocesses.Crash):
            troubles.append(f"{name} failed: {found.reason}")
            continue
        results[name] = found
        troubles += (f"{name}, {x.phase}: {y}" for x in found.values() for y in x.discrepancies())
    print(*table.lines({name: results[name] for name in names if name in results}), sep="\n")
    for text in troubles:
        print(text, file=sys.stderr)
    return int(bool(troubles))


if __name__ == "__main__":
    sys.exit(main())
