"""The streaming search and the trimmed training pass, against the plain model."""

import pytest
import torch
from plain_edt import plain_pass, try_length
from torch.testing import assert_close

from stitchrl.policy.actor import Sizes, Step
from stitchrl.policy.elastic import ElasticActor, ElasticConfig
from stitchrl.policy.returns import from_bins, sample_expert_bins, to_bins
from stitchrl.policy.windowed import WindowedActor, WindowedConfig

CONTEXT, BATCH, STEPS = 7, 3, 26
RESETS = {0: [], 1: [9, 10], 2: [4, 19]}  # each episode's; the first wraps the ring three times
TOLERANCE = {"atol": 1e-5, "rtol": 0}


def make(actor, config, discrete, **settings):
    torch.manual_seed(0)
    sizes = Sizes(observations=4, actions=3, discrete=discrete, horizon=15)  # the first episode outlasts it
    made = actor(sizes, config(**{"layers": 3, "width": 16, "heads": 2, "context": CONTEXT} | settings))
    torch.nn.init.normal_(made.transformer.timestep.weight)
    return made.eval().requires_grad_(False)


def random_actions(actor, count):
    return torch.randint(3, (count,)) if actor.sizes.discrete else torch.rand(count, 3) * 2 - 1


def random_steps(actor):
    """The last actions are not the policy's own, as when something overrides it."""
    time = torch.zeros(BATCH, dtype=torch.int64)
    for now in range(STEPS):
        time = torch.where(torch.tensor([now in resets for resets in RESETS.values()]), 0, time)
        observations, actions = torch.randn(BATCH, 4), random_actions(actor, BATCH)
        yield Step(observations, actions, torch.randn(BATCH), time, None, torch.rand(BATCH, 1))
        time = time + 1


def candidates(config, time, last_length):
    """Written from the description, apart from the ring's arithmetic."""
    if isinstance(config.history, int):
        return [min(config.history, time + 1)]
    lengths = {time - start + 1 for start in range(0, time + 1, config.search_step)} | {1}
    lengths = [length for length in lengths if length <= config.context]
    if config.history == "local":
        reach = max(config.search_radius, min(abs(length - last_length) for length in lengths))
        return [length for length in lengths if abs(length - last_length) <= reach]
    return lengths


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"search_step": 1},
        {"search_step": 2},
        {"search_step": 2, "context": 6},
        {"search_step": 3, "margin": 0.02},
        {"search_step": 9},
        {"condition": "sample", "binned_input": True},
        {"history": "local", "search_radius": 1},
        {"history": "local", "search_radius": 1, "search_step": 4},
        {"history": 1},
        {"history": 4},
        {"history": CONTEXT},
        {"layers": 1},
        {"width": 512, "layers": 2, "heads": 4},
    ],
    ids=str,
)
def test_streaming_equals_a_plain_search(discrete, settings):
    actor = make(ElasticActor, ElasticConfig, discrete, **{"margin": 0} | settings)
    config, memory, chosen = actor.config, actor.initial_memory(BATCH), set()
    actor.choose = lambda outputs, allowed: outputs  # compare logits, which say more than their argmax
    histories, last_lengths = {}, {}

    for step in random_steps(actor):
        with torch.inference_mode():  # as in `Agent.act`, so that wide layers take their fast path
            outputs, memory = actor.act(step, memory)
        for row, time in enumerate(step.time.tolist()):
            if time == 0:
                histories[row], last_lengths[row] = ([], [], []), 0
            observations, returns, actions = histories[row]
            actions[-1:] = [step.last_actions[row]] * (2 if time else 1)
            observations.append(step.observations[row])
            returns.append(torch.zeros(()))
            history = [torch.stack(part) for part in histories[row]]

            def choose_return(estimate, logits, noise=step.noise[row]):
                if config.condition == "expectile":
                    return estimate
                return from_bins(
                    sample_expert_bins(logits, noise, config.kappa, config.top_bins), config.bins
                )

            lengths = candidates(config, time, last_lengths[row])
            tried = {length: try_length(actor, history, length, choose_return) for length in {*lengths, 1}}
            best = max(lengths, key=lambda n: tried[n][0] + 2 * config.margin * (n == max(lengths)))
            returns[-1], last_lengths[row] = tried[1][1], best
            chosen.add(best)

            assert memory["length"][row] == best
            assert_close(memory["return"][row], tried[best][0], **TOLERANCE)
            assert_close(outputs[row], tried[best][2], **TOLERANCE)
    assert len(chosen) > 1 or config.history == 1


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_training_pass_equals_the_plain_one(discrete, training):
    actor = make(ElasticActor, ElasticConfig, discrete, mixed_precision=False).train(training)
    window = torch.randn(CONTEXT, 4), torch.rand(CONTEXT), random_actions(actor, CONTEXT), torch.arange(3, 10)
    trimmed = actor(*(part[None] for part in window))
    assert_close([part[0] for part in trimmed], list(plain_pass(actor, *window)), **TOLERANCE)


