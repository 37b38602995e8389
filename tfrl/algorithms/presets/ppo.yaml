# Schedules end a little above 0, so that training past total_steps still learns.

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
  normalize_rewards: false  # With scaled rewards, so many epochs make a policy that no longer fails drift away.

tfrl/CartPoleNoVelocity-v1:
  total_steps: 200_000
  num_envs: 8
  rollout_fragment_length: 64
  minibatch_size: 256
  num_epochs: 8
  gamma: 0.98
  lambda_: 0.8
  lr: [[0, 2e-3], [200_000, 2e-5]]
  normalize_rewards: false
  model: {fcnet_hiddens: [32], use_lstm: true, lstm_cell_size: 32, max_seq_len: 16}

Pendulum-v1:
  total_steps: 200_000
  num_envs: 8
  rollout_fragment_length: 128
  minibatch_size: 256
  num_epochs: 10
  gamma: 0.98  # At 0.95 or less, some seeds settle below -200.
  lambda_: 0.9
  entropy_coeff: 0.01
  lr: [[0, 2e-3], [200_000, 2e-5]]

LunarLander-v3:
  total_steps: 1_000_000
  num_envs: 16
  rollout_fragment_length: 256
  minibatch_size: 256
  num_epochs: 8
  gamma: 0.999
  lambda_: 0.98
  entropy_coeff: 0.01
  lr: [[0, 1e-3], [1_000_000, 2e-5]]

Hopper-v5:
  total_steps: 1_000_000
  num_envs: 8
  rollout_fragment_length: 256
  minibatch_size: 128
  num_epochs: 10
  gamma: 0.995
  lr: [[0, 3e-4], [1_000_000, 1e-5]]

HalfCheetah-v5:
  total_steps: 1_000_000
  num_envs: 8
  rollout_fragment_length: 256
  minibatch_size: 256
  num_epochs: 10
  gamma: 0.98
  lambda_: 0.92
  lr: [[0, 3e-4], [1_000_000, 1e-5]]
  model: {fcnet_hiddens: [256, 256], fcnet_activation: relu, log_std_init: -1.5}

# For every ALE id. The settings are those of the PPO paper.
Atari:
  total_steps: 10_000_000
  env_config: {episodic_life: true}
  num_envs: 8
  rollout_fragment_length: 128
  minibatch_size: 256
  num_epochs: 3
  clip_param: 0.1
  entropy_coeff: 0.01
  normalize_rewards: false  # They are clipped to their sign.
  separate_critic_clip: false
  lr: [[0, 2.5e-4], [10_000_000, 1e-5]]

simple_spread_v3: &spread
  env: mpe2.simple_spread_v3:parallel_env
  env_config: {continuous_actions: true}
  total_steps: 400_000
  centralized_critic: true
  num_envs: 16
  rollout_fragment_length: 100
  minibatch_size: 600
  num_epochs: 8
  gamma: 0.95
  lambda_: 0.9
  lr: [[0, 1.5e-3], [400_000, 1e-4]]
  model: {fcnet_hiddens: [128, 128], fcnet_activation: relu}

simple_spread_v4:
  <<: *spread
  env: mpe2.simple_spread_v4:parallel_env

# One policy plays both sides. The entropy keeps it meeting the positions that only a poor opponent leads to.
tictactoe_v3:
  env: classic/tictactoe-v3
  total_steps: 400_000
  num_envs: 64
  rollout_fragment_length: 64
  minibatch_size: 512
  num_epochs: 2
  lambda_: 0.8
  entropy_coeff: 0.2
  normalize_observations: false  # The board is all zeros and ones, and a game pays -1, 0 or 1.
  normalize_rewards: false
  separate_critic_clip: false
  lr: [[0, 4e-3], [400_000, 5e-4]]
  model: {fcnet_hiddens: [128, 128], fcnet_activation: relu}
