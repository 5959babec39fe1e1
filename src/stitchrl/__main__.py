"""`python -m stitchrl`, which is how `torchrun -m` starts it."""

from stitchrl.cli import main

if __name__ == "__main__":
    main()
