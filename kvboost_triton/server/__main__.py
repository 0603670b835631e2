import sys

from kvboost_triton.cli import main

sys.exit(main(["serve", *sys.argv[1:]]))
