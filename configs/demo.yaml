# Scripted demonstrations of a point that passes an obstacle on either side, to a goal that only the camera shows.
job_name: demo
dataset:
  repo_id: demo
env:
  type: demo
eval:
  n_episodes: 100
steps: 1400
global_batch_size: 64
optimizer:
  type: adamw
policy:
  # From scratch, so that the demo needs no download.
  vision_backbone: small
  gpt_n_layer: 2
  gpt_input_dim: 64
  gpt_hidden_dim: 64
  gpt_output_dim: 64
  spatial_softmax_num_keypoints: 8
  crop_shape: [46, 46]
  dropout: 0.0
  optimizer_lr: 3e-3
