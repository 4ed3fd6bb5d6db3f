"""`Habitat_PointNav`: habitat-lab on the user's scenes and episodes."""
