# The size and the settings of the paper, for any task. An update is some 21 GFLOP.
paper:
  env: null
  total_steps: 1_000_000
  learning_starts: 10_000
  train_batch_size: 512
  lr: [[0, 3.0e-4], [1_000_000, 1.5e-4]]
  model: {fcnet_hiddens: [256, 256]}
  exploration_config: {random_timesteps: 10_000}
