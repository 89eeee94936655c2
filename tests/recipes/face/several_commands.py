"""Runs the command lines in its JSON argument in turn, so that they share one launch of the ranks."""

import json
import sys

from PIL import Image

from fulgurite.recipes.cli import main
from fulgurite.recipes.face import plots

if __name__ == "__main__":
    plots.chart = lambda _: Image.new("RGB", (1, 1))
    sys.exit(any(main(line) for line in json.loads(sys.argv[1])))
