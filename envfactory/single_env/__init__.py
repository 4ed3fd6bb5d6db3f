"""A batch over `gymnasium.Env` objects, with their attributes, sensors and rendering."""
