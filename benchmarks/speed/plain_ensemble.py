"""An ensemble of Q networks trained the plain way: separate modules, each with its target, in a Python loop."""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

MEMBERS, DISCOUNT, TARGET_PERIOD = 32, 0.99, 100


def q_network(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def trainer(arrays, episode, settings, device):
    """A function that makes update number `step`, on a log whose episodes all have `episode` steps."""
    seen, actions, rewards, ends = (
        torch.as_tensor(arrays[name], device=device)
        for name in ("observations", "actions", "rewards", "terminals")
    )
    widths = seen.shape[1], *settings["hidden"], int(actions.max()) + 1
    nets = nn.ModuleList(q_network(*widths) for _ in range(MEMBERS)).to(device)
    targets, optimiser = copy.deepcopy(nets), torch.optim.AdamW(nets.parameters())

    def update(step):
        rows = torch.randint(len(seen) - 1, (settings["batch_size"],), device=device)
        here, there, taken = seen[rows], seen[rows + 1], actions[rows, None]
        earned, discounts, loss = rewards[rows], DISCOUNT * ~ends[rows], 0
        for net, target in zip(nets, targets, strict=True):
            with torch.no_grad():
                backup = earned + discounts * target(there).amax(1)
            loss = loss + F.mse_loss(net(here).gather(1, taken)[:, 0], backup)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if (step + 1) % TARGET_PERIOD == 0:
            targets.load_state_dict(nets.state_dict())

    return update
