"""Each loss against numbers worked on paper. Networks are replaced by functions with known outputs."""

import math

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

import stitchrl
from stitchrl.algos import aac, aem, cql, iql, losses, qdt, qrdqn, rem, tsbc
from stitchrl.catalogue import find
from stitchrl.nets.critics import QFunction
from stitchrl.nets.heads import Bounded
from stitchrl.policy.actor import Sizes
from stitchrl.policy.ensemble import EnsembleConfig, QHeads
from stitchrl.training.method import Handover
from stitchrl.training.replay import Batch
from stitchrl.training.trainer import build

LOG2, LOG3 = math.log(2), math.log(3)
LOG_ROOT_2PI = math.log(2 * math.pi) / 2


class Known(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def gives(*values):
    return Known(lambda *_: tensor(values, dtype=torch.float32))


def method(algo, discrete=False, rewards=(1, 2, 3), **settings):
    """Built on one episode of three steps, with states that are already standard, and actions that span ±1."""
    data = stitchrl.Dataset.from_arrays(
        observations=np.array([[-1], [0], [1]]) * 1.5**0.5,
        actions=np.array([0, 1, 2] if discrete else [[-1.0], [0.5], [1.0]]),
        rewards=np.array(rewards, float),
        terminals=[False, False, True],
        discrete=discrete,
    )
    algorithm = find(algo, data.task.actions.kind)
    plain = {"modes": 1, "bounded": False}
    settings |= {key: plain[key] for key in plain.keys() & algorithm.settings.model_fields}
    return build(algorithm, algorithm.resolve(None, settings), data, torch.device("cpu"))


def transition(action, reward=1.0, continues=1.0, row=0):
    """One transition from state 0 to state 1."""
    states = tensor([[0.0]]), tensor([[1.0]])
    action = tensor([action] if isinstance(action, int) else [[action]])
    return Batch(
        tensor([row]), states[0], action, tensor([reward]), states[1], tensor([continues]), None, None
    )


def check(terms, **expected):
    """-> what the loss hands to the later phases."""
    terms, handed = Handover.of(terms)
    assert {name: terms[name].item() for name in expected} == pytest.approx(expected, abs=1e-4)
    return handed


def test_expectile_favours_high_targets():
    assert_close(losses.expectile(torch.zeros(2), tensor([2.0, -2.0]), 0.9), tensor([3.6, 0.4]))


def test_huber_turns_linear_past_one():
    assert_close(losses.huber(torch.zeros(2), tensor([0.5, -3.0])), tensor([0.125, 2.5]))


def test_a_stray_axis_is_caught():
    with pytest.raises(AssertionError):
        losses.squared(torch.zeros(3), torch.zeros(3, 1))


def test_imitation():
    outputs = tensor([[0.5, -0.5]]).atanh()
    assert_close(losses.imitation(outputs, tensor([[1.0, 0.5]]), None), tensor([(0.25 + 1) / 2]))
    logits, allowed = tensor([[1.0, 1, 2]]).log(), tensor([[True, True, False]])
    assert_close(losses.imitation(logits, tensor([0]), None), tensor([2 * LOG2]))
    assert_close(losses.imitation(logits, tensor([0]), allowed), tensor([LOG2]))


def test_appendix_b_of_the_aem_paper():
    batch = transition(0, reward=0.0)
    values = tensor([[3.0, 3, 3]]).double()
    next_values = tensor([[[12.0, 9, 6], [12, 15, 6], [4, 4, 6]]]).double()
    errors = values - losses.backup(batch, next_values.amax(-1), 1)
    weights = aem.log_ideal_attention(errors).exp()

    def fractions(terms, denominator):
        return pytest.approx((terms[0] * denominator).tolist(), abs=1e-9)

    assert errors.abs().tolist() == [[9, 12, 3]]
    assert fractions(weights, 19) == [4, 3, 12]
    assert fractions(aem.wqf(batch, weights, values, next_values, 1, losses.squared), 361) == [5625]
    assert fractions(aem.awbb(batch, weights, values, next_values, 1, losses.squared), 361) == [
        6156,
        8208,
        2052,
    ]
    assert rem.mix(weights, next_values).argmax() == 0  # WQF backs up the out-of-distribution action


@pytest.mark.parametrize(("backup", "expected"), [("awbb", (81 + 144 + 2 * 9) / 4), ("wqf", (8 - 3) ** 2)])
def test_aems_two_phases(backup, expected):
    learner = method(
        "aem", True, members=3, discount=1, penalty="squared", backup=backup, kl_weight=2, even_share=0
    )
    learner.actor.q, learner.target = gives([[3] * 3] * 3), gives([[12, 9, 6], [12, 15, 6], [4, 4, 6]])
    learner.actor.attention = gives([0, 0, LOG2])  # α = (1, 1, 2)/4
    batch = transition(0, reward=0.0)
    handed = check(learner.q_loss(batch), bellman=expected)
    divergence = math.log(19 / 16) / 4 + math.log(19 / 12) / 4 + math.log(19 / 24) / 2
    check(
        learner.attention_loss(batch, *handed), attention=expected / ((81 + 144 + 9) / 3), kl=2 * divergence
    )


def test_each_ensemble_head_has_its_own_target():
    learner = method("ensemble", True, members=2, discount=0.5)
    learner.actor.q, learner.target = gives([[0, 3, 0], [0, 1, 0]]), gives([[5, 0, 0], [0, 0, 6]])
    check(learner.loss(transition(1)), bellman=(0.25 + 9) / 2, value=2)  # targets 3.5 and 4
    check(learner.loss(transition(1, continues=0.0)), bellman=4 / 2)
    masked = transition(1)._replace(next_allowed=tensor([[True, True, False]]))
    check(learner.loss(masked), bellman=0.25 / 2)  # targets 3.5 and 1


@pytest.mark.parametrize(("algo", "share"), [("ensemble", 1 / 2), ("aem", 0.75 / 4 + 0.25 / 2)])
def test_each_head_is_conservative_by_itself(algo, share):
    learner = method(algo, True, members=2, alpha=3)
    learner.actor.attention = gives([0, LOG3])
    learner.actor.q = gives([[0, LOG2, 0], [0, 0, 0]])  # the logged action's chances are 1/2 and 1/3
    check(learner.phases()[0].loss(transition(1)), conservative=3 * (share * LOG2 + (1 - share) * LOG3))


@pytest.mark.parametrize("independent", [False, True])
def test_sparsity_drops_weak_inputs(independent):
    heads = QHeads(
        Sizes(observations=2, actions=2, discrete=True, horizon=1),
        EnsembleConfig(hidden=2, members=1, independent=independent),
    )
    by_input = heads.net[0].weight.data[0] if independent else heads.net[0].weight.data.T
    by_input.copy_(tensor([[1.0, 7], [0.5, -0.5]]))  # root mean squares of 5 and 0.5
    heads.shrink_inputs(1)
    assert_close(by_input, tensor([[0.8, 5.6], [0, 0]]))


def test_rem_mixes_before_the_maximum(monkeypatch):
    learner = method("rem", True, members=2, discount=0.5)
    learner.actor.q, learner.target = gives([[0, 4, 0], [0, 0, 0]]), gives([[8, 0, 0], [0, 0, 4]])
    monkeypatch.setattr(torch, "rand", lambda *_, **__: tensor([[0.8, 0.4]]))  # α = (1, 3)/4
    check(learner.loss(transition(1)), bellman=1.5**2)  # Q = 1; max(2, 0, 3) = 3


def test_quantile_regression():
    # Levels 1/4 and 3/4. Quantile 0 is below both targets by 0.5 and 3; quantile 1 is 0.5 above and 2 below.
    expected = (0.125 / 4 + 2.5 / 4) / 2 + (0.125 / 4 + 1.5 * 3 / 4) / 2
    assert_close(qrdqn.quantile_huber(tensor([[0.0, 1]]), tensor([[0.5, 3]])), tensor([expected]))
    learner = method("qrdqn", True, members=2, discount=1)
    learner.actor.q = gives([[0, 0, 0], [1, 0, 0]])
    learner.target = gives([[-9, 0.5, 0], [9, 3, 0]])  # the second action has the best mean
    check(learner.loss(transition(0, reward=0.0)), bellman=expected)


def test_discrete_cql_is_double_dqn_with_a_gap():
    learner = method("cql", True, discount=0.5, alpha=2)
    learner.actor.q, learner.target = gives([[0, 0, LOG2]]), gives([[9, 9, 4]])
    check(learner.loss(transition(0)), bellman=9, conservative=2 * math.log(4))


def test_bcq_backs_up_the_best_likely_action():
    learner = method("bcq", True, discount=0.5)
    learner.actor.imitation = gives([2 * LOG2, LOG2, 0])  # relative chances 1, 0.5 and 0.25
    learner.actor.q, learner.target = gives([[0, 1, 9]]), gives([[8, 4, 8]])
    check(learner.loss(transition(0)), bellman=9, imitation=math.log(7 / 4), logits=0.01 * 5 * LOG2**2 / 3)


@pytest.mark.parametrize("discrete", [False, True])
def test_iql(discrete):
    learner = method("iql", discrete, discount=0.5, expectile=0.7, beta=LOG3)
    learner.value = Known(lambda states: 1 + 3 * states)  # V(s) = 1 and V(s′) = 4
    learner.target, learner.critics = gives([5], [3]), gives([2], [5])
    learner.actor.net = gives([0, 0, 0] if discrete else [0])
    batch = transition(1 if discrete else 0.5)
    handed = check(learner.critic_loss(batch), expectile=0.7 * 4, bellman=1 + 4)
    check(learner.actor_loss(batch, *handed), actor=9 * (LOG3 if discrete else 0.125 + LOG_ROOT_2PI))
    assert iql.advantage_weighted(tensor([2.0]), tensor([1000.0]), 3, 100) == 200


def linear_twins():
    """Q1 = 2 + s + 4a and Q2 = Q1 − 1."""
    twins = QFunction(1, Bounded(1), (1,))
    twins.net = Known(lambda pairs: pairs @ tensor([[1.0], [4]]) + tensor([2.0, 1]).view(2, 1, 1))
    return twins


def td3_variant(algo, **settings):
    learner = method(algo, discount=0.5, **settings)
    learner.actor.net = learner.target_actor = gives([math.atanh(0.25)])
    learner.critics = learner.target = linear_twins()
    return learner


def test_td3bc(monkeypatch):
    learner = td3_variant("td3bc")
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 10))  # clipped to 0.5, so a′ = 0.75
    check(learner.critic_loss(transition(0.5)), value=3.5, bellman=0.25 + 0.25)
    check(learner.actor_loss(transition(0.5)), actor=-2.5, imitation=0.0625)


