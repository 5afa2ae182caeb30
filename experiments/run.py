"""`python experiments/run.py ARGS` runs `dbcem train ARGS`."""

import sys

from dbcem_jax.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
