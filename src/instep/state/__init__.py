"""Where state lives: the mesh, replica groups, sharding policies, layouts and variables."""
