"""Action heads and the Q-function, against worked numbers and plain versions."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from stitchrl.nets import critics, heads
from stitchrl.nets.critics import QFunction
from stitchrl.nets.heads import Categorical
from stitchrl.nets.modes import CHOICE_WEIGHT, make_head

HEADS = {
    "label": Categorical(3),
    "numbers": make_head([0, 0]),
    "modes": make_head([0, 0], 3),
    "mixed": make_head([3, 0, 2]),
    "mixed modes": make_head([3, 0, 2], 3),
    "labels": make_head([3, 2], 3),
}
every_head = pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)


def mixture(*modes):
    """The head and its outputs for one number, from each mode's weight, mean and deviation."""
    weights, means, deviations = tensor(modes).T
    least, most = heads.LOG_STDS
    widths = ((deviations.log() - least) / (most - least)).logit() - 1
    return make_head([0], len(modes)), torch.stack([means.atanh(), widths, weights.log()], 1).flatten()


def test_a_mixtures_density_and_draws_are_those_of_its_normals():
    head, outputs = mixture((0.7, -0.5, 0.1), (0.3, 0.5, 0.05))
    grid = torch.linspace(-1, 1, 401)
    normals = torch.distributions.Normal(tensor([-0.5, 0.5]), tensor([0.1, 0.05]))
    expected = (tensor([0.7, 0.3]).log() + normals.log_prob(grid[:, None])).logsumexp(1)
    assert_close(head.log_likelihood(outputs.expand(401, -1), grid[:, None]), expected, atol=1e-3, rtol=1e-4)
    torch.manual_seed(0)
    drawn = head.sample(outputs.expand(20_000, -1))
    assert (drawn > 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert drawn[drawn > 0].std() == pytest.approx(0.05, abs=0.003)


@pytest.mark.parametrize(
    ("modes", "chosen"),
    [
        ([(0.49, -0.5, 0.1), (0.51, 0.5, 0.1)], 0.5),
        ([(0.4, -0.5, 0.1), (0.3, 0.49, 0.1), (0.3, 0.51, 0.1)], 0.5),  # one hill, fitted by two
        ([(0.36, -0.5, 0.05), (0.3, 0, 0.9), (0.34, 0.5, 0.05)], -0.5),  # a wide mode is no bridge
    ],
)
def test_the_heaviest_hill_is_chosen(modes, chosen):
    head, outputs = mixture(*modes)
    assert head.choose(outputs).item() == pytest.approx(chosen, abs=1e-3)


def test_only_the_logged_actions_mode_imitates_it_and_is_guided():
    head, outputs = mixture((0.75, -0.5, 0.1), (0.25, 0.5, 0.1))
    width = heads.WIDTH_WEIGHT * (0.5 + math.log(0.1))  # the action is one deviation out
    assert_close(head.imitate(outputs, tensor([0.6])), tensor(0.01 + width + CHOICE_WEIGHT * math.log(4)))
    (slope,) = torch.autograd.grad(head.relax(outputs.requires_grad_(), near=tensor([0.6])), outputs)
    assert_close(slope, tensor([0, 0, 0, 0.75, 0, 0]))
    (slope,) = torch.autograd.grad(head.relax(outputs), outputs)
    assert_close(slope, tensor([0.75, 0, -3 / 16, 0, 0, 3 / 16]))  # a higher action wants the other mode


@pytest.mark.parametrize(
    ("modes", "own", "taken"),
    [
        ([(0.4, -0.5, 0.1), (0.6, 0.5, 0.1)], 0.0, 0.5),
        ([(0.4, -0.5, 0.1), (0.6, 0.5, 0.1)], -0.1, -0.5),  # the nearer
        ([(0.9, -0.5, 0.1), (0.1, 0.5, 0.1)], 0.45, 0.45),  # a rare mode is as good as any
        ([(0.5, -0.5, 0.1), (0.5, 0.1, 0.1)], 0.9, 0.9),  # beyond them all, and not between
        ([(0.2, -0.8, 0.1), (0.6, 0, 0.1), (0.2, 0.8, 0.1)], 0.05, 0.05),  # most still go straight on
        ([(0.35, -0.8, 0.1), (0.3, 0, 0.1), (0.35, 0.8, 0.1)], 0.05, 0.8),  # most have turned
    ],
)
def test_a_guard_moves_only_the_actions_that_lie_between_modes(modes, own, taken):
    outputs = torch.cat([tensor([own]).atanh(), mixture(*modes)[1]])
    assert make_head([0], len(modes), guarded=True).choose(outputs).item() == pytest.approx(taken, abs=1e-4)


def test_a_guard_refuses_labels_that_never_went_together():
    head, modes = make_head([2, 2], 2, guarded=True), [9.0, 0, 9, 0, 0.1, 0, 9, 0, 9, 0]
    assert head.choose(tensor([1, 0, 0, 1, *modes])).tolist() == [0, 0]
    assert head.choose(tensor([0, 1, 0, 1, *modes])).tolist() == [1, 1]


def test_mixed_columns_keep_their_places():
    head = make_head([3, 0, 2])
    outputs = tensor([math.atanh(0.5), 0, 0, math.log(2), math.log(3), 0])
    assert_close(head.choose(outputs), tensor([2, 0.5, 0]))
    assert_close(head.embed(tensor([1, -0.5, 1])), tensor([-0.5, 0, 1, 0, 0, 1]))
    assert_close(head.imitate(outputs, tensor([2, -0.5, 1])), tensor(1 + math.log(2) + math.log(4)))


def test_labels_are_drawn_by_their_chances_among_the_allowed():
    torch.manual_seed(0)
    logits, allowed = (
        tensor([1.0, 3, 9]).log().expand(20_000, 3),
        tensor([True, True, False]).expand(20_000, 3),
    )
    shares = Categorical(3).sample(logits, allowed).bincount(minlength=3) / 20_000
    assert shares.tolist() == pytest.approx([0.25, 0.75, 0], abs=0.01)


@every_head
def test_a_relaxed_action_is_the_chosen_one_with_a_gradient(head):
    torch.manual_seed(0)
    outputs = torch.randn(4, 5, head.outputs, requires_grad=True)
    chosen, relaxed = head.choose(outputs), head.relax(outputs)
    assert chosen.shape == head.blank(4, 5).shape == head.sample(outputs).shape
    assert_close(relaxed, head.embed(chosen))
    assert_close(head.decode(relaxed), chosen)
    (slope,) = torch.autograd.grad((relaxed * torch.randn_like(relaxed)).sum(), outputs)
    assert slope.abs().sum(-1).min() > 0


@every_head
def test_each_member_can_value_its_own_batch(head):
    torch.manual_seed(0)
    critic, seen = QFunction(2, head, (8,), members=3), torch.randn(3, 5, 2)
    actions = head.sample(torch.randn(3, 5, head.outputs))
    values = critic(seen, actions, per_member=True)
    assert_close(values, torch.stack([critic(seen[k], actions[k])[k] for k in range(3)]))
    assert_close(values, critic.of_embedded(seen, head.embed(actions), per_member=True))


def test_picking_among_many_labels_equals_valuing_them_all():
    torch.manual_seed(0)
    critic = QFunction(2, Categorical(critics.MANY_LABELS), (8,), layer_norm=True)
    seen, actions = torch.randn(9, 2), torch.randint(critics.MANY_LABELS, (9,))
    fast, plain = critic(seen, actions), critic.net(seen)[:, torch.arange(9), actions]
    assert_close(fast, plain)
    assert_close(
        *(torch.autograd.grad(values.square().sum(), critic.parameters()) for values in (fast, plain))
    )


def test_a_discrete_policy_is_worth_its_allowed_actions_mean():
    critic = QFunction(1, Categorical(3), (4,))
    critic.net[-1].weight.data.zero_()
    critic.net[-1].bias.data = tensor([[[0.1, 0.5, 9]], [[0.2, 0.2, 9]]])
    values = critic.expected(torch.zeros(1, 1), tensor([[0, math.log(3), 5]]), tensor([[True, True, False]]))
    assert_close(values, tensor([[0.4], [0.2]]))
