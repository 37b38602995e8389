Pendulum-v1:
  total_steps: 20_000
  num_envs: 4
  rollout_fragment_length: 4
  replay_capacity: 100_000
  gamma: 0.98
  n_step: 2
  lr: [[0, 1e-3], [10_000, 1e-3], [20_000, 1e-4]]

# The settings of the SAC paper, with several environments so that runs of updates share one call.
HalfCheetah-v5:
  total_steps: 1_000_000
  num_envs: 4
  rollout_fragment_length: 4
  learning_starts: 5_000
  train_batch_size: 256
  initial_alpha: 1.0
  lr: 3.0e-4
  normalize_observations: false
  normalize_rewards: false
  model: {fcnet_hiddens: [256, 256]}
  exploration_config: {random_timesteps: 5_000}

FetchReach-v4:
  env: gymnasium_robotics:FetchReach-v4
  total_steps: 10_000
  hindsight: true
  rollout_fragment_length: 10
  replay_capacity: 100_000
  training_intensity: 256
  gamma: 0.95
  lr: 1.0e-3
  train_batch_size: 256
  model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
