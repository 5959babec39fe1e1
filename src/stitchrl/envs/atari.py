"""Atari games as DQN Replay played them, with the 18 actions that all games share."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from stitchrl.errors import StitchError, choices, require
from stitchrl.spaces import Environment

ACTIONS = 18
FRAME = (84, 84)
FRAME_SKIP = 4
STICKY_ACTIONS = 0.25
MAX_STEPS = 27_000  # half an hour of play

# Random and human scores on Atari-57, as DeepMind's DQN Zoo lists them. Random play in Video Pinball is the
# EDT paper's 0: DQN Zoo's 16,256.9 is so near the human score that this one game would swamp any mean.
REFERENCE_SCORES = {
    "Alien": (227.8, 7127.7), "Amidar": (5.8, 1719.5), "Assault": (222.4, 742.0), "Asterix": (210.0, 8503.3),
    "Asteroids": (719.1, 47388.7), "Atlantis": (12850.0, 29028.1), "BankHeist": (14.2, 753.1),
    "BattleZone": (2360.0, 37187.5), "BeamRider": (363.9, 16926.5), "Berzerk": (123.7, 2630.4),
    "Bowling": (23.1, 160.7), "Boxing": (0.1, 12.1), "Breakout": (1.7, 30.5), "Centipede": (2090.9, 12017.0),
    "ChopperCommand": (811.0, 7387.8), "CrazyClimber": (10780.5, 35829.4), "Defender": (2874.5, 18688.9),
    "DemonAttack": (152.1, 1971.0), "DoubleDunk": (-18.6, -16.4), "Enduro": (0.0, 860.5),
    "FishingDerby": (-91.7, -38.7), "Freeway": (0.0, 29.6), "Frostbite": (65.2, 4334.7),
    "Gopher": (257.6, 2412.5), "Gravitar": (173.0, 3351.4), "Hero": (1027.0, 30826.4),
    "IceHockey": (-11.2, 0.9), "Jamesbond": (29.0, 302.8), "Kangaroo": (52.0, 3035.0),
    "Krull": (1598.0, 2665.5), "KungFuMaster": (258.5, 22736.3), "MontezumaRevenge": (0.0, 4753.3),
    "MsPacman": (307.3, 6951.6), "NameThisGame": (2292.3, 8049.0), "Phoenix": (761.4, 7242.6),
    "Pitfall": (-229.4, 6463.7), "Pong": (-20.7, 14.6), "PrivateEye": (24.9, 69571.3),
    "Qbert": (163.9, 13455.0), "Riverraid": (1338.5, 17118.0), "RoadRunner": (11.5, 7845.0),
    "Robotank": (2.2, 11.9), "Seaquest": (68.4, 42054.7), "Skiing": (-17098.1, -4336.9),
    "Solaris": (1236.3, 12326.7), "SpaceInvaders": (148.0, 1668.7), "StarGunner": (664.0, 10250.0),
    "Surround": (-10.0, 6.5), "Tennis": (-23.8, -8.3), "TimePilot": (3568.0, 5229.2),
    "Tutankham": (11.4, 167.6), "UpNDown": (533.4, 11693.2), "Venture": (0.0, 1187.5),
    "VideoPinball": (0.0, 17667.9), "WizardOfWor": (563.5, 4756.5), "YarsRevenge": (3092.9, 54576.9),
    "Zaxxon": (32.5, 9173.3),
}  # fmt: skip

_NEED_TWO_PLAYERS = ("combat", "joust", "maze_craze", "warlords")

type Frame = NDArray[np.uint8]


class Atari(gymnasium.Env[Frame, int]):
    """One grey 84x84 frame a step, raw rewards and whole games. `info` has `action_mask` and `lives`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60 // FRAME_SKIP}

    def __init__(
        self, game: str, render_mode: str | None = None, sticky_actions: float = STICKY_ACTIONS
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise StitchError(f"Atari's render_mode is None or 'rgb_array', not {render_mode!r}.")
        if not 0 <= sticky_actions < 1:
            raise StitchError(f"sticky_actions must be at least 0 and below 1, not {sticky_actions!r}.")
        self.render_mode, self._rom, self._sticky = render_mode, _rom(game), float(sticky_actions)
        self.observation_space = gymnasium.spaces.Box(0, 255, FRAME, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(ACTIONS)
        self._mask = action_mask(game)
        self._vector = require("ale_py.vector_env", "atari").AtariVectorEnv(
            self._rom,
            num_envs=1,
            num_threads=1,
            max_num_frames_per_episode=MAX_STEPS * FRAME_SKIP,
            repeat_action_probability=self._sticky,
            full_action_space=True,
            stack_num=1,
            frameskip=FRAME_SKIP,
            noop_max=0,
            use_fire_reset=False,
            reward_clipping=False,
        )
        self._known = [action.value for action in self._vector.ale.get_action_set()]  # Skiing has not all 18
        self._twin: Any = None
        self._playing = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        game_seed = int(self.np_random.integers(1, 2**31 - 1))
        frames, info = self._vector.reset(seed=game_seed)
        if self.render_mode:
            # The vector environment keeps its screen to itself, so a second console plays the same game.
            self._twin = _console(self._rom, game_seed, self._sticky)
            self._twin.reset_game()
        self._playing = True
        return frames[0, 0].copy(), self._info(info)

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        if not self._playing:  # ale-py would start a new game unasked
            raise gymnasium.error.ResetNeeded("The game is not running. Call reset first.")
        if not self.action_space.contains(action):
            raise StitchError(f"An Atari action is a whole number from 0 to {ACTIONS - 1}, not {action!r}.")
        index = self._known.index(action) if action in self._known else 0
        frames, reward, terminated, truncated, info = self._vector.step(np.array([index]))
        for _ in range(FRAME_SKIP if self._twin else 0):
            self._twin.act(self._known[index])
        self._playing = not (terminated[0] or truncated[0])
        return (
            frames[0, 0].copy(),
            float(reward[0]),
            bool(terminated[0]),
            bool(truncated[0]),
            self._info(info),
        )

    def render(self) -> Any:
        """The console's own screen, [210, 160, 3] in most games."""
        return self._twin.getScreenRGB() if self._twin else None

    def close(self) -> None:
        self._vector, self._twin, self._playing = None, None, False  # ends ale-py's worker thread

    def _info(self, info: dict[str, Any]) -> dict[str, Any]:
        return {"action_mask": self._mask.astype(np.int8), "lives": int(info["lives"][0])}


def register() -> None:
    """Give Gymnasium an id such as `Atari/Pong-v0` for every game. Calling it again changes nothing."""
    for game in games():
        if (env_id := environment(game).id) not in gymnasium.registry:
            gymnasium.register(
                env_id, f"{__name__}:Atari", max_episode_steps=MAX_STEPS, kwargs={"game": game}
            )


def environment(game: str) -> Environment:
    return Environment(id=f"Atari/{game}-v0", reference_returns=REFERENCE_SCORES.get(game))


def game_of(env_id: str) -> str | None:
    """The game, if the id is one of ours."""
    return match[1] if (match := re.fullmatch(r"Atari/(\w+)-v0", env_id)) else None


def find_game(name: str) -> str | None:
    """The game that a name such as "space_invaders" or "spaceinvaders" stands for."""
    return {game.lower(): game for game in games()}.get(re.sub(r"[-_ ]", "", name).lower())


@cache
def games() -> dict[str, str]:
    """Each game's name, and its ROM's. They are read from ale-py's folder, which is faster than importing it."""
    roms = {re.sub(r"(?<!^)(?=[A-Z])", "_", game).lower() for game in REFERENCE_SCORES}
    if (spec := find_spec("ale_py")) and spec.origin:
        roms |= {path.stem for path in Path(spec.origin).with_name("roms").glob("*.bin")}
    return {rom.title().replace("_", ""): rom for rom in sorted(roms) if rom not in _NEED_TWO_PLAYERS}


@cache
def legal_actions(game: str) -> tuple[int, ...]:
    """The numbers, among the 18, of the game's minimal set. Published logs hold indices into this."""
    return tuple(action.value for action in _console(_rom(game)).getMinimalActionSet())


def action_mask(game: str) -> NDArray[np.bool_]:
    return np.isin(np.arange(ACTIONS), legal_actions(game))


def shrink(screens: Frame) -> Frame:
    """Screens [T, H, W, 3] or [T, H, W] -> [T, 84, 84], with ale-py's grey levels and area averaging."""
    grey = screens.astype(np.float32)
    if screens.ndim == 4:
        grey = np.rint(grey @ np.array([0.2989, 0.587, 0.114], dtype=np.float32))
    rows, columns = map(_area_weights, FRAME, grey.shape[1:], strict=True)
    return np.rint(rows @ grey @ columns.T).astype(np.uint8)


def _area_weights(new: int, old: int) -> NDArray[np.float32]:
    """[new, old]: the share of each new pixel that each old one covers."""
    edges, pixels = np.linspace(0, old, new + 1)[:, None], np.arange(old)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return (overlap.clip(min=0) * new / old).astype(np.float32)


def _rom(game: str) -> str:
    if game not in games():
        _ale()  # without it, only some names are known
        raise StitchError(f"There is no Atari game {game!r}. {choices(str(game), games())}")
    return games()[game]


def _ale() -> ModuleType:
    ale = require("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # no banner
    return ale


def _console(rom: str, seed: int = 1, sticky_actions: float = 0.0) -> Any:
    console = _ale().ALEInterface()
    console.setInt("random_seed", seed)
    console.setFloat("repeat_action_probability", sticky_actions)
    console.loadROM(_ale().roms.get_rom_path(rom))
    return console
