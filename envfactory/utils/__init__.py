"""Functions on nested arrays, infos, dtypes, names, files and machine resources. None of them depends on a run."""