def test_rebrac():
    learner = td3_variant("rebrac", target_noise=0, actor_penalty=2, critic_penalty=16)
    check(learner.critic_loss(transition(0.5)), value=1 + (3 - 16 * 0.25**2) / 2)  # the logged a′ is 0.5
    check(learner.critic_loss(transition(0.5, row=2)), value=1 + 3 / 2)  # there is none after the last step
    check(learner.actor_loss(transition(0.5)), actor=-1, imitation=2 * 0.0625)


def test_the_squashed_gaussians_density():
    actor = method("cql").actor
    actor.net = gives([0.3, -1.0])
    action, log_density = actor(None, tensor([[0.7]]))
    base = torch.distributions.Normal(0.3, math.exp(-1))
    reference = torch.distributions.TransformedDistribution(base, torch.distributions.TanhTransform())
    assert_close(log_density, reference.log_prob(action)[0])


def sac_variant(algo, **settings):
    """The policy always draws 0.25, with density 1/e."""
    learner = method(algo, discount=0.5, **settings)
    learner.critics = learner.target = linear_twins()
    learner.draw = lambda s, *copies: (torch.full((*copies, len(s), 1), 0.25), -torch.ones(*copies, len(s)))
    learner.temperature["log"].data.fill_(LOG2)
    return learner


