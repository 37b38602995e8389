"""Records one episode as a video."""

import contextlib
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium
import numpy as np

from tfrl.config import Config
from tfrl.errors import ConfigError, MissingExtraError, import_extra
from tfrl.metrics import readable
from tfrl.nests import Nest
from tfrl.storage import atomic
from tfrl.storage.paths import AnyPath

if TYPE_CHECKING:
    from tfrl.envs.stepping import Envs
    from tfrl.policy.policy import Policy
    from tfrl.runners.multi_agent.mapping import PolicyMapping

# Some environments have no time limit.
MAX_STEPS = 10_000
_CODECS = {".mp4": "libx264", ".webm": "libvpx-vp9"}
_ATARI_STEPS_PER_SECOND = 15


def check_writable(file: AnyPath) -> None:
    """Raises unless the name of `file` asks for a known kind of video and the package that writes it is there."""
    suffix = file.suffix.lower()
    if suffix not in (*_CODECS, ".gif") or file.is_dir():
        raise ConfigError(f"--video takes a file that ends in .mp4, .webm or .gif, not {file}.")
    import_extra("PIL.Image" if suffix == ".gif" else "imageio_ffmpeg", "video", f"Writing a {suffix} file")


def record(policy: "Policy", config: Config, seed: int, file: AnyPath) -> str:
    """Plays an episode without exploration, writes it as a video, and returns its length and return in words.

    Args:
        policy: Who plays.
        config: Names the environment.
        seed: Seeds the episode.
        file: Where to write. Its suffix decides the format.
    """
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # Some environments start all of pygame in order to draw.
    envs, draw, rate = _make_rendering_env(config)
    rewards: list[float] = []

    def frames() -> Iterator[np.ndarray]:
        obs, state = envs.reset(seed), None
        while len(rewards) < MAX_STEPS:
            yield draw(obs)
            actions, state, _ = policy.compute_actions(obs, state or None, explore=False)
            step = envs.step(actions)
            rewards.append(float(step.rewards[0]))
            if step.terminateds[0] or step.truncateds[0]:
                return
            obs = step.obs

    with contextlib.closing(envs):
        _write(frames(), rate, file)
    return _describe(len(rewards), sum(rewards))


def record_multi_agent(
    policies: Mapping[str, "Policy"], mapping: "PolicyMapping", config: Config, seed: int, file: AnyPath
) -> str:
    """`record` for several agents: `mapping` says which of `policies` plays each."""
    from tfrl.envs.making import make_multi_agent_envs
    from tfrl.runners.multi_agent.collector import MultiAgentCollector

    try:
        drawing = config.copy().environment(env_config=config.env_config | {"render_mode": "rgb_array"})
        envs = make_multi_agent_envs(drawing, 1, False)
    except ConfigError as error:  # The same settings worked without a render mode.
        raise _cannot_draw(config) from error
    runner, steps, ended = MultiAgentCollector(policies, envs, seed, explore=False), 0, list[float]()

    def frames() -> Iterator[np.ndarray]:
        nonlocal steps
        while not ended and steps < MAX_STEPS:
            ended.extend(each.total_reward for each in runner.play_steps(1, mapping.lazily()).episodes)
            steps += 1
            yield _render(envs.envs[0].render, config)

    with contextlib.closing(runner):
        _write(frames(), getattr(envs.envs[0], "metadata", {}).get("render_fps") or 30, file)
    return _describe(steps, ended[0] if ended else math.nan)


def _write(frames: Iterator[np.ndarray], rate: float, file: AnyPath) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        first, draft = next(frames), Path(scratch, file.name)
        (_write_gif if file.suffix.lower() == ".gif" else _write_movie)(draft, first, frames, rate)
        atomic.replace_file(file, draft.read_bytes())


def _describe(steps: int, total: float) -> str:
    played = f"the first {MAX_STEPS:,} steps of an episode" if steps == MAX_STEPS else f"{steps:,} steps"
    return f"{played} with return {readable(total)}"


def _cannot_draw(config: Config) -> ConfigError:
    return ConfigError(f"{config.env} cannot be recorded: it does not draw in the render mode 'rgb_array'.")


def _render(render: Callable[[], Nest], config: Config) -> np.ndarray:
    try:
        frame = render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"{error}. Drawing needs tfrl's 'video' extra: pip install '.[video]'.") from error
    except NotImplementedError as error:
        raise _cannot_draw(config) from error
    if np.ndim(frame) != 3:
        raise _cannot_draw(config)
    return np.asarray(frame, np.uint8)


def _make_rendering_env(config: Config) -> tuple["Envs", Callable[[Nest], np.ndarray], float]:
    """Makes one environment. Returns it, a function from its observations to a frame, and the frames a second."""
    from tfrl.envs.ids import is_atari
    from tfrl.envs.making import ObservationOptions, make_envs, make_one
    from tfrl.envs.stepping import SyncEnvs
    from tfrl.envs.time_steps import TimeStepEnv
    from tfrl.envs.vector_env import VectorEnvAdapter

    if is_atari(config.env):
        # ale-py's vector environment cannot draw, so the video is of the newest frame that the policy sees.
        whole_game = {key: value for key, value in config.env_config.items() if key != "episodic_life"}
        envs = make_envs(config.copy().environment(env_config=whole_game), 1, False)
        assert isinstance(envs, VectorEnvAdapter)
        return envs, lambda obs: np.atleast_3d(obs[0, -1]) * np.ones(3, np.uint8), _ATARI_STEPS_PER_SECOND
    try:
        with warnings.catch_warnings(action="ignore"):
            env = make_one(config.env, config.env_config | {"render_mode": "rgb_array"}, ObservationOptions.of(config))
    except (ConfigError, TypeError) as error:  # The same settings worked without a render mode.
        env = make_one(config.env, config.env_config, ObservationOptions.of(config))
        if not isinstance(getattr(env, "unwrapped", None), TimeStepEnv):  # Those draw without being told beforehand.
            getattr(env, "close", lambda: None)()
            raise _cannot_draw(config) from error
    return SyncEnvs([env], owned=True), lambda _: _render(env.render, config), env.metadata.get("render_fps") or 30


def _write_gif(file: Path, first: np.ndarray, rest: Iterator[np.ndarray], rate: float) -> None:
    image = import_extra("PIL.Image", "video", "Writing a .gif file")
    images = (image.fromarray(frame).quantize(method=image.Quantize.FASTOCTREE) for frame in chain([first], rest))
    # Viewers slow a frame of under 20 ms down to 100.
    next(images).save(file, save_all=True, append_images=images, duration=max(1000 / rate, 20), loop=0)


def _write_movie(file: Path, first: np.ndarray, rest: Iterator[np.ndarray], rate: float) -> None:
    ffmpeg = import_extra("imageio_ffmpeg", "video", "Writing a video")
    height, width = first.shape[:2]
    codec = _CODECS[file.suffix.lower()]
    writer = ffmpeg.write_frames(
        str(file.resolve()), (width, height), fps=rate, codec=codec, macro_block_size=2, ffmpeg_log_level="error"
    )
    with contextlib.closing(writer):
        writer.send(None)
        for frame in chain([first], rest):
            writer.send(np.ascontiguousarray(frame[..., :3]))
