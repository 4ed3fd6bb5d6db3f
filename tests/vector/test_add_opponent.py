"""`add_opponent`: the learner's episodes, rewards and seats, in turn-based and simultaneous games."""

import itertools
from functools import partial

import numpy as np
import pytest
from game_toys import CRASH_ACTION, ScriptedTurns, Survival
from gymnasium.error import ResetNeeded
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import AUTORESET_MODES, assert_trees_equal, read_log_rows

from envfactory import evaluate, vectorized
from envfactory.adapters import add_opponent

MASKED = {"sensors": ["DEFAULT", "action_mask"]}


def play_zero(obs):
    return np.zeros(len(obs), int)


def play_first_legal(obs):
    return obs["action_mask"].argmax(axis=1)


def play_last_legal(obs):
    return obs["action_mask"].shape[1] - 1 - obs["action_mask"][:, ::-1].argmax(axis=1)


def make_scripted(movers=(0, 1, 0, 1), num_envs=2, player_count=2, seat=None, policy=play_zero, **options):
    options = {"backend": "inline"} | options
    env_fn = partial(ScriptedTurns, movers, player_count, may_crash="on_crash" in options)
    return add_opponent(vectorized(env_fn, 0, num_envs, **options), policy, seat)


def collect_episodes(envs, policy, episode_count):
    """Return each env's first episodes, as dicts with the seat, the observations acted on, the rewards and the end."""
    mode = envs.autoreset_mode.name.lower()
    episodes = [[] for _ in range(envs.num_envs)]
    current = [{"obs": [], "rewards": []} for _ in range(envs.num_envs)]
    is_reset_step = np.zeros(envs.num_envs, bool)
    obs, info = envs.reset()
    while min(map(len, episodes)) < episode_count:
        seats = info["seat"]
        next_obs, rewards, terminated, truncated, info = envs.step(policy(obs))
        is_ended = terminated | truncated
        assert not (rewards[is_reset_step].any() or is_ended[is_reset_step].any())
        assert mode != "next_step" or (info["is_first"] == is_reset_step).all()
        for row in np.flatnonzero(~is_reset_step):
            current[row]["obs"].append((obs["DEFAULT"] if isinstance(obs, dict) else obs)[row].tolist())
            current[row]["rewards"].append(rewards[row])
            if is_ended[row]:
                assert info["episode"]["r"][row] == pytest.approx(sum(current[row]["rewards"]))
                assert info["episode"]["l"][row] == len(current[row]["rewards"])
                assert info.get("final_info", info)["seat"][row] == seats[row]
                final_obs = info["final_obs"][row] if mode == "same_step" else next_obs[row]
                end = {"seat": seats[row], "flags": (terminated[row], truncated[row]), "final_obs": final_obs}
                episodes[row].append(current[row] | end)
                current[row] = {"obs": [], "rewards": []}
        obs = next_obs
        is_reset_step = is_ended & (mode == "next_step")
        if mode == "disabled" and is_ended.any():
            obs, info = envs.reset(options={"reset_mask": is_ended})
    return [env_episodes[:episode_count] for env_episodes in episodes]


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(movers=st.lists(st.integers(0, 2), min_size=1, max_size=6))
def test_learner_gets_its_turns_and_all_its_rewards_in_any_order_of_moves(movers, mode):
    with make_scripted(tuple(movers), 3, 3, autoreset_mode=mode) as envs:
        all_episodes = collect_episodes(envs, play_zero, 4)
    for env_id, episodes in enumerate(all_episodes):
        seats = (seat % 3 for seat in itertools.count(env_id) if seat % 3 in movers)
        for episode, seat in zip(episodes, seats, strict=False):
            turns = [step for step, mover in enumerate(movers) if mover == seat]
            intervals = itertools.pairwise([0, *turns[1:], len(movers)])
            assert episode["seat"] == seat
            assert episode["obs"] == [[seat, step] for step in turns]
            assert episode["rewards"] == [(seat + 1) * (2**stop - 2**start) for start, stop in intervals]
            assert episode["flags"] == (True, False)
            assert episode["final_obs"][0] == seat  # It is never another player's observation.


@pytest.mark.parametrize(("task", "backend"), [("TicTacToe-v1", "process"), ("SparrowMahjong-v1", "inline")])
def test_episodes_equal_games_that_are_played_directly(task, backend):
    with add_opponent(vectorized(f"Envpool_{task}", 0, 3, backend=backend, **MASKED), play_last_legal) as envs:
        all_episodes = collect_episodes(envs, play_first_legal, 4)
    for env_id, episodes in enumerate(all_episodes):
        with vectorized(f"Envpool_{task}", env_id, **MASKED) as game:
            obs, info = game.reset()
            for seat, episode in enumerate(episodes, env_id):
                seat %= len(game.agents)
                learner_obs = []
                is_over = False
                while not is_over:
                    is_turn = info["current_player"][0] == seat
                    learner_obs += obs["DEFAULT"].tolist() * int(is_turn)
                    obs, rewards, is_over, _, info = game.step((play_first_legal if is_turn else play_last_legal)(obs))
                assert episode["obs"] == learner_obs
                assert episode["rewards"] == [0] * (len(learner_obs) - 1) + [rewards[0, seat]]