def test_sac_and_cql(monkeypatch):
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.5))  # the uniform action is 0
    learner, batch = sac_variant("cql", samples=1, alpha=3), transition(0.5)
    gap = math.log(2 * math.exp(2) + 2 * math.exp(3 + 1)) - 4  # for either twin
    check(learner.critic_loss(batch), value=2.5, bellman=1.5**2 + 0.5**2, conservative=3 * 2 * gap)
    check(learner.actor_loss(batch), actor=2 * -1 - 2, temperature=LOG2 * (1 + 1))
    check(sac_variant("cql", entropy_backup=True).critic_loss(batch), value=1 + (3 + 2) / 2)
    assert cql.conservative_gap(torch.zeros(1, 4), tensor([1.0])).item() == pytest.approx(2 * LOG2 - 1)


def test_s4rl(monkeypatch):
    batch = transition(0.5)
    monkeypatch.setattr(torch, "randn_like", lambda _: tensor([[1.0], [3.0]]))
    # Both move the states by 1 on average: the noise directly, the adversary along a slope of 1.
    for settings in ({"noise": 0.5}, {"augmentation": "adversarial", "adversarial_step": 1}):
        check(sac_variant("s4rl", **settings).critic_loss(batch), value=3, bellman=2**2 + 1**2)


def test_dt_ignores_padding():
    learner = method("dt")
    learner.actor.forward = lambda *_: torch.zeros(1, 3, 1)
    check(learner.loss(learner.windows.gather(tensor([1]), tensor([2]))), action=(0.25 + 1) / 2)


