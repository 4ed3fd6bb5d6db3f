"""The order of the wrappers, and what surrounds them: action repeat, resets, lives and autoreset."""
