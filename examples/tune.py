"""Tunes PPO with Optuna, which ends the trials that fall behind. Needs `pip install optuna`.

Usage: python examples/tune.py [trials] [steps]

These settings are variables, so all trials share one compiled program, and memory stays level. Each new shape (a layer,
a batch size) or gamma would keep some 30 MB for good: to search over those, add compile="graph".
"""

import math
import sys

import optuna

import tfrl


class Pruning(tfrl.callbacks.Callback):
    def __init__(self, trial):
        self.trial = trial

    def on_train_result(self, algorithm, result):
        if math.isfinite(mean := result["env_runners"]["episode_return_mean"]):
            self.trial.report(mean, algorithm.env_steps)
            if self.trial.should_prune():
                raise optuna.TrialPruned


def objective(trial, steps):
    settings = {
        "lr": trial.suggest_float("lr", 1e-5, 1e-2, log=True),
        "clip_param": trial.suggest_float("clip_param", 0.05, 0.4),
        "entropy_coeff": trial.suggest_float("entropy_coeff", 1e-4, 0.1, log=True),
    }
    # `with` closes the environments of a pruned trial too.
    with tfrl.PPO("CartPole-v1", seed=trial.number, **settings) as ppo:
        return ppo.learn(steps, callbacks=Pruning(trial), progress=False).evaluate().mean_return


if __name__ == "__main__":
    trials, steps = [*map(int, sys.argv[1:]), *(20, 15_000)[len(sys.argv) - 1 :]]
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=steps // 3),
    )
    study.optimize(lambda trial: objective(trial, steps), trials, gc_after_trial=True)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"{len(pruned)} of {trials} trials pruned. Best: mean return {study.best_value:.1f}, {study.best_params}")
