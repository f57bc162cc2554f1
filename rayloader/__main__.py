"""`python -m rayloader` is the `rayloader` command."""

from rayloader.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
