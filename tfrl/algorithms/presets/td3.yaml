Pendulum-v1:
  total_steps: 20_000
  num_envs: 4
  rollout_fragment_length: 4
  replay_capacity: 100_000
  gamma: 0.98
  n_step: 2
  lr: [[0, 1e-3], [10_000, 1e-3], [20_000, 1e-4]]
