"""envpool, whose pools step many envs on C++ threads."""
