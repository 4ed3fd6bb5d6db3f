"""`evaluate` on envs with several agents."""

import numpy as np
from support import skip_if_missing
from video_support import decode_video

from envfactory import evaluate, vectorized

pytestmark = skip_if_missing("pettingzoo")


@skip_if_missing("av")
def test_evaluate_reports_outcomes_and_records_video(tmp_path):
    with vectorized("PettingZoo_classic.tictactoe_v3", 0, 2, backend="inline", log_dir=tmp_path) as envs:
        result = evaluate(envs, lambda obs: obs["action_mask"].argmax(1), 3, videos=1)
    assert result.agent_returns.tolist() == [[1, -1]] * 3
    assert (result.win_rate, result.draw_rate, result.loss_rate) == (1, 0, 0)
    assert "player_1 wins 100.0%, draws 0.0%, loses 0.0%" in str(result)
    assert decode_video(result.videos[0])[0]


def test_evaluate_reports_each_agents_return():
    from agent_toys import Countdown

    with vectorized(Countdown, 0, 2, backend="inline", gae_gamma=0.9) as envs:
        result = evaluate(envs, lambda obs: np.ones((2, 3), int), 3)
    assert (result.mean, result.agent_means) == (109, {"unit_0": 2, "unit_1": 44, "unit_2": 63})
    assert result.by_split["train"].agent_returns.shape == (3, 3)
    assert result.win_rate is None
