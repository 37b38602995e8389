"""`Live`: acts for a system that calls it, keeps each decision, and learns from them as their rewards come."""

import math
import os
import secrets
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from tfrl import nests
from tfrl.config import Option
from tfrl.errors import LARGEST, ConfigError, DataError, TfrlError, import_extra, printable
from tfrl.live import learners
from tfrl.live.arguments import checked_costs, checked_id, checked_reward, is_several
from tfrl.live.journal import Ending, Entry, Id
from tfrl.live.learning import Learning
from tfrl.live.log_table import log_columns
from tfrl.live.recorded import Made, RecordedTable, is_batch
from tfrl.live.serving import Choice, PolicyServer, Server
from tfrl.metrics import Results
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import Policy
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import PathLike, locate
from tfrl.training.algorithm import Algorithm
from tfrl.training.callbacks import Callback

if TYPE_CHECKING:
    import pandas

_DAY = 86_400.0
_SECONDS = Option(None, kind=float | None, low=0)


class Decision(NamedTuple):
    """What `Live.act` gives.

    Attributes:
        id: The decision's id, for `Live.reward`.
        action: The action, in the environment's terms. A single number or id is a plain Python value.
            For a slate, a list of arms.
        action_prob: The probability with which it was drawn, or a list for a slate. None for a continuous action.
    """

    id: str
    action: Nest
    action_prob: float | list[float] | None


