# PushT from the camera and the agent's position, on all 206 demonstrations.
job_name: pusht_cpu
dataset:
  repo_id: lerobot/pusht
  eval_split: 0
steps: 13000
batch_size: 128
mixed_precision: auto
policy:
  crop_shape: [88, 88]
  fixed_cameras: true
  gpt_n_layer: 2
  n_skipped_actions: 1
  offset_loss_weight: 100
  state_movement: false
  state_noise: 0.03
