"""Any Gymnasium env, with additional sensors and batched tasks for Gymnasium's built-in families."""
