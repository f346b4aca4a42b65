"""Every use of a private name of Keras or JAX. tests/test_adapters.py fails when one of them changes."""