def test_edts_four_losses():
    learner = method("edt", bins=4, expectile=0.9)
    for head in (learner.observation_head, *learner.actor.children()):
        if isinstance(head, nn.Linear):
            nn.init.zeros_(head.weight), nn.init.zeros_(head.bias)
    # Returns-to-go 6, 5 and 3 scale to 1, 1/3 and -1. The window has the last two, and only one next state.
    check(
        learner.loss(learner.windows.gather(tensor([1]), tensor([2]))),
        **{"return": 0.001 * 2 * LOG2},
        expectile=0.5 * (0.9 / 9 + 0.1) / 2,
        action=(0.25 + 1) / 2,
        observation=1.5,
    )


def test_qdt_relabels_each_window_from_its_last_step():
    learner = method("qdt", context=2)
    values = tensor([99.0, 0, 7, 99])  # only V(s_2) = 7 beats its logged return, 3
    learner.gains = qdt.relabel_gains(learner.replay, learner.windows.to_go, values)
    assert (learner.windows.to_go + learner.gains)[:3].tolist() == [10, 9, 3]
    torch.manual_seed(0)
    window = learner.sample()
    labels = {tuple(row[valid].tolist()) for row, valid in zip(window.to_go, window.valid, strict=True)}
    assert labels == {(10,), (10, 9), (5, 3)}


def test_trajectory_stitchings_tests():
    candidates, logged = tensor([[[0.5, 0.9]], [[0.4, 0.25]]]).log(), tensor([[0.1], [0.5]]).log()
    assert tsbc.likely_enough(candidates, logged).tolist() == [[True, False]]  # minima 0.4 and 0.25; mean 0.3
    new, old = tensor([111.0, 109, -89, -91]), tensor([100.0, 100, -100, -100])
    assert tsbc.improves(new, old, 0.1).tolist() == [True, False, True, False]


def test_trajectory_stitchings_models():
    learner, batch = method("tsbc", discount=0.5), transition(0.5)
    forward, inverse, reward, gan, value = (
        model(learner.replay, learner.settings)
        for model in (
            tsbc.ForwardModel,
            tsbc.InverseModel,
            tsbc.RewardRegressor,
            tsbc.RewardGAN,
            tsbc.ValueModel,
        )
    )
    forward.net = gives([[-3, LOG2]])  # s′ lies two standard deviations of 2 from the mean
    check(forward.loss(batch), likelihood=2 + LOG2 + LOG_ROOT_2PI)
    inverse.encoder, inverse.decoder = gives([2, 0, 0, LOG2]), gives([0])
    check(inverse.loss(batch), reconstruction=0.25 / 2, kl=(2 + (1.5 - LOG2)) / 2 / 2)
    reward.net = gives([4])
    check(reward.loss(batch), reward=9)
    gan.generator, gan.judge = gives([4]), nn.Linear(4, 1, bias=False)
    gan.judge.weight.data = tensor([[0.0, 0, 0, 10]])
    check(gan.judge_loss(batch) | gan.loss(batch), judge=40 - 10, l2=0.01, generator=-40)
    value.net, value.target = gives([[1]], [[2]]), gives([[6]], [[4]])
    check(value.loss(batch), bellman=4 + 1)


