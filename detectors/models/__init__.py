"""The networks and their losses."""

from detectors.models.released import add_old_modules

add_old_modules()
