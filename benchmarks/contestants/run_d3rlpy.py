"""d3rlpy on a file of logs, with its defaults but for what `_config` names."""

import d3rlpy
import gymnasium
import numpy as np
import torch
from d3rlpy import algos, preprocessing

from contestants import from_logs, stopwatch


def _config(name: str, space: gymnasium.Space):
    shared = {"batch_size": 256, "observation_scaler": preprocessing.StandardObservationScaler()}
    if isinstance(space, gymnasium.spaces.Discrete):
        # By default its target would first move after 8,000 updates, which is longer than the run.
        quick = {"learning_rate": 3e-4, "target_update_interval": 200}
        return algos.DiscreteCQLConfig(**shared, **quick) if name == "CQL" else algos.DiscreteBCConfig(**shared)
    scaler = preprocessing.MinMaxActionScaler(space.low, space.high)
    return {"BC": algos.BCConfig, "IQL": algos.IQLConfig, "TD3BC": algos.TD3PlusBCConfig}[name](
        **shared, action_scaler=scaler
    )


def _quick_sampler(data: d3rlpy.dataset.ReplayBuffer):
    """The same uniform draws as its own, which gathers row by row. For runs that are not timed."""
    picked = [data.transition_picker(*data.buffer[index]) for index in range(data.transition_count)]
    whole = d3rlpy.dataset.TransitionMiniBatch.from_transitions(picked)
    arrays = {name: each for name, each in vars(whole).items() if isinstance(each, np.ndarray)}

    def sample(size: int) -> d3rlpy.dataset.TransitionMiniBatch:
        index = np.random.randint(len(picked), size=size)
        columns = {name: each[index] for name, each in arrays.items()}
        return d3rlpy.dataset.TransitionMiniBatch(**columns, transitions=[picked[row] for row in index])

    return sample


def main(job: stopwatch.Job) -> None:
    torch.set_num_threads(job["threads"])
    rows, space = np.load(job["arrays"]), gymnasium.make(job["env"]).action_space
    data = d3rlpy.dataset.MDPDataset(
        rows["obs"].astype(np.float32),
        rows["actions"],
        rows["rewards"],
        rows["terminateds"],
        rows["truncateds"] & ~rows["terminateds"],
    )
    sample = data.sample_transition_batch if job["task"] == "speed" else _quick_sampler(data)

    def start(seed: int):
        d3rlpy.seed(seed)
        algorithm = _config(job["algorithm"], space).create()
        # `fit` would fit the scalers again on each call, and write logs.
        algorithm.fit(data, 1, 1, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)

        def learn(updates: int) -> None:
            for _ in range(updates):
                algorithm.update(sample(algorithm.batch_size))

        return learn, lambda obs: algorithm.predict(obs.astype(np.float32))

    stopwatch.report(from_logs.run(job, start), ["d3rlpy", "torch"])


if __name__ == "__main__":
    main(stopwatch.read_job())
