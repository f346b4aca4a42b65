"""Arrays and variables that are cut into shards. Importing this lets Keras's layers and optimizers make them."""

from instep.base.adapters import jax_arrays, keras_files, keras_values
from instep.state.sharding import hdf5, policy, requests, safe_forms
from instep.state.sharding import keras_objects as keras_objects

jax_arrays.read_remote_shards_with(requests.read)
jax_arrays.check_collectives_with(requests.run_together)
safe_forms.install()
hdf5.install()
keras_values.install()
keras_files.install(policy.is_sharded, policy.loading)
