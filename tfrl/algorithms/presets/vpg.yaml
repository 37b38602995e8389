CartPole-v1:
  total_steps: 500_000
  num_envs: 10
  lr: [[0, 1e-2], [500_000, 1e-3]]
