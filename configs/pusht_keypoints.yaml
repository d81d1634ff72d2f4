# PushT from the block's corners and the agent's position, on all 206 demonstrations.
job_name: pusht_keypoints
dataset:
  repo_id: lerobot/pusht_keypoints
  eval_split: 0
steps: 4800
batch_size: 256
mixed_precision: auto
policy:
  bet_softmax_temperature: 0.1
  n_skipped_actions: 1
  offset_loss_weight: 100
  state_movement: false
  state_noise: 0.03
  relative_states:
    observation.environment_state: observation.state
