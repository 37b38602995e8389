CartPole-v1:
  total_steps: 80_000
  num_env_runners: 2
  num_envs: 4
  rollout_fragment_length: 32
  model: {fcnet_hiddens: [64, 64]}
  lr: [[0, 2e-3], [80_000, 0]]
  n_step: 5
  replay_capacity: 80_000
  train_batch_size: 128
  training_intensity: 16
  target_network_update_freq: 1000

# RLlib's settings for a cluster. It names no task: pass env=.
cluster:
  env: null
  total_steps: 10_000_000
  num_env_runners: 32
  rollout_fragment_length: 50
  n_step: 3
  max_weight_sync_delay: 400
  replay_capacity: 2_000_000
  num_replay_buffer_shards: 4
  learning_starts: 50_000
  replay_buffer_shards_colocated_with_driver: true
  worker_side_prioritization: true
  train_batch_size: 512
  training_intensity: 1
  target_network_update_freq: 500_000
  tau: 1  # A share of 0.002 at this interval would all but freeze the target.
  min_sample_timesteps_per_reporting: 25_000
  min_time_s_per_reporting: 30
  max_requests_in_flight_per_sampler_worker: 2
  max_requests_in_flight_per_replay_worker: null
  timeout_s_sampler_manager: 0
  timeout_s_replay_manager: 0