def test_a_stitched_episode_follows_its_jumps_up_to_the_horizon():
    log = method("tsbc").replay
    skipping, looping = tensor([2, 2, 3, 4]), tensor([1, 0, 3, 4])
    rows, next_rows, lengths = tsbc.walk(log, skipping, tensor([True]), 3)
    assert (rows.tolist(), next_rows.tolist(), lengths.tolist()) == ([0, 2], [2, 3], [2])
    assert tsbc.walk(log, skipping, tensor([False]), 3)[0].tolist() == [0, 1, 2]
    rows, next_rows, lengths = tsbc.walk(log, looping, tensor([True]), 3)
    cut = log.rearranged(rows, lengths, log.actions[rows], log.rewards[rows], next_rows)
    assert cut.observations.equal(log.observations[[0, 1, 0, 1]])
    assert cut.continues[:3].tolist() == [1, 1, 1]


@pytest.mark.parametrize("radius", [None, 0.3])
def test_neighbours_are_nearly_the_nearest_and_within_the_radius(radius):
    random = np.random.default_rng(0)
    states = 50 + random.normal(size=(600, 3)) @ random.normal(size=(3, 8)) * (0.2 if radius else 1)
    data = stitchrl.Dataset.from_arrays(
        observations=states,
        actions=random.uniform(-1, 1, (600, 1)),
        rewards=np.ones(600),
        terminals=np.arange(600) == 599,
    )
    algorithm = find("tsbc", "continuous")
    log = build(algorithm, algorithm.resolve(None, {}), data, torch.device("cpu")).replay
    points = tensor(states if radius else states / states.std(0))
    distances = torch.cdist(points, points)
    found = distances.gather(1, tsbc.nearest_steps(log, 4, radius)[:600])
    exact = distances.topk(4, largest=False).values
    if radius:  # a row with too few in reach stands in for the rest
        assert found.max() <= radius + 1e-4 < exact.max()
        exact = exact * (exact <= radius)
    assert found.mean().item() == pytest.approx(exact.mean().item(), rel=0.15)


def test_pessimism_of_1_makes_two_members_mean_their_minimum():
    assert_close(aac.pessimistic(tensor([[1.0, 5.0], [2.0, 2.0]]), 1), tensor([[-1.0, 3.0], [2.0, 2.0]]))


def test_guidance_climbs_the_value_and_imitates_the_better_logged_actions():
    values = tensor([[1.0, 5.0], [-3.0, -3.0], [9.0, 9.0]], requires_grad=True)  # the minima are 1 and -3
    logged = tensor(
        [[3.0, 5.0], [-4.0, -4.0], [99.0, 99.0]]
    )  # advantages of 3 and -1: deviations of 1 and -1
    config = aac.GuidanceConfig(focus=LOG2, value_weight=4, pessimism=1)
    own, costs, weights = aac.pessimistic(values, 1).mean(1), tensor([1.0, 6.0, 99.0]), tensor([0.5, 0.5, 0])
    terms = aac.guided(own, logged.mean(1) - own.detach(), costs, weights, config, pool=lambda mean: mean)
    assert_close(terms["action"], tensor((1.6 * 1 + 0.4 * 6) / 2))  # 2 and 1/2, over their mean
    assert_close(terms["guidance"], tensor(-4 * -1 / 2))
    assert_close(torch.autograd.grad(terms["guidance"], values)[0], tensor([[-1, 0], [-0.5, -0.5], [0, 0]]))


def test_aacs_backups_are_each_members_own_and_weighted_by_attention():
    learner = method(
        "aac", backup_steps=2, discount=0.5, pessimism=0.5, even_share=0.5, reward_scaling="none"
    )
    learner.critic.net, learner.target.net = gives([[0.3]], [[0.6]]), gives([[0.2]], [[1]])  # in tens
    learner.attention = gives([0, LOG3])
    batch = learner.lookahead.extend(learner.replay.gather(tensor([0])))
    # The next values are 2 - 2 and 10 - 2, so the targets are 1 + 2 / 2 + [0, 8] / 4. The weights are 3/8 and 5/8.
    check(learner.critic_loss(batch), bellman=3 / 8 * 1**2 + 5 / 8 * 2**2)
