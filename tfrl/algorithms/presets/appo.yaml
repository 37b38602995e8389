CartPole-v1:
  total_steps: 120_000
  rollout_fragment_length: 32
  minibatch_size: 256
  num_epochs: 10
  gamma: 0.98
  lambda_: 0.8
  lr: [[0, 1e-3], [120_000, 5e-5]]
  clip_param: [[0, 0.1], [120_000, 0.02]]
  normalize_rewards: false  # As in PPO's preset.
