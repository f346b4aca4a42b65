"""The pipeline axis: a step as several programs, each on the devices of one stage."""
