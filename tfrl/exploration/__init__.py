"""Ways to explore, chosen by `exploration_config["type"]`."""

from tfrl._lazy import lazy_names

__all__, __getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".bandit": ("ThompsonSampling", "UpperConfidenceBound"),
        ".base": ("Draw", "Exploration", "Greedy", "StochasticSampling"),
        ".epsilon_greedy": ("EpsilonGreedy",),
        ".neighbours": ("compute_states_entropy",),
        ".noise": ("GaussianNoise", "OrnsteinUhlenbeckNoise"),
        ".per_worker": ("PerWorkerEpsilonGreedy", "PerWorkerOrnsteinUhlenbeckNoise"),
        ".re3": ("RE3", "update_beta"),
    },
)
