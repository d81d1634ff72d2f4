# PushT from the camera and the agent's position, on all 206 demonstrations.
job_name: pusht_cpu
dataset:
  repo_id: lerobot/pusht
  eval_split: 0
steps: 9200
batch_size: 128
mixed_precision: auto
policy:
  n_obs_steps: 1
  crop_shape: [88, 88]
  vqvae_n_layers: 1
  vqvae_n_embed: 24
