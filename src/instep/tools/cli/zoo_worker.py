"""One worker of `instep train` or `instep predict`. Its arguments are the command, its flags as JSON, and any paths."""

import json
import sys

from instep.tools.zoo.config import Config

if __name__ == "__main__":
    command, flags, *paths = sys.argv[1:]
    if command == "train":
        from instep.tools.zoo.runner import run

        run(Config(**json.loads(flags)))
    else:
        from instep.tools.zoo.predicting import classify

        classify(paths, **json.loads(flags))
