"""EDT computed the plain way, on an actor's weights: whole windows, interleaved tokens, nothing cached.

It is the reference that tests hold the streaming search to, and the baseline that `search.py` times.
"""

import torch
import torch.nn.functional as F


def plain_pass(actor, observations, to_go, actions, timesteps):
    """One window [T, ...] -> the observation tokens' and the return tokens' outputs, [T, W] each."""
    net, length = actor.transformer, len(timesteps)
    times = net.timestep(timesteps.clamp(max=net.timestep.num_embeddings - 1))
    steps = [net.observation(observations), net.to_go(to_go[:, None]), net.action(actions)]
    tokens = net.norm(torch.stack(steps, 1) + times[:, None]).flatten(0, 1)
    visible = torch.ones(3 * length, 3 * length, dtype=torch.bool).tril()
    visible[:, 4::3] = False  # every return token but the first

    for block in net.blocks:
        projected = (block.query(tokens), *block.keys_values(tokens).chunk(2, -1))
        queries, keys, values = (x.unflatten(-1, (block.heads, -1)).transpose(0, 1) for x in projected)
        scores = (queries @ keys.mT / keys.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf)
        attended = (scores.softmax(-1) @ values).transpose(0, 1).flatten(1)
        tokens = block.attention_norm(tokens + block.project(attended))
        tokens = block.output_norm(tokens + block.contract(F.gelu(block.expand(tokens))))
    return tokens[0::3], tokens[1::3]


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
