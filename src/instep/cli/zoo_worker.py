"""One worker of `instep train` or `instep predict`. Its arguments are the command, its flags as JSON, and any paths."""

import json
import sys

from instep import zoo

if __name__ == "__main__":
    command, flags, *paths = sys.argv[1:]
    if command == "train":
        zoo.run(zoo.Config(**json.loads(flags)))
    else:
        from instep.zoo.predicting import classify

        classify(paths, **json.loads(flags))
