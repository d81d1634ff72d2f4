# LeRobot's published PushT model (37.5M parameters) and its settings. It needs a GPU to finish.
# At this length, the derived phase 1 and warm-up are LeRobot's 20,000 and 500 steps; a shorter --steps shrinks them.
job_name: pusht_lerobot
dataset:
  repo_id: lerobot/pusht
  eval_split: 0
  skip_leading_pauses: false
  skip_waits: false
  start_repeats: 1
steps: 250000
global_batch_size: 64
seed: 100000
save_freq: 25000
env_eval_freq: 25000
optimizer:
  type: adam
  grad_clip_norm: 10
policy:
  n_obs_steps: 5
  n_action_pred_token: 3
  action_chunk_size: 5
  token_layout: per_input
  relative_actions: none
  state_movement: false
  normalization_mapping: {VISUAL: IDENTITY, STATE: MIN_MAX, ACTION: MIN_MAX}
  vision_backbone: resnet18
  pretrained_backbone_weights: null
  use_group_norm: true
  spatial_softmax_num_keypoints: 32
  crop_shape: [84, 84]
  crop_is_random: true
  fixed_cameras: false
  vqvae_n_layers: 2
  vqvae_n_embed: 16
  vqvae_embedding_dim: 256
  vqvae_enc_hidden_dim: 128
  gpt_block_size: 500
  gpt_input_dim: 512
  gpt_hidden_dim: 512
  gpt_output_dim: 512
  gpt_n_layer: 8
  gpt_n_head: 8
  sequentially_select: false
  bet_softmax_temperature: 0.1
  dropout: 0.1
  state_noise: 0
  state_push: 0
  smooth_offsets: false
  outline_loss_weight: 0
  waypoint_loss_weight: 0
  memory_steps: 0
  limit_range: false
  limit_speed: false
  blend_chunks: false
  teacher_forcing: false
  mask_padding: false
  primary_code_loss_weight: 5
  secondary_code_loss_weight: 0.5
  offset_loss_weight: 10000
  ema_decay: 0
  optimizer_lr: 1e-4
  optimizer_betas: [0.95, 0.999]
  optimizer_eps: 1e-8
  optimizer_weight_decay: 1e-6
  optimizer_vqvae_lr: 1e-3
  optimizer_vqvae_weight_decay: 1e-4
