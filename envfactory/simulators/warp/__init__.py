"""`engine="warp"`: runs a built-in or a user's `MujocoTask` on MuJoCo Warp, with PyTorch tensors as its arrays."""
