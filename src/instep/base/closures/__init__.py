"""Find what a function can read: its globals, closures, attributes and items."""