@pytest.mark.parametrize("env_id", ["Envpool_ConnectFour-v1", "PettingZoo_classic.connect_four_v3"])
def test_loss_after_the_opponents_move_is_the_learners_last_reward(env_id):
    options = MASKED if env_id.startswith("Envpool") else {"backend": "inline"}
    with add_opponent(vectorized(env_id, 0, 4, **options), lambda obs: play_zero(obs["action_mask"])) as envs:
        envs.reset()
        results = [envs.step([column] * 4) for column in (1, 3, 5, 6)]
    for row in range(4):
        rewards = [result[1][row] for result in results]
        last_step = [result[2][row] for result in results].index(True)
        assert rewards[: last_step + 1] == [0] * last_step + [-1]
        assert results[last_step][4]["episode"]["agent_returns"][row].tolist() == [-1, 1]


def test_time_limit_truncates_with_the_learners_own_observation():
    with make_scripted((0, 1, 0, 1, 0, 1), max_episode_steps=3) as envs:
        (first,), (second,) = collect_episodes(envs, play_zero, 1)
    assert first["flags"] == second["flags"] == (False, True)
    assert first["final_obs"].tolist() == [0, 2]
    assert second["final_obs"].tolist() == [1, 3]


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_opponent_finishes_a_simultaneous_game_after_the_learner_has_ended(mode):
    opponent_obs = []

    def play_two(obs):
        opponent_obs.extend(obs.tolist())
        return np.full(len(obs), 2)

    with add_opponent(vectorized(Survival, 0, 2, backend="inline", autoreset_mode=mode), play_two) as envs:
        all_episodes = collect_episodes(envs, lambda obs: np.ones(len(obs), int), 3)
    for env_id, episodes in enumerate(all_episodes):
        for seat, episode in enumerate(episodes, env_id):
            seat %= 3
            lifetime = (2, 4, 1)[seat]
            assert episode["obs"] == [[seat + 1, step, min(step, 1)] for step in range(lifetime)]
            assert episode["rewards"] == [10 * seat + step + 1 for step in range(lifetime)]
            assert episode["final_obs"].tolist() == [seat + 1, lifetime, 1]
            assert episode["flags"] == (True, False)
    expected = {(agent + 1, step, min(step, 1) * 2) for agent in range(3) for step in range((2, 4, 1)[agent])}
    assert set(map(tuple, opponent_obs)) == expected  # It sees no agent that has ended, and no seat of the learner.


def test_learner_that_ended_before_the_time_limit_is_terminated():
    with add_opponent(vectorized(Survival, 0, 2, backend="inline", max_episode_steps=3), play_zero) as envs:
        (first,), (second,) = collect_episodes(envs, play_zero, 1)
    assert (first["flags"], second["flags"]) == ((True, False), (False, True))


def test_simultaneous_game_has_the_seats_action_mask():
    with add_opponent(vectorized(partial(Survival, masked=True), 0, 3, backend="inline"), play_zero) as envs:
        assert envs.reset()[1]["action_mask"][:, 2].tolist() == [True, False, True]


def test_fixed_seat_in_a_game_with_unequal_spaces():
    make_envs = partial(vectorized, "PettingZoo_mpe2.simple_tag_v4", 0, 2, backend="inline")
    with make_envs() as reference, add_opponent(make_envs(), play_zero, seat="agent_0") as envs:
        reference.reset()
        envs.reset()
        for _ in range(26):
            obs, rewards, _, _, info = envs.step([1, 2])
            expected_obs, expected_rewards, *_ = reference.step({"adversary": [[0] * 3] * 2, "agent": [[1], [2]]})
            assert_array_equal(obs[:, :14], expected_obs["agent"][:, 0])
            assert_array_equal(rewards, expected_rewards[:, 3])
            assert info["seat"].tolist() == [3, 3]


def test_opponent_moves_in_batches_and_can_be_replaced():
    calls = []

    def make_policy(name):
        return lambda obs: calls.append((name, len(obs))) or play_zero(obs)

    with make_scripted((0, 1) * 4, 6, policy=make_policy("old")) as envs:
        envs.reset()
        envs.step(np.zeros(6, int))
        envs.set_opponent(make_policy("new"))
        envs.step([0, 0], [5, 2])
        with pytest.raises(TypeError, match="policy must be a function"):
            envs.set_opponent("random")
    assert calls == [("old", 3), ("old", 6), ("new", 2)]


def test_resets_alternate_seats_and_a_seed_restarts_their_order():
    with make_scripted() as envs:
        assert envs.reset()[1]["seat"].tolist() == [0, 1]
        envs.step([0, 0])
        obs, info = envs.reset(options={"reset_mask": np.array([True, False])})
        assert obs.tolist() == [[1, 1], [1, 3]]
        assert info["seat"].tolist() == [1, 1]
        assert envs.reset(seed=0)[1]["seat"].tolist() == [0, 1]


