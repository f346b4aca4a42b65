"""`instep train lm`, and `instep predict` for prompts."""
