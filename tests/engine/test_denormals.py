"""A program that goes on in one of instep's threads computes as it does in XLA's."""

import sys
import threading

from instep.engine.kernels import handlers

import jax
import numpy as np
import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have another floating-point environment.")
def test_what_follows_a_call_that_ends_later_flushes_denormals():
    def one_later(text, addresses, done):
        np.ctypeslib.as_ctypes_type("float32").from_address(addresses[-1]).value = 1.0
        threading.Timer(0.1, done, [None]).start()

    handlers.register("one_later", one_later, ends_later=True)
    tiny = np.full(4, 2e-38, "float32")
    one = jax.ffi.ffi_call("one_later", jax.ShapeDtypeStruct((), "float32"))
    found = jax.jit(lambda own, rate: own * (rate * one(rate, text="")))(tiny, np.float32(0.25))
    assert np.asarray(found).tobytes() == np.asarray(jax.jit(jax.numpy.multiply)(tiny, 0.25)).tobytes() == bytes(16)
