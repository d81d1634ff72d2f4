# Ten Meta-World tasks in one policy, told apart by sentence, from one camera. `make suite` records the data.
job_name: metaworld_mt10
dataset:
  eval_split: 0
steps: 11000
global_batch_size: 64
policy:
  gpt_n_layer: 3
