CartPole-v1:
  total_steps: 100_000
  num_envs: 8
  rollout_fragment_length: 16
  train_batch_size: 128
  training_intensity: 32
  n_step: 8
  gamma: 0.995
  # Falls are rare once the pole is held. The Huber loss treats them as outliers, and the values drift upward.
  huber_threshold: null
  target_network_update_freq: 128
  lr: [[0, 2e-3], [100_000, 1e-5]]
  normalize_observations: true
  model: {fcnet_hiddens: [64, 64]}
  exploration_config: {epsilon_timesteps: 20_000, final_epsilon: 0.05}

Acrobot-v1:
  total_steps: 100_000
  num_envs: 2
  rollout_fragment_length: 32
  replay_capacity: 50_000
  training_intensity: 32
  n_step: 3
  # Every step costs 1, so untried actions look best, which explores. That went better without dueling.
  dueling: false
  huber_threshold: null
  target_network_update_freq: 128
  lr: [[0, 1e-3], [100_000, 1e-5]]
  model: {fcnet_hiddens: [128, 128]}
  exploration_config: {epsilon_timesteps: 8_000, final_epsilon: 0.05}

tfrl/CartPoleNoVelocity-v1:
  total_steps: 60_000
  num_envs: 4
  rollout_fragment_length: 8
  n_step: 8
  lr: [[0, 1e-3], [20_000, 1e-3], [60_000, 1e-5]]
  model: {use_lstm: true, fcnet_hiddens: [64, 64], lstm_cell_size: 32, max_seq_len: 16}

tfrl/BitFlipping-v0:
  total_steps: 30_000
  hindsight: true
  num_envs: 8
  rollout_fragment_length: 8
  gamma: 0.95
  lr: [[0, 1e-3], [20_000, 1e-3], [30_000, 1e-4]]
  model: {fcnet_hiddens: [256]}
