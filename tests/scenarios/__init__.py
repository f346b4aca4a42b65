"""Keras programs whose results must not depend on where they run.

A scenario is a public function of a module in this package. It takes a `Stage`, and returns nested numbers. The same
function runs under stock Keras, in a process that never imports instep, and under each strategy.
"""