def test_mixed_precision_stays_near_float32():
    actor = make(ElasticActor, ElasticConfig, False)
    window = torch.randn(2, 5, 4), torch.rand(2, 5), torch.rand(2, 5, 3), torch.arange(10).view(2, 5)
    assert_close(actor.train()(*window), actor.eval()(*window), atol=0.08, rtol=0)


@pytest.mark.parametrize("discrete", [False, True])
def test_dts_ring_equals_its_last_window(discrete):
    actor = make(WindowedActor, WindowedConfig, discrete, target_return=5.0)
    actor.choose = lambda outputs, allowed: outputs
    memory, histories = actor.initial_memory(BATCH), {}
    for step in random_steps(actor):
        outputs, memory = actor.act(step, memory)
        for row, time in enumerate(step.time.tolist()):
            if time == 0:
                histories[row] = [], [], []
            returns, observations, actions = histories[row]
            returns.append(returns[-1] - step.last_rewards[row] if time else torch.tensor(5.0))
            observations.append(step.observations[row])
            actions[-1:] = [step.last_actions[row]] * (2 if time else 1)
            window = [*map(torch.stack, histories[row]), torch.arange(time + 1)]
            assert_close(outputs[row], actor(*(part[None, -CONTEXT:] for part in window))[0, -1], **TOLERANCE)


def test_dt_sees_the_return_and_observation_but_not_the_action_of_its_own_step():
    actor = make(WindowedActor, WindowedConfig, False)
    window = [torch.rand(1, 4), torch.randn(1, 4, 4), torch.rand(1, 4, 3), torch.arange(4)[None]]
    for part, first_moved in [(0, 2), (1, 2), (2, 3)]:
        changed = [tensor.clone() for tensor in window]
        changed[part][0, 2] += 1
        moved = (actor(*changed) - actor(*window)).abs().amax(-1)[0] > 1e-6
        assert moved.tolist() == [step >= first_moved for step in range(4)]


def test_expert_sampling_follows_equation_4():
    logits, noise = torch.tensor([0.7, 0.2, 0.1]).log(), (torch.arange(1700.0)[:, None] + 0.5) / 1700
    kappa = torch.tensor(4.0).log().item()  # weighs the bins at 0, 0.5 and 1 by 1, 2 and 4

    def shares(logits, top):
        return sample_expert_bins(logits.expand(1700, 3), noise, kappa, top).bincount(minlength=3) / 1700

    assert_close(shares(logits, 1), torch.tensor([7, 4, 4]) / 15, atol=1e-3, rtol=0)
    assert_close(shares(torch.tensor([0.5, 0.2, 0.3]).log(), 2 / 3), torch.tensor([5, 0, 12]) / 17)


def test_bins_span_the_scaled_returns():
    assert to_bins(torch.tensor([-3, -1, -0.2, 0.3, 1, 3]), 5).tolist() == [0, 0, 2, 3, 4, 4]
    assert from_bins(torch.arange(5), 5).tolist() == [-1, -0.5, 0, 0.5, 1]
