"""How often the intervals of `ope.fitted_q` hold the truth, and how often `ope.compare` claims a gain.

`coverage`: six tasks, a narrow and a wide log of each, and six policies from the logged one to far from it.
`claims`: on fresh logs of the shop, a rule that is better than the logged one, and one that is no better.
"""

import argparse
import functools
import json
import re
import time
import warnings
import zlib
from pathlib import Path

import estimate_cases as known
import numpy as np

import tfrl


@functools.lru_cache(1)
def data_set(task: str, noise: float, seed: int) -> tfrl.Dataset:
    env = known.SETTINGS[task].make()
    own_seed = zlib.crc32(f"{task} {noise} {seed}".encode())  # So that no two logs share their luck.
    return tfrl.Dataset(known.log(known.SETTINGS[task], noise, own_seed), env.observation_space, env.action_space)


def truth(case: known.Case, cache: Path) -> list[float]:
    file = cache / f"{case.truth_key.replace('/', '-')}.json"
    if not file.exists():
        file.write_text(json.dumps(known.true_value(known.SETTINGS[case.task], case.rule)))
    return json.loads(file.read_text())


def coverage(args: argparse.Namespace) -> None:
    held = []
    for case in known.cases(args.seed):
        if re.search(args.only, name := f"{case.task}/{case.width}/{case.name}"):
            setting, data = known.SETTINGS[case.task], data_set(case.task, case.noise, args.seed)
            (true, error), start = truth(case, args.cache), time.process_time()
            found = tfrl.ope.fitted_q(case.rule, data, setting.gamma, horizon=setting.horizon, seed=args.seed)
            held.append(found.low - 1e-6 * abs(true) <= true <= found.high + 1e-6 * abs(true))
            print(
                f"{name:28} truth {true:9.6g} +- {error:<7.2g} estimate {found.value:9.6g} ({found.low:9.6g} to "
                f"{found.high:9.6g}) {'held' if held[-1] else 'MISSED':6} {'warned' * bool(found.warnings):6} "
                f"{time.process_time() - start:.0f} CPU s",
                flush=True,
            )
    print(f"{sum(held)} of {len(held)} intervals hold the truth.")


def claims(args: argparse.Namespace) -> None:
    """The wobbly rule orders 100 kg more or less by a late digit of the price, which gains nothing."""
    rule = known.fill_to(2400)
    policies = {
        "rule": rule,
        "2,200 kg": known.fill_to(2200),
        "wobbly": lambda obs: np.clip(rule(obs) + np.where(obs[:, 1:2] * 10 % 2 < 1, 100, -100), 0, None),
    }
    values = {name: known.true_value(known.SETTINGS["inventory"], each)[0] for name, each in policies.items()}
    print("True gains:", {name: round(value - values["rule"]) for name, value in values.items()})
    counts = dict.fromkeys(policies, 0)
    for seed in range(args.seed, args.seed + args.logs):
        found = tfrl.ope.compare(policies, data_set("inventory", 250, seed), baseline="rule", seed=seed)
        counts = {name: count + (found[name].low > 0) for name, count in counts.items()}
        print(found, flush=True)
    print(f"Gains claimed on {args.logs} logs: {counts}")


def main() -> None:
    experiments = {each.__name__: each for each in (coverage, claims)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seed", type=int, default=3, help="of the logs (default: %(default)s)")
    parser.add_argument("--only", default="", help="a pattern for the names of the cases")
    parser.add_argument("--logs", type=int, default=20, help="for claims (default: %(default)s)")
    parser.add_argument("--cache", type=Path, default=Path("runs/true-values"), help="(default: %(default)s)")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", UserWarning)  # The estimates hold them.
    experiments[args.experiment](args)


if __name__ == "__main__":
    main()
