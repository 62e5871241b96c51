"""`python -m replaystore`, for where the `replaystore` script is not on PATH."""

from replaystore.cli import main

if __name__ == "__main__":
    main()
