"""Asynchronous training: parameter servers, their workers and the coordinator, as Ray's actors."""
