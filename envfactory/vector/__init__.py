"""The vector env that users get: argument checks, infos, episode statistics, rollouts and normalization."""
