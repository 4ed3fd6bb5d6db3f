"""Code that the simulators based on MuJoCo share."""
