"""Variables that follow a strategy. Importing this lets Keras's own variables follow one too."""

from instep.base.adapters import keras_state
from instep.state.variables import variable

keras_state.install(variable.is_watched, variable.create_for_keras)
