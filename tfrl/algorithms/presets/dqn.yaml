CartPole-v1:
  total_steps: 100_000
  num_envs: 8
  rollout_fragment_length: 16
  n_step: 8  # With a short horizon and the Huber loss, it can collapse after it has learned the task.
  gamma: 0.995
  target_network_update_freq: 128
  lr: [[0, 2e-3], [100_000, 1e-5]]
  model: {fcnet_hiddens: [64, 64]}
  exploration_config: {epsilon_timesteps: 20_000, final_epsilon: 0.05}

Acrobot-v1:
  total_steps: 100_000
  num_envs: 2
  rollout_fragment_length: 32
  replay_capacity: 50_000
  train_batch_size: 64
  # Every step costs 1, so untried actions look best, which explores. That went better without dueling.
  dueling: false
  target_network_update_freq: 128
  lr: [[0, 1e-3], [100_000, 1e-5]]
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
