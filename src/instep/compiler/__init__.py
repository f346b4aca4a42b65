"""Turn a function that uses variables and replicas into one XLA program."""

from instep import variables as variables  # routes Keras's variables through the stores