def test_illegal_move_of_the_learner_changes_nothing_and_one_of_the_opponent_is_named():
    with add_opponent(vectorized("Envpool_TicTacToe-v1", 0, 2, **MASKED), play_last_legal) as envs:
        with pytest.raises(ResetNeeded):
            envs.step([0, 0])
        envs.reset()
        envs.step([0, 0])
        with pytest.raises(ValueError, match="Action 0 is illegal"):
            envs.step([1, 0])
        assert envs.step([1, 1])[0]["action_mask"][:, :3].tolist() == [[0, 0, 1]] * 2
        envs.reset()
        envs.set_opponent(lambda obs: play_zero(obs["action_mask"]))
        with pytest.raises(ValueError, match="The opponent's policy chose this action"):
            envs.step([0, 0])
        with pytest.raises(ResetNeeded):
            envs.step([1, 1])
        envs.set_opponent(play_last_legal)
        envs.reset()
        envs.step([0, 0])


def test_opponent_must_return_one_action_per_row():
    with make_scripted(policy=lambda obs: [0, 0]) as envs, pytest.raises(ValueError, match="the opponent's actions"):
        envs.reset()


@pytest.mark.parametrize("seat", [2, -1, "nobody"])
def test_unknown_seat_is_rejected(seat):
    with vectorized(ScriptedTurns, 0, backend="inline") as envs, pytest.raises(ValueError, match="seat"):
        add_opponent(envs, play_zero, seat)


def test_seat_that_never_moves_raises():
    with make_scripted((0,), 1, seat=1) as envs, pytest.raises(ValueError, match="before the learner's first move"):
        envs.reset()


def test_crash_in_the_opponents_move_truncates_the_learners_episode():
    with make_scripted(num_envs=1, seat=0, backend="process", on_crash="restart") as envs:
        envs.reset()
        envs.set_opponent(lambda obs: [CRASH_ACTION])
        obs, _, terminated, truncated, info = envs.step([0])
        assert (terminated[0], truncated[0], info["restarted"][0]) == (False, True, True)
        assert obs.tolist() == [info["final_obs"][0].tolist()] == [[0, 0]]
        envs.set_opponent(play_zero)
        assert envs.step([0])[1].tolist() == [3]


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("env_fn", [ScriptedTurns, Survival])
def test_checkpoint_continues_exactly(env_fn, mode):
    def make_envs():
        return add_opponent(vectorized(env_fn, 0, 3, backend="inline", autoreset_mode=mode), play_zero)

    with make_envs() as envs, make_envs() as restored_envs:
        envs.reset()
        for _ in range(4):
            obs = envs.step([1, 1, 1])[0]
            assert_array_equal(restored_envs.restore(envs.checkpoint())[0], obs)
            for _ in range(2):
                assert_trees_equal(restored_envs.step([2, 2, 2]), envs.step([2, 2, 2]))


def test_restore_starts_new_games_in_a_pool():
    with add_opponent(vectorized("Envpool_TicTacToe-v1", 0, 4, **MASKED), play_last_legal) as envs:
        envs.reset()
        envs.step([0] * 4)
        obs, info = envs.restore(envs.checkpoint())
        assert info["restarted"].all()
        assert obs["action_mask"][:, :8].all()


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_evaluate_counts_games_that_end_before_the_learners_move(mode):
    with make_scripted((0,), 2, autoreset_mode=mode) as envs:  # Player 1 never moves, and has the higher return.
        result = evaluate(envs, play_zero, 8)
    assert result.returns.tolist() == [1, 2, 2, 1] * 2
    assert result.lengths.tolist() == [1, 0, 0, 1] * 2
    assert (result.win_rate, result.draw_rate, result.loss_rate) == (0.5, 0, 0.5)


def test_evaluate_reports_the_learners_rates_and_the_log_has_whole_games(tmp_path):
    def play_spread(obs):  # It never has four pieces in a line.
        return np.array([1, 3, 5, 6])[obs["DEFAULT"][..., 0].sum(axis=(1, 2))]

    games = vectorized("Envpool_ConnectFour-v1", 0, 4, log_dir=tmp_path, **MASKED)
    with add_opponent(games, play_spread) as envs:
        result = evaluate(envs, play_first_legal, 12)
    assert (result.win_rate, result.mean) == (1, 1)
    assert result.agent_means == {"learner": 1, "opponent": -1}
    assert result.lengths.tolist() == [4] * 12
    assert {row["l"] for row in read_log_rows(tmp_path)} == {7, 8}


def test_restore_returns_the_normalized_observations_of_the_checkpoint():
    with make_scripted(movers=(0, 1, 1, 0, 1, 0), gae_gamma=0.9) as envs:
        obs, _ = envs.reset()
        for _ in range(6):
            assert_trees_equal(envs.restore(envs.checkpoint())[0], obs)
            obs = envs.step(play_zero(obs))[0]
