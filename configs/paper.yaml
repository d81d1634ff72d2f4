# The form of VQ-BeT in the paper (Lee et al., 2024), at the default size and with the default encoder: two residual
# codebooks, a window of observations with a token for each input, and none of the parts that vqtrain adds.
job_name: paper
dataset:
  skip_waits: false
policy:
  token_layout: per_input
  n_obs_steps: 3
  vqvae_n_layers: 2
  vqvae_n_embed: 16
  relative_actions: none
  sum_velocities: false
  smooth_offsets: false
  state_push: 0
  waypoint_loss_weight: 0
  outline_loss_weight: 0
  memory_steps: 0
