# PushT from the block's corners and the agent's position, on all 206 demonstrations.
job_name: pusht_keypoints
dataset:
  repo_id: lerobot/pusht_keypoints
  eval_split: 0
  skip_leading_pauses: false
  skip_waits: false
  start_repeats: 1
steps: 4800
global_batch_size: 256
policy:
  gpt_n_layer: 3
  n_obs_steps: 2
  action_chunk_size: 8
  smooth_offsets: false
  state_push: 0
  dropout: 0.1
  optimizer_lr: 2e-3
  blend_chunks: false
  bet_softmax_temperature: 0.1
  n_skipped_actions: 1
  offset_loss_weight: 100
  # Only with --policy.goal_keys. People leave the block a few pixels off, and that is not to be copied.
  goal_noise: 0.5
  relative_states:
    observation.environment_state: observation.state
