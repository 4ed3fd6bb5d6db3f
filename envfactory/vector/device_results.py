"""The layout of a step's results with `engine="warp"`, which is that of `to_torch`."""

from typing import Any

import numpy as np

from envfactory.core.transition import Transition
from envfactory.utils import tensors, trees


def build_device_result(transition: Transition, info: dict[str, Any], device: str) -> Any:
    """Return the result of `step`, with rewards and flags as tensors, and with a row per env in "final_obs"."""
    final_obs = trees.copy_leaves(transition.obs)
    if transition.final_obs is None:
        info["_final_obs"] = transition.terminated | transition.truncated
    else:
        trees.put_rows(final_obs, transition.ended, transition.final_obs)
    info["final_obs"] = final_obs
    arrays = (transition.reward.astype(np.float32), transition.terminated, transition.truncated)
    return transition.obs, *tensors.upload_arrays(arrays, device), info
