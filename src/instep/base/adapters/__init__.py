"""Every use of a private name of Keras or JAX. tests/base/test_adapters.py fails when one of them changes."""
