# PushT from the camera and the agent's position, on all 206 demonstrations.
job_name: pusht_cpu
dataset:
  repo_id: lerobot/pusht
  eval_split: 0
  skip_leading_pauses: false
  skip_waits: false
  start_repeats: 1
steps: 13000
global_batch_size: 128
policy:
  n_obs_steps: 2
  action_chunk_size: 8
  vision_backbone: small
  smooth_offsets: false
  outline_loss_weight: 0
  state_push: 0
  dropout: 0.1
  optimizer_lr: 2e-3
  blend_chunks: false
  crop_shape: [88, 88]
  n_skipped_actions: 1
  offset_loss_weight: 100
