CartPole-v1:
  total_steps: 100_000
  num_envs: 8
  rollout_fragment_length: 32
  minibatch_size: 256
  num_epochs: 20
  gamma: 0.98
  lambda_: 0.8
  lr: [[0, 1e-3], [100_000, 2e-5]]
  clip_param: [[0, 0.2], [100_000, 0.02]]
