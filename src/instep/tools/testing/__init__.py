"""Run one test under many strategies, with real worker processes where a strategy needs them."""
