"""A loop gives the numbers of `jax.jit`, in about its memory, whichever of its products are taken out."""

import instep
from engine.parts import compiled_programs

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from scenarios.parts import normal

X, W = normal(6, 4, 4), normal(4, 4)


def total(terms, start):
    return lambda x, w: jax.lax.scan(lambda sum_, own: (sum_ + terms(own), None), start, x)[0]


def recurrent(before):
    def loop(x, w):
        keys = jax.random.split(jax.random.key(0, impl="rbg"), len(x))
        return jax.lax.scan(lambda h, own: (jnp.tanh(before(*own) @ w + h @ w), h), x[0], (x, keys), reverse=True)

    return loop


def on_host(x, _):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


LOOPS = {
    "a sum beyond half precision": total(lambda x: ((own := (x > -9) * jnp.float16(64)).T @ own).astype("float32"), W),
    "truncated terms": total(lambda x: (x.T @ x).astype("int32"), W.astype("int32")),
    "a callback": recurrent(on_host),
    "random keys": recurrent(lambda x, key: x * jax.random.bernoulli(key, 0.5, x.shape)),
    "gradients": jax.grad(lambda x, w: recurrent(lambda x, _: jnp.sin(x))(x, w)[1].sum(), (0, 1)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_numbers_stay(name):
    assert_same(instep.function(LOOPS[name])(X, W), jax.jit(LOOPS[name])(X, W))


def test_a_decoder_does_not_hold_every_turns_logits(monkeypatch):
    def decode(x, w):
        return jax.lax.scan(lambda h, own: (jnp.tanh(h + own), jnp.exp(h @ w).sum(-1)), x[0], x)[1]

    programs, x, w = compiled_programs(monkeypatch), normal(100, 4, 4), normal(4, 10_000) / 10
    assert_same(instep.function(decode)(x, w), jax.jit(decode)(x, w))
    assert programs[0].memory_analysis().temp_size_in_bytes < 10 * w.nbytes
