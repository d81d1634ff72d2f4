# For a real robot's cameras, on a GPU: an ImageNet ResNet-18 on larger frames, with colour augmentation.
job_name: real_robot
dataset:
  image_transforms:
    enable: true
steps: 30000
global_batch_size: 64
optimizer:
  type: adamw
policy:
  vision_backbone: resnet18
  image_size: 256
  fixed_cameras: false
  gpt_n_layer: 4
  gpt_input_dim: 256
  gpt_hidden_dim: 256
  gpt_output_dim: 256
  optimizer_lr: 2e-4
  optimizer_lr_backbone: 2e-4
