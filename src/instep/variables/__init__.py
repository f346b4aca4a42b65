"""Variables that follow a strategy. Importing this lets Keras's own variables follow one too."""

from instep.adapters import keras_state
from instep.replica import keras_rules as keras_rules
from instep.variables import variable

keras_state.install(variable.is_watched, variable.create_for_keras)
