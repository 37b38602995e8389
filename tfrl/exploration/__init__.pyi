# The public names, for type checkers. `__init__.py` loads each on first use.
from ..bandits.exploration import ThompsonSampling as ThompsonSampling, UpperConfidenceBound as UpperConfidenceBound
from .base import Draw as Draw, Exploration as Exploration, Greedy as Greedy, StochasticSampling as StochasticSampling
from .epsilon_greedy import EpsilonGreedy as EpsilonGreedy, PerWorkerEpsilonGreedy as PerWorkerEpsilonGreedy
from .neighbours import compute_states_entropy as compute_states_entropy
from .noise import (
    GaussianNoise as GaussianNoise,
    HeldNoise as HeldNoise,
    OrnsteinUhlenbeckNoise as OrnsteinUhlenbeckNoise,
    PerWorkerOrnsteinUhlenbeckNoise as PerWorkerOrnsteinUhlenbeckNoise,
)
from .re3 import RE3 as RE3, update_beta as update_beta

__all__: list[str]
