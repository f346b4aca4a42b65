"""Run a step on a mesh: trace it to a graph, rewrite that in passes, and execute it. Importing this prepares Keras."""

from instep.engine.keras_calls import rules as rules
from instep.state import variables as variables