class Live:
    """Learns from a system that calls it, whose rewards come late and in any order.

    A decision is in the folder's journal before `act` returns, and a reward before `reward` does. Opening the folder
    again, with a learner that is made the same way, resumes. After any kill, each decision is learned exactly once.
    On opening, a setting that you give takes effect as it does in `tfrl.load`, but the type of exploration cannot
    change. One that you leave out must have the saved value by default.

    Any thread may call any method. A folder is for one `Live` in one process, and a second is refused.

    Args:
        learner: An off-policy or offline algorithm, or a bandit. On-policy algorithms, Ape-X, several agents, and an
            offline policy with a `postprocess_fn` are refused. An offline algorithm makes one update for each live
            step, on rows drawn evenly from its data and the latest million live ones. An off-policy algorithm that
            has had `data=` leaves out its default random actions, and learns from the first step on.
        folder: A local folder, for the journal and a checkpoint.
        wait: With None, a decision is due once it has its reward. With a number, each is due only so many seconds
            after it was made, which suits rewards that may never come, such as clicks. A folder keeps its `wait` and
            `default_reward` until it is opened with another `wait`, which then applies to pending decisions too.
        default_reward: What a decision has earned if `wait` passes and no reward has come by the next `learn`. Its
            costs are then 0.
        clock: A function that gives the time in seconds.
        episode_timeout: The seconds without a decision after which an episode is cut off, by default 35 days. Its last
            decision has no next observation and is not learned, `end` is refused, and the next `act` under its name
            starts a new episode.
        callbacks: They run in each `learn`, after those of the learner's config.

    Raises:
        ConfigError: If the learner cannot learn live, or the folder is remote.
        CheckpointError: If the folder's journal and checkpoint do not go together. Any call raises one that is also an
            `OSError` if the disk is full, and has then had no effect.

    Example:
        ```python
        log = {"country": ["de", "fr"] * 10, "item": ["hat"] * 10 + ["bag"] * 10, "click": [1, 0, 0, 0] * 5}
        with tfrl.Live(tfrl.BanditTFPolicy.from_logs(log, ["country"], "item", "click"), "shop/") as live:
            decision = live.act({"country": "de"})
            live.reward(decision.id, 1.0)
            live.learn()
        ```
    """

    def __init__(
        self,
        learner: Algorithm | Policy,
        folder: PathLike,
        wait: float | None = None,
        default_reward: float = 0.0,
        clock: Callable[[], float] = time.time,
        *,
        episode_timeout: float = 35 * _DAY,
        callbacks: Callback | Iterable[Callback] = (),
    ) -> None:
        learners.check_learner(learner)
        self._clock, wait = clock, _SECONDS.check(wait, "wait")
        self._timeout = Option(None, kind=float, above=0).check(episode_timeout, "episode_timeout")
        default_reward = Option(None, kind=float, low=-LARGEST, high=LARGEST).check(default_reward, "default_reward")
        if wait is None and default_reward:
            raise ConfigError("default_reward needs wait, the seconds after which a decision has earned it.")
        self._now()
        self._learning = Learning(learner, _made(folder), wait, default_reward, self._timeout, _listed(callbacks))
        self._journal, self._server, self._pid = self._learning.journal, self._learning.server, os.getpid()

    @property
    def policy(self) -> Policy:
        """The policy that learns. Decisions are made by a copy, which gets its weights after each iteration."""
        return self._learning.algorithm.policy

    # Decisions.

    def act(
        self, obs: Nest, *, episode: Id | None = None, explore: bool = True, slate_size: int | None = None
    ) -> Decision:
        """Chooses an action, and writes the decision to the journal.

        Args:
            obs: One observation. For a policy that learned from a table, one row as a dict.
            episode: Text or a whole number that names the episode, such as a store. A bandit needs none. The journal
                carries each episode's recurrent state.
            explore: Whether to explore. If False the choice is greedy, and its log says nothing about other actions.
            slate_size: For a bandit, chooses a slate of so many arms.

        Returns:
            A decision with an `id` for `reward`, the `action`, and the `action_prob` with which that was drawn, which
            is None for a continuous action. For a slate, the last two are lists.
        """
        server = self._ready_server()
        name, request = self._episode_name(episode), server.request(obs)
        id = _new_id()
        with self._journal.transaction():
            choice = self._add(id, name, lambda before: server.decide(request, before, bool(explore), slate_size))
        return Decision(id, choice.action, choice.action_prob)

    def record(
        self,
        obs: Nest,
        action: Nest = None,
        *,
        episode: Nest = None,
        action_prob: Nest = None,
        id: Nest = None,
        time: Nest = None,
    ) -> Id | list[Id]:
        """Writes a decision that was made elsewhere to the journal, or a table of them: all, or after an error none.

        For a table, each other argument names a column or has a value for each row, as in
        `record(table, action="shown", id="request")`. By default columns are found under the names of `log`, of an
        export, such as `obs_country` and `actions`, or of `from_logs`. No other column is read, so rewards go to
        `reward`. With episodes, tables must come in order.

        Args:
            obs: One observation, a batch of them, or a table.
            action: What was chosen. A slate is a list in one row. An item that a bandit from `from_logs` does not know
                becomes a new arm. With a catalogue, call `add_items` first.
            episode: The name of the episode, as for `act`.
            action_prob: The probability with which the action was chosen, if that is known.
            id: Your own id for the decision: text or a whole number, where `7` is not `"7"`. Until it is pruned, a
                decision that comes again under its id counts once.
            time: For a table, what puts each episode's rows in order. Without it they must be in order.

        Returns:
            The id, or a list with each row's.

        Raises:
            DataError: If a row is bad, or its id is that of another decision.
        """
        server = self._ready_server()
        if hasattr(obs, "columns") and not len(obs):
            return []
        if has_rows := is_batch(server, obs, action):
            made, order = RecordedTable(server, obs, action).read(action_prob, episode, id, time)
        elif time is not None:
            raise ConfigError("time puts the rows of a table in order. One decision follows those that came before it.")
        else:
            own_id = None if id is None else checked_id(id, "id")
            made, order = [Made(server.request(obs), action, action_prob, episode, own_id)], np.arange(1)
        ids = [_new_id() if each.id is None else each.id for each in made]
        with self._journal.transaction():
            choices = []
            for row in order.tolist():
                try:
                    choices.append(self._record(ids[row], made[row]))
                except DataError as error:
                    raise DataError(f"Row {row} is refused. {error}") if has_rows else error from None
            server.add_new_arms(choices)
        self._learning.publish_arms()
        return ids if has_rows else ids[0]

    def _record(self, id: Id, made: Made) -> Choice:
        def choose(before: Columns | None) -> Choice:
            return self._server.recorded(made.request, before, made.action, made.action_prob)

        name = self._episode_name(made.episode)
        if (earlier := self._journal.find(id)) is None:
            return self._add(id, name, choose)
        is_same = self._server.is_same(choice := choose(None), earlier.given, self._arrays(earlier))
        if not is_same or earlier.episode_name != name:
            raise DataError(f"The id {id!r:.80} is already that of another decision.")
        return choice

    def _add(self, id: Id, name: Id | None, choose: Callable[[Columns | None], Choice]) -> Choice:
        now, last = self._now(), None if name is None else self._journal.last_of(name)
        if last is not None and (last.ending or now - last.time > self._timeout):
            last = None
        choice = choose(self._arrays(last) if last and self._server.has_carry else None)
        self._journal.add(id, now, name, last, choice.arrays, choice.given)
        return choice

    def reward(self, id: Nest, reward: Nest, costs: Nest = None) -> None:
        """Writes a decision's reward to the journal.

        A repeated reward replaces the earlier one until the decision is learned. After that it is only counted, and
        shown in the log as `late_reward`.

        Args:
            id: The decision's id, or a list or a column of them. Of those, all are written or none.
            reward: What it earned, or what each did. A slate's is a list, with a number for each slot.
            costs: With `constraints`, a dict with a number for each of them. For several ids, it has a column for each;
                or it is a table. Other keys are left out, so an environment's `info` will do.

        Raises:
            DataError: If an id is unknown.
        """
        self._check_open()
        is_one = isinstance(id, Decision) or not is_several(id)
        spent = checked_costs(costs, self.policy.config.get("constraints") or {}, None if is_one else len(id))
        if is_one:
            id, reward = [id.id if isinstance(id, Decision) else id], [reward]
        elif not is_several(reward) or len(reward) != len(id):
            raise DataError(f"There are {len(id)} ids, so reward needs as many values, not {reward!r:.60}.")
        pairs = [(checked_id(one, "id"), checked_reward(its)) for one, its in zip(id, reward, strict=True)]
        with self._journal.transaction():
            for (one, its), its_costs in zip(pairs, spent, strict=True):
                if (entry := self._journal.find(one)) is None:
                    other = str(one) if isinstance(one, int) else int(one) if one.isdecimal() and len(one) < 19 else one
                    hint = f" One has the id {other!r}." if self._journal.find(other) else " It may have been pruned."
                    raise DataError(f"No decision has the id {one!r:.80}.{hint}")
                self._journal.reward(entry, self._now(), self._server.fitted_reward(its, entry.given), its_costs)

    def end(self, episode: Id, last_obs: Nest = None, *, terminated: bool = False) -> None:
        """Ends an episode. The next decision under its name starts a new one. To end it again does nothing.

        Args:
            episode: Its name.
            last_obs: The observation after its last decision. It is needed unless the episode `terminated`.
            terminated: Whether nothing more could be earned. Otherwise it was only stopped, as by a time limit.
        """
        server = self._ready_server()
        if not isinstance(server, PolicyServer):
            raise ConfigError("A bandit's decisions each stand alone, so it has no episode to end.")
        if not isinstance(terminated, bool | np.bool_ | int):
            raise DataError(f"terminated must be true or false, not {terminated!r:.60}.")
        if last_obs is None and not terminated:
            raise DataError("An episode that has not terminated is worth what would have followed. Give last_obs.")
        name = checked_id(episode, "episode")
        request = None if last_obs is None else server.request(last_obs, "last_obs", is_final=bool(terminated))
        with self._journal.transaction():
            if (last := self._journal.last_of(name)) is None:
                raise DataError(f"No decision is of the episode {name!r:.80}.")
            if last.ending == Ending.CUT_OFF:
                raise DataError(f"The episode {name!r:.80} has been cut off. Raise episode_timeout to wait longer.")
            if not last.ending:
                final = nests.map_leaves(lambda leaf: leaf[0, ...], self._arrays(last))
                final |= {} if request is None else {"obs": request.obs}
                self._journal.end(last, self._now(), Ending.TERMINATED if terminated else Ending.TRUNCATED, final)

    def _episode_name(self, episode: object) -> Id | None:
        if self._server.has_episodes and episode is None:
            raise DataError(
                f"{type(self._learning.algorithm).__name__} learns from episodes. Name this one, as episode=."
            )
        return None if episode is None or not self._server.has_episodes else checked_id(episode, "episode")

    def _arrays(self, entry: Entry) -> Columns:
        return self._journal.unpacked([entry.arrays])

    def _now(self) -> float:
        now = self._clock() if callable(self._clock) else None
        if not isinstance(now, int | float | np.number) or not math.isfinite(now):
            raise ConfigError(f"clock must be a function that gives seconds, such as time.time. It gave {now!r:.60}.")
        return float(now)

    def _ready_server(self) -> Server:
        self._check_open()
        self._learning.publish_arms()
        return self._server

    def _check_open(self) -> None:
        self._learning.check_open()
        if os.getpid() != self._pid:
            raise TfrlError("A Live belongs to the process that opened it. Open it after the fork, in one process.")

    # Learning.

    def learn(self, *, callbacks: Callback | Iterable[Callback] = ()) -> Results:
        """Learns from the decisions that are due. Other threads can go on making decisions meanwhile.

        So that they need not wait, it shortens Python's switch interval while it runs. A learned decision counts as a
        step, for schedules, `learning_starts` and callbacks. After an error or Ctrl-C in a training step, an algorithm
        goes back to the checkpoint and a bandit to before that step, and the next call learns those decisions anew.

        n-step returns, sequences and hindsight get the same rows as from an environment, in whatever order rewards
        come, and across restarts. A row that needs a missing reward waits for it, for `episode_timeout` or until 50,000
        steps wait, and then stops before the gap.

        Args:
            callbacks: Those that run during this call, after the others.

        Returns:
            The learner's metrics, with `num_learned_lifetime`. Under `live` they have `reward_mean`, `num_pending`,
            `num_decisions_lifetime`, `num_late_rewards_lifetime` and `num_cut_off_lifetime`.

        Raises:
            DataError: If there is no `wait`, and a day or more of decisions shows that only successes get a reward.
                It stops doing so once `prune` has dropped an unrewarded decision.
        """
        self._check_open()
        return self._learning.learn(self._now, _listed(callbacks))

    # The log.

    def log(self, since: float | None = None) -> "pandas.DataFrame":
        """Gives the decisions in the journal as a table, in order. It needs pandas, from the extra `data`.

        Args:
            since: Leaves out the decisions that were made before this time of the `clock`.

        Returns:
            A row for each decision, or for each filled slot of a slate. A `reward` is NaN until it has come. The
            manual's page "Data formats" lists the columns.
        """
        self._check_open()
        first = -math.inf if since is None else Option(None, kind=float).check(since, "since")
        columns = log_columns(self._journal, self._server, first, self._now())
        return import_extra("pandas", "data", "Live.log").DataFrame(columns)

    def prune(self, older_than: float, *, unrewarded: bool = False) -> int:
        """Deletes old decisions that have been learned. The file does not shrink, but new decisions take their room.

        Args:
            older_than: Their least age, in seconds.
            unrewarded: Whether old ones that still wait for a reward go too. They are then never learned.

        Returns:
            The number of decisions that were deleted.
        """
        age = Option(None, kind=float, low=0).check(older_than, "older_than")
        self._check_open()
        return self._learning.prune(self._now() - age, bool(unrewarded))

    def close(self) -> None:
        """Saves the checkpoint, and frees the folder. An algorithm stays open."""
        if os.getpid() == self._pid:
            self._learning.close()

    def __repr__(self) -> str:
        if not hasattr(self, "_learning"):  # A debugger or a traceback may ask before `__init__` is through.
            return super().__repr__()
        return printable(f"<Live {self._learning}>")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _new_id() -> str:
    """Ids rise, so that their index grows at its end. None comes twice, even if a power cut has lost the first."""
    return f"{time.time_ns():x}-{secrets.token_hex(4)}"


def _listed(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    return list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]


def _made(folder: PathLike) -> Path:
    if not isinstance(place := locate(folder), Path):
        raise ConfigError(f"A journal needs a local disk, not {place}. A log_dir and an Export may be remote.")
    try:
        place.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"Could not make the folder {place}: {error}.") from error
    return place.resolve()
