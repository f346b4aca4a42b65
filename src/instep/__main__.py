"""`python -m instep` is the `instep` command."""

from instep.tools.cli.main import main

if __name__ == "__main__":
    main(prog_name="instep")
