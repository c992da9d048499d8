"""Keep the evidence in docs/amd.md true of today's source."""

import argparse
import sys

from rocmfx.messages import UsageError
from scripts.evidence import records, renewing, table


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.evidence", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("table", help="rewrite the table in docs/amd.md from the records")
    renew = commands.add_parser("renew", help="check kernels on this GPU; record those that pass")
    renew.add_argument("--only", default="", metavar="TEXT", help="those whose names hold this")
    renew.add_argument("--lapsed", action="store_true", help="skip those whose records hold")
    given = parser.parse_args()
    try:
        if given.command == "renew":
            return 1 if renewing.renew(given.only, given.lapsed) else 0
        text = table.table(records.load())
        table.PAGE.write_text(table.with_table(table.PAGE.read_text(), text))
        print(f"Wrote the table in {table.PAGE}. Lapsed cells: {text.count(' lapsed ')}.")
        return 0
    except UsageError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
