"""Run a command, and add a line to a file with the most memory that any one of its processes has held, in MiB."""

import resource
import subprocess
import sys

code = subprocess.run(sys.argv[2:], check=False).returncode
with open(sys.argv[1], "a", encoding="utf-8") as file:
    unit = 2**20 if sys.platform == "darwin" else 2**10
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / unit, file=file)
sys.exit(code)
