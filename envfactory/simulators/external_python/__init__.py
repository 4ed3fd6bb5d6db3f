"""`python=`: gym or Gymnasium envs that run in another Python interpreter."""
