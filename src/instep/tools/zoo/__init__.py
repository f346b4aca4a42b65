"""The recipes behind `instep train` and `instep predict`."""
