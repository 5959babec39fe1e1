"""EDT computed the plain way, on an actor's weights: whole windows, interleaved tokens, nothing cached.

It is the reference that tests hold the streaming search to, and the baseline that `search.py` and `speed.py` time.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from stitchrl.algos.edt import EDTSettings
from stitchrl.policy.actor import Sizes
from stitchrl.policy.elastic import ElasticActor
from stitchrl.policy.returns import to_bins


def plain_pass(actor, observations, to_go, actions, timesteps):
    """Windows [..., T, X] -> the observation tokens' and the return tokens' outputs, [..., T, W] each."""
    net, length = actor.transformer, timesteps.shape[-1]
    drop = partial(F.dropout, p=actor.config.dropout, training=actor.training)
    times = net.timestep(timesteps.clamp(max=net.timestep.num_embeddings - 1))
    steps = [net.observation(observations), net.to_go(to_go[..., None]), net.action(actions)]
    tokens = net.norm(torch.stack(steps, -2) + times[..., None, :]).flatten(-3, -2)
    visible = torch.ones(3 * length, 3 * length, dtype=torch.bool, device=tokens.device).tril()
    visible[:, 4::3] = False  # every return token but the first

    for block in net.blocks:
        projected = (block.query(tokens), *block.keys_values(tokens).chunk(2, -1))
        queries, keys, values = (x.unflatten(-1, (block.heads, -1)).transpose(-3, -2) for x in projected)
        scores = (queries @ keys.mT / keys.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf)
        attended = (drop(scores.softmax(-1)) @ values).transpose(-3, -2).flatten(-2)
        tokens = block.attention_norm(tokens + drop(block.project(attended)))
        tokens = block.output_norm(tokens + drop(block.contract(F.gelu(block.expand(tokens)))))
    return tokens[..., 0::3, :], tokens[..., 1::3, :]


def try_length(actor, history, length, choose_return):
    """The authors' two passes over the last `length` steps, padded to the context -> R̃, the return, the action.

    `history` holds observations, returns and actions [t + 1, ...]; the last return and action are placeholders.
    """
    steps, padding = len(history[0]), actor.transformer.context - length
    window = [*(part[-length:] for part in history), torch.arange(steps - length, steps)]
    observations, to_go, actions, timesteps = (
        torch.cat([part, part.new_zeros(padding, *part.shape[1:])]) for part in window
    )
    output = plain_pass(actor, observations, to_go, actions, timesteps)[0][length - 1]
    estimate = actor.expectile_head(output)[0]
    to_go[length - 1] = choose_return(estimate, actor.return_head(output))
    output = plain_pass(actor, observations, to_go, actions, timesteps)[1][length - 1]
    return estimate, to_go[length - 1], actor.action_head(output)


def plain_loss(actor, observation_head, settings, observations, to_go, actions, timesteps, following):
    """The training loss on whole windows [B, T, ...] of continuous actions, with returns in [-1, 1]."""
    at_observation, at_return = plain_pass(actor, observations, to_go, actions, timesteps)
    returns = F.cross_entropy(actor.return_head(at_observation).mT, to_bins(to_go, settings.bins))
    gap = to_go - actor.expectile_head(at_observation)[..., 0]
    maximum = (torch.where(gap > 0, settings.expectile, 1 - settings.expectile) * gap**2).mean()
    predicted = observation_head(torch.cat([at_return, actions], -1))
    return (
        F.mse_loss(actor.action_head(at_return).tanh(), actions)
        + settings.return_weight * returns
        + settings.expectile_weight * maximum
        + settings.observation_weight * F.mse_loss(predicted, following)
    )


def trainer(arrays, episode, settings, device):
    """A function that makes one update, on a log whose episodes all have `episode` steps."""
    settings = EDTSettings(**settings | {"modes": 1})
    seen, actions, rewards = (
        torch.as_tensor(arrays[name], device=device).unflatten(0, (-1, episode))
        for name in ("observations", "actions", "rewards")
    )
    to_go = rewards.flip(1).cumsum(1).flip(1)
    to_go /= to_go.abs().max()
    sizes = Sizes(observations=seen.shape[2], actions=actions.shape[2], discrete=False, horizon=episode)
    actor, head = ElasticActor(sizes, settings), nn.Linear(settings.width + sizes.actions, sizes.observations)
    model = nn.ModuleList([actor, head]).to(device).train()
    for module in model.modules():
        for plain in (nn.Linear, nn.LayerNorm):
            if isinstance(module, plain):
                module.__class__ = plain  # or the baseline would gain from our tuned layers
    optimiser = torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=settings.weight_decay)
    draw = partial(torch.randint, size=(settings.batch_size, 1), device=device)

    def update(step):
        episodes = draw(len(seen))
        times = draw(episode - settings.context) + torch.arange(settings.context, device=device)
        window = (part[episodes, times] for part in (seen, to_go, actions))
        optimiser.zero_grad()
        plain_loss(actor, head, settings, *window, times, seen[episodes, times + 1]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
        optimiser.step()

    return update
