"""Ways to explore, chosen by `exploration_config["type"]`."""

import lazy_loader

# The names of `__init__.pyi`. They are listed again because lazy-loader reads no stub that leaves its package.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    "tfrl",
    submod_attrs={
        "exploration.base": ["Draw", "Exploration", "Greedy", "StochasticSampling"],
        "exploration.epsilon_greedy": ["EpsilonGreedy", "PerWorkerEpsilonGreedy"],
        "exploration.neighbours": ["compute_states_entropy"],
        "exploration.noise": [
            "GaussianNoise",
            "HeldNoise",
            "OrnsteinUhlenbeckNoise",
            "PerWorkerOrnsteinUhlenbeckNoise",
        ],
        "exploration.re3": ["RE3", "update_beta"],
        "bandits.exploration": ["ThompsonSampling", "UpperConfidenceBound"],
    },
)
