"""Meshes of devices, and layouts that say how an array or a Keras weight is cut over one."""
