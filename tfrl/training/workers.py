"""What the workers of a `MultiWorkerMirroredStrategy` must agree on before they begin."""

from tfrl.config import Config
from tfrl.errors import ConfigError
from tfrl.graph.replicas import Replicas

# With these, workers would differ in when they sample or stop, and wait for each other for ever.
_REFUSED = ("num_env_runners", "min_time_s_per_reporting")
_OWN = ("log_dir", "env_config", "data", "sample_timeout_s", "gym_env_vectorize_mode", "env")


def joined(config: Config) -> Replicas | None:
    """The replicas in scope, if they span several workers. A config with no seed gets the first worker's."""
    replicas = Replicas.in_scope()
    if replicas is None or replicas.num_workers == 1:
        return None
    for name in _REFUSED:
        if config.get(name):
            raise ConfigError(f"{name} cannot go with a MultiWorkerMirroredStrategy. Set it to 0.")
    plain = {name: each for name, each in config.to_dict().items() if isinstance(each, int | float | str | list | None)}
    every = replicas.from_each_worker((config.frozen_copy().seed, plain))
    for name in sorted(plain.keys() - set(_OWN)):
        if len(found := {repr(fields.get(name)) for _, fields in every}) > 1:
            raise ConfigError(
                f"The workers differ in {name}: {', '.join(sorted(found))}. Give all the same; they still sample apart."
            )
    config.seed = every[0][0]
    return replicas
