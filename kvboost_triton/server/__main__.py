"""Runs `kvboost-triton serve`, for launchers such as torchrun that take a module's name."""

import sys

from kvboost_triton.cli import main

sys.exit(main(["serve", *sys.argv[1:]]))
