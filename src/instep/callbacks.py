"""Keras callbacks."""

import instep.training.strategies.base  # noqa: F401 (It gives Keras the loop that carries them out.)
from instep.training.backup_settings import BackupAndRestore
from instep.training.profile import Profile
from instep.training.pruning import Pruning

__all__ = ["BackupAndRestore", "Profile", "Pruning"]
