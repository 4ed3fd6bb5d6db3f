"""`Indoor_`: Gibson's three tasks in scene meshes or generated floor plans, rendered by MuJoCo."""
