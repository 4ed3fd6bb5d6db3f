"""`Gibson_HuskyNavigate`: Stanford's GibsonEnv, which runs in an external interpreter."""
