"""Writers of the published Atari layouts. They share no code with the readers."""

import gzip
import io
import struct
from typing import NamedTuple

import numpy as np
from PIL import Image

BREAKOUT = np.array([0, 1, 3, 4])  # NOOP, FIRE, RIGHT and LEFT among the 18

# The games of the EDT paper (Table 4).
PAPER_GAMES = (
    "Assault", "Asterix", "BankHeist", "BeamRider", "Breakout", "Centipede", "ChopperCommand", "Enduro",
    "FishingDerby", "Freeway", "Frostbite", "Gravitar", "NameThisGame", "Phoenix", "Qbert", "Seaquest",
    "TimePilot", "VideoPinball", "WizardOfWor", "Zaxxon",
)  # fmt: skip


class Game(NamedTuple):
    frames: np.ndarray
    actions: np.ndarray  # indices into the minimal set
    rewards: np.ndarray


def random_games(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Game(
            rng.integers(1, 256, (steps, 4, 4), dtype=np.uint8).repeat(21, 1).repeat(21, 2),
            rng.integers(4, size=steps),
            rng.normal(size=steps).astype(np.float32),
        )
        for steps in lengths
    ]


def write_dqn_replay(folder, games, capacity):
    """Fill a ring as Dopamine does. -> for each shard, the steps that had been played when it was written."""
    folder.mkdir(parents=True, exist_ok=True)
    ring = {
        "observation": np.zeros((capacity, 84, 84), np.uint8),
        "action": np.zeros(capacity, np.int32),
        "reward": np.zeros(capacity, np.float32),
        "terminal": np.zeros(capacity, np.uint8),
    }
    added, played, written = 0, 0, []

    def log(count):
        extras = {"add_count": np.array(count), "invalid_range": (count + np.arange(-1, 4)) % capacity}
        for stem, array in ({f"$store$_{name}": ring[name] for name in ring} | extras).items():
            with gzip.open(folder / f"{stem}_ckpt.{len(written)}.gz", "wb", compresslevel=1) as file:
                np.save(file, array)
        written.append(played)

    for game in games:
        steps = zip(*game, np.arange(len(game.actions)) == len(game.actions) - 1, strict=True)
        for index, row in enumerate([*[(0, 0, 0, 0)] * 3, *steps]):
            for column, value in zip(ring.values(), row, strict=True):
                column[added % capacity] = value
            added, played = added + 1, played + (index >= 3)
            if index >= 3 and added % capacity == capacity - 1:  # padding can carry the cursor past this
                log(added)
    if added % capacity != capacity - 1:
        log(added % capacity)
    return written


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def example(features, packed=True):
    def feature(values):
        if isinstance(values[0], bytes):
            return field(1, b"".join(field(1, value) for value in values))
        floats = np.asarray(values).dtype.kind == "f"
        items = [struct.pack("<f", value) if floats else varint(int(value)) for value in values]
        loose = b"".join((b"\x0d" if floats else b"\x08") + item for item in items)
        return field(2 if floats else 3, field(1, b"".join(items)) if packed else loose)

    entries = (field(1, name.encode()) + field(2, feature(values)) for name, values in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def png(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG")
    return buffer.getvalue()


def unplugged_features(game, terminal=True):
    return {
        "checkpoint_idx": [0],
        "episode_idx": [300],
        "episode_return": [game.rewards.sum()],
        "observations": [png(frame) for frame in game.frames],
        "actions": game.actions,
        "unclipped_rewards": game.rewards,
        "clipped_rewards": game.rewards.clip(-1, 1),
        "discounts": [1.0] * (len(game.actions) - 1) + [0.0 if terminal else 1.0],
    }


def write_records(path, records, gzipped=True):
    """With TensorBoard's writer, so that the framing and the checksums are Google's own."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb") if gzipped else path.open("wb") as file:
        for record in records:
            RecordWriter(file).write(record)
    return path
