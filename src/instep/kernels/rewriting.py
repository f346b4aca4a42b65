"""Put the faster forms in a traced step. Nothing else that uses JAX in this process changes."""

from typing import Any

from instep.adapters.jax_twins import twin_of
from instep.adapters.jaxprs import map_equations
from instep.kernels.convolution import convolve
from instep.kernels.pooling import scatter_to_largest

from jax import lax

_FORMS: dict[Any, Any] = {lax.conv_general_dilated_p: convolve, lax.select_and_scatter_add_p: scatter_to_largest}
_TWINS = {primitive: twin_of(primitive, form) for primitive, form in _FORMS.items()}


def with_kernels(traced: Any) -> Any:
    """The step must have been differentiated already."""
    return map_equations(
        traced, lambda own: [own.replace(primitive=_TWINS[own.primitive]) if own.primitive in _TWINS else own]
    )
