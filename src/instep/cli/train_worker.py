"""One worker of `instep train --workers N`. Its argument is the Config, as JSON."""

import json
import sys

from instep import zoo

if __name__ == "__main__":
    zoo.run(zoo.Config(**json.loads(sys.argv[1])))
