"""The command line that the benchmarks have in common."""

import argparse
from collections.abc import Collection


def parser_of(name: str, description: str | None, epilog: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m benchmarks.{name}",
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_names(
    parser: argparse.ArgumentParser, kind: str, known: Collection[str], default: str = "all"
) -> None:
    """`args.names` are those that were typed, if any."""

    def check(name: str) -> str:
        if name not in known:
            raise argparse.ArgumentTypeError(f"no {kind} {name!r}; choose from {', '.join(known)}")
        return name

    text = f"{', '.join(known)} (default: {default})"
    parser.add_argument("names", nargs="*", type=check, metavar=kind.upper(), help=text)
